"""Every survivor gets an exception that names the faulty rank. None of them hangs or aborts."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import GROUP_TIMEOUT, Rank, has_ended, same, wait_until
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.jobs("cpu3", "cuda3")
FAULTY = 2
SHORT = timedelta(seconds=1)


@contextmanager
def blames_the_faulty_rank(me: Rank, kind: type[wigwag.Error]) -> Iterator[None]:
    """The block must fail so, well before the group's usual timeout."""
    start = time.monotonic()
    with pytest.raises(kind, match=f"rank {FAULTY}") as caught:
        yield
        if me.device.type == "cuda":  # the block only enqueued its work
            torch.cuda.synchronize()
    assert caught.value.ranks == pickle.loads(pickle.dumps(caught.value)).ranks == (FAULTY,)
    assert time.monotonic() - start < GROUP_TIMEOUT.total_seconds() / 2


def line_up(me: Rank, with_barrier: bool = True) -> None:
    dist.all_reduce(me.mine(1))
    dist.barrier()
    if with_barrier:
        me.barrier()


@pytest.mark.ruins_ranks
@pytest.mark.parametrize("call", ["blocking", "future", "receive"])
def test_a_killed_rank(me: Rank, call: str) -> None:
    line_up(me)
    if me.rank == FAULTY:
        me.stop(signal.SIGKILL)
    data = me.mine(1000)
    with blames_the_faulty_rank(me, wigwag.PeerError):
        if call == "blocking":
            dist.all_reduce(data)
        elif call == "future":
            dist.all_reduce(data, async_op=True).get_future().wait()
        else:
            dist.recv(data, FAULTY)
    dist.destroy_process_group()


@pytest.mark.ruins_ranks
@pytest.mark.parametrize("known", [False, True], ids=["meanwhile", "beforehand"])
def test_a_killed_rank_ends_a_backward_pass(me: Rank, known: bool) -> None:
    model = DistributedDataParallel(torch.nn.Linear(4, 4, device=me.device))
    loss = model(me.mine(4)).sum()
    line_up(me)
    if me.rank == FAULTY:
        if not known:
            me.barrier()
        me.stop(signal.SIGKILL)
    if not known:
        loss.register_hook(lambda _: me.barrier())
    else:
        with blames_the_faulty_rank(me, wigwag.PeerError):
            dist.barrier()
    with blames_the_faulty_rank(me, wigwag.PeerError):
        loss.backward()


@pytest.mark.ruins_ranks
def test_torch_can_shrink_a_failed_group_by_a_list(me: Rank) -> None:
    me.start_group("bound", device_id=me.device if me.device.type == "cuda" else None)
    line_up(me)
    if me.rank == FAULTY:
        me.stop(signal.SIGKILL)
    with blames_the_faulty_rank(me, wigwag.PeerError):
        dist.all_reduce(me.mine(9))
    dist.shrink_group([FAULTY])
    data = me.mine(9)
    dist.all_reduce(data)
    same(data, me.all(9)[:FAULTY].sum(0))


@pytest.mark.ruins_ranks
@pytest.mark.jobs("cpu4", "cuda4")
def test_the_survivors_train_on_without_rank_0_its_store_and_then_another(me: Rank) -> None:
    server = dist.TCPStore("127.0.0.1", 0, is_master=True) if me.rank == 0 else None
    port = torch.tensor(server.port if server else 0)
    dist.broadcast(port, 0)
    me.start_group("served", store=server or dist.TCPStore("127.0.0.1", int(port)))
    layer, alive = torch.nn.Linear(4, 1, bias=False, device=me.device), list(me.ranks)
    for failing in (0, 2):
        line_up(me, with_barrier=False)
        if me.rank == failing:
            others = [me.folder / f"{failing}-{rank}" for rank in alive if rank != failing]
            wait_until(lambda others=others: all(path.exists() for path in others))
            me.stop(signal.SIGKILL)
        (me.folder / f"{failing}-{me.rank}").touch()  # it has left the barrier
        with pytest.raises(wigwag.PeerError):
            line_up(me, with_barrier=False)
        assert wigwag.shrink() == [alive.index(failing)]
        alive.remove(failing)
        assert (dist.get_rank(), dist.get_world_size()) == (alive.index(me.rank), len(alive))

        layer.zero_grad()
        model = DistributedDataParallel(layer, process_group=dist.new_group())
        model(me.mine(4)).backward()
        same(layer.weight.grad, me.all(1, 4)[alive].mean(0), 1e-6)
        del model
        last = me.mine(9)
        dist.broadcast(last, len(alive) - 1)
        same(last, me.of(alive[-1], 9))
    dist.destroy_process_group()


@pytest.mark.jobs("cpu3")
def test_shrinking_fetches_the_ranks_that_wait_in_other_groups(me: Rank) -> None:
    other = dist.new_group()
    line_up(me)
    if me.rank != FAULTY:
        with blames_the_faulty_rank(me, wigwag.AbortError):
            dist.barrier(other)
    assert wigwag.shrink() == []
    data = me.mine(9)
    dist.all_reduce(data)
    same(data, me.all(9).sum(0))


def test_shrinking_needs_a_group() -> None:
    with pytest.raises(wigwag.ArgumentError, match="needs a default process group"):
        wigwag.shrink()


@pytest.mark.ruins_ranks
@pytest.mark.jobs("cpu3")
def test_a_frozen_rank(me: Rank) -> None:
    line_up(me)
    if me.rank == FAULTY:
        me.stop(signal.SIGSTOP)
    me.group.set_timeout(SHORT)
    with blames_the_faulty_rank(me, wigwag.Error):
        dist.all_reduce(me.mine(1000))


def test_a_rank_that_never_calls(me: Rank) -> None:
    line_up(me)
    if me.rank != FAULTY:
        me.group.set_timeout(SHORT)
        with blames_the_faulty_rank(me, wigwag.TimeoutError):
            dist.all_reduce(me.mine(1000))


@pytest.mark.jobs("cpu3")
def test_a_monitored_barrier_names_the_absent_rank(me: Rank) -> None:
    me.group.monitored_barrier(GROUP_TIMEOUT, wait_all_ranks=True)
    me.barrier()
    if me.rank != FAULTY:
        with blames_the_faulty_rank(me, wigwag.TimeoutError):
            me.group.monitored_barrier(SHORT, wait_all_ranks=True)


def all_reduce_within(
    me: Rank, timeout: timedelta, data: torch.Tensor, async_op: bool = True
) -> Any:
    options = dist.AllreduceOptions()
    options.timeout, options.asyncOp = timeout, async_op
    return me.group.allreduce([data], options)


@pytest.mark.parametrize("how", ["blocking", "wait", "future", "poll", "queued", "sparse"])
def test_a_calls_own_timeout_names_the_absent_rank(me: Rank, how: str) -> None:
    data, earlier = me.mine(9).to_sparse() if how == "sparse" else me.mine(9), me.mine(9)
    line_up(me)
    if me.rank == FAULTY:
        return
    with blames_the_faulty_rank(me, wigwag.TimeoutError):
        if how == "queued":
            dist.all_reduce(earlier, async_op=True)
        work = all_reduce_within(me, timedelta(seconds=0.5), data, how != "blocking")
        if how in ("poll", "queued"):
            wait_until(work.is_completed)
        if work:
            (work.get_future() if how == "future" else work).wait()


@pytest.mark.parametrize("async_op", [False, True])
def test_a_barriers_own_timeout_ends_its_wait_for_earlier_calls(me: Rank, async_op: bool) -> None:
    data = me.mine(9)
    line_up(me)
    if me.rank != FAULTY:
        with blames_the_faulty_rank(me, wigwag.TimeoutError):
            dist.all_reduce(data, async_op=async_op or data.is_cpu)
            me.group.monitored_barrier(timedelta(seconds=0.5))


@pytest.mark.jobs("cpu2", "cuda2")
def test_a_calls_own_timeout_is_for_that_call_alone(me: Rank) -> None:
    message, data = me.blank(9), me.mine(9)
    line_up(me)
    receive = dist.irecv(message, me.previous)
    time.sleep(SHORT.total_seconds())  # so the receive has waited for longer than the next call may
    me.barrier()
    time.sleep(0.2 * me.rank)
    all_reduce_within(me, SHORT, data, async_op=False)
    dist.send(me.mine(9), me.next)
    receive.wait()
    same([message, data], [me.of(me.previous, 9), me.all(9).sum(0)])

    me.barrier()
    if me.rank == 0:
        me.group.set_timeout(timedelta(seconds=0.1))
    time.sleep(0.3 * me.rank)  # longer than the group's timeout
    all_reduce_within(me, GROUP_TIMEOUT, data).wait()
    same(data, me.size * me.all(9).sum(0))


ODD_CALLS: dict[str, Callable[[torch.Tensor], object]] = {
    "count": lambda data: dist.all_reduce(data[1:]),
    "empty": lambda data: dist.all_reduce(data[:0]),
    "dtype": lambda data: dist.all_reduce(data.int()),
    "operation": lambda data: dist.all_reduce(data, dist.ReduceOp.MIN),
    "collective": lambda data: dist.broadcast(data, 0),
}


@pytest.mark.parametrize("difference", ODD_CALLS)
def test_a_rank_that_calls_differently(me: Rank, difference: str) -> None:
    call = ODD_CALLS[difference] if me.rank == FAULTY else dist.all_reduce
    line_up(me)
    with blames_the_faulty_rank(me, wigwag.MismatchError):
        call(me.mine(1000))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_rank_that_moves_another_dtype_of_the_same_size(me: Rank, stride: int) -> None:
    dtype = torch.float8_e5m2fnuz if me.rank == FAULTY else torch.float8_e4m3fnuz
    data = me.mine(8).to(dtype)[::stride]
    line_up(me)
    with blames_the_faulty_rank(me, wigwag.MismatchError):
        me.group.broadcast(data, 0).wait()


@pytest.mark.jobs("cpu3")
@pytest.mark.parametrize("is_seen", [False, True])
def test_destroying_a_group_raises_an_error_that_nobody_has_seen(me: Rank, is_seen: bool) -> None:
    group = dist.new_group()
    works = [
        dist.all_reduce(me.mine(9 + (me.rank == FAULTY)), group=group, async_op=True)
        for _ in range(3)
    ]
    assert works[0].get_future_result().wait() == 2  # WorkResult.COMM_ERROR
    with blames_the_faulty_rank(me, wigwag.MismatchError):
        works[1].wait() if is_seen else dist.destroy_process_group(group)
    if is_seen:
        dist.destroy_process_group(group)


@pytest.mark.jobs("cpu3")
def test_a_callback_that_ignores_its_failed_future_fails_too(me: Rank) -> None:
    def handle(future: Any) -> str:
        with pytest.raises(wigwag.MismatchError):
            future.wait()
        return "handled"

    work = dist.all_reduce(me.mine(9 + (me.rank == FAULTY)), async_op=True)
    with pytest.raises(wigwag.MismatchError, match="differs"):
        work.get_future().then(lambda _: "unreduced values").wait()
    assert work.get_future().then(handle).wait() == "handled"


def mismatch(me: Rank, group: Any = None) -> Any:
    return dist.all_reduce(me.mine(9 + (me.rank == FAULTY)), group=group, async_op=True)


@pytest.mark.jobs("cpu3")
def test_each_callback_must_read_its_failed_future_itself(me: Rank) -> None:
    future = mismatch(me).get_future()
    with pytest.raises(wigwag.MismatchError):
        future.wait()
    with pytest.raises(wigwag.MismatchError, match="differs"):
        future.then(lambda _: "unreduced values").wait()


@pytest.mark.jobs("cpu3")
@pytest.mark.parametrize("is_chained", [False, True])
def test_a_callback_passes_no_failed_output_to_a_healthy_group(me: Rank, is_chained: bool) -> None:
    failing, data = dist.new_group([1, FAULTY]), me.mine(9)
    if me.rank != 0:
        future = mismatch(me, failing).get_future()
        future = future.then(lambda _: None) if is_chained else future
        with pytest.raises(wigwag.MismatchError, match="differs"):
            future.then(lambda _: dist.broadcast(data, 1)).wait()
        data.zero_()
    dist.broadcast(data, 1)
    same(data, torch.zeros(9))


CALLBACKS: dict[str, Callable[[Any], object]] = {
    "ignores": lambda future: future.then(lambda _: None),
    "reads": lambda future: future.then(lambda done: done.value()),
    "chain": lambda future: future.then(lambda _: None).then(lambda done: done.wait()),
    "no_future": lambda future: future.add_done_callback(lambda done: done.value()),
}


@pytest.mark.jobs("cpu3")
@pytest.mark.parametrize("callback", CALLBACKS)
def test_an_error_that_escapes_from_a_callback_is_still_unseen(me: Rank, callback: str) -> None:
    group = dist.new_group()
    CALLBACKS[callback](mismatch(me, group).get_future())
    with blames_the_faulty_rank(me, wigwag.MismatchError):
        dist.destroy_process_group(group)


@pytest.mark.jobs("cpu3")
def test_a_destroy_that_raises_has_destroyed_every_group(me: Rank) -> None:
    for group in (dist.new_group(), dist.new_group(), None):
        data = me.mine(9 + (me.rank == FAULTY))
        wait_until(dist.all_reduce(data, group=group, async_op=True).is_completed)
    with blames_the_faulty_rank(me, wigwag.MismatchError):
        dist.destroy_process_group()
    assert not dist.is_initialized()


@pytest.mark.jobs("cpu3")
@pytest.mark.parametrize("future", ["of_a_call", "own", "in_backward"])
@pytest.mark.parametrize("call", ["blocking", "asynchronous", "receive"])
def test_the_error_of_a_callbacks_own_call_is_still_unseen(
    me: Rank, future: str, call: str
) -> None:
    failing = dist.new_group()
    if me.rank == FAULTY:
        failing.abort()

    def callback(_: object) -> None:
        if call == "receive":
            dist.recv(me.blank(3), FAULTY, failing)
        elif work := dist.all_reduce(me.mine(3), group=failing, async_op=call != "blocking"):
            work.wait()

    def add(*_: object) -> None:
        own: Any = torch.futures.Future()
        source = own if future == "own" else dist.barrier(async_op=True).get_future()
        child = source.then(callback if me.rank != FAULTY else lambda _: None)
        own.set_result(None)
        children.append(child)

    children: list[Any] = []
    weight = me.mine(3).requires_grad_()
    weight.register_post_accumulate_grad_hook(add)
    weight.sum().backward() if future == "in_backward" else add()
    wait_until(lambda: has_ended(children[0]))
    if me.rank != FAULTY:
        with blames_the_faulty_rank(me, wigwag.AbortError):
            dist.destroy_process_group(failing)


@pytest.mark.jobs("cpu3")
def test_an_error_keeps_its_type_through_a_hook_of_ddp(me: Rank) -> None:
    def hook(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        return mismatch(me).get_future().then(lambda done: done.value()[0])

    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    model.register_comm_hook(None, hook)
    with blames_the_faulty_rank(me, wigwag.MismatchError):
        model(me.mine(4)).sum().backward()
    dist.destroy_process_group()  # does not raise it again


def completed_by_callback(future: Any, result: object) -> Any:
    own: Any = torch.futures.Future()
    future.add_done_callback(lambda _: own.set_result(result))
    return own


def completed_by_thread(work: Any, result: object) -> Any:
    own: Any = torch.futures.Future()
    threading.Thread(target=lambda: (wait_until(work.is_completed), own.set_result(result))).start()
    return own


@pytest.mark.jobs("cpu3")
@pytest.mark.parametrize("by", ["callback", "thread"])
def test_a_hook_that_completes_its_own_future_does_not_hide_an_error(me: Rank, by: str) -> None:
    def hook(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if by == "thread":
            return completed_by_thread(mismatch(me, group), bucket.buffer())
        return completed_by_callback(mismatch(me, group).get_future(), bucket.buffer())

    group, model = dist.new_group(), DistributedDataParallel(torch.nn.Linear(4, 4))
    model.register_comm_hook(None, hook)
    with blames_the_faulty_rank(me, wigwag.MismatchError):
        model(me.mine(4)).sum().backward()


@pytest.mark.jobs("cpu3")
def test_an_error_passes_through_the_futures_that_callbacks_complete(me: Rank) -> None:
    def handle(future: Any) -> None:
        with pytest.raises(wigwag.MismatchError):
            future.value()
        handled.set_result("handled")

    handled: Any = torch.futures.Future()
    own = completed_by_callback(mismatch(me).get_future(), "unreduced values")
    chained = own.then(lambda _: "unreduced values")
    for future in (own, chained, completed_by_callback(chained, "unreduced values")):
        with blames_the_faulty_rank(me, wigwag.MismatchError):
            future.wait()
    own.then(handle).wait()
    assert handled.wait() == "handled"


@pytest.mark.jobs("cpu2")
def test_a_callback_may_ignore_an_error_that_is_not_a_calls(me: Rank) -> None:
    own: Any = torch.futures.Future()
    failed = own.then(lambda _: 1 / 0)
    own.set_result(None)
    assert completed_by_callback(failed, 1).wait() == failed.then(lambda _: 1).wait() == 1


@pytest.mark.jobs("cpu3")
@pytest.mark.parametrize("async_op", [False, True])
def test_a_mismatch_that_was_raised_stands_for_its_own_group_alone(
    me: Rank, async_op: bool
) -> None:
    first, second = dist.new_group(), dist.new_group()
    with blames_the_faulty_rank(me, wigwag.MismatchError):
        data = me.mine(9 + (me.rank == FAULTY))
        dist.all_reduce(data, group=first, async_op=async_op).wait()
    for group in (first, second):
        wait_until(mismatch(me, group).is_completed)
    dist.destroy_process_group(first)
    with blames_the_faulty_rank(me, wigwag.MismatchError):
        dist.destroy_process_group(second)


def test_abort_ends_the_waits_of_all_ranks(me: Rank) -> None:
    line_up(me)
    if me.rank == FAULTY:
        me.barrier()
        me.group.abort()
        return
    work = dist.all_reduce(me.mine(9), async_op=True)
    me.barrier()
    with blames_the_faulty_rank(me, wigwag.AbortError):
        work.wait()


WAITS: dict[str, Callable[[torch.Tensor], object]] = {
    "blocking": dist.all_reduce,
    "work": lambda data: dist.all_reduce(data, async_op=True).wait(),
    "future": lambda data: dist.all_reduce(data, async_op=True).get_future().wait(),
    "receive": lambda data: dist.recv(data, 1),
    "new_group": lambda data: dist.new_group(),
}


def press_ctrl_c_soon() -> None:
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


@pytest.mark.jobs("cpu2", "cuda2")
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(me: Rank, wait: str) -> None:
    data = me.mine(9)
    line_up(me)
    if me.rank == 1:
        return
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        try:
            press_ctrl_c_soon()
            WAITS[wait](data)
            data.cpu()
        finally:
            time.sleep(0)  # where torch's wait has raised, Python sees the signal only afterwards
    assert time.monotonic() - start < GROUP_TIMEOUT.total_seconds() / 2


@pytest.mark.jobs("cpu2", "cuda2")
def test_ctrl_c_outside_a_wait_leaves_the_calls_in_flight_alone(me: Rank) -> None:
    data = me.mine(9)
    line_up(me)
    if me.rank == 0:
        work = dist.all_reduce(data, async_op=True)
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c_soon()
            time.sleep(GROUP_TIMEOUT.total_seconds())
        time.sleep(0.7)  # longer than Wigwag lets a Ctrl-C stay unhandled
        me.barrier()
        work.wait()
    else:
        me.barrier()
        dist.all_reduce(data)
    same(data, me.all(9).sum(0))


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
