"""Every call, type and operator, against what one process computes from all ranks' inputs."""

import functools
import warnings
from collections.abc import Callable, Iterator

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import Tensor
from torch.distributed import ReduceOp

SIZE = 3
TYPES = [
    getattr(torch, name)
    for name in """float32 float64 float16 bfloat16 uint8 int8 int16 int32 int64 uint16 uint32
    uint64
    bool complex64 complex128 float8_e4m3fn float8_e5m2""".split()
]
# Empty, small enough to be fused, and too large for that.
ROWS = [0, 5, 20_000]

Make = Callable[..., Tensor]


def strided(tensor: Tensor) -> Tensor:
    """The same values, as two columns of a wider matrix."""
    wide = torch.zeros(len(tensor), 4).to(tensor.dtype)
    return wide[:, ::2].copy_(tensor)


def same(one: Tensor, other: Tensor) -> bool:
    exact = torch.complex128 if one.is_complex() else torch.float64
    return one.dtype == other.dtype and torch.equal(one.to(exact), other.to(exact))


def cases() -> Iterator[tuple[Make, int, bool]]:
    """What makes a tensor from a seed, its usual rows, and whether calls are async."""
    for number, dtype in enumerate(TYPES):
        for rows in ROWS if number < 2 or dtype in (torch.bool, torch.complex64) else [5]:
            for layout, is_async in [(Tensor.clone, False), (strided, True), (strided, False)]:

                def make(seed: int, count: int = rows, dtype=dtype, layout=layout) -> Tensor:  # noqa: ANN001
                    generator = torch.Generator().manual_seed(seed)
                    values = torch.randint(0, 4, (2, count, 2), generator=generator).double()
                    return layout(
                        (torch.complex(*values) if dtype.is_complex else values[0]).to(dtype)
                    )

                yield make, rows, is_async


def call(
    function: Callable[..., dist.Work], is_async: bool, *arguments: object, **named: object
) -> None:
    work = function(*arguments, async_op=is_async, **named)
    if is_async:
        work.wait()


def move(rank: int) -> None:
    ranks = range(SIZE)
    for make, rows, is_async in cases():
        run = lambda function, *a, **k: call(function, is_async, *a, **k)  # noqa: B023, E731
        own, room = make(rank), make(99)
        run(dist.broadcast, shared := make(rank), src=1)
        assert same(shared, make(1))

        run(
            dist.all_gather, parts := [make(99, rows + it) for it in ranks], make(rank, rows + rank)
        )
        assert all(same(parts[it], make(it, rows + it)) for it in ranks)
        everyone = torch.cat([make(it) for it in ranks])
        run(dist.all_gather_single, whole := make(99, SIZE * rows), own)
        assert same(whole, everyone)
        run(dist.gather_single, own, whole := make(99, SIZE * rows), dst=2)
        assert same(whole, everyone if rank == 2 else make(99, SIZE * rows))
        run(dist.gather, own, parts := [make(99) for _ in ranks if rank == 2], dst=2)
        assert all(same(part, make(it)) for it, part in enumerate(parts))
        run(dist.scatter, room, [make(it) for it in ranks if rank == 1], src=1)
        assert same(room, own)

        sent = [make(10 * rank + peer, rows * rank + peer) for peer in ranks]
        due = [make(10 * peer + rank, rows * peer + rank) for peer in ranks]
        run(dist.all_to_all, parts := [make(99, len(it)) for it in due], sent)
        assert all(map(same, parts, due))
        splits = [[len(it) for it in each] for each in (due, sent)]
        run(dist.all_to_all_single, whole := make(99, sum(splits[0])), torch.cat(sent), *splits)
        assert same(whole, torch.cat(due))
        run(dist.all_to_all_single, whole := make(99, SIZE * rows), make(rank, SIZE * rows))
        assert same(whole, torch.cat([make(it, SIZE * rows)[rank * rows :][:rows] for it in ranks]))

        ring = [(dist.isend, own, (rank + 1) % SIZE), (dist.irecv, room, (rank - 1) % SIZE)]
        for work in dist.batch_isend_irecv([dist.P2POp(*it) for it in ring]):
            work.wait()
        assert same(room, make((rank - 1) % SIZE)) and same(own, make(rank))


def test_every_type_travels_in_every_call() -> None:
    on_ranks(SIZE, move)


def reduced(op: ReduceOp, parts: list[Tensor]) -> Tensor | None:
    """`None` if the type has no such operator."""
    dtype = parts[0].dtype
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    exact = torch.int64 if is_whole else torch.complex128 if dtype.is_complex else torch.float64
    stack = torch.stack([part.to(exact) for part in parts])
    results = {"SUM": stack.sum(0), "PREMUL_SUM": 2 * stack.sum(0)}
    if dtype.is_complex:
        results["AVG"] = torch.view_as_complex(torch.view_as_real(stack).sum(0) / len(parts))
    elif dtype != torch.bool:
        results["AVG"] = stack.sum(0) // len(parts) if is_whole else stack.sum(0) / len(parts)
    if not dtype.is_complex:
        results |= {"PRODUCT": stack.prod(0), "MIN": stack.amin(0), "MAX": stack.amax(0)}
    for name in ["and", "or", "xor"] if is_whole else []:
        results[f"B{name.upper()}"] = functools.reduce(getattr(torch, f"bitwise_{name}"), stack)
    result = results.get(op.op.name)
    return None if result is None else result.to(dtype)


def reduce(rank: int) -> None:
    names, ranks = "SUM AVG PRODUCT MIN MAX BAND BOR BXOR".split(), range(SIZE)
    ops = [ReduceOp(getattr(ReduceOp, it)) for it in names] + [ReduceOp.PREMUL_SUM(2.0)]
    for make, rows, is_async in cases():
        for op in ops if rows < 100 else [ops[0], ops[-1]]:
            run = lambda function, *a, **k: call(function, is_async, *a, op=op, **k)  # noqa: B023, E731
            expected = reduced(op, [make(it) for it in ranks])
            if expected is None:
                with pytest.raises((ValueError, dist.DistError), match=r"(?i)support|use|average"):
                    run(dist.reduce_scatter_single, make(0), make(0, SIZE * rows))
                continue
            run(dist.all_reduce, own := make(rank))
            assert same(own, expected), (op.op, own.dtype)
            run(dist.reduce, own := make(rank), dst=1)
            assert same(own, expected if rank == 1 else make(rank))
            parts = [make(10 * rank + it, rows + it) for it in ranks]
            run(dist.reduce_scatter, own := make(99, rows + rank), parts)
            assert same(own, reduced(op, [make(10 * it + rank, rows + rank) for it in ranks]))
            assert all(same(parts[it], make(10 * rank + it, rows + it)) for it in ranks)
            run(dist.reduce_scatter_single, own := make(99), make(rank, SIZE * rows))
            whole = reduced(op, [make(it, SIZE * rows) for it in ranks])
            assert same(own, whole[rank * rows :][:rows])


def test_every_operator_reduces_every_type_that_has_it() -> None:
    on_ranks(SIZE, reduce)


def test_coalesced_calls_give_what_single_ones_do() -> None:
    def body(rank: int) -> None:
        warnings.simplefilter("ignore", FutureWarning)
        for rows in ROWS[1:]:
            full = lambda value, times=1: torch.full((times * rows, 4), float(value))  # noqa: B023, E731
            tensors = [full(rank), full(2 * rank).t(), torch.tensor(float(rank))]
            dist.all_reduce_coalesced(tensors, async_op=True).wait()
            assert [it.unique().item() for it in tensors] == [1, 2, 1]
            outputs = [[full(9), full(9, 2)] for _ in range(2)]
            dist.all_gather_coalesced(outputs, [full(rank), full(-rank, 2)])
            assert [[it.unique().item() for it in each] for each in outputs] == [[0, 0], [1, -1]]
            wholes, parts = [full(9, 2), full(9, 2)], [full(9), full(9)]
            with dist._coalescing_manager():
                for number, whole in enumerate(wholes):
                    dist.all_gather_single(whole, full(rank + number))
            with dist._coalescing_manager():
                for part, whole in zip(parts, wholes, strict=True):
                    dist.reduce_scatter_single(part, whole)
            assert [it.unique().item() for it in parts] == [2 * rank, 2 * rank + 2]

    on_ranks(2, body)


def test_a_column_changes_and_nothing_else() -> None:
    def body(rank: int) -> list[list[float]]:
        matrix = torch.arange(6.0).view(2, 3) + 10 * rank
        dist.all_reduce(matrix[:, 1])
        dist.broadcast(matrix[:, 2], src=0)
        return matrix.tolist()

    assert on_ranks(2, body) == [[[0, 12, 2], [3, 18, 5]], [[10, 12, 2], [13, 18, 5]]]


def test_an_input_may_be_a_view_of_the_output_and_the_reverse() -> None:
    def body(rank: int) -> None:
        for rows in (3, 100_000):
            whole = torch.full((2, rows), float(rank + 1))
            dist.all_gather_single(whole, whole[rank])
            dist.reduce_scatter_single(whole[rank], whole)
            assert whole[rank].unique() == 2 * rank + 2
            parts = list(torch.tensor([[0.0], [1.0]]).repeat(1, rows) + 10 * rank)
            dist.all_to_all(parts, parts)
            assert [it.unique().item() for it in parts] == [rank, 10 + rank]

    on_ranks(2, body)


def test_a_large_reduce_scatter_may_have_its_output_among_its_inputs() -> None:
    def body(rank: int) -> None:
        for choose in (lambda a, b: [a, a], lambda a, b: [a, b], lambda a, b: [b, a]):
            own, other = torch.full((2, 100_000), rank + 1.0)
            dist.reduce_scatter(own, choose(own, other))
            assert own.eq(3).all()

    on_ranks(2, body)


def test_autocast_changes_nothing() -> None:
    def body(rank: int) -> float:
        own = torch.zeros(1, dtype=torch.float16)
        with torch.autocast("cpu", torch.bfloat16):
            dist.scatter(own, [own + 1, own + 2] if rank == 0 else None)
        return own.item()

    assert on_ranks(2, body) == [1, 2]


def test_parameters_and_inference_tensors_are_reduced_like_any_other() -> None:
    def body(rank: int) -> None:
        weight = torch.nn.Parameter(torch.ones(2, 3))
        dist.all_reduce(weight.t(), async_op=True).wait()
        with torch.inference_mode():
            column = torch.ones(2, 2)[:, 0]
            dist.all_reduce(column, async_op=True).get_future().wait()
        assert weight.unique() == column.unique() == 2

    on_ranks(2, body)


def test_sparse_tensors_are_summed() -> None:
    def dense(rank: int) -> Tensor:
        return torch.zeros(5, 2).index_fill(0, torch.arange(2 * rank), rank + 0.5)

    def body(rank: int) -> None:
        tensor = dense(rank).to_sparse(1)
        [result] = dist.all_reduce(tensor, async_op=True).get_future().wait()
        total = sum(map(dense, range(SIZE)))
        assert torch.equal(tensor.to_dense(), total) and torch.equal(result.to_dense(), total)

    on_ranks(SIZE, body)


def test_receives_match_by_peer_and_tag_or_from_any_rank_and_complete_with_no_wait() -> None:
    def body(rank: int) -> None:
        if rank > 0:
            works = [dist.isend(torch.tensor([rank, it]), 0, tag=it % 2) for it in range(4)]
            assert all(work.wait() for work in works)
            return dist.barrier()
        tensors = torch.zeros(4, 2, dtype=torch.int64)
        works = [dist.irecv(it, 1 + place // 2, tag=1) for place, it in enumerate(tensors)]
        got = [
            (dist.recv(room := torch.zeros(2, dtype=torch.int64)), *room.tolist()) for _ in works
        ]
        assert sorted(got, key=lambda it: it[0]) == [(1, 1, 0), (1, 1, 2), (2, 2, 0), (2, 2, 2)]
        while not all(work.is_completed() for work in works):
            pass
        assert tensors.tolist() == [[1, 1], [1, 3], [2, 1], [2, 3]]
        dist.barrier()

    on_ranks(SIZE, body)


def test_groups_are_made_split_and_destroyed_and_objects_travel() -> None:
    def total(rank: int, group: dist.ProcessGroup) -> int:
        dist.all_reduce(tensor := torch.tensor(10**rank), group=group)
        return int(tensor)

    def body(rank: int) -> list[object]:
        ends = dist.new_group([0, 3])
        half = dist.split_group(split_ranks=[[1, 0], [2, 3]])
        alone = dist.split_group(split_ranks=[[2]])
        sums = [total(rank, it) for it in (ends, half, alone) if isinstance(it, dist.ProcessGroup)]
        dist.destroy_process_group(half)
        dist.all_gather_object(names := [None] * 4, f"rank {rank}")
        dist.monitored_barrier()
        return [*sums, names[3]]

    sums = [[1001, 11], [11], [1100, 100], [1001, 1100]]
    assert on_ranks(4, body) == [[*it, "rank 3"] for it in sums]


def test_a_callback_may_wait_for_further_collectives() -> None:
    def body(rank: int) -> float:
        def again(future: torch.Future) -> Tensor:
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        futures = [dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)]
        return futures[0].wait().item()

    assert on_ranks(2, body) == [4, 4]
