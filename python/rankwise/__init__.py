"""A `torch.distributed` back end for CPU tensors: `dist.init_process_group("rankwise")`.

Using the back end needs no `import rankwise`. Import it for its options, errors and stats.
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
    """Returns this rank's call counts, bytes and latencies, or every rank's with `all_ranks`.

    They cover all the groups that share connections with `group`. It is not a collective, so it
    works while other ranks are stuck.
    """
    found: dict[str, Any] = json.loads(backend_of(group).native.stats(all_ranks, False))
    return found


def prometheus(group: dist.ProcessGroup | None = None, *, all_ranks: bool = False) -> str:
    """Returns the stats of this rank, or of all ranks, in Prometheus's text format."""
    return backend_of(group).native.stats(all_ranks, True)


def recent_calls(
    group: dist.ProcessGroup | None = None, *, all_ranks: bool = False
) -> list[dict[str, Any]]:
    """Returns the latest finished calls and the open ones, each with a readable `text`."""
    calls = json.loads(backend_of(group).native.recent_calls(all_ranks))
    return [record | {"text": text} for record, text in calls]
