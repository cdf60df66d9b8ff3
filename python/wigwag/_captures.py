"""Keeps the output of a failed CUDA call out of the lasting state that a CUDA graph updates.

No gate can raise in the middle of a replay. If the graph has no call before the update, the replay
as a whole is the gate. Otherwise the graph saves the state, and restores it if a call has failed.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from wigwag import _C


@dataclass
class _Capture:
    earlier_calls: int
    is_gate: bool = False

    def has_calls(self) -> bool:
        return _C.captured_calls() > self.earlier_calls


@dataclass
class _Step:
    """A step of an optimizer that is being captured."""

    optimizer: Any
    restore: Callable[[], None]
    known_state: set[int]
    is_saved: bool = False
    found_inf: torch.Tensor | None = None  # ours
    earlier_found_inf: torch.Tensor | None = None  # a GradScaler's

    def save(self) -> None:
        weights = [
            weight
            for group in self.optimizer.param_groups
            for weight in group["params"]
            if weight.requires_grad or weight.grad is not None
        ]
        self.restore = save(weights + _state_of(self.optimizer), makes_calls=True)
        self.is_saved = True

    def put_back_found_inf(self) -> None:
        attributes = vars(self.optimizer)
        if self.found_inf is not None and attributes.get("found_inf") is self.found_inf:
            del attributes["found_inf"]
            if self.earlier_found_inf is not None:
                attributes["found_inf"] = self.earlier_found_inf


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps: list[_Step] = []  # one optimizer's step may call another's


_latest: _Capture | None = None  # torch allows one capture at a time
_thread = _Thread()


def noting_capture(capture_begin: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(capture_begin)
    def begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        global _latest
        _drop_unfinished_steps()
        _latest = _Capture(_C.captured_calls()) if _C.prepare_for_capture() else None
        graph._wigwag_capture = _latest
        capture_begin(graph, *args, **kwargs)

    return begin


def gating_replay(replay: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(replay)
    def gated(graph: Any) -> None:
        # Nothing is known of a graph from before the process had a group on the GPU.
        capture = getattr(graph, "_wigwag_capture", None)
        if capture is None or capture.is_gate:
            _C.await_cuda_calls()
        replay(graph)
        if capture is not None and capture.has_calls():
            _C.note_replay(_device())

    return gated


def _current() -> _Capture | None:
    return _latest if _latest and torch.cuda.is_current_stream_capturing() else None


def is_capturing() -> bool:
    return _current() is not None


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _is_on_device(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.device == _device()  # a CPU tensor must not start CUDA


def plain_tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """What the tensors among `values` hold on this GPU. Autograd does not see writes to these."""
    for value in values:
        if is_traceable_wrapper_subclass(value):  # such as a DTensor
            yield from plain_tensors(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor) and _is_on_device(value):
            yield value.data


def _restore_if_failed(saved: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    if saved:
        has_failed = _C.enqueue_failure_test(_device())
        for tensor, old in saved:
            torch.where(has_failed, old, tensor, out=tensor)


def save(state: Iterable[object], makes_calls: bool = False) -> Callable[[], None]:
    """Call this before an update of `state`, and its result afterwards.

    `makes_calls` says that the update itself may make calls. Outside a capture it does nothing.
    """
    capture = _current()
    if capture is None:
        return lambda: None
    is_saved = makes_calls or capture.has_calls()
    saved = [(tensor, tensor.clone()) for tensor in plain_tensors(state if is_saved else ())]

    def restore() -> None:
        if is_saved and capture.has_calls():
            _restore_if_failed(saved)
        else:
            capture.is_gate = True

    return restore


def _skips_on_found_inf(optimizer: Any) -> bool:
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) and all(
        group["fused"] for group in optimizer.param_groups
    )


def _state_of(optimizer: Any) -> list[object]:
    return tree_leaves(list(optimizer.state.values()))


def _drop_unfinished_steps() -> None:
    """A step that has raised never got to `after_step`."""
    while _thread.steps:
        _thread.steps.pop().put_back_found_inf()


def before_step(optimizer: Any, makes_calls: bool) -> None:
    capture = _current()
    if capture is None:
        _drop_unfinished_steps()
        return
    step = _Step(optimizer, lambda: None, set(map(id, _state_of(optimizer))))
    if capture.has_calls() and not makes_calls and _skips_on_found_inf(optimizer):
        step.found_inf = _C.enqueue_failure_test(_device()).float()
        step.earlier_found_inf = getattr(optimizer, "found_inf", None)
        if step.earlier_found_inf is not None:
            step.found_inf = torch.maximum(step.found_inf, step.earlier_found_inf)
        optimizer.found_inf = step.found_inf
    elif makes_calls or capture.has_calls():
        step.save()
    else:
        capture.is_gate = True
    _thread.steps.append(step)


def before_call_in_step() -> None:
    if _current() is not None:
        for step in _thread.steps:
            if not step.is_saved:
                step.save()


def after_step(optimizer: Any) -> None:
    capture = _current()
    if capture is None or not _thread.steps or _thread.steps[-1].optimizer is not optimizer:
        return
    step = _thread.steps.pop()
    step.put_back_found_inf()
    step.restore()
    if capture.has_calls():  # state that the step has made has no earlier value
        made = plain_tensors(v for v in _state_of(optimizer) if id(v) not in step.known_state)
        _restore_if_failed([(tensor, tensor.new_zeros(())) for tensor in made])
