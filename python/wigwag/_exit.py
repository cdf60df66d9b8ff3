"""The end of a child of multiprocessing.

Such a child catches what its target raises, so no exit handler learns of that. Its finalizers run
while the exception is being handled.
"""

import functools
import os
import sys
from typing import NoReturn


def is_forked_child() -> bool:
    """Such a child ends with `os._exit`, but runs its finalizers first."""
    return _is_child() and sys.modules["multiprocessing"].get_start_method() != "spawn"


def describe_failure(uncaught: BaseException | None) -> str | None:
    """What the other ranks are told, unless the program ends well."""
    if uncaught is None or (isinstance(uncaught, SystemExit) and not uncaught.code):
        return None
    return f"it is exiting on {uncaught!r}"


def fail_forked_child() -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def finish_calls_if_child() -> None:
    """Lets a child's communicators end as those of a program do."""
    if _is_child():
        _add_finalizer(os.getpid())


def _is_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


@functools.cache
def _add_finalizer(pid: int) -> None:
    """Acts once for each process."""
    from multiprocessing.util import Finalize

    Finalize(None, _finish_calls, exitpriority=-100)


def _finish_calls() -> None:
    from wigwag import _core

    if failure := describe_failure(sys.exc_info()[1]):
        _core._abort_busy_communicators(failure)
    elif is_forked_child() and not _core._finish_calls():
        fail_forked_child()
