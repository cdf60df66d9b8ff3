"""Loads the torch backend's extension module, and prepares the process for it."""

import atexit
import ctypes
import functools
import inspect
import multiprocessing.util
import signal
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import wigwag
from wigwag import _build_info, _errors, _exit
from wigwag._errors import ArgumentError, Error

_MARKER_SIGNAL = signal.SIGRTMAX - 3  # never sent; see backend/interpreter/ctrl_c.h

_errors.derive_from(dist.DistBackendError)


@functools.cache
def load() -> None:
    """Makes `wigwag._C` importable, which may mean building it. Raises ImportError if it cannot."""
    from wigwag import _backend_cache

    folder = _backend_cache.backend_folder(Path(torch.__file__).parent)
    ctypes.CDLL(str(_backend_cache.LIBRARY))  # the module has no path to it
    wigwag.__path__.append(str(folder))
    from wigwag import _futures, _gates  # these import the module

    _futures.install()
    if _build_info.WITH_CUDA and torch.version.cuda:  # else torch lacks some of the functions
        _gates.install()
    _finish_destroying_before_raising()
    _watch_again_after_signal_changes()
    atexit.register(_prepare_for_exit)


def _finish_destroying_before_raising() -> None:
    """A backend that reports an unseen error interrupts torch, which has yet to forget it."""

    def destroy_whole(destroy: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            destroy(*args, **kwargs)
        except ArgumentError:
            raise
        except Error:
            destroy_whole(destroy, *args, **kwargs)  # that backend is closed, and raises no more
            raise

    destroy = inspect.unwrap(dist.distributed_c10d.destroy_process_group)
    if isinstance(destroy, types.FunctionType) and not destroy.__closure__:
        _wrap_in_place(destroy, destroy_whole)
    else:  # another library has replaced it
        dist.destroy_process_group = functools.partial(destroy_whole, dist.destroy_process_group)


def _wrap_in_place(function: Any, wrapper: Callable[..., None]) -> None:
    """Makes `function` call `wrapper(original, ...)`, under whatever name it was imported."""
    original = types.FunctionType(
        function.__code__, function.__globals__, argdefs=function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__

    def forward(*args: Any, _target: Callable[..., None], **kwargs: Any) -> None:
        _target(*args, **kwargs)

    function.__signature__ = inspect.signature(function)
    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_target": functools.partial(wrapper, original)}


@functools.cache
def finish_calls_at_exit(pid: int) -> None:
    """Acts once for each process."""
    if _exit.is_forked_child():
        multiprocessing.util.Finalize(None, _prepare_for_exit, exitpriority=-100)


def _prepare_for_exit() -> None:
    from wigwag import _C

    ends_interpreter = not _exit.is_forked_child()
    uncaught = getattr(sys, "last_value", None) if ends_interpreter else sys.exc_info()[1]
    failure = _exit.describe_failure(uncaught)
    unseen = _C.prepare_for_exit(failure, ends_interpreter)
    # A failing child has yet to print its traceback. But `sys.last_value` proves no failure, since
    # pytest and the interactive prompt set it too.
    if unseen is None or (failure and not ends_interpreter):
        return
    print(f"wigwag: a call failed, and its error was never raised: {unseen}", file=sys.stderr)
    if ends_interpreter:
        _C.fail_at_exit()
    else:
        _exit.fail_forked_child()


def watch_for_ctrl_c() -> None:
    """Lets Ctrl-C end torch's own waits too, unless the program handles the signal itself."""
    from wigwag import _C

    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        and signal.getsignal(_MARKER_SIGNAL) in (signal.SIG_DFL, _on_marker_signal)
    ):
        signal.signal(_MARKER_SIGNAL, _on_marker_signal)
        _C.watch_for_ctrl_c(_MARKER_SIGNAL)


def _watch_again_after_signal_changes() -> None:
    """Putting Python's handler back, as `asyncio.run` does, removes ours from the system's table.

    `signal.signal` looks this function up at each call, however it was imported.
    """
    builtin: Any = sys.modules["_signal"]
    set_handler = builtin.signal

    @functools.wraps(set_handler)
    def set_and_watch(number: int, handler: object, /) -> object:
        previous = set_handler(number, handler)
        if number == signal.SIGINT:
            watch_for_ctrl_c()
        return previous

    builtin.signal = set_and_watch


def _on_marker_signal(number: int, frame: object) -> None:
    from wigwag import _C

    _C.note_signals_handled()
