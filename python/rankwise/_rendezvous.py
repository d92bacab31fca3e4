"""How the ranks find each other through PyTorch's store, with no interface or host name given."""

import json
import os
import secrets
import socket
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from ipaddress import ip_interface
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from . import _native
from .errors import Error, TimedOutError


@dataclass
class Host:
    """What a rank tells rank 0 of where it is."""

    #: Equal for ranks that have the same loopback interface.
    network: str
    #: As in `10.0.0.7/24`.
    addresses: list[str]
    #: Where it has found the store, if that is over TCP.
    store: list[str]


def _this_host(store: Store) -> Host:
    network, found = socket.gethostname(), []
    with suppress(OSError):
        network = Path("/proc/sys/kernel/random/boot_id").read_text()
        network += os.readlink("/proc/self/ns/net")
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        with suppress(OSError):
            found = [str(it[4][0]) for it in socket.getaddrinfo(store.host, None)]
    return Host(network, _native.addresses(), found)


def choose_address(own: Host, everyone: Sequence[Host]) -> str:
    """The address of `own` that the other hosts are likeliest to reach."""
    others = list({it.network: it for it in everyone if it.network != own.network}.values())
    if not others:
        return "127.0.0.1"
    theirs = [[ip_interface(it) for it in host.addresses] for host in others]
    # Container bridges have the same address on every host.
    shared = {it.ip for addresses in theirs for it in addresses}
    stores = [ip_interface(it).ip for host in others for it in host.store if "%" not in it]

    def merit(text: str) -> tuple[bool, ...]:
        address = ip_interface(text)
        is_near = all(any(it.ip in address.network for it in host) for host in theirs)
        is_near_store = any(it in address.network for it in stores)
        return (
            address.ip not in shared,
            address.ip in stores,
            is_near_store,
            is_near,
            ":" not in text,
        )

    if not own.addresses:
        raise Error("rank 0 has no address but loopback, and other ranks are on other hosts")
    return str(ip_interface(max(own.addresses, key=merit)).ip)


@contextmanager
def _reserved(address: str) -> Iterator[str]:
    """Gives `address` a free port unless it has one, and keeps others from taking it."""
    with suppress(ValueError):
        address = f"[{ip_interface(address).ip}]" if ip_interface(address).version == 6 else address
    parts = urlsplit("//" + address.removeprefix("tcp://"))
    if parts.port:
        yield address
        return
    host = parts.hostname or ""
    family, _, _, _, place = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    with socket.socket(family) as holder:
        # The session can then bind the port too, since this socket does not listen.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(place)
        yield f"{f'[{host}]' if ':' in host else host}:{holder.getsockname()[1]}"


class Rendezvous:
    """A store may hold what an earlier start has left, so each side wants its own nonce back."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._nonce = secrets.token_hex(8)

    def _set(self, key: str, value: object) -> None:
        self._store.set(f"rankwise/{key}", json.dumps(value))

    def _get(self, key: str) -> Any:  # noqa: ANN401
        name = f"rankwise/{key}"
        return json.loads(self._store.get(name)) if self._store.check([name]) else None

    def _tries(self, late: Collection[int]) -> Iterator[None]:
        """Polls, since the store's own wait would neither hear Ctrl-C nor name the `late` ranks."""
        deadline, pause = time.monotonic() + self._timeout.total_seconds(), 0.001
        yield
        while time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 0.25)
            yield
        raise TimedOutError(f"the ranks {list(late)} did not join within {self._timeout}")

    def _ask(self, own: Host) -> list[str]:
        answered = None
        for _ in self._tries([0]):
            if (start := self._get("start")) != answered:
                self._set(f"host/{self._rank}", [answered := start, self._nonce, asdict(own)])
            if (told := self._get(f"settings/{self._rank}")) and told[0] == self._nonce:
                break
        return list(told[1])

    def _collect(self) -> dict[int, tuple[str, Host]]:
        """The nonce and the host of each other rank."""
        self._set("start", self._nonce)
        found, late = {}, list(range(1, self._size))
        for _ in self._tries(late):
            for rank in late:
                if (told := self._get(f"host/{rank}")) and told[0] == self._nonce:
                    found[rank] = told[1], Host(**told[2])
            late[:] = [rank for rank in late if rank not in found]
            if not late:
                break
        return found

    @contextmanager
    def settings(self, address: str | None, has_token: bool) -> Iterator[list[str]]:
        """Those by which the ranks meet. A token of the user's own stays out of the store."""
        own = _this_host(self._store)
        if self._rank > 0:
            yield self._ask(own)
            return
        others = self._collect()
        hosts = [host for _, host in others.values()]
        with _reserved(address or choose_address(own, hosts)) as meeting:
            settings = [f"cluster.address={json.dumps(meeting)}"]
            settings += [] if has_token else [f'cluster.token="{secrets.token_hex(16)}"']
            for rank, (nonce, _) in others.items():
                self._set(f"settings/{rank}", [nonce, settings])
            yield settings
