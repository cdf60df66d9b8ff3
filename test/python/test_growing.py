"""`wigwag.grow` and `wigwag.join`, and what survivors know of each other's calls."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import GROUP_TIMEOUT, Rank, check_held_falls_to, count_held, same, wait_until
from torch.nn.parallel import DistributedDataParallel

pytestmark = [pytest.mark.jobs("cpu3", "cuda3"), pytest.mark.ruins_ranks]
SHORT = timedelta(seconds=2)


def start(me: Rank, members: int, backend: str = "wigwag", **options: Any) -> dist.Store:
    """Leaves only the first `members` processes with a default group, and gives a store for all."""
    os.environ["WIGWAG_SECRET"] = "the secret of this test"
    dist.destroy_process_group()
    if me.rank < members:
        first = dist.FileStore(str(me.folder / "first"))
        options.setdefault("timeout", GROUP_TIMEOUT)
        dist.init_process_group(backend, store=first, rank=me.rank, world_size=members, **options)
    return dist.FileStore(str(me.folder / "store"))


def admit(me: Rank, store: dist.Store, newcomers: list[int]) -> None:
    if me.rank in newcomers:
        wigwag.join(store, GROUP_TIMEOUT)
    else:
        size = dist.get_world_size()
        assert wigwag.grow(store, len(newcomers)) == [*range(size, size + len(newcomers))]


def check_members(me: Rank, members: list[int], group: Any = None) -> None:
    """`members` are the processes in the order of their ranks in `group`."""
    assert dist.get_rank(group) == members.index(me.rank)
    gathered = me.blank(len(members), 77)
    dist.all_gather(list(gathered), me.mine(77), group=group)
    same(gathered, me.all(77)[members])


def check_training(me: Rank, members: list[int]) -> None:
    layer = torch.nn.Linear(4, 1, bias=False, device=me.device)
    model = DistributedDataParallel(layer, process_group=dist.new_group())
    model(me.mine(4)).backward()
    same(layer.weight.grad, me.all(1, 4)[members].mean(0), 1e-6)
    pair = dist.new_group([0, len(members) - 1])
    if me.rank in (members[0], members[-1]):
        check_members(me, [members[0], members[-1]], pair)


@pytest.mark.jobs("cpu4", "cuda4")
def test_a_job_grows_loses_rank_0_and_grows_again(me: Rank) -> None:
    store = start(me, 2)
    if me.rank < 2:
        check_training(me, [0, 1])
        old = dist.new_group()
    if me.rank < 3:
        admit(me, store, [2])
        check_members(me, [0, 1, 2])
        check_training(me, [0, 1, 2])
    if me.rank < 2:
        with pytest.raises(wigwag.ArgumentError, match="destroyed"):
            old.allreduce([me.mine(9)])
    if me.device.type == "cuda":
        torch.cuda.synchronize()
    me.barrier()
    if me.rank == 0:
        me.stop(signal.SIGKILL)
    if me.rank < 3:
        with pytest.raises(wigwag.PeerError):
            dist.barrier()
        assert wigwag.shrink() == [0]
        check_training(me, [1, 2])
    admit(me, store, [3])
    check_members(me, [1, 2, 3])
    check_training(me, [1, 2, 3])
    dist.destroy_process_group()


def test_newcomers_come_together_and_take_the_settings_of_the_job(me: Rank) -> None:
    bound = me.device if me.device.type == "cuda" else None
    name = f"{me.device.type}:wigwag"
    store = start(me, 1, name, timeout=timedelta(seconds=71), device_id=bound)
    admit(me, store, [1, 2])
    processes = me.blank(3)
    dist.all_gather(list(processes), torch.tensor(float(me.rank), device=me.device))
    assert processes.tolist() in ([0, 1, 2], [0, 2, 1])
    check_training(me, processes.int().tolist())
    assert (dist.get_backend(), me.group.bound_device_id) == (name, bound)
    assert me.group._get_backend(me.device).options._timeout == timedelta(seconds=71)


def test_growing_finishes_the_calls_and_callbacks_in_flight(me: Rank) -> None:
    store = start(me, 2)
    first, second = me.mine(500_000), me.mine(500_000, salt=1)
    if me.rank < 2:
        future = dist.all_reduce(first, async_op=True).get_future()
        future.then(lambda _: dist.all_reduce(second))
    admit(me, store, [2])
    if me.rank < 2:
        same([first, second], [me.all(500_000, salt=salt)[:2].sum(0) for salt in (0, 1)])
    check_members(me, [0, 1, 2])


class FatalStore(dist.Store):
    """Calls `die` in place of the first write of a newcomer that has been admitted."""

    def __init__(self, store: dist.Store, die: Callable[[], None]) -> None:
        super().__init__()
        self.store, self.die, self.first_key = store, die, ""

    def set(self, key: str, value: Any) -> None:
        self.first_key = self.first_key or key
        if key != self.first_key:
            self.die()
        self.store.set(key, value)

    def get(self, key: str) -> bytes:
        return self.store.get(key)

    def check(self, keys: list[str]) -> bool:
        return self.store.check(keys)


@pytest.mark.jobs("cpu4", "cuda4")
@pytest.mark.parametrize("newcomer", ["never comes", "dies", "has another secret"])
def test_a_failed_grow_leaves_the_groups_as_they_were(me: Rank, newcomer: str) -> None:
    store = start(me, 2)
    if me.rank < 2:
        world, other = me.group, dist.new_group()
        check_members(me, [0, 1], other)
        world.set_timeout(SHORT)
    me.barrier()
    if me.rank < 2:
        with pytest.raises(wigwag.SetupError):
            wigwag.grow(store, 1)
        world.set_timeout(GROUP_TIMEOUT)
        assert me.group is world
        check_members(me, [0, 1])
        check_members(me, [0, 1], other)
        store.set("failed", "")
    elif me.rank == 3 and newcomer == "dies":
        wigwag.join(FatalStore(store, lambda: me.stop(signal.SIGKILL)), GROUP_TIMEOUT)
        raise AssertionError("it has joined")
    elif me.rank == 3 and newcomer == "has another secret":
        os.environ["WIGWAG_SECRET"] = "another"
        with pytest.raises(wigwag.SetupError, match="secret"):
            wigwag.join(store, GROUP_TIMEOUT)
        assert not dist.is_initialized()
    if me.rank < 3:
        store.wait(["failed"])
        admit(me, store, [2])
        check_members(me, [0, 1, 2])


def test_a_newcomer_waits_through_a_grow_that_a_dead_member_fails(me: Rank) -> None:
    store = start(me, 2)
    me.barrier()
    if me.rank == 0:
        me.stop(signal.SIGKILL)
    if me.rank == 1:
        with pytest.raises(wigwag.PeerError):
            wigwag.grow(store, 1)
        assert wigwag.shrink() == [0]
    admit(me, store, [2])
    check_members(me, [1, 2])


def test_a_rank_that_was_fenced_out_joins_again(me: Rank) -> None:
    store = start(me, 3)
    check_members(me, [0, 1, 2])
    dist.barrier()
    me.barrier()
    if me.rank == 0:
        store.wait(["shrunk"])
        with pytest.raises(wigwag.Error):
            dist.barrier()
        with pytest.raises(wigwag.PeerError, match="fenced out"):
            wigwag.shrink()
    else:
        me.group.set_timeout(SHORT)
        with pytest.raises(wigwag.TimeoutError):
            dist.barrier()
        me.group.set_timeout(GROUP_TIMEOUT)
        assert wigwag.shrink() == [0]
        store.set("shrunk", "")
    admit(me, store, [0])
    check_members(me, [1, 2, 0])
    check_training(me, [1, 2, 0])


@pytest.mark.jobs("cpu3")
def test_leaving_and_joining_leave_nothing_behind(me: Rank) -> None:
    store, members = start(me, 3), [0, 1, 2]

    def leave_and_join(rounds: int) -> None:
        for _ in range(rounds):
            members.append(members.pop(0))
            if me.rank == members[-1]:
                dist.destroy_process_group()
            else:
                with pytest.raises(wigwag.PeerError):
                    dist.barrier()
                assert wigwag.shrink() == [0]
            admit(me, store, members[-1:])
            check_members(me, members)
            check_members(me, members, dist.new_group(backend="gloo"))
            me.barrier()
        gc.collect()
        me.barrier()

    excepthook = sys.excepthook
    leave_and_join(3)
    before = count_held()
    me.barrier()
    leave_and_join(12)
    check_held_falls_to(before)
    assert sys.excepthook is excepthook


@pytest.mark.jobs("cpu3")
def test_survivors_learn_the_last_call_that_all_of_them_finished(me: Rank) -> None:
    alive = [0, 1, 2]
    for calls in (5, 2):
        first = wigwag.finished_calls()
        for _ in range(calls):
            dist.all_reduce(me.mine(9))
        assert wigwag.finished_calls() == first + calls
        (me.folder / f"{calls}-{me.rank}").touch()
        if me.rank == alive[-1]:
            others = [me.folder / f"{calls}-{rank}" for rank in alive]
            wait_until(lambda others=others: all(path.exists() for path in others))
            me.stop(signal.SIGKILL)
        with pytest.raises(wigwag.PeerError):
            dist.all_reduce(me.mine(9))
        assert wigwag.finished_calls() == first + calls
        lost = wigwag.shrink()
        assert (type(lost), lost) == (list, [alive.pop()])
        assert wigwag.finished_before_shrink() == first + calls


@pytest.mark.jobs("cpu2")
def test_bad_calls_are_refused_and_harm_nothing(me: Rank) -> None:
    store: Any = dist.HashStore()
    for function, arguments, message in [
        (wigwag.grow, (None, 1), "must be a torch.distributed.Store"),
        (wigwag.grow, (store, 0), "positive int, but is 0"),
        (wigwag.grow, (store, 1.0), "positive int, but is 1.0"),
        (wigwag.grow, (store, 2**31), "positive int"),
        (wigwag.join, ("host:1",), "must be a torch.distributed.Store"),
        (wigwag.join, (store, 5), "must be a timedelta"),
        (wigwag.join, (store,), "no working default group"),
        (wigwag.finished_before_shrink, (), "that shrink has made"),
    ]:
        with pytest.raises(wigwag.ArgumentError, match=message):
            function(*arguments)
    check_members(me, [0, 1])
    store = start(me, 0)
    with pytest.raises(wigwag.ArgumentError, match="grow needs a default process group"):
        wigwag.grow(store, 1)
    with pytest.raises(wigwag.SetupError, match="no group admitted"):
        wigwag.join(store, timedelta(milliseconds=50))
    assert not dist.is_initialized()
