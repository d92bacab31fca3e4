"""Registers the back end, and makes its process groups."""

import json
import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from . import _native
from ._backend import Backend, find_backend
from ._process_group import ProcessGroup
from ._rendezvous import Rendezvous
from ._session import Session

_log = logging.getLogger("rankwise")


@dataclass(frozen=True)
class Options:
    """Settings to pass as `pg_options`. A group that is given them opens its own connections."""

    #: Keys as in rankwise's TOML files, such as `{"cluster.heartbeat_timeout": "30s"}`. They
    #: replace those of `RANKWISE_SECTION__KEY` variables.
    settings: Mapping[str, str | int | float | bool] = field(default_factory=dict)


def register(name: str = "rankwise") -> None:
    """Registers the back end under `name`. Pass "gloo" to replace Gloo.

    PyTorch registers the name "rankwise" by itself.
    """
    dist.Backend.register_backend(name, partial(_create, name), extended_api=True, devices=["cpu"])


def _start(group: _DistributedBackendOptions, options: Options) -> _native.Group:
    rank, size = group.group_rank, group.group_size
    seconds = min(max(group.timeout.total_seconds(), 10), 365 * 24 * 3600)
    given = {"cluster.join_timeout": seconds, **options.settings}
    given |= {"cluster.launcher": "none", "cluster.rank": rank, "cluster.world_size": size}
    settings = [f"{key}={json.dumps(value)}" for key, value in given.items()]
    with ExitStack() as stack:

        def meet(address: str | None, has_token: bool) -> list[str]:
            rendezvous = Rendezvous(group.store, rank, size, group.timeout)
            return stack.enter_context(rendezvous.settings(address, has_token)) if size > 1 else []

        world = _native.start(settings, meet)
    for reason in world.fallbacks() if rank == 0 else []:
        _log.warning(reason)
    return world


def _create(
    name: str, group: _DistributedBackendOptions, options: object
) -> Backend | dist.ProcessGroup:
    is_subgroup = bool(group.global_ranks_in_group) and not isinstance(options, Options)
    world = find_backend(dist.group.WORLD) if is_subgroup else None
    if world is None:
        # In a group of several back ends, the options may be another's.
        native = _start(group, options if isinstance(options, Options) else Options())
        session = Session(native, group.group_rank, group.global_ranks_in_group)
    else:
        native, session = world.sibling(group.global_ranks_in_group), world.session
    backend = Backend(name, session, native, group.group_rank, group.timeout)
    if group.group_desc != "undefined":
        native.set_label(group.group_desc)
    # A process group would replace all of the caller's back ends, which only its frame shows.
    is_alone = "," not in str(sys._getframe(1).f_locals.get("backend", ","))
    return ProcessGroup(group.store, backend) if is_alone else backend
