"""A `torch.distributed` back end for CPU tensors: `dist.init_process_group("rankwise")`.

That needs no import. This package is for its options, its errors and its stats.
"""

import json
from typing import Any

import torch
from torch.torch_version import TorchVersion

# Older ones can neither find a back end by its entry point nor call one that is written in Python.
_OLDEST_TORCH = "2.16"
if TorchVersion(".".join(torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
    raise ImportError(
        f"rankwise needs PyTorch {_OLDEST_TORCH} or later, and this is {torch.__version__}"
    )

import torch.distributed as dist  # noqa: E402

from ._backend import backend_of  # noqa: E402
from ._creation import Options, register  # noqa: E402
from .errors import Error, MismatchError, RankLostError, TimedOutError  # noqa: E402

__all__ = [
    "Error",
    "MismatchError",
    "Options",
    "RankLostError",
    "TimedOutError",
    "prometheus",
    "recent_calls",
    "register",
    "stats",
]


def stats(group: dist.ProcessGroup | None = None, *, all_ranks: bool = False) -> dict[str, Any]:
    """What this rank, or every rank, has done in all the groups that share a session with `group`.

    It is no collective: the other ranks answer even while they are stuck.
    """
    found: dict[str, Any] = json.loads(backend_of(group).native.stats(all_ranks, False))
    return found


def prometheus(group: dist.ProcessGroup | None = None, *, all_ranks: bool = False) -> str:
    """The same as `stats`, as the text that Prometheus scrapes."""
    return backend_of(group).native.stats(all_ranks, True)


def recent_calls(
    group: dist.ProcessGroup | None = None, *, all_ranks: bool = False
) -> list[dict[str, Any]]:
    """The last calls that have ended, and those that run or are queued, each with its `text`."""
    calls = json.loads(backend_of(group).native.recent_calls(all_ranks))
    return [record | {"text": text} for record, text in calls]
