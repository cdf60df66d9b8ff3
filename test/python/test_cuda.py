"""Streams and graphs."""

import contextlib
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, same

pytestmark = pytest.mark.jobs("cuda2")
COUNT = 1_000_003


def delay_stream() -> None:
    torch.cuda._sleep(100_000_000)  # cycles: about 50 ms


@pytest.mark.parametrize("how", ["blocking", "wait", "future", "message"])
def test_calls_are_ordered_between_a_slow_producer_and_a_consumer(me: Rank, how: str) -> None:
    source, data, received = me.mine(COUNT), me.blank(COUNT), me.blank(COUNT)
    want = me.of(me.previous, COUNT) if how == "message" else me.all(COUNT).sum(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_stream()
        data.copy_(source)
        if how == "blocking":
            dist.all_reduce(data)
        elif how == "wait":
            dist.all_reduce(data, async_op=True).wait()
        elif how == "future":
            future = dist.all_reduce(data, async_op=True).get_future()
            data = future.then(lambda done: done.value()[0].clone()).wait()
        else:
            dist.isend(data, me.next)
            dist.recv(received, me.previous)
            data = received
        consumed = data.clone()
    torch.cuda.synchronize()
    same(consumed, want)


@pytest.mark.parametrize("how", ["blocking", "wait", "receive"])
def test_the_host_does_not_wait_for_the_peer(me: Rank, how: str) -> None:
    def call(data: torch.Tensor) -> None:
        if how == "receive":
            (dist.send if me.rank == 1 else dist.recv)(data, me.next)
        elif work := dist.all_reduce(data, async_op=how == "wait"):
            work.wait()

    data = me.mine(COUNT)
    if me.rank == 1:
        me.barrier()  # only once rank 0's call has returned
    call(data)
    if me.rank == 0:
        me.barrier()
    same(data, me.of(1, COUNT) if how == "receive" else me.all(COUNT).sum(0))


def test_a_freed_input_is_not_reused_before_the_collective_has_read_it(me: Rank) -> None:
    gathered, data = me.blank(me.size, COUNT), me.mine(COUNT)
    if me.rank == 1:
        me.barrier()
    first = dist.all_reduce(me.blank(1), async_op=True)  # holds rank 0's next call back
    dist.all_gather_into_tensor(gathered, data, async_op=True)
    del data
    scribbles = [me.blank(COUNT) for _ in range(8)]
    if me.rank == 0:
        me.barrier()
    first.wait()
    dist.barrier()
    same(gathered, me.all(COUNT))
    same(scribbles[0], me.blank(COUNT))


def test_cpu_and_cuda_calls_share_a_group(me: Rank) -> None:
    on_gpu, on_cpu = me.mine(COUNT), me.mine(COUNT).cpu()
    delay_stream()
    works = [dist.all_reduce(data, async_op=True) for data in (on_gpu, on_cpu)]
    for work in works:
        work.wait()
    same([on_gpu, on_cpu.to(me.device)], [me.all(COUNT).sum(0)] * 2)


LARGE_VIEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "transposed": lambda flat: flat.view(4099, -1).t(),
    "every_other": lambda flat: flat[1::2],
    "long_rows": lambda flat: flat.view(2, 1, -1)[:, :, 5:],
    "complex": lambda flat: flat.view(torch.complex128)[::2],
    "opaque": lambda flat: flat.view(torch.bits16)[1::2],
}


@pytest.mark.parametrize("captured", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize("name", LARGE_VIEWS)
def test_a_strided_message_takes_little_memory(me: Rank, name: str, captured: bool) -> None:
    def part_of(flat: torch.Tensor) -> torch.Tensor:
        elements = LARGE_VIEWS[name](flat)
        return elements.view(torch.int16) if name == "opaque" else elements

    count = 4099 * 4096  # 64 MiB
    data, want = me.mine(count), me.mine(count)
    part_of(want).copy_(part_of(me.of(0, count)))
    view, graph = LARGE_VIEWS[name](data), torch.cuda.CUDAGraph()
    dist.barrier()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph) if captured else contextlib.nullcontext():
        (dist.send if me.rank == 0 else dist.recv)(view, me.next)
    if captured:
        graph.replay()
    torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before <= 5 << 20
    assert torch.equal(data, want)


def test_a_strided_message_meets_a_plain_one(me: Rank) -> None:
    source, received = me.of(0, 1500, 2001), me.blank(2001, 1500)
    if me.rank == 0:
        dist.send(source.t(), 1)
        received = me.blank(1500, 2001).t()
        dist.recv(received, 1)
    else:
        dist.recv(received, 0)
        dist.send(received, 0)
    same(received, source.t())


def replay_with_new_inputs(me: Rank, step: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """The captured `step` must give what it gives eagerly, with eager calls between replays."""
    data = me.mine(me.size, 5000)
    step(data)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step(data)
    for salt in range(1, 4):
        data.copy_(me.mine(me.size, 5000, salt=salt))
        graph.replay()
        same(result, step(data))


@pytest.mark.parametrize("async_op", [False, True])
def test_collectives_in_a_graph(me: Rank, async_op: bool) -> None:
    def step(data: torch.Tensor) -> torch.Tensor:
        def run(call: Callable[..., Any], *arguments: object) -> None:
            if work := call(*arguments, async_op=async_op):
                work.wait()

        whole, part, swapped = data + 1, torch.empty_like(data[0]), torch.empty_like(data)
        run(dist.all_reduce, whole[:, ::2])
        run(dist.all_to_all_single, swapped, whole)
        run(dist.reduce_scatter_tensor, part, swapped)
        run(dist.broadcast, part[:100], 1)
        run(dist.all_gather, list(whole.flip(0)), part)
        run(dist.all_gather_into_tensor, whole, part)
        return whole

    replay_with_new_inputs(me, step)


@pytest.mark.parametrize("stride", [1, 2])
def test_messages_in_a_graph(me: Rank, stride: int) -> None:
    def step(data: torch.Tensor) -> torch.Tensor:
        received = -data
        ring = [
            dist.P2POp(dist.isend, data[:, ::stride], me.next),
            dist.P2POp(dist.irecv, received[:, ::stride], me.previous),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        (dist.send if me.rank == 0 else dist.recv)(received[0], me.next)
        return received

    replay_with_new_inputs(me, step)


def test_the_first_call_of_a_group_cannot_be_captured(me: Rank) -> None:
    group, data = dist.new_group(), me.mine(9)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        data += 1
        with pytest.raises(wigwag.ArgumentError, match="Run a collective first"):
            dist.all_reduce(data, group=group)


def test_an_empty_message_keeps_its_flag_until_the_stream_has_waited(me: Rank) -> None:
    empty = me.blank(0)
    for _ in range(3):
        if me.rank == 1:
            me.barrier()
            dist.send(empty, 0)
            dist.recv(empty, 0)
            continue
        torch.cuda._sleep(200_000_000)  # cycles: so the stream comes to its wait after the send
        (work := dist.irecv(empty, 1)).wait()
        me.barrier()
        work.wait(timedelta(seconds=60))
        del work
        dist.send(empty, 1)
    torch.cuda.synchronize()


def test_the_future_of_a_receive_holds_up_no_collective(me: Rank) -> None:
    me.start_group("prompt", timeout=timedelta(seconds=20))
    data, received = me.mine(9), me.blank(9)
    dist.all_reduce(data)
    for salt in range(40):  # more than a pool of torch's has streams
        future = dist.irecv(received, 1).get_future() if me.rank == 0 else None
        dist.all_reduce(data, dist.ReduceOp.MAX, async_op=True).wait()
        future.wait() if future else dist.send(me.mine(9, salt=salt), 0)
        same(received, me.of(1, 9, salt=salt) if future else me.blank(9))


def exchange(me: Rank, data: torch.Tensor, received: torch.Tensor, group: Any = None) -> None:
    for work in dist.isend(data, me.next, group), dist.irecv(received, me.previous, group):
        work.wait()
    torch.cuda.synchronize()


def test_a_large_message_between_ranks_on_one_gpu_pins_little(me: Rank) -> None:
    if torch.cuda.device_count() > 1:
        pytest.skip("needs ranks that share a GPU")
    count = 25 << 20  # 100 MiB
    data, received = me.mine(count), me.blank(count)
    for _ in range(4):  # the ranks map each other's memory
        exchange(me, data[:COUNT], received[:COUNT])
        me.barrier()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    exchange(me, data, received)
    assert torch.cuda.host_memory_stats()["allocated_bytes.peak"] - before < 17 << 20
    same(received, me.of(me.previous, count))


@pytest.mark.parametrize("how", ["wait", "timeout", "poll", "future", "any_source", "never"])
def test_a_message_of_many_chunks_ends_however_it_is_waited_for(me: Rank, how: str) -> None:
    count = 10_000_001
    group, received = dist.new_group(), me.blank(count)
    for salt in range(5):  # the first ones go through the host
        work = dist.irecv(received, None if how == "any_source" else me.previous, group, tag=3)
        future = work.get_future() if how == "future" else None
        me.barrier()
        dist.send(data := me.mine(count, salt=salt), me.next, group, tag=3)
        data.zero_()
        if how == "never":
            group._wait_for_pending_works()
        while how == "poll" and not work.is_completed():
            pass
        work.wait(timedelta(seconds=60)) if how == "timeout" else (future or work).wait()
        same(received, me.of(me.previous, count, salt=salt))
    dist.destroy_process_group(group)


@pytest.mark.parametrize("count", [COUNT, 10_000_001])
def test_a_receive_that_is_waited_for_late_does_not_time_its_sender_out(
    me: Rank, count: int
) -> None:
    group, data, received = dist.new_group(), me.mine(count), me.blank(count)
    for _ in range(4):
        exchange(me, data, received, group)
    work = dist.irecv(received.zero_(), me.previous, group)
    torch.cuda.synchronize()
    me.barrier()
    group.set_timeout(timedelta(seconds=1))
    dist.send(data, me.next, group)
    time.sleep(1.5)
    group.set_timeout(timedelta(seconds=60))
    work.wait()
    same(received, me.of(me.previous, count))
    dist.destroy_process_group(group)
