"""Calls that go on while the caller does, and the thread that completes their futures."""

import itertools
import json
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from . import _native
from ._plan import Kind, Plan
from .errors import Error, TimedOutError

_STOP = 0
_MESSAGES = {Kind.SEND, Kind.RECEIVE}


class Completer:
    """Keeps each work, and so its tensors, until its calls have ended.

    One thread runs all callbacks, so that collectives within them have one order on all ranks.
    """

    def __init__(self, global_ranks: list[int]) -> None:
        self.global_ranks = global_ranks
        self.completions = _native.Completions()
        self._numbers = itertools.count(_STOP + 1)
        self._running: dict[int, Work] = {}
        self._thread = threading.Thread(target=self._run, name="rankwise-futures", daemon=True)
        self._thread.start()

    def enter(self, work: "Work") -> int:
        number = next(self._numbers)
        self._running[number] = work
        return number

    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _run(self) -> None:
        while (number := self.completions.take()) != _STOP:
            self._running.pop(number).complete()

    def stop(self) -> None:
        """For when all calls have ended."""
        self.completions.put(_STOP)
        if not self.is_current_thread():
            self._thread.join()


class Finished(dist.Work):
    """A call that ended before it returned."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._outputs)
        return future


class Work(dist.Work):
    def __init__(
        self,
        group: _native.Group,
        plan: Plan,
        completer: Completer,
        label: str | None,
        timeout: timedelta,
    ) -> None:
        """With a `label`, a profiler gets a range that ends with the calls."""
        super().__init__()
        self._group, self._plan, self._completer, self._timeout = group, plan, completer, timeout
        self._kinds = {call[0] for call in plan.calls}
        self._lock = threading.RLock()
        self._is_finished = self._is_resolved = False
        self._error: Exception | None = None
        self._source: int | None = None
        self._future: Future[list[Tensor]] | None = None
        self._profiled: Future[None] | None = None
        self._is_recorded: threading.Event | None = None
        if label is not None:
            record = torch._C._autograd._record_function_with_args_enter(label, *plan.inputs)
            self._profiled, self._is_recorded = Future(), threading.Event()
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(
                record, self._profiled
            )
        with self._lock:
            self._queued = group.queue(plan.calls, completer.completions, completer.enter(self))

    def _finish(self) -> None:
        """Takes the outcome of calls that have ended."""
        with self._lock:
            if self._is_finished:
                return
            try:
                self._source = self._queued.result()
                self._plan.finish()
            except Exception as error:
                if isinstance(error, Error):
                    error.use_global_ranks(self._completer.global_ranks)
                self._error = error
            self._is_finished = True
            self._plan.release()

    def complete(self) -> None:
        """Finishes it, and runs its future's callbacks."""
        with self._lock:
            self._finish()
            future = None if self._is_resolved else self._future
            self._is_resolved = True
            if self._profiled and self._is_recorded and not self._is_recorded.is_set():
                # A profiler counts a range as asynchronous if another thread ends it.
                self._profiled.set_result(None)
                self._is_recorded.set()
        if future is not None:
            self._resolve(future)

    def _resolve(self, future: Future[list[Tensor]]) -> None:
        if self._error is None:
            future.set_result(self._plan.outputs)
        else:
            future.set_exception(self._error)  # type: ignore[arg-type]

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a `timeout`, or Ctrl-C, the call goes on and can be waited for again."""
        # Only sends and receives have no deadline of their own.
        is_message = bool(self._kinds & _MESSAGES)
        limit = timeout or (self._timeout if is_message else None)
        if not self._queued.wait(None if limit is None else limit.total_seconds()):
            error = self._timed_out(limit)
            if not timeout:
                self._group.abort(str(error))
            raise error
        if self._completer.is_current_thread():
            self.complete()
        self._finish()
        if self._error is not None:
            raise self._error
        # The range and the future should end first, but a callback may be waiting for this thread.
        seconds = (timeout or self._timeout).total_seconds()
        if self._is_recorded:
            self._is_recorded.wait(seconds)
        if self._future is not None and not self._future.done():
            is_done = threading.Event()
            self._future.add_done_callback(lambda _: is_done.set())
            is_done.wait(seconds)
        return True

    def _timed_out(self, timeout: timedelta | None) -> TimedOutError:
        title, members = self._plan.title, self._group.members()
        peers = [members[peer] for _, _, (_, peer, *_), _ in self._plan.calls if peer is not None]
        if self._kinds & _MESSAGES:
            why = "".join(f", waiting for rank {peer}" for peer in peers)
        else:
            recent = json.loads(self._group.recent_calls(False))
            why = "".join(f"; {text}" for call, text in recent if call["state"] == "running")
        error = TimedOutError(f"the wait for {title} timed out after {timeout}{why}")
        error.details = {"waiting_for": peers} if self._kinds & _MESSAGES else {}
        error.use_global_ranks(self._completer.global_ranks)
        return error

    def is_completed(self) -> bool:
        if self._queued.wait(0):
            self._finish()
        return self._is_finished

    def result(self) -> list[Tensor]:
        self.wait()
        return self._plan.outputs

    def source_rank(self) -> int:
        if not self.is_completed() or self._source is None:
            raise ValueError("only a receive that has ended has a source")
        return self._source

    def get_future(self) -> Future[list[Tensor]]:
        if self._completer.is_current_thread() and not self._kinds & _MESSAGES:
            # A callback may wait for this future, which only its own thread would complete.
            self._queued.wait()
            self.complete()
        elif Kind.ALL_REDUCE in self._kinds and torch._C._current_graph_task_id() >= 0:
            # DDP waits for the future in C++, where an error loses its class and Ctrl-C is not
            # heard. This wait at the end of the backward pass comes before that one.
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)  # type: ignore[arg-type]
        with self._lock:
            if self._future is None:
                self._future = Future()
                if self._is_resolved:
                    self._resolve(self._future)
            return self._future
