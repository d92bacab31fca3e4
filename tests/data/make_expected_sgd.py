"""Writes tiny-llama/expected-sgd.json: PyTorch's figures for SGD with momentum and a schedule."""

import json
from pathlib import Path

import torch
import transformers

STEPS, BATCH, WARMUP = 11, 12, 3
FOLDER = Path(__file__).parent / "tiny-llama"


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)
    lines = (FOLDER / "data.jsonl").read_text().splitlines()
    rows = [torch.tensor([json.loads(line)["input_ids"]]) for line in lines]
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1]},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.2, momentum=0.9)
    schedulers = torch.optim.lr_scheduler
    warmup = schedulers.LinearLR(optimizer, 1 / WARMUP, total_iters=WARMUP - 1)
    cosine = schedulers.CosineAnnealingLR(optimizer, STEPS - WARMUP)
    schedule = schedulers.SequentialLR(optimizer, [warmup, cosine], [WARMUP])
    figures = []
    for step in range(STEPS):
        batch = [rows[(step * BATCH + index) % len(rows)] for index in range(BATCH)]
        losses = [model(input_ids=row, labels=row).loss * (row.numel() - 1) for row in batch]
        loss = torch.stack(losses).sum() / sum(row.numel() - 1 for row in batch)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        figures.append({"step": step + 1, "loss": loss.item(), "grad_norm": norm.item()})
    source = f"torch {torch.__version__}, transformers {transformers.__version__}, f32"
    text = json.dumps({"sgd": figures, "source": source}, indent=1)
    (FOLDER / "expected-sgd.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
