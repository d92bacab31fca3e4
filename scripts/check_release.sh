#!/usr/bin/env bash
# The checks that are too slow for CI, above all that the release's programs still work. It needs Rust,
# Python 3, g++ and the release's commit. Usage: check_release.sh [programs] [semver] [libraries] [candle-cuda]
# [stand-ins] [scale] [elastic] [torch] [wheel] [arm] [install]
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
work=$root/target/release-check
release=62250fc
# As in .ci/run, so that its builds are reused.
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false

# Prints each example of the given sources and manual pages as the documentation of an item.
doc_examples() {
    awk '
        { is_source = FILENAME ~ /\.rs$/ }
        is_source && !sub(/^ *\/\/[\/!] ?/, "") { next }
        name { print "/// " $0; if ($0 == "```") { print "struct " name ";"; name = "" }; next }
        $0 == (is_source ? "```" : "```rust") {
            name = "line_" FNR "_of_" FILENAME
            gsub(/[^A-Za-z0-9]/, "_", name)
            print "/// ```"
        }' "$@"
}

# Makes $work/tree, which is today's crate with the release's programs.
make_tree() {
    rm -rf "$work"/{old,new}
    mkdir -p "$work"/{old,new}
    git archive "$release" | tar -xC "$work/old"
    git ls-files -z --cached --others --exclude-standard | grep -zv '^tests/it/' |
        tar -c --null --ignore-failed-read --warning=no-failed-read -T - | tar -xmC "$work/new"

    cd "$work/old"
    # The old programs read the release's data, settings and manual, and not today's.
    find examples tests/it -name '*.rs' -exec sed -i 's/CARGO_MANIFEST_DIR/RELEASE_DIR/' {} +
    cp -r --parents examples tests/it tests/data ../new
    mapfile -t sources < <(find src -name '*.rs' | sort)
    doc_examples README.md docs/*.md "${sources[@]}" >../new/src/released.rs
    echo '#[cfg(doctest)] #[allow(non_camel_case_types)] mod released;' >>../new/src/lib.rs

    cd "$work"
    # Cargo goes by file times, so exactly the files that did not change keep theirs.
    find new -type f -printf '%P\n' | while read -r file; do
        if cmp -s {tree,new}/"$file"; then touch -r {tree,new}/"$file"; fi
    done
    rm -rf tree
    mv new tree
}

programs() {
    make_tree
    cd "$work/tree"
    # The checkout's dependencies are reused. A wrapper makes Cargo keep our own crates apart.
    export CARGO_BUILD_BUILD_DIR=$root/target CARGO_TARGET_DIR=$work/programs
    export RUSTC_WORKSPACE_WRAPPER=env RELEASE_DIR=$work/old
    targets=(--test it)
    for example in ../old/examples/*; do targets+=(--example "$(basename "$example" .rs)"); done

    cargo test --workspace --locked "${targets[@]}" -- --list | sed -n 's/: test$//p' >../names
    # All of NCCL's tests but this one need the stand-ins.
    mapfile -t skips < <(awk '/^backends::nccl::/ && !/with_no_driver/ { print "--skip=" $0 }' ../names)
    sed -n 's/^struct \(line_.*\);$/\1/p' src/released.rs >>../names
    while read -r name _; do
        if ! grep -qxF -- "$name" ../names; then
            echo "scripts/release_exceptions.txt: the release has no test $name" >&2
            exit 1
        fi
        skips+=("--skip=$name")
    done < <(grep -vE '^\s*(#|$)' scripts/release_exceptions.txt)

    cargo test --workspace --locked "${targets[@]}" -- --quiet --exact "${skips[@]}"
    cargo test --workspace --locked --doc -- --quiet released::line_ "${skips[@]}"
}

# This does not look inside the items that the inner crates define, so only `programs` holds those.
semver() {
    # Optimizing the tool would take far longer than its runs do.
    cargo install --quiet --locked --root target/tools cargo-semver-checks@0.51.0 --debug \
        --config=profile.dev.debug=false --config='profile.dev.package."*".opt-level=0'
    # The type is given, so that no change of the version number excuses a break.
    target/tools/bin/cargo-semver-checks semver-checks --package rankwise --default-features \
        --baseline-rev "$release" --release-type minor
}

# It needs the packages that .ci/run installs, and Debian's libmpich-dev and mpich.
libraries() {
    cargo clippy --workspace --locked -- -D warnings
    tests=(cargo test --workspace --features mpi,gloo --test it --locked
        --config=profile.dev.package.rankwise{,-actors}.opt-level=0)
    # The bindings do not notice when MPICC changes. Open MPI comes last, since .ci/run uses it.
    cargo clean --quiet -p mpi-sys
    MPICC=mpicc.mpich MPIRUN=mpirun.mpich "${tests[@]}" --config=profile.dev.package.rankwise-engine.opt-level=0 -- \
        backends::mpi --skip two_gibibytes
    cargo clean --quiet -p mpi-sys
    MPICC=mpicc.openmpi MPIRUN=mpirun.openmpi "${tests[@]}" -- it_carries_over_two_gibibytes
}

candle-cuda() {
    python3 -m venv target/nvcc
    target/nvcc/bin/python -m pip install --quiet nvidia-{cuda-nvcc,cuda-crt,nvvm}==13.0.88 \
        nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
    toolkit=$(echo "$root"/target/nvcc/lib/python3*/site-packages/nvidia/cu13)
    # candle's kernels are never run here, so they need not be optimized.
    export PATH=$toolkit/bin:$PATH CUDA_COMPUTE_CAP=80 NVCC_APPEND_FLAGS=--Ofast-compile=max
    cargo clippy --workspace --all-targets --features candle-cuda --locked \
        --target-dir "$work/candle-cuda" -- -D warnings
}

stand-ins() {
    TEST_DEADLINE=600 cargo test --workspace --locked --test it -- --ignored --test-threads=1 \
        a_bf16_step_of_smollm2 on_the_stand_ins
    python3 -m venv target/peers/venv
    target/peers/venv/bin/pip install --quiet torch
    export PATH=$root/target/peers/venv/bin:$PATH
    scripts/with_standins.sh scripts/gpu_check.sh target/debug/rankwise
    STANDIN_GPUS=1 scripts/with_standins.sh scripts/gpu_check.sh target/debug/rankwise --only nccl
}

# The gradients are large enough for every pair of ranks to talk.
scale() {
    cargo build --release --locked
    output=$(mktemp -d)
    trap 'rm -rf "$output"' EXIT
    settings=(model.{hidden_size=128,num_hidden_layers=1,num_attention_heads=2} data.path=README.md zero.stage=3
        train.{global_batch=128,seq_len=16,checkpoint_every=2,resume=auto,output="$output"}
        cluster.{backend=tcp,shared_memory=false})
    ulimit -n 1024
    for steps in 3 4; do
        timeout 600 target/release/rankwise run -n 128 -- target/release/rankwise train /dev/null \
            "${settings[@]/#/--set=}" --set=train.steps=$steps | tail -n 2
    done
}

elastic() {
    cargo test --workspace --locked --test it -- --ignored --nocapture elastic::sweep
}

torch() {
    scripts/python_env.sh
    # The tests of subgroups need eight ranks.
    for ranks in 2 8; do target/torch/bin/python scripts/torch_suite.py $ranks; done
    COMPILE_BACKEND=inductor target/torch/bin/python -m pytest --quiet python/tests/test_programs.py
}

# A wheel, and the package from a git URL, each in a fresh environment outside the checkout.
wheel() {
    scripts/python_env.sh
    outside=$(mktemp -d)
    trap 'rm -rf "$outside"' EXIT
    cd "$outside"
    uv=$root/target/torch/bin/uv
    $uv build --quiet --wheel --out-dir . "$root/python"
    for package in ./rankwise-*.whl "git+file://$root#subdirectory=python"; do
        $uv venv --quiet --clear --seed fresh
        $uv pip install --quiet --python fresh torch numpy
        CARGO_TARGET_DIR=$root/python/target fresh/bin/pip install --quiet "$package"
        fresh/bin/torchrun --nproc-per-node=2 --master-addr=127.0.0.1 \
            "$root/benches/peers/torch_allreduce.py" rankwise 4096 | grep median_us
    done
}

# It needs micromamba, and Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
arm() {
    linux=aarch64-unknown-linux-gnu macos=aarch64-apple-darwin
    # This is the newest Rust of which conda-forge has both standard libraries, and it is one behind ours.
    [[ -d target/cross ]] || micromamba create --quiet -y -p "$root/target/cross" -c conda-forge \
        {rust,rust-std-$linux,rust-std-$macos}=1.94.0
    options=(--locked --ignore-rust-version)
    export PATH=$root/target/cross/bin:$PATH CARGO_TARGET_DIR=$work/arm
    # These became stable in our version, which also dropped that lint for chains of `let`.
    features=ptr_as_ref_unchecked,cfg_select,if_let_guard,cold_path,atomic_try_update
    export RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Dwarnings -Airrefutable-let-patterns -Zcrate-attr=feature($features)"
    export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc

    # The C in two dependencies needs Apple's SDK, so it is not compiled. All Rust is checked.
    SDKROOT=/ CC_aarch64_apple_darwin=true AR_aarch64_apple_darwin=true cargo check "${options[@]}" --target $macos

    export TEST_DEADLINE=600 TEST_EMULATOR=qemu-aarch64 QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
    options+=(--target $linux --config="target.$linux."{"linker='aarch64-linux-gnu-gcc'","runner='$TEST_EMULATOR'"})
    cargo test "${options[@]}" --test it -- conformance:: numerics:: nn:: \
        training::tiny_llama_matches_pytorch --skip two_gibibytes
}

install() {
    CARGO_TARGET_DIR=$root/target scripts/check_install.sh
}

parts=(programs semver libraries candle-cuda stand-ins scale elastic torch wheel arm install)
(($#)) || set -- "${parts[@]}"
for part; do
    [[ " ${parts[*]} " == *" $part "* ]] || { echo "there is no part $part; there are: ${parts[*]}" >&2 && exit 2; }
    ("$part")
done
echo "passed against the release: $*"
