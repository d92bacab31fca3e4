#!/usr/bin/env bash
# Runs a command on the stand-ins for CUDA, cuBLAS and NCCL. It needs Rust and g++.
# tests/standins/lib.rs lists the variables that change them. Usage: with_standins.sh COMMAND...
set -euo pipefail
(($#)) || { echo "usage: $0 COMMAND..." >&2 && exit 2; }
root=$(cd "$(dirname "$0")/.." && pwd)

cargo build --quiet --release --manifest-path "$root/Cargo.toml" --package standins --target-dir "$root/target/standins"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
for name in libcuda.so libcuda.so.1 libcublas.so.12 libcublas.so.13 libnccl.so.2; do
    ln -s "$root/target/standins/release/libstandins.so" "$folder/$name"
done
LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} STANDIN_FOLDER=$folder \
    STANDIN_GPUS=${STANDIN_GPUS:-2} "$@"
