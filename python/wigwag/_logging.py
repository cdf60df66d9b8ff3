"""Passes the library's messages to `logging`.

The library's threads must never wait for the GIL. So they write to a socket, whose buffer is the
queue, and a thread of ours reads it. What the socket refuses goes to standard error.
"""

import atexit
import functools
import logging
import multiprocessing.util
import os
import socket
import threading
import traceback

from wigwag import _core
from wigwag._errors import ArgumentError

_LEVELS = (logging.NOTSET, logging.WARNING, logging.ERROR, logging.INFO, logging.DEBUG)  # LogLevel
_QUEUE_BYTES = 256 << 10


class _Forwarder(threading.Thread):
    def __init__(self, logger: logging.Logger) -> None:
        super().__init__(name="wigwag-log", daemon=True)
        self.logger = logger
        self.reader, self.writer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Linux doubles it.
        self.writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _QUEUE_BYTES // 2)
        self.start()
        _core._log_to_socket(os.dup(self.writer.fileno()))

    def run(self) -> None:
        with self.reader:
            while packet := self.reader.recv(_QUEUE_BYTES):
                try:
                    self.logger.log(_LEVELS[packet[0]], packet[1:].decode(errors="replace"))
                except Exception:  # from a filter or a handler
                    traceback.print_exc()

    def finish(self) -> None:
        """Returns once the logger has had all that was written."""
        with self.writer:
            self.writer.shutdown(socket.SHUT_WR)
        if self is not threading.current_thread():
            self.join()


_forwarder: _Forwarder | None = None
_lock = threading.Lock()


def set_logger(logger: logging.Logger | str | None = "wigwag") -> None:
    """Sends Wigwag's messages to this logger, or the one of this name, in place of standard error.

    None sends them there again. The earlier logger has had all its messages when this returns.
    """
    global _forwarder
    if isinstance(logger, str):
        logger = logging.getLogger(logger)
    if not (logger is None or isinstance(logger, logging.Logger)):
        raise ArgumentError(f"the logger must be a Logger, a name or None, but is {logger!r}")
    with _lock:
        _watch_process()
        earlier, _forwarder = _forwarder, None if logger is None else _Forwarder(logger)
        if logger is None:
            _core._log_to_stderr()
    if earlier:
        earlier.finish()


@functools.cache
def _watch_process() -> None:
    def finish_at_exit(_: object) -> None:
        """A child of multiprocessing ends with `os._exit`, but runs its finalizers first."""
        multiprocessing.util.Finalize(None, set_logger, [None], exitpriority=-50)

    finish_at_exit(None)
    multiprocessing.util.register_after_fork(set_logger, finish_at_exit)
    atexit.register(set_logger, None)
    os.register_at_fork(after_in_child=_restart_in_child)


def _restart_in_child() -> None:
    """The child has no thread, and the socket is its parent's."""
    global _forwarder, _lock
    inherited, _forwarder, _lock = _forwarder, None, threading.Lock()
    _core._log_to_stderr()
    if inherited:
        inherited.reader.close()
        inherited.writer.close()
        set_logger(inherited.logger)
