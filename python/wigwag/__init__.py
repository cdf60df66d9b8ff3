"""Wigwag's backend for torch.distributed, its errors, and its flags for CUDA streams.

`torch.distributed.init_process_group("wigwag")` works without importing this package.
"""

from wigwag._backend import check, create_process_group, recent_calls
from wigwag._backend import register as _register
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
from wigwag._flags import map_pinned_tensor, seq_add_one, wait_flag, write_flag
from wigwag._membership import finished_before_shrink, finished_calls, grow, join, shrink

__all__ = [
    "AbortError",
    "ArgumentError",
    "Error",
    "MismatchError",
    "PeerError",
    "ResourceError",
    "SetupError",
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
    "shrink",
    "wait_flag",
    "write_flag",
]
__version__ = _VERSION

_register()  # for programs that turn torch's entry points off
