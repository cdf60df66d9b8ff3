"""An optimizer that makes calls inside its step takes nothing from one that fails."""

import contextlib
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, same
from test_cuda_failures import connected_group, delay_stream, fail, poll
from test_cuda_state import check_replays, needs_gates, noting
from torch import nn, optim

pytestmark = pytest.mark.jobs("cuda2")


class Stepping(optim.Optimizer):
    """Its step is whatever `update` does to its one weight."""

    def __init__(self, start: torch.Tensor, update: Callable[[torch.Tensor], object]) -> None:
        self.weight, self.update = nn.Parameter(start, requires_grad=False), update
        self.weight.grad = torch.zeros_like(start)
        super().__init__([self.weight], {})

    def step(self, closure: Any = None) -> None:
        if closure:
            closure()
        self.update(self.weight)


def is_updating() -> bool:
    is_on = wigwag._C.set_updating_weights(False)
    wigwag._C.set_updating_weights(is_on)
    return is_on


WAITS: dict[str, Callable[[Any, Callable[[], object]], object]] = {
    "wait": lambda work, then: (work.wait(), then()),
    "result": lambda work, then: (work.result(), then()),
    "poll": lambda work, then: (poll(work.is_completed), then()),
    "future": lambda work, then: (work.get_future().wait(), then()),
    "all": lambda work, then: (torch.futures.wait_all([work.get_future()]), then()),
    "callback": lambda work, then: work.get_future().then(lambda _: then()).wait(),
}


def check_reduced_gradient(me: Rank, how: str) -> None:
    group, skipped = connected_group(me), 0

    def update(weight: torch.Tensor) -> None:
        gradient = me.mine(9)
        delay_stream()
        work = dist.all_reduce(gradient[skipped:], group=group, async_op=how != "blocking")
        WAITS[how](work, lambda: weight.sub_(gradient)) if work else weight.sub_(gradient)

    optimizer = Stepping(me.blank(9), update)
    optimizer.step()
    skipped = me.rank
    with pytest.raises(wigwag.MismatchError):
        optimizer.step()
    same(optimizer.weight.data, -1 - me.all(9).sum(0))
    assert not is_updating()
    dist.destroy_process_group(group)


def test_an_update_follows_a_call_only_if_that_has_succeeded(me: Rank) -> None:
    for how in ("blocking", *WAITS):
        with noting(how):
            check_reduced_gradient(me, how)


def test_a_call_from_before_the_step_is_waited_for_inside_it(me: Rank) -> None:
    gradient = me.mine(9)
    optimizer = Stepping(me.blank(9), lambda weight: (work.wait(), weight.sub_(gradient)))
    group = connected_group(me)
    with torch.cuda.stream(torch.cuda.Stream()):
        work = fail(me, group, gradient, async_op=True)
    with pytest.raises(wigwag.MismatchError):
        optimizer.step()
    same(optimizer.weight.data, me.blank(9))


def test_a_hook_of_the_step_makes_the_call(me: Rank) -> None:
    weight, group = nn.Parameter(me.mine(9)), connected_group(me)
    weight.grad, optimizer = me.mine(9), optim.SGD([weight], lr=1)
    optimizer.register_step_pre_hook(lambda *_: fail(me, group, weight.grad))
    with pytest.raises(wigwag.MismatchError):
        optimizer.step()
    same(weight.data, me.mine(9))


def check_written_weight(me: Rank, how: str, dtype: torch.dtype) -> None:
    group, count = connected_group(me), 4
    start = me.mine(me.size, 10).to(dtype)

    def update(weight: torch.Tensor) -> None:
        parts = (
            weight[:, : 2 * count : 2] if how == "strided" else weight.view(-1)[: me.size * count]
        )
        mine = me.mine(count, salt=1).to(dtype)
        delay_stream()
        if how == "message":
            works = [
                dist.P2POp(dist.isend, mine, me.next, group),
                dist.P2POp(dist.irecv, parts[:count], me.previous, group),
            ]
            works = dist.batch_isend_irecv(works)
        elif how == "strided":
            works = [dist.all_gather(list(parts), mine, group, async_op=True)]
        else:  # the second is not waited for, if the first fails
            works = [dist.all_gather_into_tensor(parts, mine, group, True) for _ in range(2)]
        for work in works:
            work.wait()

    optimizer = Stepping(start.clone(), update)
    optimizer.step()
    want, gathered = start.float(), me.all(4, salt=1).to(dtype).float()
    if how == "strided":
        want[:, :8:2] = gathered
    else:
        written = gathered[me.previous] if how == "message" else gathered.flatten()
        want.view(-1)[: len(written)] = written
    same(optimizer.weight.float(), want)
    me.barrier()
    count += me.rank
    with pytest.raises(wigwag.MismatchError):
        optimizer.step()
    same(optimizer.weight.float(), want)
    me.barrier()
    with contextlib.suppress(wigwag.MismatchError):  # a message's error is also its request's
        dist.destroy_process_group(group)


@pytest.mark.parametrize("how", ["gather", "strided", "message"])
def test_a_call_writes_into_a_weight_only_if_it_succeeds(me: Rank, how: str) -> None:
    me.start_group("bound", device_id=me.device)  # so that NCCL carries messages, where it can
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn):
        with noting(dtype):
            check_written_weight(me, how, dtype)


def test_a_receive_in_a_step_outlasts_the_failure_of_another_group(me: Rank) -> None:
    works = []
    optimizer = Stepping(me.blank(9), lambda weight: works.append(dist.irecv(weight, me.previous)))
    group = connected_group(me)
    optimizer.step()
    fail(me, group, me.mine(9))
    with pytest.raises(wigwag.MismatchError):
        torch.cuda.synchronize()
    me.barrier()
    dist.send(me.mine(9), me.next)
    works[0].wait()
    same(optimizer.weight.data, me.of(me.previous, 9))


def test_the_calls_of_a_step_share_the_memory_for_their_outputs(me: Rank) -> None:
    def update(weight: torch.Tensor) -> None:
        for work in [dist.broadcast(row, 0, group, async_op=True) for row in weight]:
            work.wait()

    group, optimizer = connected_group(me), Stepping(me.mine(16, 1 << 18), update)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < 2 * optimizer.weight[0].nbytes
    same(optimizer.weight.data, me.of(0, 16, 1 << 18))


@pytest.mark.parametrize("is_second_async", [False, True])
@pytest.mark.parametrize("is_in_step", [False, True])
def test_a_call_reads_the_output_of_the_one_before_through_copies(
    me: Rank, is_in_step: bool, is_second_async: bool
) -> None:
    def update(weight: torch.Tensor) -> None:
        rows = list(weight.flip(0)[:, :9])  # they do not lie back to back
        if me.rank == 1:
            delay_stream()
        dist.all_gather(rows, me.mine(9), group, async_op=True)
        work = dist.reduce_scatter(weight[0, :9], rows, group=group, async_op=is_second_async)
        if work:
            work.wait()

    group, optimizer = connected_group(me), Stepping(me.blank(me.size, 10), update)
    for _ in range(2):  # the first round loads kernels, which makes the host wait
        optimizer.weight.fill_(-1)
        optimizer.step() if is_in_step else update(optimizer.weight)
        same(optimizer.weight[0, :9], me.size * me.mine(9))


def test_torchs_model_averaging_takes_nothing_from_a_failed_call(me: Rank) -> None:
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    weight = nn.Parameter(me.mine(9 + me.rank))
    weight.grad = torch.zeros_like(weight)
    with pytest.raises(wigwag.MismatchError):
        PeriodicModelAverager(2, process_group=connected_group(me)).average_parameters([weight])
    same(weight.data, me.mine(9 + me.rank))


def test_an_optimizer_in_a_ddp_hook_takes_nothing_from_a_failed_call(me: Rank) -> None:
    module = nn.Linear(4, 4, bias=False, device=me.device)
    model = nn.parallel.DistributedDataParallel(module)
    model._register_fused_optim(optim.SGD, lr=1.0)
    for _ in range(3):
        want = module.weight.data - me.all(4).mean(0)
        model.zero_grad()
        model(me.mine(4)).sum().backward()
        same(module.weight.data, want)
    with pytest.raises(wigwag.MismatchError):
        model(me.mine(4)).sum().backward() if me.rank == 0 else fail(me, None, me.mine(9))
        torch.cuda.synchronize()
    same(module.weight.data, want)


def test_a_captured_step_takes_nothing_from_its_own_call(me: Rank) -> None:
    def stepping(group: Any) -> Stepping:
        def update(weight: torch.Tensor) -> None:
            dist.all_reduce(gradient := data.clone(), group=group)
            weight.sub_(gradient)

        return Stepping(me.blank(9), update)

    group, data = connected_group(me), me.mine(9)
    optimizer, twin = stepping(group), stepping(None)

    def eager() -> torch.Tensor:
        twin.step()
        return twin.weight.data

    check_replays(me, group, optimizer.step, optimizer.weight.data.clone, eager, is_gate=True)


@needs_gates
@pytest.mark.jobs("cpu2")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_calls_wait_only_inside_a_step_and_outside_its_closure(me: Rank, is_compiled: bool) -> None:
    seen = []

    @torch.compiler.disable
    def note(*_: object) -> None:
        seen.append(is_updating())

    @torch.compiler.disable
    def raising(_: object) -> None:
        raise ZeroDivisionError

    def outer(_: object) -> None:
        inner.step()
        with contextlib.suppress(ZeroDivisionError):
            failing.step()
        note()

    def run(optimizer: Stepping, **options: Any) -> None:
        def step() -> None:
            optimizer.step(**options)

        torch.compile(step, backend="eager", disable=not is_compiled)()

    inner, failing = Stepping(me.mine(1), note), Stepping(me.mine(1), raising)
    run(Stepping(me.mine(1), outer), closure=note)
    note()
    with pytest.raises(ZeroDivisionError):
        run(failing)
    note()
    assert seen == [False, True, True, False, False]
