"""Starting with no set-up, forking, and exiting."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import rankwise
import torch
import torch.distributed as dist
from ranks import DEADLINE, on_ranks
from rankwise._rendezvous import Host, choose_address


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def total(group: dist.ProcessGroup | None = None) -> float:
    dist.all_reduce(tensor := torch.ones(1), group=group)
    return tensor.item()


@pytest.mark.parametrize("method", ["env", "tcp", "file", "store"])
def test_every_init_method_works_twice_with_a_host_name_that_does_not_resolve(
    method: str, tmp_path: Path
) -> None:
    ports = [free_port(), free_port()]

    def body(rank: int) -> list[float]:
        socket.gethostname, totals = lambda: "nowhere.invalid", []
        store = dist.FileStore(str(tmp_path / "store"), 2)
        for port in ports:
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            urls = {
                "env": "env://",
                "tcp": f"tcp://127.0.0.1:{port}",
                "file": f"file://{tmp_path}/{port}",
            }
            place = {"store": store} if method == "store" else {"init_method": urls[method]}
            dist.init_process_group("rankwise", rank=rank, world_size=2, **place)
            totals.append(total())
            dist.destroy_process_group()
        return totals

    assert on_ranks(2, body, backend=None) == [[2, 2]] * 2


def test_rank_0_offers_the_address_that_other_hosts_can_reach() -> None:
    bridge, office, fabric = "172.17.0.1/16", "192.168.1.5/24", "10.0.0.5/24"
    own = Host("a", [bridge, office, fabric], ["127.0.1.1"])
    assert choose_address(own, [own, own]) == "127.0.0.1"
    assert choose_address(own, [own, Host("b", [bridge, "10.0.0.6/24"], [])]) == "10.0.0.5"
    both = [bridge, "192.168.1.6/24", "10.0.0.6/24"]
    assert choose_address(own, [own, Host("b", both, ["10.0.0.5"])]) == "10.0.0.5"
    assert choose_address(own, [own, Host("b", both, ["192.168.1.200"])]) == "192.168.1.5"


def test_a_rank_that_never_starts_is_named() -> None:
    def body(rank: int) -> None:
        place = {"store": dist.HashStore(), "rank": 0, "world_size": 3}
        with pytest.raises(rankwise.TimedOutError, match=r"ranks \[1, 2\] did not join"):
            dist.init_process_group("rankwise", timeout=timedelta(seconds=0.2), **place)

    on_ranks(1, body, backend=None)


def test_a_start_that_some_ranks_missed_does_not_spoil_the_next(tmp_path: Path) -> None:
    def body(rank: int) -> float:
        store = dist.FileStore(str(tmp_path / "store"), 3)
        place = {"store": store, "rank": rank, "world_size": 3}
        if rank < 2:
            with pytest.raises(rankwise.TimedOutError):
                dist.init_process_group("rankwise", timeout=timedelta(seconds=0.3), **place)
        store.set(f"ready/{rank}", "")
        store.wait(["ready/0", "ready/1"])
        # As after a restart, when all ranks name their first group alike.
        dist.distributed_c10d._world.group_count = 0
        dist.init_process_group("rankwise", **place)
        return total()

    assert on_ranks(3, body, backend=None) == [3] * 3


def test_settings_come_from_variables_and_options() -> None:
    def body(rank: int) -> None:
        os.environ |= {"RANKWISE_STATS__RECENT_CALLS": "2", "RANKWISE_CLUSTER__TOKEN": "private"}
        for settings, kept in [
            ({"cluster.shared_memory": False}, 2),
            ({"stats.recent_calls": 3}, 3),
        ]:
            group = dist.new_group(pg_options=rankwise.Options(settings))
            assert [total(group) for _ in range(5)] == [2] * 5
            assert len(rankwise.recent_calls(group)) == kept
        with pytest.raises(rankwise.Error, match="cluster.timout.*cluster.timeout"):
            dist.new_group(pg_options=rankwise.Options({"cluster.timout": 1}))

    on_ranks(2, body)


@pytest.mark.parametrize("backend", ["cpu:rankwise,cuda:gloo", "gloo"])
def test_it_works_beside_another_back_end(backend: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def body(rank: int) -> str:
        group = dist.new_group(backend="rankwise") if backend == "gloo" else dist.new_group()
        assert total(group) == total() == 2 and rankwise.recent_calls(group)
        return dist.group.WORLD._get_backend(torch.device("cuda")).name()

    assert on_ranks(2, body, backend) == ["gloo"] * 2


EXITS = """
import atexit, os, sys, torch, torch.distributed as dist
parent = os.getpid()
atexit.register(lambda: os.getpid() == parent and (dist.barrier(), os.write(1, b"met\\n")))
assert "rankwise" not in sys.modules
dist.init_process_group("rankwise", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
total = torch.zeros(1)
for batch in torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork"):
    future = dist.all_reduce(batch, async_op=True).get_future()
    future.then(lambda it: total.add_(it.value()[0])).wait()
if os.fork() == 0:
    try:
        dist.barrier()
    except dist.DistError as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0
dist.irecv(torch.zeros(1))
future = dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future()
future.then(lambda _: os.write(1, b"%.1f\\n" % total))
"""


def test_workers_fork_and_the_interpreter_exits_with_calls_under_way(tmp_path: Path) -> None:
    command = [sys.executable, "-c", EXITS, f"file://{tmp_path}/store"]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        for rank in ranks:
            said, *rest = rank.communicate(timeout=DEADLINE)[0].splitlines()
            assert (rank.returncode, sorted(rest)) == (0, ["12.0", "met"])
            assert "after a fork" in said
    finally:
        for rank in ranks:
            rank.kill()


def test_an_older_pytorch_is_refused() -> None:
    def body(rank: int) -> None:
        torch.__version__ = "2.9.1+cpu"
        del sys.modules["rankwise"]
        with pytest.raises(ImportError, match="needs PyTorch 2.16 or later, and this is 2.9.1"):
            __import__("rankwise")

    on_ranks(1, body, backend=None)
