"""A process group whose blocking all-reduce skips PyTorch's dispatcher, which is slow."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._distributed_c10d import AllreduceOptions
from torch.autograd import _profiler_enabled

from ._backend import Backend
from ._plan import ELEMENTS, OPS
from .errors import Error

_SUM = dist.ReduceOp.SUM
_SUM_NUMBER = OPS[_SUM]
# The bitwise operators go the long way, which knows the types that they are for.
_OPS = {op: number for op, number in OPS.items() if not op.name.startswith("B")}


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._set_default_backend(self.BackendType.CUSTOM)
        # As with Gloo, CUDA tensors reach the back end. It then says what to use for them.
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, backend)
        self._all_reduce = backend.native.all_reduce
        self._global_ranks = backend.session.global_ranks

    def getBackendName(self) -> str:
        """Also under the name "gloo", since DDP would then look for Gloo's own class."""
        return "rankwise"

    def allreduce(self, tensors: Any, opts: Any = None, *more: Any, **named: Any) -> Any:  # type: ignore[override]  # noqa: ANN401
        if type(opts) is AllreduceOptions and not opts.asyncOp and len(tensors) == 1:
            tensor = tensors[0]
            op: Any = opts.reduceOp
            if (
                type(tensor) is Tensor
                and tensor.is_cpu
                and tensor.is_contiguous()
                and not (_len_torch_dispatch_stack() or _profiler_enabled())
                and (element := ELEMENTS.get(tensor.dtype)) is not None
                # Looking an operator up costs as much as the call.
                and (number := _SUM_NUMBER if op == _SUM else _OPS.get(op.op)) is not None
                and opts.timeout.days < 0
            ):
                # The storage may have been resized, and it outlives an assignment to `data`.
                storage, count = tensor.untyped_storage(), tensor.numel()
                if (tensor.storage_offset() + count) * tensor.itemsize <= storage.nbytes():
                    try:
                        return self._all_reduce(element, tensor.data_ptr(), count, number)
                    except Error as error:
                        error.use_global_ranks(self._global_ranks)
                        raise
        return super().allreduce(tensors, *(() if opts is None else (opts,)), *more, **named)
