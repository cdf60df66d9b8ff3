"""The callbacks of futures: what they may wait for, and the order that they keep."""

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, has_ended, same, wait_until

pytestmark = pytest.mark.jobs("cpu2")


def after_the_peer(me: Rank, first: str, callback: Callable[[Any], Any]) -> Any:
    """Adds `callback` to a future that, on rank 0, cannot end before `let_the_peer_go`.

    The callback of a CUDA future runs at once in any case, so there the peer is not held.
    """
    if me.rank == 1 and me.device.type == "cpu":
        me.barrier()
    if first == "collective":
        work = dist.all_reduce(me.mine(5), async_op=True)
    else:
        dist.isend(me.mine(5), me.next, tag=1)
        work = dist.irecv(me.blank(5), me.previous, tag=1)
    return work.get_future().then(callback)


def let_the_peer_go(me: Rank) -> None:
    if me.rank == 0 and me.device.type == "cpu":
        me.barrier()


def start(me: Rank, kind: str, group: Any) -> tuple[list[Any], torch.Tensor, torch.Tensor]:
    """Works, the tensor that they write, and what it should hold. Messages are too large to be
    sent ahead of their receive."""
    count = 300_000
    data, want = me.mine(count), me.of(me.previous, count)
    if kind == "collective":
        return [dist.all_reduce(data, group=group, async_op=True)], data, me.all(count).sum(0)
    sent = me.mine(count)
    if kind == "message":
        return [dist.isend(sent, me.next, group), dist.irecv(data, me.previous, group)], data, want
    ring = [
        dist.P2POp(dist.isend, sent, me.next, group),
        dist.P2POp(dist.irecv, data, me.previous, group),
    ]
    return dist.batch_isend_irecv(ring), data, want


@pytest.mark.jobs("cpu2", "cuda2")
@pytest.mark.parametrize("first", ["collective", "message"])
@pytest.mark.parametrize("kind", ["collective", "message", "batch"])
def test_a_callback_may_wait_for_what_it_starts(me: Rank, first: str, kind: str) -> None:
    def callback(group: Any, through_future: bool) -> None:
        works, got, want = start(me, kind, group)
        for work in works:
            (work.get_future() if through_future else work).wait()
        same(got, want)

    for how in itertools.product([None, dist.new_group()], [True, False]):
        future = after_the_peer(me, first, lambda _, how=how: callback(*how))
        let_the_peer_go(me)
        future.wait()


@pytest.mark.parametrize("first", ["collective", "message"])
@pytest.mark.parametrize("kind", ["collective", "message", "batch"])
def test_a_callback_may_wait_for_a_later_future(me: Rank, first: str, kind: str) -> None:
    for group in (dist.new_group(), None)[: 1 if first == kind == "collective" else 2]:
        later: list[Any] = []
        future = after_the_peer(me, first, lambda _, later=later: torch.futures.wait_all(later))
        works, got, want = start(me, kind, group)
        later += [work.get_future().then(lambda _: None) for work in works]
        let_the_peer_go(me)
        torch.futures.wait_all([future, *later])
        same(got, want)


LATER_WAITS: dict[str, Callable[[Any], object]] = {
    "work": lambda work: work.wait(),
    "future": lambda work: work.get_future().wait(),
    "chain": lambda work: work.get_future().then(lambda _: None).wait(),
    "all": lambda work: torch.futures.wait_all([work.get_future()]),
}


@pytest.mark.parametrize("wait", LATER_WAITS)
def test_a_callback_that_waits_for_a_later_call_of_its_group_is_told(me: Rank, wait: str) -> None:
    data, later = me.mine(5), []
    future = after_the_peer(me, "collective", lambda _: me.rank or LATER_WAITS[wait](later[0]))
    later.append(dist.all_reduce(data, async_op=True))
    let_the_peer_go(me)
    if me.rank == 0:
        with pytest.raises(RuntimeError, match="cannot wait for a later call"):
            future.wait()
    later[0].wait()
    same(data, me.all(5).sum(0))


def test_the_wait_for_a_work_includes_its_callbacks(me: Rank) -> None:
    data = me.mine(5)
    if me.rank == 1:
        me.barrier()
    work = dist.all_reduce(data, async_op=True)
    work.get_future().then(lambda _: time.sleep(0.1)).add_done_callback(lambda _: data.div_(2))
    let_the_peer_go(me)
    work.wait()
    same(data, me.all(5).sum(0) / 2)


def test_a_callback_of_a_future_that_was_waited_for_has_run_once_it_is_added(me: Rank) -> None:
    order = []
    first, second = (dist.barrier(async_op=True).get_future() for _ in range(2))
    third = after_the_peer(me, "collective", lambda _: order.append("third"))
    let_the_peer_go(me)
    for future in (second, first):
        future.wait()
        future.add_done_callback(lambda _: order.append("at once"))
    assert order == ["third", "at once", "at once"] and third.done()


@pytest.mark.parametrize("ends_first", [False, True])
def test_a_chain_of_callbacks_may_be_endless(me: Rank, ends_first: bool) -> None:
    group, data, is_over = dist.new_group(), me.mine(5), threading.Event()

    def go_on(left: int) -> None:
        if left == 0:
            is_over.set()
            return
        future = dist.all_reduce(data, dist.ReduceOp.MAX, group, async_op=True).get_future()
        wait_until(lambda: not ends_first or has_ended(future))
        future.add_done_callback(lambda _: go_on(left - 1))

    go_on(1000 if ends_first else 3000)
    assert is_over.wait(120)
    same(data, me.all(5).amax(0))


def test_thousands_of_callbacks_may_be_pending(me: Rank) -> None:
    """They need a few threads, and not one each."""
    tensors, threads = [me.mine(1) + index for index in range(3000)], set()

    def again(data: torch.Tensor) -> None:
        threads.add(threading.get_native_id())
        dist.all_reduce(data)

    if me.rank == 1:
        me.barrier()
    works = [dist.all_reduce(data, async_op=True) for data in tensors]
    futures = [work.get_future().then(lambda future: again(future.value()[0])) for work in works]
    let_the_peer_go(me)
    torch.futures.wait_all(futures)
    same(torch.cat(tensors), 2 * (me.all(1).sum() + 2 * torch.arange(3000.0)))
    assert len(threads) < 10


def own_future(future: Any) -> Any:
    own: torch.futures.Future[None] = torch.futures.Future()
    future.add_done_callback(lambda _: own.set_result(None))
    return own


def message_future(me: Rank, index: int) -> Any:
    dist.isend(me.mine(1), me.next, tag=index)
    return dist.irecv(me.blank(1), me.previous, tag=index).get_future()


@pytest.mark.parametrize("source", ["second_group", "two_groups", "message", "own_future"])
def test_callbacks_that_have_no_order_never_swap_their_collectives(me: Rank, source: str) -> None:
    """Rank 0 makes the two calls in one order, and rank 1 in the other."""
    target, groups = dist.new_group(), [dist.new_group(), dist.new_group()]
    tensors, has_called = [me.mine(5), me.mine(5, salt=1)], threading.Event()
    works: list[Any] = []

    def call(index: int) -> None:
        if index != me.rank:
            has_called.wait()
        works.append(dist.all_reduce(tensors[index], group=target, async_op=True))
        has_called.set()

    def future(index: int) -> Any:
        if source == "message":
            return message_future(me, index)
        plain = dist.barrier(groups[index], async_op=True).get_future()
        return own_future(plain) if source == "own_future" else plain

    # Rank 0's callbacks may run at once, but rank 1's first one must not.
    if me.rank == 0:
        me.barrier()
    futures = [future(0).then(lambda _: call(0))]
    if source == "second_group":
        call(1)
    else:
        futures.append(future(1).then(lambda _: call(1)))
    if me.rank == 1:
        me.barrier()
    torch.futures.wait_all(futures)
    with pytest.raises(wigwag.MismatchError, match="from callback"):
        works[0].wait()


@pytest.mark.parametrize("source", ["second_group", "message", "own_future"])
def test_such_callbacks_work_when_the_caller_waits_for_them(me: Rank, source: str) -> None:
    other, jitter = dist.new_group(), random.Random(me.rank)
    for index in range(30):
        tensors = [me.mine(5, salt=index), me.mine(5, salt=index + 1)]
        future = dist.barrier(other, async_op=True).get_future()
        if me.rank == 0:
            future.then(lambda _: None)  # as a log on one rank would
        if source != "second_group":
            future = own_future(future) if source == "own_future" else message_future(me, index)
        time.sleep(jitter.choice([0, 0.002]))
        future.then(lambda _, data=tensors[0]: dist.all_reduce(data)).wait()
        dist.all_reduce(tensors[1])
        same(tensors, [me.all(5, salt=salt).sum(0) for salt in (index, index + 1)])


@pytest.mark.parametrize("source", ["collective", "second_group"])
@pytest.mark.parametrize("kind", ["send", "receive", "any_source", "sibling"])
def test_a_callbacks_message_that_is_overtaken_fails_the_group(
    me: Rank, source: str, kind: str
) -> None:
    group, is_receiver = dist.new_group(), (me.rank == 0) == (kind != "send")

    def move(peer: int | None = me.next) -> Any:
        return (dist.irecv if is_receiver else dist.isend)(me.mine(5), peer, group)

    def future() -> Any:
        return dist.barrier(group if source == "collective" else None, async_op=True).get_future()

    if me.rank == 1:
        failing = dist.irecv(me.blank(1), 0, group, tag=9)
        me.barrier()
        future()
    else:
        failing = future().then(lambda _: move())
        if kind == "sibling":
            sibling: Any = torch.futures.Future()
            sibling.then(lambda _: move())
            sibling.set_result(None)
            del sibling
        else:
            move(None if kind == "any_source" else 1)
        me.barrier()
    with pytest.raises(wigwag.MismatchError, match=r"rank 0 .* had overtaken it"):
        failing.wait(*[timedelta(seconds=20)] * me.rank)


@pytest.mark.jobs("cuda2", "nccl2")
@pytest.mark.ruins_ranks
@pytest.mark.parametrize("kind", ["send", "receive"])
def test_a_callbacks_cuda_message_that_is_overtaken_fails_the_group(me: Rank, kind: str) -> None:
    me.start_group("bound", device_id=me.device)

    def move() -> None:
        with torch.cuda.device(me.device):
            (dist.send if (kind == "send") == (me.rank == 0) else dist.recv)(me.mine(5), me.next)

    def future() -> Any:
        return dist.all_reduce(torch.ones(1), async_op=True).get_future()

    failing = future().then(lambda _: move()) if me.rank == 0 else None
    move()
    torch.cuda.synchronize()
    me.barrier()
    with pytest.raises(wigwag.MismatchError, match=r"rank 0 .* had overtaken it"):
        (failing or future()).wait()
        move()  # rank 1's side of the callback's message
        torch.cuda.synchronize()
        dist.barrier()


def test_the_callback_of_a_reply_may_send_after_the_request(me: Rank) -> None:
    got = me.blank(2, 5)
    if me.rank == 0:
        reply: Any = dist.irecv(me.blank(1), 1)
        future = reply.get_future().then(lambda _: dist.send(me.mine(5, salt=1), 1))
        dist.send(me.mine(5), 1)
        future.wait()
        return
    dist.recv(got[0], 0)
    dist.send(me.mine(1), 0)
    dist.recv(got[1], 0)
    same(got, torch.stack([me.of(0, 5), me.of(0, 5, salt=1)]))


def test_messages_need_not_wait_for_a_callback_with_other_messages(me: Rank) -> None:
    """Rank 1 makes the call that the callback waits for only once it has the later messages."""
    other, got = dist.new_group(), [me.blank(5) for _ in range(5)]
    if me.rank == 0:
        dist.send(me.mine(5), 1, tag=1)
        future = dist.barrier(async_op=True).get_future()
        future = future.then(lambda _: dist.send(me.mine(5, salt=3), 1, tag=1))
        future = future.then(lambda _: dist.send(me.mine(5, salt=4), 1, tag=1))
        dist.send(me.mine(5, salt=1), 1)
        dist.send(me.mine(5, salt=2), 1, other, tag=1)
        dist.recv(me.blank(5), 1, tag=1)
        future.wait()
        return
    dist.recv(got[0], 0, tag=1)
    dist.recv(got[1], 0)
    dist.recv(got[2], 0, other, tag=1)
    dist.send(me.mine(5), 0, tag=1)
    dist.barrier()
    for data in got[3:]:
        dist.recv(data, 0, tag=1)
    same(got, [me.of(0, 5, salt=salt) for salt in range(5)])


@pytest.mark.jobs("cpu4")
@pytest.mark.ruins_ranks
def test_callbacks_may_reduce_along_one_dimension_and_then_another(me: Rank) -> None:
    row = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][me.rank // 2]
    column = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][me.rank % 2]
    for _ in range(me.rank // 2):
        dist.barrier(row)  # the rows need not have made equally many calls
    tensors, jitter = [me.mine(5, salt=index) for index in range(20)], random.Random(me.rank)

    def step(data: torch.Tensor, groups: list[Any]) -> None:
        time.sleep(jitter.choice([0, 0, 0.002]))
        if groups:
            future = dist.all_reduce(data, group=groups[0], async_op=True).get_future()
            future.then(lambda _: step(data, groups[1:]))

    for data in tensors:
        step(data, [row, column, row])
    dist.barrier(row)
    same(tensors, [2 * me.all(5, salt=index).sum(0) for index in range(20)])


def test_a_callbacks_asynchronous_collective_does_not_block_it(me: Rank) -> None:
    def callback(_: object) -> Any:
        if me.rank == 1:
            me.barrier()
        future = dist.all_reduce(me.mine(5), async_op=True).get_future()
        if me.rank == 0:
            me.barrier()
        return future.wait()[0]

    future = after_the_peer(me, "collective", callback)
    let_the_peer_go(me)
    same(future.wait(), me.all(5).sum(0))


def test_slow_callbacks_call_their_collectives_in_one_order(me: Rank) -> None:
    other = dist.new_group()

    def callback(index: int) -> list[torch.Tensor]:
        sums = []
        for salt in (2 * index, 2 * index + 1):
            if me.rank == index:  # only once the other rank has made its call
                me.barrier()
            work = dist.all_reduce(me.mine(5, salt=salt), group=other, async_op=True)
            if me.rank != index:
                me.barrier()
            sums += work.get_future().wait()
        return sums

    futures = [after_the_peer(me, "collective", lambda _: callback(0))]
    futures.append(dist.barrier(async_op=True).get_future().then(lambda _: callback(1)))
    let_the_peer_go(me)
    got = [total for future in futures for total in future.wait()]
    same(got, [me.all(5, salt=salt).sum(0) for salt in range(4)])


def test_a_work_that_has_ended_has_a_complete_future(me: Rank) -> None:
    for index in range(200):
        work = dist.all_reduce(me.mine(5), async_op=True)
        early = work.get_future() if index % 4 < 2 else None
        while not (work.wait() if index % 2 else work.is_completed()):
            pass
        assert (early or work.get_future()).done()


@pytest.mark.jobs("cpu2", "cpu3", "cuda2")
def test_a_callback_may_wait_for_another_collective(me: Rank) -> None:
    def again(future: torch.futures.Future[list[torch.Tensor]]) -> Any:
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    data = me.mine(50)
    if me.rank != 0:
        me.barrier()  # so rank 0's callback runs on another thread
    future = dist.all_reduce(data, async_op=True).get_future().then(again)
    if me.rank == 0:
        me.barrier()
    same(future.wait(), me.size * me.all(50).sum(0))


def test_a_callback_may_not_destroy_its_group(me: Rank) -> None:
    group = dist.new_group()
    if me.rank == 1:
        me.barrier()
        dist.barrier(group)
        return
    future = dist.barrier(group, async_op=True).get_future()
    future = future.then(lambda _: dist.destroy_process_group(group))
    me.barrier()
    with pytest.raises(RuntimeError, match="callback cannot destroy"):
        future.wait()


def test_destroying_a_group_waits_for_its_callbacks_and_ends_their_threads(me: Rank) -> None:
    def threads() -> int:
        names = []
        for name in Path("/proc/self/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                names.append(name.read_text())
        return names.count("wigwag-callback\n")

    future = after_the_peer(me, "collective", lambda _: (time.sleep(0.2), threads())[1])
    let_the_peer_go(me)
    dist.destroy_process_group()
    assert future.done() and (me.rank == 1 or future.value() > 0)
    wait_until(lambda: threads() == 0)
