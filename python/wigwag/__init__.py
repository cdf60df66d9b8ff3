"""Collective communication: `Communicator` for arrays, and a backend for torch.distributed.

Importing this package imports neither torch nor a compiled module. Each is loaded by the first name
that needs it. `torch.distributed.init_process_group("wigwag")` works without this import.
"""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING

from wigwag._build_info import VERSION as _VERSION
from wigwag._errors import (
    AbortError,
    ArgumentError,
    Error,
    MismatchError,
    PeerError,
    ResourceError,
    SetupError,
    TimeoutError,
)

if TYPE_CHECKING:
    from wigwag import jax as jax
    from wigwag._backend import check, create_process_group, recent_calls
    from wigwag._core import (
        ANY_SOURCE,
        Communicator,
        FileStore,
        JobStatus,
        MemoryStore,
        PrefixStore,
        Received,
        RedisStore,
        ReduceOp,
        Reduction,
        Registration,
        Request,
        Store,
        TcpStore,
        status,
    )
    from wigwag._flags import map_pinned_tensor, seq_add_one, wait_flag, write_flag
    from wigwag._logging import set_logger
    from wigwag._membership import finished_before_shrink, finished_calls, grow, join, shrink
    from wigwag._options import Options
    from wigwag._shared import shared_zeros

__all__ = [
    "ANY_SOURCE",
    "AbortError",
    "ArgumentError",
    "Communicator",
    "Error",
    "FileStore",
    "JobStatus",
    "MemoryStore",
    "MismatchError",
    "Options",
    "PeerError",
    "PrefixStore",
    "Received",
    "RedisStore",
    "ReduceOp",
    "Reduction",
    "Registration",
    "Request",
    "ResourceError",
    "SetupError",
    "Store",
    "TcpStore",
    "TimeoutError",
    "check",
    "create_process_group",
    "finished_before_shrink",
    "finished_calls",
    "grow",
    "join",
    "map_pinned_tensor",
    "recent_calls",
    "seq_add_one",
    "set_logger",
    "shared_zeros",
    "shrink",
    "status",
    "wait_flag",
    "write_flag",
]
__version__ = _VERSION

# The module of each name that needs torch.
_FOR_TORCH = {
    **dict.fromkeys(["check", "create_process_group", "recent_calls"], "_backend"),
    **dict.fromkeys(["map_pinned_tensor", "seq_add_one", "wait_flag", "write_flag"], "_flags"),
    **dict.fromkeys(["finished_before_shrink", "finished_calls"], "_membership"),
    **dict.fromkeys(["grow", "join", "shrink"], "_membership"),
}
# Likewise of those that need no torch, and are not in `_core`.
_IN_PYTHON = {"Options": "_options", "set_logger": "_logging", "shared_zeros": "_shared"}


def _import_torch(wanted: str) -> None:
    """Before any module of ours does, since torch's entry point cannot use a half-imported one."""
    try:
        _importlib.import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"wigwag.{wanted} is for torch, which is not installed. "
            "wigwag.Communicator works without it.",
            name="torch",
        ) from None


if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> object:
        if name == "jax":  # not in `__all__`, or `import *` would hide JAX itself
            return _importlib.import_module("wigwag.jax")
        if name not in __all__:
            raise AttributeError(f"module 'wigwag' has no attribute {name!r}")
        if name in _FOR_TORCH:
            _import_torch(name)
        module = _FOR_TORCH.get(name) or _IN_PYTHON.get(name, "_core")
        globals()[name] = getattr(_importlib.import_module(f"wigwag.{module}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        """Leaves out torch's names until torch is imported, since `help` looks each one up."""
        hidden = () if _sys.modules.get("torch") else _FOR_TORCH
        return sorted({*globals(), *__all__}.difference(hidden))


# For programs that turn torch's entry points off.
if (_dist := _sys.modules.get("torch.distributed")) and _dist.is_available():
    _importlib.import_module("wigwag._backend").register()
