"""Lasting state takes nothing from a failed CUDA call in a graph or in compiled code."""

import contextlib
import copy
import signal
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, same
from test_cuda_failures import connected_group, delay_stream, fail
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

pytestmark = pytest.mark.jobs("cuda2")
needs_gates = pytest.mark.skipif(
    not wigwag._build_info.WITH_CUDA, reason="a build without CUDA has no gates"
)

Step = Callable[[], object]


def optimizers(capturable: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    names = "Adadelta", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"
    for name in (*names, "SGD"):
        options = {"momentum": 0.5} if name == "SGD" else {"capturable": capturable}
        yield name, options | {"foreach": False}
        yield name, options | {"foreach": True}
        if name in ("Adam", "AdamW", "SGD"):
            yield name, options | {"fused": True}


def state_of(optimizer: optim.Optimizer) -> list[torch.Tensor]:
    values = [value for state in optimizer.state.values() for value in state.values()]
    return [tensor.detach().clone() for tensor in optimizer.param_groups[0]["params"] + values]


def stepped_once(me: Rank, name: str, **options: Any) -> tuple[Any, torch.Tensor]:
    """An optimizer that has its state, and the gradient of its one weight."""
    weight = nn.Parameter(me.mine(9))
    weight.grad = me.mine(9, salt=1) + 1
    optimizer = getattr(optim, name)([weight], lr=0.5, **options)
    optimizer.step()
    return optimizer, weight.grad


def captured(step: Step) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def check_replays(
    me: Rank, group: Any, step: Step, state: Callable[[], Any], eager: Step, is_gate: bool = False
) -> None:
    """A replay must do what `eager` does and returns, and nothing if its call in `group` fails."""
    graph = captured(step)
    assert graph._wigwag_capture.is_gate == is_gate
    for _ in range(2):
        graph.replay()
        same(state(), eager(), 1e-4)
    before = state()
    if me.rank == 0:
        for _ in range(1 if is_gate else 2):  # a gate would raise at the second
            graph.replay()
    else:
        fail(me, group, me.mine(1000))
    with pytest.raises(wigwag.MismatchError):
        torch.cuda.synchronize()
    same(state(), before)
    me.barrier()
    del graph
    dist.destroy_process_group(group)


@contextlib.contextmanager
def noting(case: object) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"with {case}") from error


def check_optimizer(me: Rank, name: str, options: dict[str, Any], closure: bool = False) -> None:
    group = connected_group(me)
    (optimizer, gradient), (twin, twins) = (stepped_once(me, name, **options) for _ in range(2))

    def step() -> None:
        def average() -> None:
            dist.all_reduce(gradient, dist.ReduceOp.AVG, group)

        if not closure:
            average()
        optimizer.step(average if closure else None)

    def eager() -> object:
        dist.all_reduce(twins, dist.ReduceOp.AVG)
        twin.step()
        return state_of(twin)

    check_replays(me, group, step, lambda: state_of(optimizer), eager)
    assert not hasattr(optimizer, "found_inf")


def test_a_captured_step_takes_nothing_from_a_call_in_its_graph(me: Rank) -> None:
    for name, options in optimizers(capturable=True):
        with noting((name, options)):
            check_optimizer(me, name, options)


def test_a_captured_step_takes_nothing_from_a_call_in_its_closure(me: Rank) -> None:
    check_optimizer(me, "Adam", {"capturable": True, "fused": True}, closure=True)


@pytest.mark.parametrize("overflows", [False, True])
def test_a_captured_step_with_a_scaler(me: Rank, overflows: bool) -> None:
    def training(group: Any) -> tuple[Step, Callable[[], Any]]:
        optimizer, gradient = stepped_once(me, "Adam", capturable=True, fused=True)
        scaler = torch.GradScaler("cuda", init_scale=4.0)
        unscaled = me.mine(9) + (torch.inf if overflows else 1)

        def state() -> Any:
            return [*state_of(optimizer), scaler._scale.clone(), scaler._growth_tracker.clone()]

        def step() -> Any:
            gradient.copy_(scaler.scale(unscaled))
            dist.all_reduce(gradient, group=group)
            scaler.step(optimizer)
            scaler.update()
            return state()

        step()
        return step, state

    group = connected_group(me)
    check_replays(me, group, *training(group), training(None)[0])


@pytest.mark.parametrize("how", ["batch", "instance", "compiled", "broadcast"])
def test_captured_statistics_take_nothing_from_a_call_in_their_graph(me: Rank, how: str) -> None:
    def training(group: Any) -> tuple[Step, Callable[[], Any]]:
        kind = nn.InstanceNorm1d if how == "instance" else nn.BatchNorm1d
        norm, data = kind(4, track_running_stats=True, device=me.device), me.mine(2, 4, 5)
        forward = torch.compile(norm) if how == "compiled" else norm

        def state() -> Any:
            return [norm.running_mean.clone(), norm.running_var.clone()]

        def step() -> Any:
            if how == "broadcast":
                dist._broadcast_coalesced(group, [norm.running_mean, norm.running_var], 1 << 20, 1)
            else:
                dist.all_reduce(data, group=group)
            forward(data)
            return state()

        step()
        return step, state

    group = connected_group(me)
    check_replays(me, group, *training(group), training(me.group)[0])


@pytest.mark.parametrize("what", ["optimizer", "statistics", "neither"])
def test_a_graph_with_an_update_and_no_call_is_a_gate(me: Rank, what: str) -> None:
    group = connected_group(me)
    optimizer, gradient = stepped_once(me, "Adam", capturable=True)
    norm = nn.BatchNorm1d(3, device=me.device)
    step = {
        "optimizer": optimizer.step,
        "statistics": lambda: norm(gradient.view(3, 3)),
        "neither": gradient.neg,
    }[what]
    step()
    graph = captured(step)

    def state() -> torch.Tensor:
        return torch.cat([tensor.flatten() for tensor in [*state_of(optimizer), norm.running_mean]])

    before = state()
    fail(me, group, gradient)
    if what == "neither":
        graph.replay()
    with pytest.raises(wigwag.MismatchError):
        torch.cuda.synchronize() if what == "neither" else graph.replay()
    same(state(), before)
    gradient.copy_(me.mine(9))
    graph.replay()  # it holds no call, so it stays usable
    assert state().isfinite().all()
    assert state().equal(before) == (what == "neither")


@pytest.mark.ruins_ranks
def test_compiled_statistics_take_nothing_from_a_failed_unshard(me: Rank) -> None:
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU()).to(me.device)
    norm, inputs = module[1], me.mine(5, 6)
    module.forward = torch.compile(module.forward, fullgraph=True)
    fully_shard(module, mesh=init_device_mesh("cuda", (me.size,)))
    for _ in range(2):
        module(inputs).square().mean().backward()
    before = copy.deepcopy(list(norm.buffers()))
    dist.barrier()
    if me.rank == 0:
        torch.cuda._sleep(2_000_000_000)  # so that the host gets to the compiled code first
    me.barrier()
    if me.rank == 1:
        me.stop(signal.SIGKILL)
    with pytest.raises(wigwag.PeerError, match="rank 1"):
        module(inputs).tolist()
    same(list(norm.buffers()), before)


def test_compiled_statistics_take_nothing_from_a_call_in_the_same_code(me: Rank) -> None:
    from torch.distributed._functional_collectives import all_reduce

    group, norm, data = connected_group(me), nn.BatchNorm1d(4, device=me.device), me.mine(5, 4)
    forward = torch.compile(lambda data: norm(all_reduce(data, "sum", group)), fullgraph=True)
    forward(data)
    before = copy.deepcopy([norm.running_mean, norm.running_var])
    torch.cuda.synchronize()
    me.barrier()
    with pytest.raises(wigwag.MismatchError):
        delay_stream()
        (forward(data) if me.rank == 0 else all_reduce(data[1:], "sum", group)).tolist()
    same([norm.running_mean, norm.running_var], before)


@needs_gates
@pytest.mark.jobs("cpu2")
def test_what_a_capture_adds_to_a_step_on_a_simulated_gpu(me: Rank) -> None:
    from wigwag import _captures

    for name, options in optimizers(capturable=False):
        for has_failed in (False, True):
            (optimizer, gradient), (twin, _) = (stepped_once(me, name, **options) for _ in range(2))
            gradient.fill_(torch.nan) if has_failed else twin.step()
            with (
                noting((name, options, has_failed)),
                mock.patch.object(_captures, "_current", return_value=_captures._Capture(-1)),
                mock.patch.object(_captures, "_device"),
                mock.patch.object(_captures, "_is_on_device", return_value=True),
                mock.patch("wigwag._C.enqueue_failure_test", return_value=torch.tensor(has_failed)),
            ):
                optimizer.step()
                same(state_of(optimizer), state_of(twin))
                assert not hasattr(optimizer, "found_inf")


@needs_gates
@pytest.mark.jobs("cpu2")
def test_a_graph_whose_first_call_is_inside_a_step_is_a_gate(me: Rank) -> None:
    from wigwag import _captures

    optimizer, _ = stepped_once(me, "SGD")
    graph = mock.Mock(_wigwag_capture=_captures._Capture(0))
    with (
        mock.patch.object(_captures, "_current", return_value=graph._wigwag_capture),
        mock.patch("wigwag._C.captured_calls", return_value=0) as captured_calls,
    ):
        optimizer.register_step_pre_hook(lambda *_: captured_calls.configure_mock(return_value=1))
        optimizer.step()
    at_the_gate = mock.patch("wigwag._C.await_cuda_calls", side_effect=wigwag.PeerError("earlier"))
    with at_the_gate, pytest.raises(wigwag.PeerError):
        _captures.gating_replay(mock.Mock())(graph)


@needs_gates
@pytest.mark.jobs("cpu2")
def test_only_compiled_code_that_writes_to_a_vector_is_a_gate(me: Rank) -> None:
    import torch._inductor.debug  # noqa: F401 (compiled code uses it)
    from torch._inductor.output_code import CompiledFxGraph

    def run(written: list[int]) -> None:
        code = mock.Mock(mutated_input_idxs=written, _compile_context=None)
        CompiledFxGraph.__call__(code, [me.mine(4), me.mine(4, 4), me.mine(4).long()])

    with mock.patch("wigwag._C.await_cuda_calls", side_effect=wigwag.PeerError("at the gate")):
        run([0])  # on the CPU
        with mock.patch("wigwag._captures._is_on_device", return_value=True):
            run([])
            run([1, 2])
            with pytest.raises(wigwag.PeerError):
                run([0])
