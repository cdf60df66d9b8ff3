"""A program's signal handlers run between calls, and never in the middle of one."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from signal import signal as set_handler

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import GROUP_TIMEOUT, Rank, once_it_waits, same, wait_until
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.jobs("cpu2")

# Each starts what can be started without waiting, and gives the function that waits.
WAITS: dict[str, Callable[[torch.Tensor], Callable[[], object]]] = {
    "blocking": lambda data: lambda: dist.all_reduce(data),
    "work": lambda data: dist.all_reduce(data, async_op=True).wait,
    "future": lambda data: dist.all_reduce(data, async_op=True).get_future().wait,
}


def all_reduce_with_a_signal(
    me: Rank, data: torch.Tensor, how: str, number: int, handler: Callable[[], object]
) -> None:
    """Rank 1 makes the call well after rank 0, which waits in it, has had the signal."""

    def send() -> None:
        wait_until(lambda: "allreduce" in wigwag.recent_calls())
        os.kill(os.getpid(), number)
        time.sleep(0.7)  # longer than a wait goes without looking for Ctrl-C
        me.barrier()

    if me.rank == 1:
        me.barrier()
        WAITS[how](data)()
        return
    before = signal.signal(number, lambda *_: handler())
    try:
        wait = WAITS[how](data)
        with once_it_waits(send):
            wait()
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("wait", WAITS)
def test_a_handler_sees_the_result_of_the_call(me: Rank, wait: str, number: int) -> None:
    data, seen = me.mine(9), []
    all_reduce_with_a_signal(me, data, wait, number, lambda: seen.append(data.clone()))
    same(seen, [me.all(9).sum(0)] * (1 - me.rank))


def test_a_handler_that_raises_leaves_the_call_and_the_group_alone(me: Rank) -> None:
    def give_up() -> None:
        raise LookupError

    data, raised = me.mine(9), False
    try:
        all_reduce_with_a_signal(me, data, "blocking", signal.SIGALRM, give_up)
    except LookupError:
        raised = True
    assert raised == (me.rank == 0)
    dist.all_reduce(data)
    same(data, me.size * me.all(9).sum(0))


@pytest.mark.ruins_ranks
@pytest.mark.parametrize("by", ["asyncio", "hand"])
def test_ctrl_c_ends_a_backward_pass_once_pythons_handler_is_back(me: Rank, by: str) -> None:
    def press() -> None:
        wait_until(lambda: "allreduce" in wigwag.recent_calls())
        os.kill(os.getpid(), signal.SIGINT)

    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    if by == "asyncio":
        asyncio.run(asyncio.sleep(0))
    else:
        set_handler(signal.SIGINT, set_handler(signal.SIGINT, lambda *_: None))
    me.barrier()
    if me.rank == 1:
        return
    loss, start = model(me.mine(4)).sum(), time.monotonic()
    with pytest.raises(KeyboardInterrupt), once_it_waits(press):
        try:
            loss.backward()
        finally:
            os.kill(os.getpid(), 0)  # Python looks for signals after this call
    assert time.monotonic() - start < GROUP_TIMEOUT.total_seconds() / 2
