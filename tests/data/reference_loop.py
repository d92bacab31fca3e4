"""The training loop in PyTorch that the expected figures come from."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

BATCH = 12
DATA = Path(__file__).parent / "tiny-llama" / "data.jsonl"


def groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Only matrices decay."""
    return [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]


def take_steps(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: int
) -> Iterator[dict[str, float]]:
    """Gives each step's figures once it is taken."""
    rows = [torch.tensor([json.loads(line)["input_ids"]]) for line in DATA.read_text().splitlines()]
    for step in range(steps):
        batch = [rows[(step * BATCH + index) % len(rows)] for index in range(BATCH)]
        losses = [model(input_ids=row, labels=row).loss * (row.numel() - 1) for row in batch]
        loss = torch.stack(losses).sum() / sum(row.numel() - 1 for row in batch)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield {"loss": loss.item(), "grad_norm": norm.item()}
