"""The all-reduce of a sparse tensor: all ranks gather its entries, and add them in rank order."""

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ._plan import Kind, Plan, check


def all_reduce(
    run: Callable[[Plan], None], size: int, tensor: Tensor, op: dist.ReduceOp, timeout: timedelta
) -> None:
    """It blocks, since its later calls depend on the first and must keep their place."""
    check(tensor, torch.sparse_coo)
    if op.op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        raise ValueError(f"cannot use ReduceOp.{op.op.name} on sparse tensors")
    own = tensor.detach().coalesce()
    name = f"sparse {list(own.shape)} with {own.sparse_dim()} sparse dimensions, {op.op.name}"

    def gather(rows: Tensor, counts: list[int]) -> Tensor:
        plan, width = Plan("", [], [], timeout), rows.shape[1:].numel()
        whole, lens = rows.new_empty(sum(counts), *rows.shape[1:]), [it * width for it in counts]
        plan.add(Kind.ALL_GATHER, plan.input(rows), whole, counts=([], lens), name=name)
        run(plan)
        return whole

    counts = gather(torch.tensor([len(own.values())], device="cpu"), [1] * size).tolist()
    indices, values = gather(own.indices().t(), counts), gather(own.values(), counts)
    parts = zip(indices.split(counts), values.split(counts), strict=True)
    total, *rest = (
        torch.sparse_coo_tensor(at.t(), part, own.shape, check_invariants=True)
        for at, part in parts
    )
    total = sum(rest, total).coalesce()
    with torch.no_grad():
        tensor.copy_(total / size if op.op == dist.ReduceOp.AVG else total)
