"""PyTorch's calls on lists of tensors, as calls on flat memory."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._plan import Counts, Kind, Plan, Reduction, overlap

# A list of up to so many bytes is copied, since one call costs less than a call for each tensor.
_FUSED_BYTES = 256 << 10


def _is_small(tensors: Sequence[Tensor], times: int = 1) -> bool:
    return times * sum(tensor.nbytes for tensor in tensors) <= _FUSED_BYTES


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    parts = [Plan.input(tensor).detach().view(-1) for tensor in tensors]
    # Autocast leaves a call with `out` alone.
    return torch.cat(parts, out=parts[0].new_empty(0))


def _room_for(plan: Plan, tensors: Sequence[Tensor]) -> Tensor:
    room = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
    plan.copy_back(room, tensors)
    return room


def _check_list(tensors: Sequence[Tensor], own: Tensor, rank: int, size: int) -> list[int]:
    """The lengths of a list that has a tensor for each rank. `own` is like this rank's."""
    if len(tensors) != size:
        raise ValueError(f"the list has {len(tensors)} tensors, and the group {size} ranks")
    if any(tensor.dtype != own.dtype for tensor in tensors):
        raise ValueError(f"all tensors of the list must be of {own.dtype}")
    if tensors[rank].numel() != own.numel():
        raise ValueError(
            f"rank {rank} has a tensor of {list(own.shape)}, "
            f"and its place in the list one of {list(tensors[rank].shape)}"
        )
    return [tensor.numel() for tensor in tensors]


def _copy(source: Tensor, target: Tensor) -> None:
    source = source.detach().reshape(target.shape)
    if not source.is_set_to(target) and overlap(source, target):
        source = source.clone()
    with torch.inference_mode():
        target.data.copy_(source)


def all_reduce(plan: Plan, tensors: Sequence[Tensor], op: dist.ReduceOp) -> None:
    if len(tensors) > 1 and _is_small(tensors) and len({it.dtype for it in tensors}) == 1:
        reduction = Reduction(op, tensors[0].dtype)
        flat = reduction.operand(_joined(tensors))
        plan.copy_back(flat, tensors)
        plan.add(Kind.ALL_REDUCE, output=flat, op=reduction.op)
        return
    for tensor in tensors:
        reduction = Reduction(op, tensor.dtype)
        flat = plan.in_place(tensor, reduction.operand(tensor))
        plan.add(Kind.ALL_REDUCE, output=flat, op=reduction.op)


def reduce(plan: Plan, tensor: Tensor, op: dist.ReduceOp, root: int, rank: int) -> None:
    reduction = Reduction(op, tensor.dtype)
    operand = reduction.operand(tensor)
    flat = plan.in_place(tensor, operand) if rank == root else plan.input(operand)
    plan.add(Kind.REDUCE, output=flat, op=reduction.op, peer=root)


def broadcast(plan: Plan, tensor: Tensor, root: int, rank: int) -> None:
    flat = plan.input(tensor) if rank == root else plan.output(tensor)
    plan.add(Kind.BROADCAST, output=flat, peer=root)


def all_gather(plan: Plan, outputs: Sequence[Tensor], own: Tensor, rank: int, size: int) -> None:
    counts = _check_list(outputs, own, rank, size)
    if _is_small(outputs):
        uneven: Counts | None = ([], counts) if len(set(counts)) > 1 else None
        plan.add(Kind.ALL_GATHER, plan.input(own), _room_for(plan, outputs), counts=uneven)
        return
    _copy(own, outputs[rank])
    for root, output in enumerate(outputs):
        broadcast(plan, output, root, rank)


def reduce_scatter_single(plan: Plan, output: Tensor, input: Tensor, op: dist.ReduceOp) -> None:
    if input.dtype != output.dtype:
        raise ValueError(f"the input is of {input.dtype}, and the output of {output.dtype}")
    reduction = Reduction(op, input.dtype)
    flat, room = plan.input(reduction.operand(input)), plan.output(output, reduction.dtype)
    plan.add(Kind.REDUCE_SCATTER, flat, room, op=reduction.op)


def reduce_scatter(
    plan: Plan, own: Tensor, inputs: Sequence[Tensor], op: dist.ReduceOp, rank: int, size: int
) -> None:
    counts, reduction = _check_list(inputs, own, rank, size), Reduction(op, own.dtype)
    if _is_small(inputs):
        flat, room = reduction.operand(_joined(inputs)), plan.output(own, reduction.dtype)
        uneven: Counts | None = (counts, []) if len(set(counts)) > 1 else None
        plan.add(Kind.REDUCE_SCATTER, flat, room, op=reduction.op, counts=uneven)
        return
    # The result must not change what is still to be sent.
    parts = [
        it.detach().clone() if root != rank and overlap(it, own) else it
        for root, it in enumerate(inputs)
    ]
    _copy(inputs[rank], own)
    for root, part in enumerate(parts):
        reduce(plan, own if root == rank else part, op, root, rank)


def _exchange(
    plan: Plan, name: str, sent: dict[int, Tensor], received: dict[int, Tensor], rank: int
) -> None:
    """Sends and receives a tensor for each peer. A barrier shows ranks that are in other calls."""
    rooms = {peer: plan.output(tensor) for peer, tensor in received.items()}
    parts = {peer: plan.input(tensor) for peer, tensor in sent.items()}
    for peer, part in parts.items():
        if any(overlap(part, room) for room in rooms.values()):
            parts[peer] = part.detach().clone()
    if rank in parts:
        _copy(parts.pop(rank), rooms.pop(rank))
    plan.add(Kind.BARRIER, name=name)
    for peer, room in rooms.items():
        plan.add(Kind.RECEIVE_PART, output=room, peer=peer)
    for peer, part in parts.items():
        plan.add(Kind.SEND_PART, part, peer=peer)


def _check_even(tensors: Sequence[Tensor], own: Tensor, rank: int, size: int) -> None:
    if len(set(_check_list(tensors, own, rank, size))) > 1:
        raise ValueError(f"all tensors of the list must have the size {list(own.shape)}")


def gather(
    plan: Plan, outputs: Sequence[Tensor], own: Tensor, root: int, rank: int, size: int
) -> None:
    if rank == root:
        _check_even(outputs, own, rank, size)
    if _is_small([own], size):
        room = _room_for(plan, outputs) if rank == root else None
        plan.add(Kind.GATHER, plan.input(own), room, peer=root)
    else:
        _exchange(plan, f"gather to {root}", {root: own}, dict(enumerate(outputs)), rank)


def scatter(
    plan: Plan, own: Tensor, inputs: Sequence[Tensor], root: int, rank: int, size: int
) -> None:
    if rank == root:
        _check_even(inputs, own, rank, size)
    if _is_small([own], size):
        flat = _joined(inputs) if rank == root else None
        plan.add(Kind.SCATTER, flat, plan.output(own), peer=root)
    else:
        _exchange(plan, f"scatter from {root}", dict(enumerate(inputs)), {root: own}, rank)


def all_to_all(
    plan: Plan, outputs: Sequence[Tensor], inputs: Sequence[Tensor], rank: int, size: int
) -> None:
    if len(inputs) != size:
        raise ValueError(f"the list has {len(inputs)} tensors, and the group {size} ranks")
    _check_list(outputs, inputs[rank], rank, size)
    _exchange(plan, "all-to-all", dict(enumerate(inputs)), dict(enumerate(outputs)), rank)


def _counts(tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    """The elements for each rank. With no `rows`, all get as many."""
    height = tensor.shape[0] if tensor.dim() else 1
    rows = rows or [height // size] * size
    if len(rows) != size or sum(rows) != height or min(rows) < 0:
        raise ValueError(f"{list(rows)} do not split {height} rows among {size} ranks")
    return [count * (tensor.numel() // max(height, 1)) for count in rows]


def all_to_all_single(
    plan: Plan,
    output: Tensor,
    input: Tensor,
    splits: tuple[Sequence[int], Sequence[int]],
    size: int,
) -> None:
    # One rank may leave its splits out where another gives them, so the call is always uneven.
    counts = _counts(input, splits[0], size), _counts(output, splits[1], size)
    plan.add(Kind.ALL_TO_ALL, plan.input(input), plan.output(output), counts=counts)
