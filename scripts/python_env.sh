#!/usr/bin/env bash
# Installs the Python package, PyTorch and what the tests need in target/torch. Any arguments go to maturin.
set -euo pipefail
cd "$(dirname "$0")/.."

[[ -x target/torch/bin/python ]] || python3 -m venv target/torch
# pip takes minutes over PyTorch's gigabytes.
target/torch/bin/python -m pip install --quiet uv
install=(target/torch/bin/uv pip install --quiet --python target/torch)
"${install[@]}" 'torch==2.16.*' accelerate expecttest mypy numpy pytest transformers
MATURIN_PEP517_ARGS="$*" "${install[@]}" --reinstall-package rankwise ./python
