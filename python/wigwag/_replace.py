"""WIGWAG_REPLACE=gloo: wherever torch or a program would make a Gloo backend, it gets ours.

Every version of torch makes that backend by calling the class `ProcessGroupGloo`, and so do
programs that build groups by hand. So the class is what is replaced. The group keeps the name
"gloo", which frameworks compare against.

This runs inside `import torch`, which may itself run inside the import of another of our modules.
So those are imported only when a group is made.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

    from wigwag import _C

VARIABLE = "WIGWAG_REPLACE"

_setting = ""  # the variable, once it has taken effect

# While torch makes a group of the job: its name, its description and its global ranks.
_Identity = tuple[str, str, list[int]]
_identity = contextvars.ContextVar[_Identity | None]("identity", default=None)


def is_on() -> bool:
    return bool(_setting)


def install() -> None:
    """Does nothing unless the variable is set. A bad value is an error when a group is made."""
    global _setting
    if is_on() or not (setting := os.environ.get(VARIABLE, "").strip()):
        return
    c10d: Any = dist.distributed_c10d
    replacement = _replacement_for(c10d.ProcessGroupGloo)
    new_group = _noting_identity(c10d._new_process_group_helper)
    new_debug_wrapper = _outside_the_job(c10d._create_process_group_wrapper)

    _retype_gloo_backends()
    c10d._new_process_group_helper = new_group
    c10d._create_process_group_wrapper = new_debug_wrapper
    for module in (dist, c10d, torch._C._distributed_c10d):
        vars(module)["ProcessGroupGloo"] = replacement
    _setting = setting


def _retype_gloo_backends() -> None:
    """A group must not file our backend under the type GLOO.

    DDP's logger casts a backend of that type to Gloo's class, unchecked, and crashes. A group holds
    one backend of each type, and CUSTOM may be that of its accelerator. So ours gets UCC, which
    torch's C++ otherwise treats as it does GLOO. Python still sees the name "gloo".
    """
    group: Any = dist.ProcessGroup
    group.BackendType.GLOO = group.GLOO = group.BackendType.UCC
    dist.Backend.backend_type_map["gloo"] = group.BackendType.UCC
    name_of_type = group.name

    def name(self: dist.ProcessGroup) -> str:
        from wigwag._backend import backend_of

        name: str = name_of_type(self)
        return "gloo" if name == "ucc" and backend_of(self) is not None else name

    group.name = group._get_backend_name = name


def _check_setting() -> None:
    from wigwag._errors import ArgumentError

    names = {name.strip() for name in _setting.lower().split(",")}
    if not names <= {"gloo", "nccl"}:
        raise ArgumentError(f'{VARIABLE} is "{_setting}", but it takes gloo')
    if "nccl" in names:
        raise ArgumentError(
            f'{VARIABLE} is "{_setting}", but this version of Wigwag cannot replace nccl. '
            'Set it to gloo, and ask for the backend "wigwag" where the program asks for "nccl"'
        )


def _noting_identity(new_group: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo's constructor is not told what the group is called, or its global ranks."""
    signature = inspect.signature(new_group)

    @functools.wraps(new_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        from wigwag._errors import ArgumentError

        _check_setting()
        given = signature.bind(*args, **kwargs).arguments
        names = {pair.rpartition(":")[2] for pair in str(given["backend"]).lower().split(",")}
        if {"gloo", "ucc"} <= names:
            raise ArgumentError(f"with {VARIABLE}, gloo and ucc each need a group of their own")
        description = given.get("group_desc") or "undefined"
        identity = given["group_name"], description, list(given["global_ranks_in_group"])
        return _call_with(identity, new_group, *args, **kwargs)

    return wrapper


def _outside_the_job(new_debug_wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL gives each group a second backend, for its own checks."""
    return functools.partial(_call_with, None, new_debug_wrapper)


def _call_with(
    identity: _Identity | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token = _identity.set(identity)
    try:
        return function(*args, **kwargs)
    finally:
        _identity.reset(token)


def _replacement_for(gloo: type) -> type:
    """A subclass of `gloo`, for its options and devices, whose instances are our backends."""
    pybind_metaclass: Any = type(gloo)

    class Metaclass(pybind_metaclass):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is replacement:
                return _create(*args, **kwargs)
            return super().__call__(*args, **kwargs)  # a program's own subclass of Gloo

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is not replacement:
                return bool(super().__instancecheck__(instance))
            extension = sys.modules.get("wigwag._C")
            return isinstance(instance, (gloo, extension.Backend) if extension else gloo)

    replacement: type = Metaclass(gloo.__name__, (gloo,), {"__module__": gloo.__module__})
    return replacement


def _create(
    store: Store,
    rank: int,
    size: int,
    timeout: Any = None,
    enable_reconfigure: bool = False,
    *,
    options: Any = None,
) -> _C.Backend:
    """Takes the arguments of Gloo's constructors, whose fourth is a timeout or an options object.

    Of the options only the timeout applies. The others choose Gloo's devices and threads.
    """
    from wigwag import _backend
    from wigwag._errors import ArgumentError

    _check_setting()
    if options is None and hasattr(timeout, "_timeout"):
        options = timeout
    if options is not None:
        if not hasattr(options, "_timeout"):
            raise ArgumentError(f"the options must be ProcessGroupGloo's, but are {options!r}")
        timeout = options._timeout
        enable_reconfigure = getattr(options, "enable_reconfigure", False)
    if isinstance(timeout, float):  # seconds, as pybind11 reads it
        timeout = timedelta(seconds=timeout)

    if (identity := _identity.get()) is None:
        backend = _backend.create_standalone(store, rank, size, timeout, enable_reconfigure)
    else:
        backend = _backend.create_in_job(store, rank, size, timeout, enable_reconfigure, *identity)
    # Gloo's name for it, which torch calls up to 2.13.
    kind: Any = type(backend)
    kind._set_default_timeout = kind.set_timeout
    if (dist.get_rank() if dist.is_initialized() else rank) == 0:
        _announce(os.getpid())
    return backend


@functools.cache
def _announce(pid: int) -> None:
    """Acts once for each process."""
    if os.environ.get("WIGWAG_LOG", "").strip().lower() not in ("off", "0", "false", "no"):
        sys.stderr.write(f"wigwag: serving torch's gloo backend, because {VARIABLE}={_setting}\n")
        sys.stderr.flush()
