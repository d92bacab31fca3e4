"""A wrong call, a late rank and a lost one end in an error that names the rank and the cause."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import rankwise
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch.nn.parallel import DistributedDataParallel


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def test_calls_that_differ_are_named_with_both_values() -> None:
    def body(rank: int) -> None:
        fp8 = [torch.float8_e4m3fn, torch.float8_e5m2][rank]
        for said, call in {
            "length.*rank 0 has 3, rank 1 has 4": lambda **it: dist.all_reduce(
                torch.ones(3 + rank), **it
            ),
            "root": lambda **it: dist.broadcast(torch.ones(1), src=rank, **it),
            "e4m3fn.*e5m2": lambda **it: dist.all_gather_single(
                torch.ones(2).to(fp8), torch.ones(1).to(fp8), **it
            ),
        }.items():
            for is_async in (False, True):
                with pytest.raises(rankwise.MismatchError, match=said) as raised:
                    call(group=dist.new_group(), async_op=is_async).wait()
                assert isinstance(raised.value, dist.DistError)
                assert raised.value.details["ranks"] == [0, 1]
        dist.barrier()

    on_ranks(2, body)


def test_a_late_rank_is_named_by_its_global_rank() -> None:
    def body(rank: int) -> None:
        brief = timedelta(seconds=0.3)
        groups = [dist.new_group([0, 2], timeout=brief), dist.new_group(), dist.new_group()]
        if rank == 0:
            with pytest.raises(rankwise.TimedOutError, match="waiting for rank 2"):
                dist.all_reduce(torch.ones(1), group=groups[0])
            with pytest.raises(rankwise.TimedOutError, match="monitored_barrier.*ranks 1, 2"):
                dist.monitored_barrier(groups[1], brief)
            work = dist.barrier(groups[2], async_op=True)
            with pytest.raises(rankwise.TimedOutError, match="barrier.*waiting for ranks? 1"):
                work.wait(brief)
            assert not work.is_completed()
        dist.barrier()
        (work if rank == 0 else dist.barrier(groups[2], async_op=True)).wait()

    on_ranks(3, body)


def test_a_subgroup_with_its_own_session_gives_global_ranks() -> None:
    def body(rank: int) -> None:
        options, brief = rankwise.Options(), timedelta(seconds=3)
        group = dist.new_group([1, 2], pg_options=options, timeout=brief)
        if rank == 1:
            with pytest.raises(
                rankwise.TimedOutError, match=r"global ranks are \[1, 2\]"
            ) as raised:
                dist.all_reduce(torch.ones(1), group=group)
            assert raised.value.details["waiting_for"] == [2]

    on_ranks(3, body)


def test_the_time_out_of_a_receive_counts_from_its_wait() -> None:
    def body(rank: int) -> None:
        group = dist.new_group(timeout=timedelta(seconds=1))
        work = dist.irecv(torch.zeros(1), 1, group) if rank == 0 else None
        time.sleep(1.2)
        dist.barrier()
        dist.barrier(group)
        if work:
            with pytest.raises(rankwise.TimedOutError, match="recv.*waiting for rank 1"):
                work.wait()

    on_ranks(2, body)


def test_a_wait_keeps_its_time_out_behind_a_callback() -> None:
    def body(rank: int) -> None:
        has_returned = threading.Event()
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        first = dist.barrier(async_op=True).get_future()
        if rank == 0:
            blocked = first.then(lambda _: has_returned.wait(30))
            dist.send(torch.ones(1), 1)
        second = dist.barrier(async_op=True)
        second.get_future()
        while not second.is_completed():
            time.sleep(0.01)
        second.wait(timedelta(seconds=0.1))
        has_returned.set()
        assert rank == 1 or blocked.wait()

    on_ranks(2, body)


@pytest.mark.parametrize("fault", ["loss", "mismatch"])
def test_an_error_keeps_its_class_out_of_the_backward_pass_of_ddp(fault: str) -> None:
    def body(rank: int) -> str | None:
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        with pytest.raises(dist.DistError) as raised:
            loss.backward() if rank == 0 else die() if fault == "loss" else dist.barrier()
        return f"{type(raised.value).__name__}: {raised.value}"

    said = on_ranks(2, body)[0]
    assert said.startswith("RankLostError: rank 1" if fault == "loss" else "MismatchError")


def test_the_survivors_of_a_loss_shrink_and_go_on() -> None:
    def body(rank: int) -> float:
        dist.barrier()
        if rank == 0:
            # The others' barrier may not have ended yet.
            time.sleep(0.2)
            die()
        with pytest.raises(rankwise.RankLostError, match="rank 0"):
            dist.all_reduce(torch.ones(1))
        dist.shrink_group([0], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        dist.all_reduce(tensor := torch.tensor(float(rank)))
        dist.all_reduce(tensor, group=dist.new_group())
        return tensor.item()

    assert on_ranks(3, body) == [None, 6, 6]


def test_an_abort_reaches_the_other_ranks() -> None:
    def body(rank: int) -> None:
        if rank == 1:
            return dist.distributed_c10d._abort_process_group()
        with pytest.raises(rankwise.RankLostError, match="rank 1.*aborted"):
            dist.recv(torch.ones(1), 1)

    on_ranks(2, body)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_wait_lets_other_threads_run_and_answers_ctrl_c(is_async: bool) -> None:
    def body(rank: int) -> None:
        group = dist.new_group()
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                dist.all_reduce(torch.ones(1), group=group, async_op=is_async).wait()
        dist.barrier()
        if rank == 1 and not is_async:
            with pytest.raises(rankwise.RankLostError, match="rank 0.*signal"):
                dist.barrier(group)

    on_ranks(2, body, timeout=timedelta(hours=1))


def test_bad_arguments_are_refused_and_leave_the_group_alone() -> None:
    def body(rank: int) -> None:
        backend, ones = dist.group.WORLD._get_backend(torch.device("cuda")), torch.ones(2)
        freed = torch.ones(4)
        tail, short = freed[2:], torch.ones(8)
        freed.untyped_storage().resize_(0)
        short.untyped_storage().resize_(16)
        for said, call in {
            "cpu:rankwise,cuda:nccl": lambda: backend.allreduce(
                [ones.to("meta")], dist.AllreduceOptions()
            ),
            "BAND": lambda: dist.all_reduce(ones, dist.ReduceOp.BAND),
            "dense": lambda: backend.broadcast([ones.to_sparse()], dist.BroadcastOptions()),
            "2 ranks": lambda: dist.all_gather([ones], ones),
            "do not split": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
            "too small": lambda: dist.broadcast(freed, 0),
            "resized": lambda: dist.all_reduce(tail),
            "has been resized": lambda: dist.all_reduce(short),
        }.items():
            with pytest.raises(ValueError, match=said):
                call()
        dist.barrier()

    on_ranks(2, body)


def test_stats_and_recent_calls_show_what_the_ranks_have_done() -> None:
    def body(rank: int) -> None:
        dist.all_reduce(torch.ones(100), group=dist.new_group(group_desc="gradients"))
        dist.barrier()
        ranks = rankwise.stats(all_ranks=True)["ranks"]
        assert [it["groups"]["gradients"]["all-reduce"]["bytes"] for it in ranks.values()] == [
            400
        ] * 2
        assert 'rankwise_calls_total{rank="' in rankwise.prometheus()
        assert f"rank {rank}: all-reduce #0 of 400 bytes" in rankwise.recent_calls()[0]["text"]
        with torch.profiler.profile() as profile:
            dist.all_reduce(torch.ones(1))
        assert [it.name for it in profile.events()].count("rankwise:all_reduce") == 1

    on_ranks(2, body)
