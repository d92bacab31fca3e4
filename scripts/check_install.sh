#!/usr/bin/env bash
# Uses the committed project as a newcomer would, outside the checkout: installs it from git and from
# its packages, trains with no file of the repository, and builds the README's snippet in a new crate.
# It makes several release builds. CARGO_TARGET_DIR may name a folder that has the dependencies.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$work/target}
cd "$work"

train_with() {
    mkdir "$1/job"
    (cd "$1/job" && ../bin/rankwise init && ../bin/rankwise train rankwise.toml --set train.steps=10)
    test -s "$1/job/trained/model.safetensors"
}

# Cargo would take the checkout's build of our crates for that of the clone.
cargo clean --quiet --release --manifest-path "$root/Cargo.toml" --package=rankwise{,-actors,-engine}
cargo install --locked --git "file://$root" --root from-git rankwise
train_with from-git

git clone --quiet "$root" clone
(cd clone && cargo package --workspace --exclude standins --no-verify)
mkdir packages
for crate in rankwise rankwise-actors rankwise-engine; do
    mkdir "packages/$crate"
    tar -xf "$CARGO_TARGET_DIR/package/$crate"-[0-9]*.crate -C "packages/$crate" --strip-components=1
done
# These stand in for the registry, which does not have the inner crates before they are published.
inner=()
for crate in rankwise-actors rankwise-engine; do
    inner+=("--config=patch.crates-io.$crate.path='$work/packages/$crate'")
done
(cd packages/rankwise && cargo update --workspace "${inner[@]}")
cargo install --locked "${inner[@]}" --path packages/rankwise --root from-packages
train_with from-packages

cargo new --quiet newcomer
cd newcomer
sed -n '/^```rust$/,/^```$/{/^```/d;p}' "$root/README.md" >src/main.rs
for features in --no-default-features --default-features; do
    cargo add "${inner[@]}" --path ../packages/rankwise "$features"
    cargo run "${inner[@]}"
done
echo "every way to install it works"
