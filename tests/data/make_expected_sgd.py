"""Writes tiny-llama/expected-sgd.json: PyTorch's figures for SGD with momentum and a schedule."""

import json
from pathlib import Path

import torch
import transformers
from reference_loop import groups, take_steps

STEPS, WARMUP = 11, 3
FOLDER = Path(__file__).parent / "tiny-llama"


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)
    optimizer = torch.optim.SGD(groups(model), lr=0.2, momentum=0.9)
    schedulers = torch.optim.lr_scheduler
    warmup = schedulers.LinearLR(optimizer, 1 / WARMUP, total_iters=WARMUP - 1)
    cosine = schedulers.CosineAnnealingLR(optimizer, STEPS - WARMUP)
    schedule = schedulers.SequentialLR(optimizer, [warmup, cosine], [WARMUP])
    figures = []
    for step, taken in enumerate(take_steps(model, optimizer, STEPS), 1):
        schedule.step()
        figures.append({"step": step, **taken})
    source = f"torch {torch.__version__}, transformers {transformers.__version__}, f32"
    text = json.dumps({"sgd": figures, "source": source}, indent=1)
    (FOLDER / "expected-sgd.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
