"""Stand-alone groups, and torch's `reconfigure`."""

import gc
import signal
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import GROUP_TIMEOUT, Rank, check_held_falls_to, count_held, same
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.jobs("cpu3", "cuda3")
needs_reconfigure = pytest.mark.skipif(
    not hasattr(dist, "_reconfigure"), reason="needs torch 2.14 or later"
)


def store_of(me: Rank, name: str = "store") -> dist.Store:
    return dist.FileStore(str(me.folder / name))


def check_members(me: Rank, group: Any, members: list[int]) -> None:
    """`members` are the processes in the order of their ranks in `group`."""
    assert (group.rank(), group.size()) == (members.index(me.rank), len(members))
    gathered = me.blank(len(members), 77)
    dist.all_gather(list(gathered), me.mine(77), group=group)
    same(gathered, me.all(77)[members])


def handles_of(me: Rank, processes: Iterable[int], group: Any = None) -> list[str]:
    store = store_of(me, "handles")
    store.set(str(me.rank), dist._get_reconfigure_handle(group))
    return [store.get(str(process)).decode() for process in processes]


def test_a_stand_alone_group_needs_no_default_group(me: Rank) -> None:
    dist.destroy_process_group()
    group = wigwag.create_process_group(store_of(me), 2 - me.rank, 3, GROUP_TIMEOUT)
    check_members(me, group, [2, 1, 0])
    data = me.mine(9)
    dist.broadcast(data, group=group, group_src=0)
    same(data, me.of(2, 9))
    assert not dist.is_initialized()
    group.shutdown()
    with pytest.raises(wigwag.ArgumentError, match="destroyed"):
        dist.barrier(group)


def test_a_stand_alone_group_outlives_the_default_group(me: Rank) -> None:
    group = wigwag.create_process_group(store_of(me), 2 - me.rank, 3)
    check_members(me, me.group, [0, 1, 2])
    dist.destroy_process_group()
    check_members(me, group, [2, 1, 0])
    group.shutdown()


@pytest.mark.ruins_ranks
def test_stand_alone_groups_replace_each_other_as_under_torchft(me: Rank) -> None:
    dist.destroy_process_group()
    group = wigwag.create_process_group(store_of(me, "first"), me.rank, 3, GROUP_TIMEOUT)
    check_members(me, group, [0, 1, 2])
    me.barrier()
    if me.rank == 0:
        me.stop(signal.SIGKILL)
    with pytest.raises(wigwag.PeerError):
        data = me.mine(9)
        group.allreduce([data]).wait()
        data.cpu()
    group.abort()
    group = wigwag.create_process_group(store_of(me, "second"), me.rank - 1, 2, GROUP_TIMEOUT)
    check_members(me, group, [1, 2])
    group.shutdown()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"store": "host:1"}, "must be a torch.distributed.Store"),
        ({"rank": 1}, "rank 1 is not one of a group of 1"),
        ({"rank": -1}, "rank -1 is not one"),
        ({"world_size": "1"}, "a group of '1' ranks"),
        ({"timeout": 60}, "must be a timedelta"),
        ({"timeout": timedelta(0)}, "1 ms or more"),
    ],
)
def test_a_stand_alone_group_refuses_bad_arguments(change: dict[str, Any], message: str) -> None:
    arguments = {"store": dist.HashStore(), "rank": 0, "world_size": 1} | change
    with pytest.raises(wigwag.ArgumentError, match=message):
        wigwag.create_process_group(**arguments)


@needs_reconfigure
def test_reconfigure_connects_reorders_splits_and_merges(me: Rank) -> None:
    bound = me.device if me.device.type == "cuda" else None
    me.start_group("elastic", enable_reconfigure=True, device_id=bound)
    assert dist._supports_reconfigure()
    with pytest.raises(wigwag.ArgumentError, match="not connected until a reconfigure"):
        dist.barrier()
    handles = handles_of(me, me.ranks)
    for uuid, members in enumerate([[2, 0, 1], [1] if me.rank == 1 else [2, 0], [1, 2, 0]]):
        dist._reconfigure(uuid, [handles[process] for process in members]).wait()
        check_members(me, me.group, members)
    dist._reconfigure(3, set(handles)).get_future().wait()
    check_members(me, me.group, [0, 1, 2])

    layer = torch.nn.Linear(4, 1, bias=False, device=me.device)
    model = DistributedDataParallel(layer, process_group=dist.new_group())
    model(me.mine(4)).backward()
    same(layer.weight.grad, me.all(1, 4).mean(0), 1e-6)


@needs_reconfigure
@pytest.mark.ruins_ranks
def test_reconfigure_replaces_a_killed_rank(me: Rank) -> None:
    dist.destroy_process_group()
    group = wigwag.create_process_group(store_of(me), 0, 1, GROUP_TIMEOUT, enable_reconfigure=True)
    handles = handles_of(me, me.ranks, group)
    if me.rank != 2:
        dist._reconfigure(1, handles[:2], group).wait()
        check_members(me, group, [0, 1])
    me.barrier()
    if me.rank == 0:
        me.stop(signal.SIGKILL)
    if me.rank == 1:
        with pytest.raises(wigwag.PeerError):
            dist.barrier(group)
    dist._reconfigure(2, [handles[2], handles[1]], group).wait()
    check_members(me, group, [2, 1])
    group.shutdown()


@needs_reconfigure
@pytest.mark.jobs("cpu3")
@pytest.mark.parametrize("is_in_flight", [False, True])
def test_reconfigure_ends_the_calls_of_the_old_group(me: Rank, is_in_flight: bool) -> None:
    """Rank 2 never makes the call. Without rank 0's reconfigure, rank 1 would wait for it."""
    handles = handles_of(me, me.ranks)
    dist.barrier()
    me.barrier()
    work = dist.all_reduce(me.mine(9), async_op=True) if me.rank == 0 and is_in_flight else None
    if me.rank == 1:
        with pytest.raises(wigwag.AbortError if is_in_flight else wigwag.PeerError) as raised:
            dist.all_reduce(me.mine(9))
        assert list(raised.value.ranks) == [0]
    if me.rank != 2:
        dist._reconfigure(1, handles[:2]).wait()
        check_members(me, me.group, [0, 1])
    if work:
        with pytest.raises(wigwag.AbortError, match="was reconfigured"):
            work.wait()
    me.barrier()


@needs_reconfigure
@pytest.mark.ruins_ranks
@pytest.mark.jobs("cpu3")
@pytest.mark.parametrize("is_in_flight", [False, True])
def test_reconfigure_does_not_wait_for_a_frozen_rank(me: Rank, is_in_flight: bool) -> None:
    handles = handles_of(me, me.ranks)
    me.group.set_timeout(timedelta(hours=1))
    dist.barrier()
    me.barrier()
    if me.rank == 0:
        me.stop(signal.SIGSTOP)
    if is_in_flight:
        dist.all_reduce(me.mine(9), async_op=True)
    dist._reconfigure(1, handles[1:]).wait()
    check_members(me, me.group, [1, 2])
    dist.destroy_process_group()


@needs_reconfigure
@pytest.mark.jobs("cpu2")
def test_a_reconfigure_that_times_out_can_be_tried_again(me: Rank) -> None:
    handles = handles_of(me, me.ranks)
    dist.barrier()
    # The two disagree on the order, so each waits for a rank that never comes.
    with pytest.raises(wigwag.SetupError):
        order = [handles[me.rank], handles[me.next]]
        dist._reconfigure(1, order, timeout=timedelta(milliseconds=200))
    with pytest.raises(wigwag.ArgumentError, match="not connected"):
        dist.barrier()
    dist._reconfigure(2, handles, timeout=timedelta(seconds=50)).wait()
    check_members(me, me.group, [0, 1])
    assert me.group._get_backend(me.device).options._timeout == GROUP_TIMEOUT


@needs_reconfigure
@pytest.mark.jobs("cpu2")
def test_a_refused_reconfigure_leaves_the_group_working(me: Rank) -> None:
    handles = handles_of(me, me.ranks)
    dist._reconfigure(1, handles).wait()
    for uuid, given, timeout, message in [
        (1, handles, None, "uuid 1 was already used"),
        (2, [], None, "own handle"),
        (2, [handles[me.next]], None, "own handle"),
        (2, handles * 2, None, "twice"),
        (2, [*handles, "gloo:0"], None, "not the handle of a wigwag group"),
        (2, handles, timedelta(0), "must be positive"),
    ]:
        with pytest.raises(wigwag.ArgumentError, match=message):
            dist._reconfigure(uuid, given, timeout=timeout)
    check_members(me, me.group, [0, 1])
    group = me.group
    dist.destroy_process_group()
    with pytest.raises(wigwag.ArgumentError, match="destroyed"):
        dist._reconfigure(2, handles, group)


@needs_reconfigure
@pytest.mark.jobs("cpu2")
def test_reconfiguring_leaves_no_descriptor_or_thread_behind(me: Rank) -> None:
    handles = handles_of(me, me.ranks)

    def reconfigure(uuids: range) -> None:
        for uuid in uuids:
            dist._reconfigure(uuid, handles).wait()
            check_members(me, me.group, [0, 1])
        gc.collect()
        me.barrier()

    reconfigure(range(3))
    before = count_held()
    me.barrier()
    reconfigure(range(3, 23))
    check_held_falls_to(before)
