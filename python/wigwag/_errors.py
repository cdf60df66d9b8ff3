"""The library's errors, which the extension modules raise by these names."""

import functools
from collections.abc import Iterable


class _Base(RuntimeError):
    """Python can replace only a base class that is not built in. See `derive_from`."""


class Error(_Base):
    """Every failure of the library: a `RuntimeError`, and with torch a `DistBackendError`."""

    ranks: tuple[int, ...]
    """The ranks at fault, as numbered in the group that failed. Empty if none is to blame."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "wigwag"  # the name that tracebacks show

    __module__ = "wigwag"


class ArgumentError(Error, ValueError):
    """A call was refused before anything was sent. The group stays usable."""


class SetupError(Error):
    """The ranks could not form a group: one is missing, duplicated or set up differently."""


class PeerError(Error):
    """A rank that the call needs has died, has left, or cannot be reached."""


class TimeoutError(Error):
    """Nothing moved for the length of the timeout."""


class MismatchError(Error):
    """The ranks disagree on the collective, count, dtype, operation or root of a call."""


class AbortError(Error):
    """A rank aborted the group, was interrupted, or could not carry on with a call."""


class ResourceError(Error):
    """Memory, descriptors or another resource ran out. The message names the limit."""


def derive_from(base: type[RuntimeError]) -> None:
    """Makes every `Error` a `base`. torch's class cannot be named without importing torch."""
    Error.__bases__ = (base,)


@functools.cache
def with_ranks(kind: type[Error], ranks: tuple[int, ...]) -> type[Error]:
    """A class for those parts of torch that make an error from its message alone."""

    def init(self: Error, message: str) -> None:
        kind.__init__(self, message, ranks)

    def reduce(self: Error) -> tuple[type[Error], tuple[str, tuple[int, ...]]]:
        return kind, (str(self), ranks)

    members = {"__init__": init, "__reduce__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)
