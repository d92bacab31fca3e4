#!/usr/bin/env bash
# Checks and times a rankwise program on this machine's GPUs, in under eight minutes. It needs Python with
# PyTorch, and this folder beside tests/data and benches/peers. Usage: gpu_check.sh BINARY [--only PART...]
set -euo pipefail
exec python3 "$(dirname "$0")/gpu_check.py" "$@"
