"""Turns tensors into the flat memory that the native calls take, and back."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import IntEnum

import torch
import torch.distributed as dist
from torch import Tensor

# `src/call.rs` has the same numbers, and says what a call's fields are.
Span = tuple[int, int]
Counts = tuple[list[int], list[int]]
Call = tuple[
    int,
    tuple[int, Span, Span],
    tuple[int, int | None, int, Counts | None],
    tuple[str | None, float | None],
]


class Kind(IntEnum):
    ALL_REDUCE = 0
    REDUCE = 1
    BROADCAST = 2
    ALL_GATHER = 3
    REDUCE_SCATTER = 4
    ALL_TO_ALL = 5
    GATHER = 6
    SCATTER = 7
    BARRIER = 8
    SEND_PART = 9
    RECEIVE_PART = 10
    SEND = 11
    RECEIVE = 12


_Op = dist.ReduceOp
OPS = {
    op: number
    for number, op in enumerate(
        [_Op.SUM, _Op.AVG, _Op.PRODUCT, _Op.MIN, _Op.MAX, _Op.BAND, _Op.BOR, _Op.BXOR]
    )
}
ELEMENTS = {
    getattr(torch, name): number
    for number, name in enumerate(
        "float32 float64 float16 bfloat16 uint8 int8 int16 uint16 int32 uint32 int64 uint64".split()
    )
}
_NOTHING = (0, 0)


def check(tensor: Tensor, layout: torch.layout = torch.strided) -> None:
    if not tensor.is_cpu:
        raise ValueError(
            f"the rankwise back end takes only CPU tensors, and this one is on {tensor.device}; "
            'for GPUs too, use init_process_group("cpu:rankwise,cuda:nccl")'
        )
    if tensor.layout != layout or tensor.is_quantized or tensor.is_nested:
        raise ValueError(
            "the rankwise back end takes dense tensors, and sparse COO ones only in an all-reduce"
        )


def _is_flat(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _end(tensor: Tensor) -> int:
    """The address after its last element."""
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors may share memory."""
    return one.data_ptr() < _end(other) and other.data_ptr() < _end(one)


def _wire(dtype: torch.dtype) -> tuple[int, int, str | None]:
    """The element type that carries `dtype`, how many of them make one, and a name to compare."""
    if dtype in ELEMENTS:
        return ELEMENTS[dtype], 1, None
    if dtype.is_complex:
        return ELEMENTS[dtype.to_real()], 2, None
    return ELEMENTS[torch.uint8], dtype.itemsize, str(dtype)


class Reduction:
    """How tensors of one type are reduced by one of PyTorch's operators."""

    def __init__(self, op: dist.ReduceOp, dtype: torch.dtype) -> None:
        kind: _Op.RedOpType = op.op
        self.factor = op.factor if kind == _Op.PREMUL_SUM else None
        # The 8-bit floats have no arithmetic, and are rounded once at the end.
        is_narrow = dtype.is_floating_point and dtype not in ELEMENTS
        self.dtype = torch.float32 if is_narrow else dtype
        self.is_in_place = self.factor is None and not is_narrow
        kind = _Op.SUM if kind == _Op.PREMUL_SUM else kind
        if dtype == torch.bool:
            is_allowed = kind != _Op.AVG
            kind = {_Op.SUM: _Op.BOR, _Op.PRODUCT: _Op.BAND}.get(kind, kind)
        elif dtype.is_complex:
            is_allowed = kind in (_Op.SUM, _Op.AVG)
        elif dtype.is_floating_point:
            is_allowed = kind not in (_Op.BAND, _Op.BOR, _Op.BXOR)
        else:
            is_allowed = dtype in ELEMENTS
        if not is_allowed or kind not in OPS:
            raise ValueError(f"cannot use ReduceOp.{op.op.name} on tensors of {dtype}")
        self.op = OPS[kind]

    def operand(self, tensor: Tensor) -> Tensor:
        """`tensor` itself if that can be reduced as it is."""
        if self.is_in_place:
            return tensor
        wide = tensor.detach().to(self.dtype)
        return wide if self.factor is None else (wide * self.factor).to(self.dtype)


class Plan:
    """The native calls that make up one of PyTorch's, and what is left to do after them."""

    def __init__(
        self,
        title: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        timeout: timedelta | None = None,
    ) -> None:
        """`title` is for profilers. A negative `timeout` stands for the group's."""
        for tensor in (*inputs, *outputs):
            check(tensor)
        self.title, self.inputs, self.outputs = title, inputs, list(outputs)
        seconds = -1 if timeout is None else timeout.total_seconds()
        self.seconds = seconds if seconds >= 0 else None
        self.calls: list[Call] = []
        # A storage outlives an assignment to its tensor's `data`.
        self._lent: list[torch.UntypedStorage] = []
        self._afterwards: list[Callable[[], object]] = []

    @staticmethod
    def input(tensor: Tensor) -> Tensor:
        """`tensor`, or a flat copy if it is not flat."""
        if _is_flat(tensor):
            return tensor
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    def output(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`tensor`, or flat room whose values it gets at the end."""
        if _is_flat(tensor) and dtype in (None, tensor.dtype):
            return tensor
        room = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")
        self.copy_back(room, [tensor])
        return room

    def in_place(self, tensor: Tensor, values: Tensor) -> Tensor:
        """Flat memory that starts with `values`, and whose values `tensor` has at the end."""
        flat = self.input(values)
        if flat is not tensor:
            self.copy_back(flat, [tensor])
        return flat

    def copy_back(self, flat: Tensor, tensors: Sequence[Tensor]) -> None:
        """Has `tensors` get the values of `flat` at the end, one after another."""

        def copy() -> None:
            parts = flat.view(-1).split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                # Like a call in place, this is no change that autograd counts.
                tensor.data.copy_(part.view(tensor.shape))

        self._afterwards.append(copy)

    def add(
        self,
        kind: Kind,
        input: Tensor | None = None,
        output: Tensor | None = None,
        *,
        op: int = 0,
        peer: int | None = None,
        tag: int = 0,
        counts: Counts | None = None,
        name: str | None = None,
    ) -> None:
        """Adds a call on flat tensors."""
        if input is not None and output is not None:
            if input.dtype != output.dtype:
                raise ValueError(f"the input is of {input.dtype}, and the output of {output.dtype}")
            if overlap(input, output):
                input = input.detach().clone()
        given = output if input is None else input
        element, width, type_name = _wire(torch.uint8 if given is None else given.dtype)
        if counts and width > 1:
            counts = [it * width for it in counts[0]], [it * width for it in counts[1]]
        memory = element, self._lend(input, width), self._lend(output, width)
        settings = name or type_name, self.seconds
        self.calls.append((kind, memory, (op, peer, tag % 2**64, counts), settings))

    def _lend(self, tensor: Tensor | None, width: int) -> Span:
        if tensor is None:
            return _NOTHING
        storage = tensor.untyped_storage()
        if storage.nbytes() < tensor.storage_offset() * tensor.itemsize + tensor.nbytes > 0:
            raise ValueError("the tensor's storage has been resized, and is too small for it")
        self._lent.append(storage)
        return tensor.data_ptr(), tensor.numel() * width

    def finish(self) -> None:
        if self._afterwards:
            # This may be another thread than the caller's, and a tensor may be an inference tensor.
            with torch.inference_mode():
                for step in self._afterwards:
                    step()

    def release(self) -> None:
        self._lent, self._afterwards, self.inputs = [], [], []
