"""Unchanged programs give Gloo's results. Two ranks sum in one order, so the bits are equal."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def results(backend: str, folder: Path) -> dict[str, list[float]]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if backend == "gloo" else {})
    program = Path(__file__).with_name("programs.py")
    subprocess.run([*torchrun, program, backend, folder], env=variables, check=True, timeout=400)
    return json.loads((folder / "results.json").read_text())


def test_ddp_fsdp2_dtensor_compile_checkpoints_and_transformers_give_gloos_results(
    tmp_path_factory: pytest.TempPathFactory,
) -> None:
    ours, gloo = (results(it, tmp_path_factory.mktemp(it)) for it in ("rankwise", "gloo"))
    assert len(ours) == 7 and [name for name in gloo if ours[name] != gloo[name]] == []
