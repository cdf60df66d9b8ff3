"""Futures whose callbacks call collectives in one order on all ranks (backend/host/call_order.h).

The works of CPU calls give futures of the class here. Two kinds of future escape it: those of
`collect_all`, which are put back into it, and those that a program completes itself, whose
callbacks get an origin (backend/host/callback.h).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from wigwag import _C
from wigwag._errors import Error

if TYPE_CHECKING:
    TorchFuture = torch._C.Future[Any]
else:
    TorchFuture = torch._C.Future

_torch_then = TorchFuture.then
_torch_add_done_callback = TorchFuture.add_done_callback
_torch_set_result = TorchFuture.set_result
_torch_collect_all = torch._C._collect_all


class Future(TorchFuture):
    """Another handle on `plain`, which waits for `source`.

    A callback is put on a trigger, a future that is completed in the callback's turn. That keeps
    what torch does with the callback's result and its exceptions.
    """

    def __init__(self, plain: TorchFuture, source: _C.FutureSource) -> None:
        super().__init__([])
        _C.share_future(self, plain)
        self._source = source

    def then(self, callback: Callable[[Any], Any]) -> Future:
        def run(_: object) -> object:
            result = callback(self)
            # `then(lambda _: bucket.buffer())` must not turn a failed call into a success.
            if _C.has_unread_error():
                self.value()
            return result

        trigger = TorchFuture([])
        child = _torch_then(trigger, _leaving_errors_unseen(run))
        return Future(child, self._source.add_callback(self, trigger, _name_of(callback)))

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        trigger = TorchFuture([])
        _torch_add_done_callback(trigger, _leaving_errors_unseen(lambda _: callback(self)))
        self._source.add_callback(self, trigger, _name_of(callback))

    def wait(self) -> Any:
        self._source.wait(self)
        return super().wait()

    def done(self) -> bool:
        if not super().done():
            return False
        self._source.wait(self)
        return True


def _leaving_errors_unseen(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """torch catches what a callback raises, so the program may never learn of it."""

    def run(future: object) -> object:
        try:
            return callback(future)
        except Error as error:
            _C.note_escaped(str(error).encode(errors="replace"))
            raise

    return run


def _name_of(callback: Callable[..., object]) -> str:
    """The same on all ranks that run the same program."""
    if not callable(callback):
        raise TypeError(f"a callback must be callable, but is {type(callback).__name__}")
    while isinstance(callback, functools.partial):
        callback = callback.func
    name = getattr(callback, "__qualname__", type(callback).__qualname__)
    return f"{name}:{getattr(getattr(callback, '__code__', None), 'co_firstlineno', '')}"


def _with_origin(add: Callable[[Any, Any], Any], has_future: bool) -> Callable[[Any, Any], Any]:
    """Wraps a method that adds a callback to one of torch's own futures, such as a CUDA call's."""

    def add_with_origin(future: TorchFuture, callback: Callable[[Any], Any]) -> Any:
        run = _C.with_origin(future, callback, _name_of(callback), has_future)
        return add(future, _leaving_errors_unseen(run))

    return add_with_origin


def _set_result(future: TorchFuture, result: object) -> None:
    """torch's `set_exception` comes here too, and keeps the exception that it was given."""
    if isinstance(result, BaseException) or not _C.pass_on_unread_error(future):
        _torch_set_result(future, result)


def _noting_the_read(read: Callable[[TorchFuture], Any]) -> Callable[[TorchFuture], Any]:
    def note_and_read(future: TorchFuture) -> Any:
        _C.note_read(future)
        return read(future)

    return note_and_read


def _collect_all(futures: list[TorchFuture]) -> TorchFuture:
    plain = _torch_collect_all(futures)
    source = _C.FutureSource.of_all([f._source if isinstance(f, Future) else None for f in futures])
    return plain if source is None else Future(plain, source)


def install() -> None:
    _C.set_method(TorchFuture, "then", _with_origin(_torch_then, True))
    _C.set_method(TorchFuture, "add_done_callback", _with_origin(_torch_add_done_callback, False))
    _C.set_method(TorchFuture, "set_result", _set_result)
    for name in "wait", "value":
        _C.set_method(TorchFuture, name, _noting_the_read(getattr(TorchFuture, name)))
    torch._C._collect_all = _collect_all

    # These raise what has escaped from a callback. DDP waits for its futures in the backward pass.
    engine = type(torch.autograd.Variable._execution_engine)
    for kind, name in ((TorchFuture, "wait"), (TorchFuture, "value"), (engine, "run_backward")):
        _C.set_method(kind, name, _C.raising_quoted_errors(getattr(kind, name)))
