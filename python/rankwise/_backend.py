"""The calls that PyTorch makes of a back end."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Protocol

import torch
import torch._C._distributed_c10d as c10d
import torch.distributed as dist
from torch import Tensor

from . import _collectives, _native, _sparse
from ._plan import Kind, Plan
from ._session import Session
from ._work import Finished, Work
from .errors import Error


class _Options(Protocol):
    asyncOp: bool
    timeout: timedelta


class _ReduceOptions(_Options, Protocol):
    reduceOp: dist.ReduceOp
    rootRank: int


def _only(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"the rankwise back end takes one tensor here, and not {len(tensors)}")
    return tensors[0]


def _only_list(lists: Sequence[list[Tensor]]) -> list[Tensor]:
    """A rank other than the root has none."""
    if len(lists) > 1:
        raise ValueError(f"the rankwise back end takes one list here, and not {len(lists)}")
    return lists[0] if lists else []


class Backend(c10d.Backend):
    def __init__(
        self, name: str, session: Session, native: _native.Group, rank: int, timeout: timedelta
    ) -> None:
        self._members = native.members()
        super().__init__(rank, len(self._members))
        self._name, self._rank, self._size = name, rank, len(self._members)
        self.session, self.native = session, native
        self._options = c10d.Backend.Options(name, timeout=timeout)
        self._collectives = 0
        self.set_timeout(timeout)
        session.backends.append(self)

    def _submit(self, plan: Plan, is_async: bool) -> dist.Work:
        self._collectives += plan.calls[0][0] < Kind.SEND if plan.calls else 0
        label = f"{self._name}:{plan.title}" if torch.autograd._profiler_enabled() else None
        if is_async or label or any(call[0] > Kind.BARRIER for call in plan.calls):
            return Work(self.native, plan, self.session.completer, label, self._options._timeout)
        self._run(plan)
        return Finished(plan.outputs)

    def _run(self, plan: Plan) -> None:
        try:
            for call in plan.calls:
                self.native.run(call)
        except Error as error:
            error.use_global_ranks(self.session.global_ranks)
            raise
        plan.finish()

    def allreduce(self, tensors: list[Tensor], opts: _ReduceOptions) -> dist.Work:
        if (tensor := _only(tensors)).is_sparse:
            _sparse.all_reduce(self._run, self._size, tensor, opts.reduceOp, opts.timeout)
            return Finished([tensor])
        return self.allreduce_coalesced(tensors, opts)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: list[Tensor], opts: _ReduceOptions) -> dist.Work:
        plan = Plan("all_reduce", tensors, tensors, opts.timeout)
        _collectives.all_reduce(plan, tensors, opts.reduceOp)
        return self._submit(plan, opts.asyncOp)

    def reduce(self, tensors: list[Tensor], opts: _ReduceOptions) -> dist.Work:
        plan = Plan("reduce", tensors, tensors, opts.timeout)
        _collectives.reduce(plan, _only(tensors), opts.reduceOp, opts.rootRank, self._rank)
        return self._submit(plan, opts.asyncOp)

    def broadcast(self, tensors: list[Tensor], opts: c10d.BroadcastOptions) -> dist.Work:
        plan = Plan("broadcast", tensors, tensors, opts.timeout)
        _collectives.broadcast(plan, _only(tensors), opts.rootRank, self._rank)
        return self._submit(plan, opts.asyncOp)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: _Options
    ) -> dist.Work:
        plan = Plan("all_gather", inputs, _only_list(outputs), opts.timeout)
        _collectives.all_gather(plan, plan.outputs, _only(inputs), self._rank, self._size)
        return self._submit(plan, opts.asyncOp)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: _Options
    ) -> dist.Work:
        """`outputs` has a list like `inputs` for each rank."""
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(f"each rank's list of outputs must have {len(inputs)} tensors")
        plan = Plan("all_gather", inputs, [it for each in outputs for it in each], opts.timeout)
        for place, own in enumerate(inputs):
            parts = [of_rank[place] for of_rank in outputs]
            _collectives.all_gather(plan, parts, own, self._rank, self._size)
        return self._submit(plan, opts.asyncOp)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: _Options) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _Options
    ) -> dist.Work:
        plan = Plan("all_gather", inputs, outputs, opts.timeout)
        for output, input in zip(outputs, inputs, strict=True):
            plan.add(Kind.ALL_GATHER, plan.input(input), plan.output(output))
        return self._submit(plan, opts.asyncOp)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: _ReduceOptions
    ) -> dist.Work:
        plan = Plan("reduce_scatter", _only_list(inputs), outputs, opts.timeout)
        own, place = _only(outputs), (self._rank, self._size)
        _collectives.reduce_scatter(plan, own, plan.inputs, opts.reduceOp, *place)
        return self._submit(plan, opts.asyncOp)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: _ReduceOptions
    ) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _ReduceOptions
    ) -> dist.Work:
        plan = Plan("reduce_scatter", inputs, outputs, opts.timeout)
        for output, input in zip(outputs, inputs, strict=True):
            _collectives.reduce_scatter_single(plan, output, input, opts.reduceOp)
        return self._submit(plan, opts.asyncOp)

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: c10d.GatherOptions
    ) -> dist.Work:
        plan = Plan("gather", inputs, _only_list(outputs), opts.timeout)
        place = opts.rootRank, self._rank, self._size
        _collectives.gather(plan, plan.outputs, _only(inputs), *place)
        return self._submit(plan, opts.asyncOp)

    def gather_single(self, output: Tensor, input: Tensor, opts: c10d.GatherOptions) -> dist.Work:
        plan = Plan("gather", [input], [output], opts.timeout)
        room = plan.output(output) if self._rank == opts.rootRank else None
        plan.add(Kind.GATHER, plan.input(input), room, peer=opts.rootRank)
        return self._submit(plan, opts.asyncOp)

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: c10d.ScatterOptions
    ) -> dist.Work:
        plan = Plan("scatter", _only_list(inputs), outputs, opts.timeout)
        place = opts.rootRank, self._rank, self._size
        _collectives.scatter(plan, _only(outputs), plan.inputs, *place)
        return self._submit(plan, opts.asyncOp)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: _Options) -> dist.Work:
        plan = Plan("all_to_all", inputs, outputs, opts.timeout)
        _collectives.all_to_all(plan, outputs, inputs, self._rank, self._size)
        return self._submit(plan, opts.asyncOp)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: _Options,
    ) -> dist.Work:
        plan = Plan("all_to_all", [input], [output], opts.timeout)
        _collectives.all_to_all_single(
            plan, output, input, (input_splits, output_splits), self._size
        )
        return self._submit(plan, opts.asyncOp)

    def barrier(self, opts: _Options) -> dist.Work:
        plan = Plan("barrier", [], [], opts.timeout)
        plan.add(Kind.BARRIER)
        return self._submit(plan, opts.asyncOp)

    def monitored_barrier(self, opts: _Options, wait_all_ranks: bool = False) -> None:
        """Any call that times out names all ranks that are late, whatever `wait_all_ranks` is."""
        plan = Plan("monitored_barrier", [], [], opts.timeout)
        plan.add(Kind.BARRIER, name="monitored_barrier")
        self._submit(plan, False).wait()

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        plan = Plan("send", tensors, [])
        plan.add(Kind.SEND, plan.input(_only(tensors)), peer=peer, tag=tag)
        return self._submit(plan, True)

    def recv(self, tensors: list[Tensor], peer: int | None, tag: int) -> dist.Work:
        plan = Plan("recvAnySource" if peer is None else "recv", tensors, tensors)
        plan.add(Kind.RECEIVE, output=plan.output(_only(tensors)), peer=peer, tag=tag)
        return self._submit(plan, True)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    def sibling(self, ranks: Sequence[int]) -> _native.Group:
        """A new group of these ranks of this one. Only they call this, and none waits."""
        return self.native.sibling([self._members[rank] for rank in ranks])

    def split(
        self, store: dist.Store | None, ranks: list[int], opts: c10d.Backend.Options | None
    ) -> "Backend | None":
        if self._rank not in ranks:
            return None
        timeout = (opts or self._options)._timeout
        return Backend(
            self._name, self.session, self.sibling(ranks), ranks.index(self._rank), timeout
        )

    def shrink(  # type: ignore[override]
        self,
        ranks_to_exclude: list[int],
        shrink_flags: int = 0,
        opts_override: c10d.Backend.Options | None = None,
    ) -> "Backend | None":
        """It works on a group that has failed too. PyTorch then ends that one, as the flags say."""
        staying = [rank for rank in range(self._size) if rank not in ranks_to_exclude]
        return self.split(None, staying, opts_override)

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self.native.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        self.native.abort("its process group was aborted")
        self.shutdown()

    def shutdown(self) -> None:
        self.native.close()
        self.session.release(self)

    def getBackendName(self) -> str:
        return self._name

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    @property
    def supports_shrinking(self) -> bool:
        return True


def find_backend(group: dist.ProcessGroup | None) -> Backend | None:
    cpu = torch.device("cpu")
    found = group._get_backend(cpu) if group is not None and cpu in group._device_types else None
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around it.
    found = getattr(found, "wrapped_pg", found)
    return found if isinstance(found, Backend) else None


def backend_of(group: dist.ProcessGroup | None) -> Backend:
    """That of `group`, or else of the default group."""
    if (found := find_backend(group or dist.group.WORLD)) is None:
        raise ValueError("there is no such process group, or it has no rankwise back end")
    return found
