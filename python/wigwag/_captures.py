"""Keeps the output of a failed CUDA call out of the lasting state that a CUDA graph updates.

No gate can raise in the middle of a replay. If the graph has no call before the update, the replay
as a whole is the gate. Otherwise the graph saves the state, and restores it if a call has failed.
"""

import functools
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


_latest: _Capture | None = None  # torch allows one capture at a time


def noting_capture(capture_begin: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(capture_begin)
    def begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        global _latest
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


class CapturedStep:
    """A step of an optimizer that is being captured."""

    def __init__(self, capture: _Capture, optimizer: Any, makes_calls: bool) -> None:
        self._capture = capture
        self._optimizer = optimizer
        self._known_state = set(map(id, _state_of(optimizer)))
        self._restore: Callable[[], None] | None = None
        self._found_inf: torch.Tensor | None = None
        self._scalers_found_inf: torch.Tensor | None = getattr(optimizer, "found_inf", None)
        if capture.has_calls() and not makes_calls and _skips_on_found_inf(optimizer):
            self._found_inf = _C.enqueue_failure_test(_device()).float()
            if self._scalers_found_inf is not None:
                self._found_inf = torch.maximum(self._found_inf, self._scalers_found_inf)
            optimizer.found_inf = self._found_inf
        elif makes_calls or capture.has_calls():
            self.save()
        else:
            capture.is_gate = True

    def save(self) -> None:
        """Does nothing the second time."""
        if self._restore is None:
            weights = [
                weight
                for group in self._optimizer.param_groups
                for weight in group["params"]
                if weight.requires_grad or weight.grad is not None
            ]
            self._restore = save(weights + _state_of(self._optimizer), makes_calls=True)

    def put_back_found_inf(self) -> None:
        attributes = vars(self._optimizer)
        if self._found_inf is not None and attributes.get("found_inf") is self._found_inf:
            del attributes["found_inf"]
            if self._scalers_found_inf is not None:
                attributes["found_inf"] = self._scalers_found_inf

    def restore_if_failed(self) -> None:
        if self._restore is not None:
            self._restore()
        if self._capture.has_calls():  # state that the step has made has no earlier value
            made = (v for v in _state_of(self._optimizer) if id(v) not in self._known_state)
            _restore_if_failed([(tensor, tensor.new_zeros(())) for tensor in plain_tensors(made)])


def begin_step(optimizer: Any, makes_calls: bool) -> CapturedStep | None:
    capture = _current()
    return None if capture is None else CapturedStep(capture, optimizer, makes_calls)
