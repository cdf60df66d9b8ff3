"""Nothing reads, stores or passes on the output of a failed CUDA call before its exception."""

import contextlib
import copy
import io
import logging
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.jobs("cuda2")


def delay_stream() -> None:
    """So that the host has long gone on when a call fails."""
    torch.cuda._sleep(100_000_000)  # cycles: about 50 ms


def connected_group(me: Rank, ranks: list[int] | None = None) -> Any:
    group = dist.new_group(ranks)
    if ranks is None or me.rank in ranks:
        dist.all_reduce(me.mine(1), group=group)
        dist.barrier(group)
    return group


def fail(me: Rank, group: Any, data: torch.Tensor, async_op: bool = False) -> Any:
    """Enqueues a call on whose size the ranks disagree."""
    delay_stream()
    return dist.all_reduce(data[me.rank :], group=group, async_op=async_op)


def to_host_then(wait: Callable[[], object]) -> Callable[[torch.Tensor], object]:
    return lambda data: (data.to("cpu", non_blocking=True), wait())


def poll(query: Callable[[], bool]) -> None:
    while not query():
        pass


def device_neutral_event() -> Any:
    event = torch.Event("cuda")
    event.record()
    return event


def log(message: str, *arguments: object) -> None:
    logger = logging.Logger("test")
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    logger.warning(message, *arguments)


READS: dict[str, Callable[[torch.Tensor], object]] = {
    "item": lambda data: data[-1].item(),
    "if": lambda data: 1 if data[-1] else 0,
    "index": lambda data: range(data[-1]),
    "format": lambda data: f"{data[-1]}",
    "str": str,
    "list": lambda data: data.tolist(),
    "cpu": lambda data: data.cpu(),
    "storage": lambda data: data.untyped_storage().cpu(),
    "equal": lambda data: data.equal(data + 1),
    "mask": lambda data: len(data[data > 0]),
    "unique": lambda data: len(data.unique()),
    "inference": torch.inference_mode()(lambda data: data.sum().item()),
    "dlpack": lambda data: data.__dlpack__(),
    "to_dlpack": lambda data: torch.to_dlpack(data),
    "logging": lambda data: log("%d", data[-1]),
    "array_interface": lambda data: data.__cuda_array_interface__,
    "check": lambda data: wigwag.check(),
    "device": to_host_then(torch.cuda.synchronize),
    "accelerator": to_host_then(torch.accelerator.synchronize),
    "stream": to_host_then(lambda: torch.cuda.current_stream().synchronize()),
    "any_stream": to_host_then(lambda: torch.accelerator.current_stream().synchronize()),
    "event": to_host_then(lambda: torch.cuda.current_stream().record_event().synchronize()),
    "any_event": to_host_then(lambda: device_neutral_event().synchronize()),
    "query": to_host_then(lambda: poll(torch.cuda.current_stream().record_event().query)),
}


def test_every_way_to_read_an_output_raises_once(me: Rank) -> None:
    for name, read in READS.items():
        group, data = connected_group(me), me.mine(9).long() + 1
        read(data)  # loads its kernels
        me.barrier()
        fail(me, group, data)
        with pytest.raises(wigwag.MismatchError, match="of 8 int64"):
            read(data)
            pytest.fail(f"{name} did not raise")
        read(data)
        dist.destroy_process_group(group)


@pytest.mark.parametrize("how", ["wait", "future", "poll", "result"])
def test_the_output_of_an_asynchronous_call_raises(me: Rank, how: str) -> None:
    data = me.mine(9)
    work = fail(me, connected_group(me), data, async_op=True)
    with pytest.raises(wigwag.MismatchError):
        if how == "poll":
            poll(work.is_completed)
        else:
            {"wait": work.wait, "future": work.get_future().wait, "result": work.result}[how]()
        data.tolist()
    assert me.uses_nccl or data[me.rank :].isnan().all()
    assert work.get_future_result().wait() == 2  # WorkResult.COMM_ERROR


@pytest.mark.parametrize("add", ["then", "add_done_callback"])
@pytest.mark.parametrize("source", ["cuda_call", "cpu_call", "own"])
def test_a_callback_does_not_use_up_the_exception(me: Rank, add: str, source: str) -> None:
    group, data = connected_group(me), me.mine(9)
    own: Any = torch.futures.Future()
    futures = {"own": own, "cpu_call": dist.all_reduce(torch.ones(1), async_op=True).get_future()}
    futures["cpu_call"].wait()
    futures["cuda_call"] = fail(me, group, data, async_op=True).get_future()
    getattr(futures[source], add)(lambda _: futures["cuda_call"].wait()[0].tolist())
    own.set_result(None)
    with pytest.raises(wigwag.MismatchError):
        futures["cuda_call"].wait()[0].tolist()
    data.tolist()


class Unreadable:
    def __str__(self) -> str:
        raise wigwag.PeerError("as the output of a failed call would")


@pytest.mark.jobs("cpu2")
@pytest.mark.skipif(not wigwag._build_info.WITH_CUDA, reason="a build without CUDA has no gates")
def test_the_gates_that_need_no_gpu_to_be_tried(me: Rank) -> None:
    with pytest.raises(wigwag.PeerError):
        log("%s", Unreadable())

    weight = nn.Parameter(me.mine(9))
    weight.grad, optimizer = me.mine(9), torch.optim.SGD([weight], lr=1)
    for step in (optimizer.step, lambda closure: optimizer.step(closure=closure)):
        passes_only_once = mock.patch(
            "wigwag._C.await_cuda_calls", side_effect=[None, wigwag.PeerError("in the closure")]
        )
        with passes_only_once, pytest.raises(wigwag.PeerError):
            step(lambda: None)
    same(weight.detach(), me.mine(9))


def test_what_the_host_held_stays_as_it_was(me: Rank) -> None:
    path, data = me.folder / f"last{me.rank}.pt", me.mine(9)
    kept = data.cpu()
    torch.save(data, path)
    for store in (kept.copy_, lambda data: torch.save(data, path)):
        fail(me, connected_group(me), data)
        with pytest.raises(wigwag.MismatchError):
            store(data)
    same([kept, torch.load(path).cpu()], [me.mine(9).cpu()] * 2)


@pytest.mark.parametrize("caller", ["main", "other"])
def test_each_thread_gets_the_exception_once(me: Rank, caller: str) -> None:
    group, data = connected_group(me), me.mine(9)
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(me.device,)) as other:
        here, there = (lambda call: call()), (lambda call: other.submit(call).result())
        (here if caller == "main" else there)(lambda: fail(me, group, data))
        for run in (there, here) if caller == "main" else (here, there):
            with pytest.raises(wigwag.MismatchError):
                run(data.tolist)
            run(data.tolist)
    with ThreadPoolExecutor(1) as started_later:
        started_later.submit(data.tolist).result()


def test_a_call_that_raises_leaves_no_second_exception(me: Rank) -> None:
    group, data = connected_group(me), me.mine(9)
    if me.rank == 0:
        delay_stream()
        dist.all_reduce(data, group=group)
    me.barrier()
    if me.rank == 1:
        group.abort()
        return
    with pytest.raises(wigwag.AbortError):
        dist.all_reduce(torch.ones(1), group=group)
    assert me.uses_nccl or data.isnan().all()


def test_a_call_on_cpu_tensors_reports_it_and_healthy_groups_go_on(me: Rank) -> None:
    data = me.mine(9)
    work = fail(me, connected_group(me), data, async_op=True)
    poll(work.is_completed)
    with pytest.raises(wigwag.MismatchError):
        dist.all_reduce(torch.ones(1))
    for data in (me.mine(9), me.mine(9).cpu()):
        dist.all_reduce(data)
        same(data.to(me.device), me.all(9).sum(0))


def test_destroying_a_group_reports_it(me: Rank) -> None:
    group = connected_group(me)
    fail(me, group, me.mine(9))
    with pytest.raises(wigwag.MismatchError):
        dist.destroy_process_group(group)


def test_destroying_a_group_does_not_report_the_ranks_own_abort(me: Rank) -> None:
    group, data = connected_group(me), me.mine(9)
    me.barrier()
    if me.rank == 0:
        dist.all_reduce(data, group=group)
        group.abort()
        dist.destroy_process_group(group)
        with pytest.raises(wigwag.AbortError):
            data.tolist()
    me.barrier()


def test_an_abort_that_fails_no_call_hides_no_later_failure(me: Rank) -> None:
    aborted, failing = connected_group(me), connected_group(me)
    data, graph = me.mine(9), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(data, group=aborted)
    me.barrier()
    aborted.abort()
    del graph
    fail(me, failing, data)
    with pytest.raises(wigwag.MismatchError):
        dist.destroy_process_group(failing)


@pytest.mark.jobs("cuda3")
@pytest.mark.parametrize("how", ["collective", "message", "graph"])
def test_a_healthy_group_does_not_pass_it_on(me: Rank, how: str) -> None:
    failing, healthy = connected_group(me, [0, 1]), connected_group(me, [0, 2])
    data, graph = me.mine(9).long(), torch.cuda.CUDAGraph()

    def pass_on() -> None:
        if how == "message":
            (dist.send if me.rank == 0 else dist.recv)(data, 2 - me.rank, healthy)
        else:
            dist.broadcast(data, 0, healthy)

    if me.rank != 1:
        pass_on()
        with torch.cuda.graph(graph):
            dist.broadcast(data, 0, healthy)
    me.barrier()
    with pytest.raises(wigwag.AbortError if me.rank == 2 else wigwag.MismatchError) as raised:
        if me.rank == 0:
            fail(me, failing, data)
        if me.rank != 1:
            graph.replay() if how == "graph" else pass_on()
        # With NCCL the hosts find a mismatch at once, and rank 0 would then raise before it sends.
        me.barrier()
        if me.rank == 1:
            fail(me, failing, data)
        data.tolist()
    assert me.rank != 2 or "came after a failed call" in str(raised.value)
    me.barrier()


def test_each_replay_that_fails_raises(me: Rank) -> None:
    group, data, graph = connected_group(me), me.mine(9), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(data[me.rank :], group=group)
    for _ in range(2):
        graph.replay()
        with pytest.raises(wigwag.MismatchError):
            data.tolist()
        data.tolist()


def test_one_exception_stands_for_the_replays_that_are_still_queued(me: Rank) -> None:
    group, data, graph = connected_group(me), me.mine(9), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(data[me.rank :], group=group)
    for _ in range(5):
        graph.replay()
        delay_stream()
    with pytest.raises(wigwag.MismatchError):
        poll(torch.cuda.current_stream().query)
    data.tolist()


@pytest.mark.parametrize("stride", [1, 2])
def test_a_message_of_another_dtype_in_a_graph(me: Rank, stride: int) -> None:
    group, graph = connected_group(me), torch.cuda.CUDAGraph()
    data = me.mine(8).view(torch.float32 if me.rank == 0 else torch.int32)
    with torch.cuda.graph(graph):
        (dist.send if me.rank == 0 else dist.recv)(data[::stride], me.next, group)
    graph.replay()
    with pytest.raises(wigwag.MismatchError, match="of another type"):
        data.tolist()


@pytest.mark.parametrize("when", ["before", "meanwhile"])
@pytest.mark.parametrize("how", ["wait", "future"])
def test_a_receive_from_a_rank_that_has_left(me: Rank, when: str, how: str) -> None:
    group, token = dist.new_group(), me.blank(2).long()
    if me.rank == 1:
        if when == "meanwhile":
            me.barrier()
        dist.destroy_process_group(group)
        if when == "before":
            me.barrier()
        return
    if when == "before":
        me.barrier()
    with pytest.raises(wigwag.PeerError, match="left"):
        work = dist.irecv(token, 1, group)
        (work.get_future() if how == "future" else work).wait()
        if when == "meanwhile":
            me.barrier()
        token.tolist()
    token.tolist()


def test_a_send_to_a_rank_that_has_left(me: Rank) -> None:
    group = dist.new_group()
    if me.rank == 0:
        dist.send(me.mine(1_000_000), 1, group)
    me.barrier()
    if me.rank == 1:
        dist.destroy_process_group(group)
        return
    with pytest.raises(wigwag.PeerError, match="left"):
        dist.destroy_process_group(group)


def state_of(module: nn.Module, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    tensors = [
        value for name, value in module.state_dict().items() if name.endswith(("weight", "bias"))
    ]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    return [(t.to_local() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


@pytest.mark.ruins_ranks
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("moment", ["forward", "backward"])
def test_training_takes_nothing_from_a_failed_call(me: Rank, strategy: str, moment: str) -> None:
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(me.device)
    if strategy == "ddp":
        model: nn.Module = DistributedDataParallel(module)
    else:
        mesh = init_device_mesh("cuda", (me.size,))
        model = fully_shard(module, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(module.parameters())
    for step in range(3):
        model(me.mine(5, 6, salt=step)).square().mean().backward()
        optimizer.step()
    inputs, norm = me.mine(5, 6), module[1]
    state = state_of(module, optimizer)
    loss = model(inputs).square().mean() if moment == "backward" else None
    statistics = copy.deepcopy([norm.running_mean, norm.running_var])
    dist.barrier()
    me.barrier()
    if me.rank == 1:
        me.stop(signal.SIGKILL)
    with pytest.raises(wigwag.PeerError, match="rank 1"):
        (model(inputs).square().mean() if loss is None else loss).backward()
        pytest.fail("the backward pass has returned")
    same([norm.running_mean, norm.running_var], statistics)
    same(state_of(module, optimizer), state)


def test_a_failed_broadcast_leaves_a_buffer_that_is_alone_in_its_bucket(me: Rank) -> None:
    buffer = me.mine(9 + me.rank)
    with pytest.raises(wigwag.MismatchError):
        dist._broadcast_coalesced(connected_group(me), [buffer], 1 << 20, 0)
    same(buffer, me.mine(9 + me.rank))


def test_a_failed_step_of_a_sharded_optimizer_leaves_the_other_shards(me: Rank) -> None:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    weights = [nn.Parameter(me.mine(9 + me.rank, salt=salt)) for salt in me.ranks]
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.SGD, connected_group(me), lr=1)
    with pytest.raises(wigwag.MismatchError):
        optimizer.step()
    same([w.detach() for w in weights], [me.mine(9 + me.rank, salt=salt) for salt in me.ranks])


def test_a_backward_pass_does_not_raise_what_the_program_has_seen(me: Rank) -> None:
    model, data = DistributedDataParallel(nn.Linear(4, 4, device=me.device)), me.mine(9)
    model(me.mine(4)).sum().backward()
    fail(me, connected_group(me), data)
    with pytest.raises(wigwag.MismatchError):
        data.tolist()
    for _ in range(2):
        model(me.mine(4)).sum().backward()


def test_an_optimizer_takes_no_step_with_gradients_that_were_averaged_by_hand(me: Rank) -> None:
    weight = nn.Parameter(me.mine(9))
    weight.grad, optimizer = me.mine(9), torch.optim.SGD([weight], lr=1)
    fail(me, connected_group(me), weight.grad)
    with pytest.raises(wigwag.MismatchError):
        optimizer.step()
    same(weight.detach(), me.mine(9))


@pytest.mark.ruins_ranks
@pytest.mark.jobs("cpu3", "cuda3")
def test_the_manuals_example_for_going_on(me: Rank) -> None:
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(me.device)
    model, optimizer = DistributedDataParallel(module), torch.optim.SGD(module.parameters(), lr=0.1)
    losses = []
    for step in range(6):
        if step == 3:
            dist.barrier()
            me.barrier()
            if me.rank == 0:
                me.stop(signal.SIGKILL)
        optimizer.zero_grad()
        try:
            model(me.mine(5, 4, salt=step)).pow(3).mean().backward()
            optimizer.step()
        except wigwag.Error:
            losses.append(wigwag.shrink())
            del model
            model = DistributedDataParallel(module)
    assert losses == [[0]]
    mine = nn.utils.parameters_to_vector(module.parameters()).detach()
    first = mine.clone()
    dist.broadcast(first, 0)
    same(mine, first)  # which NaN is not
    assert all(buffer.isfinite().all() for buffer in module.buffers())


def test_a_forked_child_knows_nothing_of_it(me: Rank) -> None:
    data = me.mine(9)
    poll(fail(me, connected_group(me), data, async_op=True).is_completed)
    if (child := os.fork()) == 0:
        try:
            torch.save(torch.ones(1).item(), me.folder / f"child{me.rank}.pt")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(wigwag.MismatchError):
        data.tolist()


@pytest.mark.ruins_ranks
def test_a_large_message_whose_sender_dies_arrives_whole_or_raises(me: Rank) -> None:
    count, group = 10_000_001, dist.new_group()
    data = me.mine(count)
    for _ in range(5):  # ranks on one GPU map each other's memory
        (dist.send if me.rank == 1 else dist.recv)(data, me.next, group)
        torch.cuda.synchronize()
        me.barrier()
    if me.rank == 1:
        dist.send(me.mine(count, salt=1), 0, group)
        me.barrier()
        me.stop(signal.SIGKILL)
    work = dist.irecv(data, 1, group)
    assert work._source_rank() == 1  # waits for the match
    me.barrier()
    with pytest.raises(wigwag.PeerError, match="died"):
        dist.all_reduce(torch.ones(1))
    time.sleep(1)  # the driver must not free the message with the dead process's memory
    scribbles = torch.ones(1 << 27, device=me.device)
    is_on_the_gpu = not me.uses_nccl and torch.cuda.device_count() == 1
    with contextlib.nullcontext() if is_on_the_gpu else pytest.raises(wigwag.PeerError):
        work.wait()
        same(data, me.of(1, count, salt=1))
    del scribbles
