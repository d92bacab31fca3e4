#!/usr/bin/env python3
"""Runs rankwise beside its peers and prints the ratios. docs/performance.md gives the method.

Open MPI and MPICH are installed from conda-forge with micromamba, and Intel MPI and PyTorch
from PyPI, under target/peers. Gloo must be there already (Debian: libgloo-dev).
"""

import argparse
from pathlib import Path

import collectives
import layouts
import torch_backend
import training
from harness import MANIFEST, PEERS, print_ratios, run

import elastic

PARTS = {
    "shared-memory": collectives.shared_memory,
    "tcp": collectives.tcp,
    "other-collectives": collectives.other_collectives,
    "halves": collectives.halves,
    "crowded": collectives.crowded,
    "data-parallel": training.data_parallel,
    "sharding": training.sharding,
    "lora": training.lora,
    "reproducible": training.reproducible,
    "elastic": elastic.elastic,
    "synchronizers": training.synchronizers,
    "tensor-parallel": training.tensor_parallel,
    "context-parallel": layouts.context_parallel,
    "pipeline-parallel": layouts.pipeline_parallel,
    "plan": layouts.plan,
    "adamw": training.adamw,
    "torch-all-reduce": torch_backend.all_reduce,
    "torch-fsdp2": torch_backend.fsdp2,
    # Last, since it builds the program again with other features.
    "libraries": collectives.libraries,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS], help="these parts")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--plot", type=Path, help="draw the shared-memory part in this SVG file")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.plot and "shared-memory" not in arguments.only:
        parser.error("--plot needs the shared-memory part")
    run(["cargo", "build", "--release", *MANIFEST])
    PEERS.mkdir(exist_ok=True)
    print_ratios([ratio for name in arguments.only for ratio in PARTS[name](arguments.rounds)])
    if arguments.plot:
        collectives.draw(arguments.plot)


if __name__ == "__main__":
    main()
