"""Times one AdamW step over 64 Mi weights on one thread.

Usage: torch_adamw.py fused|deepspeed
"""

import json
import sys
import time
from statistics import median

import torch


def main() -> None:
    torch.set_num_threads(1)
    weights = torch.randn(64 << 20, requires_grad=True)
    weights.grad = torch.randn(64 << 20)
    if sys.argv[1] == "fused":
        optimizer = torch.optim.AdamW([weights], fused=True)
    else:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        optimizer = DeepSpeedCPUAdam([weights], weight_decay=0.01)
    times = []
    for _ in range(9):
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(json.dumps({"median_ms": median(times[2:]) * 1e3}))


if __name__ == "__main__":
    main()
