"""Every survivor gets an exception that names the guilty rank. None of them hangs or aborts."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import PATIENCE, Rank, same
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.jobs("cpu3", "cuda3")
GUILTY = 2
SHORT = timedelta(seconds=2)


@contextmanager
def blames_the_guilty(me: Rank, kind: type[wigwag.Error]) -> Iterator[None]:
    """The block must fail so, well before the group's usual timeout."""
    start = time.monotonic()
    with pytest.raises(kind, match=f"rank {GUILTY}") as caught:
        yield
        if me.device.type == "cuda":  # the block only enqueued its work
            torch.cuda.synchronize()
            dist.all_reduce(me.mine(1))
    assert caught.value.ranks == (GUILTY,)
    assert time.monotonic() - start < PATIENCE.total_seconds() / 2


def line_up(me: Rank) -> None:
    dist.all_reduce(me.mine(1))
    dist.barrier()
    me.meet()


@pytest.mark.ruins_ranks
@pytest.mark.parametrize("call", ["blocking", "future", "receive"])
def test_a_killed_rank(me: Rank, call: str) -> None:
    line_up(me)
    if me.rank == GUILTY:
        me.stop(signal.SIGKILL)
    data = me.mine(1000)
    with blames_the_guilty(me, wigwag.PeerError):
        if call == "blocking":
            dist.all_reduce(data)
        elif call == "future":
            dist.all_reduce(data, async_op=True).get_future().wait()
        else:
            dist.recv(data, GUILTY)
    dist.destroy_process_group()


@pytest.mark.ruins_ranks
@pytest.mark.jobs("cpu3")
def test_a_killed_rank_ends_a_backward_pass(me: Rank) -> None:
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(me.mine(4)).sum()
    line_up(me)
    if me.rank == GUILTY:
        me.stop(signal.SIGKILL)
    with pytest.raises(RuntimeError, match=f"rank {GUILTY}"):
        loss.backward()


@pytest.mark.ruins_ranks
def test_the_survivors_shrink_the_group_and_go_on(me: Rank) -> None:
    me.start_group("bound", device_id=me.device if me.device.type == "cuda" else None)
    line_up(me)
    if me.rank == GUILTY:
        me.stop(signal.SIGKILL)
    with blames_the_guilty(me, wigwag.PeerError):
        dist.all_reduce(me.mine(9))
    dist.shrink_group([GUILTY])
    data = me.mine(9)
    dist.all_reduce(data)
    same(data, me.all(9)[:GUILTY].sum(0))


@pytest.mark.ruins_ranks
@pytest.mark.jobs("cpu3")
def test_a_frozen_rank(me: Rank) -> None:
    line_up(me)
    if me.rank == GUILTY:
        me.stop(signal.SIGSTOP)
    me.group.set_timeout(SHORT)
    with blames_the_guilty(me, wigwag.Error):
        dist.all_reduce(me.mine(1000))


def test_a_rank_that_never_calls(me: Rank) -> None:
    line_up(me)
    if me.rank != GUILTY:
        me.group.set_timeout(SHORT)
        with blames_the_guilty(me, wigwag.TimeoutError):
            dist.all_reduce(me.mine(1000))


@pytest.mark.jobs("cpu3")
def test_a_monitored_barrier_names_the_absent_rank(me: Rank) -> None:
    me.group.monitored_barrier(PATIENCE, wait_all_ranks=True)
    me.meet()
    if me.rank != GUILTY:
        with blames_the_guilty(me, wigwag.TimeoutError):
            me.group.monitored_barrier(SHORT, wait_all_ranks=True)


ODD_CALLS: dict[str, Callable[[torch.Tensor], object]] = {
    "count": lambda data: dist.all_reduce(data[1:]),
    "empty": lambda data: dist.all_reduce(data[:0]),
    "dtype": lambda data: dist.all_reduce(data.int()),
    "operation": lambda data: dist.all_reduce(data, dist.ReduceOp.MIN),
    "collective": lambda data: dist.broadcast(data, 0),
}


@pytest.mark.parametrize("difference", ODD_CALLS)
def test_a_rank_that_calls_differently(me: Rank, difference: str) -> None:
    call = ODD_CALLS[difference] if me.rank == GUILTY else dist.all_reduce
    line_up(me)
    with blames_the_guilty(me, wigwag.MismatchError):
        call(me.mine(1000))


def test_abort_ends_the_waits_of_all_ranks(me: Rank) -> None:
    line_up(me)
    if me.rank == GUILTY:
        me.meet()
        me.group.abort()
        return
    work = dist.all_reduce(me.mine(9), async_op=True)
    me.meet()
    with blames_the_guilty(me, wigwag.AbortError):
        work.wait()


@pytest.mark.jobs("cpu2")
@pytest.mark.parametrize("call", ["blocking", "wait", "receive", "new_group"])
def test_ctrl_c_ends_a_wait(me: Rank, call: str) -> None:
    line_up(me)
    if me.rank == 1:
        return
    start = time.monotonic()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        if call == "receive":
            dist.recv(me.blank(9), 1)
        elif call == "new_group":
            dist.new_group()
        elif work := dist.all_reduce(me.mine(9), async_op=call == "wait"):
            work.wait()
    assert time.monotonic() - start < PATIENCE.total_seconds() / 2


@pytest.mark.jobs("cpu2")
def test_a_forked_child_leaves_the_group_alone(me: Rank) -> None:
    line_up(me)
    if (child := os.fork()) == 0:
        try:
            dist.destroy_process_group()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    data = me.mine(9)
    dist.all_reduce(data)
    same(data, me.all(9).sum(0))


def test_an_error_keeps_its_ranks_when_pickled() -> None:
    error = pickle.loads(pickle.dumps(wigwag.PeerError("rank 2 died", [2])))
    assert isinstance(error, dist.DistBackendError)
    assert (type(error), str(error), error.ranks) == (wigwag.PeerError, "rank 2 died", (2,))
