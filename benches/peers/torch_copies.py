"""Times copies between pinned memory and a GPU in PyTorch, as `rankwise doctor` times its own.

It prints the best GB/s of each direction as one JSON object.
"""

import json
import time
from typing import Any

import torch

PIECES, PIECE_BYTES, TRIES = 4, 32 << 20, 3


def best_rate(sources: list[Any], targets: list[Any]) -> float:
    times = []
    for _ in range(TRIES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return PIECES * PIECE_BYTES / min(times) / 1e9


def main() -> None:
    pinned = [torch.zeros(PIECE_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(PIECES)]
    on_gpu = [it.cuda() for it in pinned]
    down = best_rate(on_gpu, pinned)
    print(json.dumps({"up": best_rate(pinned, on_gpu), "down": down}))


if __name__ == "__main__":
    main()
