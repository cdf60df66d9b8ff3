"""What an asynchronous call returns, and what goes on while it runs."""

import threading
import weakref
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, same, wait_until

KINDS = ["all_reduce", "all_gather", "receive", "batch"]


def start(me: Rank, kind: str) -> tuple[Any, list[torch.Tensor], list[torch.Tensor]]:
    """A work, the tensors that it writes, and what they should hold afterwards."""
    if kind == "all_reduce":
        data = me.mine(50)
        return dist.all_reduce(data, async_op=True), [data], [me.all(50).sum(0)]
    if kind == "all_gather":
        parts = [me.blank(50) for _ in me.ranks]
        return dist.all_gather(parts, me.mine(50), async_op=True), parts, list(me.all(50))
    sent, received = me.mine(50), me.blank(50)
    if kind == "receive":
        dist.isend(sent, me.next)
        return dist.irecv(received, me.previous), [received], [me.of(me.previous, 50)]
    with dist._coalescing_manager(device=me.device, async_ops=True) as block:
        dist.isend(sent, me.next)
        dist.irecv(received, me.previous)
    (work,) = block.works
    return work, [sent, received], [me.mine(50), me.of(me.previous, 50)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_future_holds_the_outputs(me: Rank, kind: str) -> None:
    work, _, want = start(me, kind)
    doubled = work.get_future().then(lambda future: [2 * t for t in future.value()])
    same(doubled.wait(), [2 * t for t in want])


@pytest.mark.parametrize("kind", KINDS)
def test_a_work_ends_without_being_waited_for(me: Rank, kind: str) -> None:
    work, got, want = start(me, kind)
    wait_until(work.is_completed)
    same(got, want)


@pytest.mark.parametrize("kind", KINDS)
def test_the_result_is_never_that_of_an_unfinished_call(me: Rank, kind: str) -> None:
    if me.rank == 0:
        threading.Timer(0.1, me.barrier).start()
    else:
        me.barrier()
    work, _, want = start(me, kind)
    same([tensor.clone() for tensor in work.result()], want)


@pytest.mark.parametrize("kind", KINDS)
def test_the_future_of_the_result_tells_of_success(me: Rank, kind: str) -> None:
    work, got, want = start(me, kind)
    assert work.get_future_result().wait() == 0  # WorkResult.SUCCESS
    same(got, want)


def test_many_works_may_be_waited_for_in_any_order(me: Rank) -> None:
    tensors = [me.mine(1 + 997 * index, salt=index) for index in range(40)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    blocking = me.mine(5)
    dist.all_reduce(blocking)
    for work in reversed(works):
        work.wait()
    same(tensors, [me.all(len(t), salt=index).sum(0) for index, t in enumerate(tensors)])
    same(blocking, me.all(5).sum(0))


@pytest.mark.jobs("cpu2", "cuda2")
def test_a_call_keeps_the_memory_that_its_tensors_give_up(me: Rank) -> None:
    data, part = me.mine(4_000_000), me.blank(2, 3)
    outputs = [part[:, rank] for rank in me.ranks]  # written back from a copy
    if me.rank == 1:
        me.barrier()
    works = [
        dist.all_reduce(data, async_op=True),
        dist.all_gather(outputs, me.mine(2), async_op=True),
    ]
    if me.rank == 0:
        data.data = outputs[0].data = data.new_empty(0)
        me.barrier()
    for work in works:
        work.wait()
    same(part[:, :2].t(), me.all(2))
    if me.rank == 1:
        same(data, me.all(4_000_000).sum(0))


@pytest.mark.jobs("cpu2")
def test_a_blocking_call_ends_after_the_copies_of_earlier_ones(me: Rank) -> None:
    """The barrier comes while the library's thread copies the outputs, which are strided."""
    side = 1500
    data, want = me.mine(side, side), me.of(1, side, side)[-1, -1].item()
    for _ in range(3):
        outputs = [me.blank(side, side).t() for _ in me.ranks]
        first, last = outputs[0].numpy(), outputs[1].numpy()
        dist.all_gather(outputs, data, async_op=True)
        while first[0, 0] == -1:
            pass
        dist.barrier()
        assert last[-1, -1] == want


def test_a_wait_that_runs_out_can_be_repeated(me: Rank) -> None:
    data = me.mine(50)
    if me.rank == 0:
        work = dist.all_reduce(data, async_op=True)
        assert not work.is_completed()
        with pytest.raises(wigwag.TimeoutError, match="timed out after 50 ms"):
            work.wait(timedelta(milliseconds=50))
        me.barrier()
        work.wait()
    else:
        me.barrier()
        dist.all_reduce(data)
    same(data, me.all(50).sum(0))


@pytest.mark.jobs("cpu2")
def test_the_parts_of_a_coalesced_work_share_the_limit_of_a_wait(me: Rank) -> None:
    """The first part ends during the wait, so the second times out after less than all of it."""
    first, second = me.mine(5), me.mine(7)
    if me.rank == 0:
        me.group._start_coalescing(me.device)
        for data in first, second:
            dist.all_reduce(data, async_op=True)
        work = me.group._end_coalescing(me.device)
        threading.Timer(0.1, me.barrier).start()
        with pytest.raises(wigwag.TimeoutError, match=r"timed out after (?!2000)\d+ ms"):
            work.wait(timedelta(seconds=2))
        me.barrier()
        work.wait()
    else:
        for data in first, second:
            me.barrier()
            dist.all_reduce(data)
    same([first, second], [me.all(5).sum(0), me.all(7).sum(0)])


@pytest.mark.jobs("cpu2")
@pytest.mark.parametrize("async_op", [False, True])
def test_other_threads_run_during_a_wait(me: Rank, async_op: bool) -> None:
    if me.rank == 0:
        threading.Timer(0.1, me.barrier).start()  # the peer comes only if this gets the GIL
    else:
        me.barrier()
    if work := dist.all_reduce(me.mine(5), async_op=async_op):
        work.wait()


def test_tensors_are_let_go_after_the_wait(me: Rank) -> None:
    data = me.mine(50)
    storage = weakref.ref(data.untyped_storage())
    work = dist.all_reduce(data, async_op=True)
    work.wait()
    dist.barrier()
    del data, work
    assert storage() is None


def test_collectives_are_counted(me: Rank) -> None:
    backend = me.group._get_backend(me.device)  # older groups ask only the built-in backends
    before = backend._get_sequence_number_for_group()
    dist.all_reduce(me.mine(5))
    dist.barrier()
    assert backend._get_sequence_number_for_group() == before + 2
    assert "barrier" in wigwag.recent_calls().splitlines()[-1]


@pytest.mark.jobs("cpu2", "cuda2")
def test_operations_show_in_the_profiler(me: Rank) -> None:
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        dist.all_reduce(me.mine(5, 3))
        dist.broadcast(me.mine(7), 0, async_op=True).wait()
    shapes = {event.name: event.input_shapes for event in profile.events()}
    assert shapes["wigwag:all_reduce"] == [[5, 3]]
    assert shapes["wigwag:broadcast"] == [[7]]
