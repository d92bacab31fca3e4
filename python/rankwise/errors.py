"""What a failed call raises."""

import json
from typing import Any

import torch.distributed as dist


class Error(dist.DistBackendError):
    """The base class of the back end's errors. After a call fails, its group refuses all others."""

    #: The fields of the Rust error. `rank`, `ranks` and `waiting_for` are global ranks.
    details: dict[str, Any] = {}

    def use_global_ranks(self, global_ranks: list[int]) -> None:
        """For a subgroup with a session of its own, which numbers its ranks from 0."""
        if global_ranks == list(range(len(global_ranks))):
            return
        self.args = (f"{self} (ranks in the group, whose global ranks are {global_ranks})",)
        for key in self.details.keys() & {"rank", "ranks", "waiting_for"}:
            own = self.details[key]
            is_one = isinstance(own, int)
            self.details[key] = global_ranks[own] if is_one else [global_ranks[it] for it in own]


class MismatchError(Error):
    """Two ranks made calls that differ in kind, type, operator, root or length."""


class RankLostError(Error):
    """A rank has died, fallen silent, left, or aborted the group."""


class TimedOutError(Error):
    """Some ranks were late for a call."""


_CLASSES = {"Mismatch": MismatchError, "RankLost": RankLostError, "Timeout": TimedOutError}


def of_native(message: str, variant: str) -> Error:
    """The exception for a Rust error, which is given as JSON."""
    parsed = json.loads(variant)
    name, details = next(iter(parsed.items())) if isinstance(parsed, dict) else (parsed, {})
    error = _CLASSES.get(name, Error)(message)
    error.details = details
    return error
