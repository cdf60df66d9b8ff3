"""Each collective gives the right values, in every form that torch has for it."""

import math
import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, same
from torch.distributed import ReduceOp

LARGE = 300_001  # several chunks, and no multiple of anything
both_ways = pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])


def finish(work: Any) -> None:
    if work is not None:
        work.wait()


@both_ways
def test_all_reduce_and_broadcast_at_any_size(me: Rank, async_op: bool) -> None:
    for count in (0, 1, 1001, LARGE):
        summed, copied = me.mine(count), me.mine(count)
        finish(dist.all_reduce(summed, async_op=async_op))
        finish(dist.broadcast(copied, me.size - 1, async_op=async_op))
        same(summed, me.all(count).sum(0))
        same(copied, me.of(me.size - 1, count))
    scalar = me.mine()
    finish(dist.all_reduce(scalar, async_op=async_op))
    same(scalar, me.all().sum())


@pytest.mark.jobs("cpu2", "cpu3")
def test_shared_tensors_are_taken_like_any_others(me: Rank) -> None:
    whole = wigwag.shared_zeros((me.size, LARGE), torch.float32)
    dist.all_gather_into_tensor(whole, whole[me.rank].copy_(me.mine(LARGE))[None])
    same(whole, me.all(LARGE))
    dist.all_reduce(whole.mul_(me.rank))
    same(whole, me.all(LARGE) * sum(me.ranks))


@both_ways
def test_rooted_collectives_change_only_what_they_should(me: Rank, async_op: bool) -> None:
    for root in me.ranks:
        is_root = me.rank == root
        data = me.mine(5, 7)
        finish(dist.reduce(data, root, async_op=async_op))
        same(data, me.all(5, 7).sum(0) if is_root else me.mine(5, 7))

        parts = [me.blank(9) for _ in me.ranks] if is_root else None
        finish(dist.gather(me.mine(9), parts, root, async_op=async_op))
        if parts:
            same(torch.stack(parts), me.all(9))
        part = me.blank(9)
        finish(dist.scatter(part, parts, root, async_op=async_op))
        same(part, me.mine(9))


@both_ways
@pytest.mark.parametrize("growth", [0, 1000], ids=["even", "uneven"])
def test_lists_of_tensors(me: Rank, async_op: bool, growth: int) -> None:
    counts = [growth * rank if growth else 6 for rank in me.ranks]  # uneven ones start at 0
    mine = counts[me.rank]

    gathered = [me.blank(count) for count in counts]
    finish(dist.all_gather(gathered, me.mine(mine), async_op=async_op))
    same(gathered, [me.of(rank, counts[rank]) for rank in me.ranks])

    part = me.blank(mine)
    inputs = [me.mine(counts[rank], salt=rank) for rank in me.ranks]
    finish(dist.reduce_scatter(part, inputs, async_op=async_op))
    same(part, me.all(mine, salt=me.rank).sum(0))

    received = [me.blank(mine) for _ in me.ranks]
    finish(dist.all_to_all(received, inputs, async_op=async_op))
    same(torch.stack(received), me.all(mine, salt=me.rank))


@both_ways
def test_flat_forms_go_by_element_count(me: Rank, async_op: bool) -> None:
    for shape in [(me.size, 2, 5), (2 * me.size, 5), (1, 10 * me.size)]:
        gathered = me.blank(*shape)
        finish(dist.all_gather_into_tensor(gathered, me.mine(2, 5), async_op=async_op))
        same(gathered.flatten(), me.all(10).flatten())
        part = me.blank(2, 5)
        finish(dist.reduce_scatter_tensor(part, me.mine(*shape), async_op=async_op))
        same(part, me.all(me.size, 2, 5).sum(0)[me.rank])


def test_flat_forms_work_in_place(me: Rank) -> None:
    whole = me.mine(me.size, LARGE)
    dist.reduce_scatter_tensor(whole[me.rank], whole)
    dist.all_gather_into_tensor(whole, whole[me.rank])
    same(whole, me.all(me.size, LARGE).sum(0))


@both_ways
def test_all_to_all_single_splits_rows(me: Rank, async_op: bool) -> None:
    received = me.blank(2 * me.size, 3)
    finish(dist.all_to_all_single(received, me.mine(2 * me.size, 3), async_op=async_op))
    same(received, me.all(me.size, 2, 3)[:, me.rank].flatten(0, 1))

    # Rank 0's splits are all equal, and the others' are not.
    def block(source: int, destination: int) -> torch.Tensor:
        return me.of(source, 2 if 0 in (source, destination) else source - 1, 3, salt=destination)

    sent, due = ([block(me.rank, r) for r in me.ranks], [block(r, me.rank) for r in me.ranks])
    received = -torch.ones_like(torch.cat(due))
    splits = [[len(rows) for rows in blocks] for blocks in (due, sent)]
    finish(dist.all_to_all_single(received, torch.cat(sent), *splits, async_op=async_op))
    same(received, torch.cat(due))


def test_only_some_ranks_need_spell_out_even_splits(me: Rank) -> None:
    received, splits = me.blank(me.size * 2), [2] * me.size if me.rank == 1 else None
    dist.all_to_all_single(received, me.mine(me.size * 2), splits, splits)
    same(received, me.all(me.size, 2)[:, me.rank].flatten())


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no flat gather")
def test_flat_gather(me: Rank) -> None:
    gathered = me.blank(me.size, 4) if me.rank == 1 else None
    dist.gather_single(me.mine(4), gathered, dst=1)
    if gathered is not None:
        same(gathered, me.all(4))


@pytest.mark.parametrize("name_device", [False, True])
def test_coalescing_blocks(me: Rank, name_device: bool) -> None:
    counts = [3, LARGE, 0, 17]
    summed = [me.mine(count) for count in counts]
    gathered = [me.blank(me.size, count) for count in counts]
    parts = [me.blank(count) for count in counts]
    steps: list[Callable[[int], object]] = [
        lambda i: dist.all_reduce(summed[i]),
        lambda i: dist.all_gather_into_tensor(gathered[i], me.mine(counts[i])),
        lambda i: dist.reduce_scatter_tensor(parts[i], me.mine(me.size, counts[i])),
    ]
    for step in steps:
        device = me.device if name_device else None
        with dist._coalescing_manager(device=device, async_ops=True) as block:
            for index in range(len(counts)):
                step(index)
        block.wait()
    same(summed, [me.all(count).sum(0) for count in counts])
    same(gathered, [me.all(count) for count in counts])
    same(parts, [me.all(me.size, count).sum(0)[me.rank] for count in counts])


def test_a_coalesced_all_reduce_may_mix_dtypes(me: Rank) -> None:
    dtypes = [torch.float32, torch.int64, torch.float32, torch.float64]
    tensors = [me.mine(5, salt=index).to(dtype) for index, dtype in enumerate(dtypes)]
    with dist._coalescing_manager():
        for tensor in [*tensors, tensors[1]]:
            dist.all_reduce(tensor)
    same(tensors, [me.all(5, salt=index).sum(0).to(dtype) for index, dtype in enumerate(dtypes)])


def test_all_gather_coalesced(me: Rank) -> None:
    outputs = [[me.blank(2, 3), me.blank(5)] for _ in me.ranks]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        dist.all_gather_coalesced(outputs, [me.mine(2, 3), me.mine(5)])
    same(outputs, [[me.of(rank, 2, 3), me.of(rank, 5)] for rank in me.ranks])


def test_every_operation(me: Rank) -> None:
    for op, combine in [
        (ReduceOp.PRODUCT, torch.mul),
        (ReduceOp.MIN, torch.minimum),
        (ReduceOp.MAX, torch.maximum),
        (ReduceOp.BAND, torch.bitwise_and),
        (ReduceOp.BOR, torch.bitwise_or),
        (ReduceOp.BXOR, torch.bitwise_xor),
    ]:
        data = me.mine(200).int()
        dist.all_reduce(data, op)
        same(data, reduce(combine, me.all(200).int()))

    data = me.mine(200)
    dist.all_reduce(data, ReduceOp.AVG)
    same(data, me.all(200).mean(0), 1e-6)
    for factor in (0.25, torch.tensor([0.25], device=me.device)):
        data = me.mine(200)
        dist.all_reduce(data, dist._make_nccl_premul_sum(factor))
        same(data, me.all(200).sum(0) / 4)


def test_min_and_max_keep_a_nan_from_any_rank(me: Rank) -> None:
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        data = me.mine(50, me.size + 1)
        data[:, me.rank] = math.nan
        dist.all_reduce(data, op)
        assert data[:, :-1].isnan().all() and not data[:, -1].isnan().any()


def test_sums_of_every_dtype(me: Rank) -> None:
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float8_e4m3fn float8_e5m2"
    for name in [*names.split(), "float16", "bfloat16", "float64", "complex64", "complex128"]:
        dtype = getattr(torch, name)
        data = (me.mine(99) % 3).to(dtype)
        dist.all_reduce(data)
        same(data.view(torch.uint8), (me.all(99) % 3).sum(0).to(dtype).view(torch.uint8))


def test_narrow_sums_are_rounded_once(me: Rank) -> None:
    parts = (me.all(LARGE) * 1.37 + 1).bfloat16()
    data = parts[me.rank].clone()
    dist.all_reduce(data)
    same(data, parts.float().sum(0).bfloat16())


def test_dtypes_without_arithmetic_move_but_do_not_reduce(me: Rank) -> None:
    for dtype in (torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.bits16):
        gathered = me.blank(me.size, 8).byte()
        dist.all_gather_into_tensor(gathered.view(dtype), me.mine(8).byte().view(dtype))
        same(gathered, me.all(8).byte())
        with pytest.raises(wigwag.ArgumentError, match="cannot reduce"):
            dist.all_reduce(gathered.view(dtype))


def test_python_objects(me: Rank) -> None:
    objects = [{"rank": rank, "text": "z" * 5000 * rank} for rank in me.ranks]
    gathered: list[Any] = [None] * me.size
    dist.all_gather_object(gathered, objects[me.rank])
    assert gathered == objects
    box: list[Any] = [None]
    dist.scatter_object_list(box, objects if me.rank == 1 else None, src=1)
    assert box == [objects[me.rank]]
    dist.broadcast_object_list(box, src=1)
    assert box == [objects[1]]


def test_bad_arguments_are_refused_and_leave_the_group_usable(me: Rank) -> None:
    size = me.size
    calls: dict[str, Callable[[], object]] = {
        "allgather": lambda: dist.all_gather_into_tensor(me.blank(4 * size + 1), me.mine(4)),
        "each of the": lambda: dist.all_gather([me.blank(4)] * (size + 1), me.mine(4)),
        "but the output is": lambda: dist.reduce_scatter_tensor(me.blank(1).int(), me.mine(size)),
        "root is 7": lambda: me.group.broadcast(me.mine(4), 7),
        "destination is 7": lambda: me.group.send([me.mine(4)], 7, 0),
        "do not divide": lambda: dist.all_to_all_single(me.blank(size + 1), me.mine(size + 1)),
        "add up to": lambda: dist.all_to_all_single(
            me.blank(9), me.mine(9), [1] * size, [1] * size
        ),
        "float32": lambda: dist.all_reduce(me.mine(4), ReduceOp.BXOR),
        "SUM or AVG": lambda: dist.all_reduce(me.mine(4).to_sparse(), ReduceOp.MAX),
    }
    for message, call in calls.items():
        with pytest.raises(wigwag.ArgumentError, match=message):
            call()
    data = me.mine(4)
    dist.all_reduce(data)
    same(data, me.all(4).sum(0))
