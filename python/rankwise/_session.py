"""The sessions of this process, and their ends."""

import atexit
import os

from . import _native
from ._work import Completer


class Session:
    """One rank's part in a job. It ends with its last process group, or with the interpreter."""

    def __init__(self, world: _native.Group, rank: int, global_ranks: list[int]) -> None:
        #: PyTorch's rank of each of its own, or none if they are the same.
        self.global_ranks = global_ranks
        # It outlives the world, which a shrink replaces.
        self._handle = world.sibling([rank])
        self.completer = Completer(global_ranks)
        #: PyTorch holds only the C++ half of these.
        self.backends: list[object] = []
        _open.add(self)

    def release(self, backend: object) -> None:
        self.backends = [it for it in self.backends if it is not backend]
        if not self.backends:
            self.end()

    def end(self) -> None:
        """Afterwards no thread uses a tensor or takes the GIL."""
        if self in _open:
            _open.remove(self)
            self._handle.shut_down()
            self.completer.stop()


_open: set[Session] = set()
# A forked child has none of their threads, and must not end them.
_inherited: list[Session] = []


class _EndsAll:
    def __del__(self) -> None:
        for session in list(_open):
            session.end()


# The argument is dropped after all exit handlers have run, so earlier ones can still make calls.
atexit.register(id, _EndsAll())


def _forget_all() -> None:
    _inherited.extend(_open)
    _open.clear()


os.register_at_fork(after_in_child=_forget_all)
