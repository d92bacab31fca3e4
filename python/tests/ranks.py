"""Runs a function as each rank of a job, in forked processes."""

import multiprocessing
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch._dynamo  # DDP and the profiler need it, and each rank would take seconds to import it.
import torch.distributed as dist

DEADLINE = 100


def on_ranks(
    size: int, body: Callable[[int], object], backend: str | None = "rankwise", **init: object
) -> list[object]:
    """Gives each rank's result, or `None` if it has died. A rank's exception fails the test."""

    def run(rank: int, pipe: Connection, store: str) -> None:
        try:
            torch.set_num_threads(1)
            if backend:
                place = {"init_method": f"file://{store}", "timeout": timedelta(seconds=60)}
                dist.init_process_group(backend, rank=rank, world_size=size, **place | init)
            pipe.send((True, body(rank)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        # The others may still need this rank.
        time.sleep(DEADLINE)

    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe(duplex=False)
                processes.append(context.Process(target=run, args=(rank, theirs, f"{folder}/s")))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            results = dict[Connection, object]()
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, DEADLINE)
                assert ready, f"the ranks {[pipes.index(it) for it in waiting]} hang"
                try:
                    is_ok, results[ready[0]] = ready[0].recv()
                except EOFError:
                    is_ok, results[ready[0]] = True, None
                assert is_ok, f"rank {pipes.index(ready[0])}: {results[ready[0]]}"
            return [results[pipe] for pipe in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()
