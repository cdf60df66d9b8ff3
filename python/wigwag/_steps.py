"""Keeps the output of a failed CUDA call out of what an optimizer's step updates.

The start of a step is a gate for the calls before it. A step may also make calls, or wait for
earlier ones, as sharded optimizers do. So `isUpdatingWeights` (backend/cuda/cuda_failures.h) is set
from its first hook to its last, except in its closure.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch._compile
from torch.autograd.profiler import record_function
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from wigwag import _C, _captures


@dataclass
class _Step:
    profile_name: str
    was_updating: bool
    captured: _captures.CapturedStep | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps: list[_Step] = []  # one optimizer's step may call another's


_thread = _Thread()


@contextlib.contextmanager
def updating_weights(is_on: bool) -> Iterator[None]:
    was_on = _C.set_updating_weights(is_on)
    try:
        yield
    finally:
        _C.set_updating_weights(was_on)


def _gated_closure(closure: Callable[..., object]) -> Callable[..., object]:
    """A closure is a forward and a backward pass, whose calls should only enqueue."""

    @functools.wraps(closure)
    def gated(*args: object, **kwargs: object) -> object:
        with updating_weights(False):
            loss = closure(*args, **kwargs)
        _C.await_cuda_calls()
        return loss

    return gated


def _with_gated_closure(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None if the step has no closure."""
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": _gated_closure(closure)}
    if len(args) > 1 and callable(args[1]):  # the first is the optimizer
        names = list(inspect.signature(type(optimizer).step).parameters)
        if names[1:2] == ["closure"]:
            return (args[0], _gated_closure(args[1]), *args[2:]), kwargs
    return None


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    profile_name = f"Optimizer.step#{type(optimizer).__name__}.step"
    step = _Step(profile_name, _C.set_updating_weights(True))
    _thread.steps.append(step)
    _C.await_cuda_calls()
    arguments = _with_gated_closure(optimizer, args, kwargs)
    step.captured = _captures.begin_step(optimizer, makes_calls=arguments is not None)
    return arguments


def before_call_in_step() -> None:
    """The backend calls this in a capture."""
    for step in _thread.steps:
        if step.captured is not None:
            step.captured.save()


def _end_step() -> _Step:
    step = _thread.steps.pop()
    _C.set_updating_weights(step.was_updating)
    if step.captured is not None:
        step.captured.put_back_found_inf()
    return step


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    # There is none if this module was installed during the step.
    if _thread.steps and (captured := _end_step().captured) is not None:
        captured.restore_if_failed()


def _ending_failed_steps(leave: Callable[..., None]) -> Callable[..., None]:
    """No hook follows a step that raises. But torch runs the step and its hooks in one range."""

    @functools.wraps(leave)
    def ending(scope: record_function, exc_type: object, *args: object, **kwargs: object) -> None:
        if exc_type and _thread.steps and _thread.steps[-1].profile_name == scope.name:
            _end_step()
        leave(scope, exc_type, *args, **kwargs)

    return ending


def install() -> None:
    register_optimizer_step_pre_hook(torch._compile._disable_dynamo(_before_step))
    register_optimizer_step_post_hook(torch._compile._disable_dynamo(_after_step))
    _C.set_method(record_function, "__exit__", _ending_failed_steps(record_function.__exit__))
