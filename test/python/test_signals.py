"""A program's signal handlers run between calls, and never in the middle of one."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from ranks import Rank, same

pytestmark = pytest.mark.jobs("cpu2")

WAITS: dict[str, Callable[[torch.Tensor], object]] = {
    "blocking": dist.all_reduce,
    "work": lambda data: dist.all_reduce(data, async_op=True).wait(),
    "future": lambda data: dist.all_reduce(data, async_op=True).get_future().wait(),
}


@contextmanager
def signalled_in_a_call(me: Rank, number: int, handler: Callable[[], object]) -> Iterator[None]:
    """Rank 1 enters the block well after rank 0, which is in it, has had the signal."""

    def send() -> None:
        os.kill(os.getpid(), number)
        time.sleep(0.7)  # longer than a wait goes without looking for Ctrl-C
        me.barrier()

    before = signal.signal(number, lambda *_: handler())
    threading.Timer(0.1, send).start() if me.rank == 0 else me.barrier()
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("wait", WAITS)
def test_a_handler_sees_the_result_of_the_call(me: Rank, wait: str, number: int) -> None:
    data, seen = me.mine(9), []
    with signalled_in_a_call(me, number, lambda: seen.append(data.clone())):
        WAITS[wait](data)
    same(seen, [me.all(9).sum(0)] * (1 - me.rank))


def test_a_handler_that_raises_leaves_the_call_and_the_group_alone(me: Rank) -> None:
    def give_up() -> None:
        raise LookupError

    data, raised = me.mine(9), False
    try:
        with signalled_in_a_call(me, signal.SIGALRM, give_up):
            dist.all_reduce(data)
    except LookupError:
        raised = True
    assert raised == (me.rank == 0)
    dist.all_reduce(data)
    same(data, me.size * me.all(9).sum(0))
