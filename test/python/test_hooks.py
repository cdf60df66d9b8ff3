"""A group's collectives are matched as if each of its callbacks had run when it was added.

The calls have one size and differ in their data, so two that paired wrongly would give wrong sums.
"""

import os
import random
import signal
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, has_ended, once_it_waits, same, wait_until

pytestmark = pytest.mark.jobs("cpu2")


def in_backward(*hooks: Callable[[], object]) -> None:
    leaf = torch.zeros((), requires_grad=True)
    for hook in hooks:
        leaf.register_hook(lambda _, hook=hook: hook() and None)
    leaf.clone().backward()


class Sums:
    """Allreduces, each of data that its number tells from the others'."""

    def __init__(self, me: Rank) -> None:
        self.me = me
        self.tensors: dict[int, torch.Tensor] = {}
        self.futures: list[Any] = []

    def call(self, number: int, group: Any = None, async_op: bool = True) -> Any:
        self.tensors[number] = self.me.mine(5) + 1000 * number
        return dist.all_reduce(self.tensors[number], group=group, async_op=async_op)

    def future(self, number: int, group: Any = None) -> Any:
        return self.keep(self.call(number, group).get_future())

    def then(self, future: Any, callback: Callable[[], object]) -> Any:
        return self.keep(future.then(lambda _: callback() and None))

    def keep(self, future: Any) -> Any:
        self.futures.append(future)
        return future

    def catch_up(self) -> None:
        """Every rank but the first finds its latest future complete after this."""
        future = self.futures[-1]
        wait_until(lambda: self.me.rank == 0 or has_ended(future))

    def check(self, count: int) -> None:
        for future in self.futures:  # callbacks add to the list meanwhile
            future.wait()
        assert len(self.tensors) == count
        for number, tensor in self.tensors.items():
            same(tensor, (self.me.all(5) + 1000 * number).sum(0))


def with_one_rank_ahead(me: Rank, run: Callable[[], None]) -> None:
    """Rank 0 makes all its calls before the other makes one."""
    if me.rank != 0:
        me.barrier()
    run()
    if me.rank == 0:
        me.barrier()


def test_callbacks_that_chain_collectives_come_before_the_next_hook(me: Rank) -> None:
    sums = Sums(me)

    def chain(number: int) -> None:
        future = sums.future(number)
        sums.catch_up()
        if number % 4 < 3:
            sums.then(future, lambda: chain(number + 1))

    with_one_rank_ahead(me, lambda: in_backward(lambda: chain(0), lambda: chain(4)))
    sums.check(8)


@pytest.mark.parametrize("joined", [False, True], ids=["each", "both"])
def test_a_callback_comes_after_the_calls_made_before_it_was_added(me: Rank, joined: bool) -> None:
    sums = Sums(me)

    def hook(number: int) -> None:
        first, second = sums.future(number), sums.future(number + 1)
        sums.catch_up()
        if joined:
            first = second = torch.futures.collect_all([first, second])
        sums.then(first, lambda: sums.call(number + 2, async_op=False))
        sums.then(second, lambda: sums.call(number + 3, async_op=False))

    with_one_rank_ahead(me, lambda: in_backward(lambda: hook(0), lambda: hook(4)))
    sums.check(8)


def test_branches_and_late_callbacks_outside_a_backward_pass(me: Rank) -> None:
    sums = Sums(me)

    def run() -> None:
        first = sums.future(0)
        for number in (1, 4, 7):
            sums.future(number)
            sums.catch_up()
            branch = sums.then(first, lambda number=number: sums.call(number + 1))
            branch.add_done_callback(lambda _, number=number: sums.call(number + 2, async_op=False))

    with_one_rank_ahead(me, run)
    dist.barrier()
    sums.check(10)


@pytest.mark.jobs("cpu3")
def test_random_trees_of_callbacks_with_random_delays(me: Rank) -> None:
    jitter = random.Random(me.rank)

    def grow(sums: Sums, seed: int, parent: int) -> None:
        for number in children(seed, parent):
            time.sleep(jitter.choice([0, 0, 0.001]))
            how = random.Random(f"{seed} how {number}").randrange(4)
            if how == 0:
                sums.call(number, async_op=False)
                grow(sums, seed, number)
                continue
            future = sums.future(number)
            time.sleep(jitter.choice([0, 0, 0.001]))
            future = sums.then(future, lambda number=number: grow(sums, seed, number))
            if how == 1:
                future.wait()

    def children(seed: int, parent: int) -> range:
        count = 0 if parent > 20 else random.Random(f"{seed} {parent}").randint(parent == 0, 3)
        return range(4 * parent + 1, 4 * parent + 1 + count)

    def size(seed: int, parent: int) -> int:
        return sum(1 + size(seed, child) for child in children(seed, parent))

    for seed in range(25):
        sums = Sums(me)
        in_backward(lambda sums=sums, seed=seed: grow(sums, seed, 0))
        sums.check(size(seed, 0))


def test_hooks_may_take_two_groups_in_any_order(me: Rank) -> None:
    sums = Sums(me)
    groups = list(enumerate([None, dist.new_group()]))

    def hook() -> None:
        for index, group in groups[:: 1 if me.rank == 0 else -1]:
            for number in range(3 * index, 3 * index + 3):
                sums.then(sums.future(number, group), lambda: None)

    with_one_rank_ahead(me, lambda: in_backward(hook))
    sums.check(6)


def behind_a_callback(
    me: Rank, sums: Sums, callback: Callable[[], object], later: Callable[[], object]
) -> None:
    """On rank 0, `later` runs while `callback` is still due. Rank 1 has no callback."""

    def hook() -> None:
        future = sums.future(0)
        if me.rank == 0:
            sums.then(future, callback)
        later()

    with_one_rank_ahead(me, lambda: in_backward(hook))


def test_a_callback_keeps_its_place_while_it_waits_for_a_slow_rank(me: Rank) -> None:
    sums = Sums(me)
    message = dist.irecv(me.blank(5), 1).get_future() if me.rank == 0 else None

    def later() -> None:
        if me.rank == 1:
            me.barrier()
            dist.send(me.mine(5), 0)
            sums.future(1)
        sums.future(2)

    behind_a_callback(me, sums, lambda: (me.barrier(), message.wait(), sums.future(1)), later)
    sums.check(3)


@pytest.mark.ruins_ranks
def test_a_callback_that_never_returns_fails_the_calls_behind_it_at_the_timeout(me: Rank) -> None:
    sums, behind, is_over = Sums(me), [], threading.Event()
    group = dist.new_group(timeout=timedelta(seconds=60))

    def hook() -> None:
        future = sums.future(0, group)
        if me.rank == 0:
            sums.then(future, is_over.wait)
        behind.append(sums.call(1, group))

    with_one_rank_ahead(me, lambda: in_backward(hook))
    if me.rank == 0:
        wait_until(lambda: has_ended(sums.futures[0]))  # that call is not the one to time out
        group.set_timeout(timedelta(seconds=1))
    with pytest.raises(wigwag.AbortError, match=r"rank 0 .* callback has held up later"):
        behind[0].wait()
    me.barrier()
    is_over.set()


@pytest.mark.ruins_ranks
@pytest.mark.parametrize("answered", [0, 1])
def test_a_calls_own_timeout_runs_while_it_is_behind_a_late_rank(me: Rank, answered: int) -> None:
    sums, options = Sums(me), dist.BarrierOptions()
    options.timeout, options.device = timedelta(seconds=1), me.device
    works = []

    def hook() -> None:
        for number in range(answered if me.rank else 2):
            sums.future(number)
        if me.rank == 0:
            works.append(me.group.barrier(options))
            options.timeout = timedelta(seconds=50)  # which must not lengthen the first
            works.append(me.group.barrier(options))

    with_one_rank_ahead(me, lambda: in_backward(hook))
    for work in works:
        with pytest.raises(wigwag.TimeoutError, match="rank 1") as raised:
            work.wait(timedelta(seconds=30))
        assert list(raised.value.ranks) == [1]
    me.barrier()


def test_a_calls_own_timeout_does_not_count_what_came_before_it(me: Rank) -> None:
    sums, options = Sums(me), dist.BarrierOptions()
    options.timeout, options.device = timedelta(seconds=1.5), me.device
    may_return = threading.Event()
    behind_a_callback(me, sums, may_return.wait, lambda: sums.future(1))
    time.sleep(1.6)
    me.barrier()
    work = me.group.barrier(options)
    time.sleep(0.15)
    may_return.set()
    work.wait()
    sums.check(2)


def test_a_callback_may_take_the_future_of_a_call_behind_it(me: Rank) -> None:
    sums, works, ran = Sums(me), [], []

    def callback() -> None:
        sums.then(works[0].get_future(), lambda: ran.append(sums.tensors[1].clone()))

    behind_a_callback(me, sums, callback, lambda: works.append(sums.call(1)))
    works[0].wait(timedelta(seconds=30))
    sums.check(2)
    same(ran, [sums.tensors[1]] * (1 - me.rank))


@pytest.mark.parametrize("of", ["call", "callback", "both"])
def test_callbacks_that_a_callback_adds_to_a_later_future_follow_it(me: Rank, of: str) -> None:
    """They are added after the program's last calls on rank 0, and before those on rank 1."""
    sums, later = Sums(me), []

    def callback() -> None:
        future = torch.futures.collect_all(later) if of == "both" else later[of == "callback"]
        first = sums.then(future, lambda: sums.call(3, async_op=False))
        sums.then(future, lambda: sums.call(4))
        sums.then(first, lambda: sums.call(5))

    def last_calls() -> None:
        sums.then(later[0], lambda: sums.call(6))
        sums.future(7)

    # The first callback must not run at once, so a thread adds it, and may be held up in it.
    has_begun, may_go_on = threading.Event(), threading.Event()
    holding = threading.Thread(
        target=sums.then, args=(sums.future(0), lambda: (has_begun.set(), may_go_on.wait()))
    )
    holding.start()
    has_begun.wait()
    adding = sums.then(sums.futures[0], callback)
    later += [sums.future(1), sums.then(sums.future(2), lambda: None)]
    if me.rank == 0:
        last_calls()
    may_go_on.set()
    adding.wait()
    if me.rank == 1:
        last_calls()
    holding.join()
    sums.check(8)


def test_a_callback_that_waits_for_all_works_of_its_group_is_told(me: Rank) -> None:
    sums = Sums(me)

    def callback() -> None:
        with pytest.raises(wigwag.ArgumentError, match="cannot wait for a later call"):
            me.group._wait_for_pending_works()

    behind_a_callback(me, sums, callback, lambda: sums.future(1))
    sums.check(2)


def test_a_forked_child_does_not_wait_behind_its_parents_callback(me: Rank) -> None:
    sums, works, may_return = Sums(me), [], threading.Event()
    behind_a_callback(me, sums, may_return.wait, lambda: works.append(sums.call(1)))
    if me.rank == 0:
        if (child := os.fork()) == 0:
            try:
                for wait in (works[0].wait, dist.barrier):
                    with pytest.raises(wigwag.Error, match="fork"):
                        wait()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    may_return.set()
    works[0].wait()
    sums.check(2)


def test_a_call_that_is_refused_in_its_turn_leaves_the_group_usable(me: Rank) -> None:
    sums, works = Sums(me), []

    def later() -> None:
        if me.rank == 0:
            works.append(dist.all_reduce(me.mine(5), dist.ReduceOp.BAND, async_op=True))
        sums.future(1)

    behind_a_callback(me, sums, lambda: None, later)
    for work in works:
        with pytest.raises(wigwag.ArgumentError, match="float32"):
            work.wait()
    sums.check(2)


@pytest.mark.ruins_ranks
@pytest.mark.parametrize("cause", ["abort", "ctrl_c"])
def test_a_failure_ends_the_wait_for_a_call_behind_a_callback(me: Rank, cause: str) -> None:
    sums, works, is_over = Sums(me), [], threading.Event()

    behind_a_callback(me, sums, is_over.wait, lambda: works.append(sums.call(1)))
    if me.rank == 1:
        me.barrier()
        if cause == "abort":
            me.group.abort()
        with pytest.raises(wigwag.AbortError):
            works[0].wait()
        me.barrier()
        return
    with pytest.raises(wigwag.TimeoutError, match="can be waited for again"):
        works[0].wait(timedelta(milliseconds=200))
    me.barrier()
    if cause == "ctrl_c":
        with (
            pytest.raises(KeyboardInterrupt),
            once_it_waits(lambda: signal.raise_signal(signal.SIGINT)),
        ):
            works[0].wait()
    with pytest.raises(wigwag.AbortError):
        works[0].wait(timedelta(seconds=20))
    me.barrier()
    is_over.set()
