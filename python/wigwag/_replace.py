"""WIGWAG_REPLACE: wherever torch or a program would make a Gloo or NCCL backend, it gets ours.

Every version of torch makes those backends by calling their classes, such as `ProcessGroupGloo`,
and so do programs that build groups by hand. So the classes are what is replaced. The group keeps
the name "gloo" or "nccl", which frameworks compare against.

This runs inside `import torch`, which may itself run inside the import of another of our modules.
So those are imported only when a group is made.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

    from wigwag import _C

VARIABLE = "WIGWAG_REPLACE"

_setting = ""  # the variable, once it has taken effect

# Which of NCCL's classes exist depends on torch's version and build, and two may be the same.
_NCCL_CLASSES = "ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy"


class _Group(NamedTuple):
    """A group of the job, while torch makes it."""

    identity: tuple[str, str, list[int]]  # its name, its description and its global ranks
    backends: set[str]


_group = contextvars.ContextVar[_Group | None]("group", default=None)


def names() -> list[str]:
    """The backends that are replaced."""
    return sorted({name.strip() for name in _setting.lower().split(",")}) if _setting else []


def install() -> None:
    """Does nothing unless the variable is set. A bad value is an error when a group is made."""
    global _setting
    if _setting or not (setting := os.environ.get(VARIABLE, "").strip()):
        return
    _setting = setting
    c10d: Any = dist.distributed_c10d
    c10d._new_process_group_helper = _noting_group(c10d._new_process_group_helper)
    c10d._create_process_group_wrapper = _outside_the_job(c10d._create_process_group_wrapper)
    if names() != ["nccl"]:
        _retype_gloo_backends()
        _replace_classes(["ProcessGroupGloo"], _create_for_gloo)
    if "nccl" in names():
        c10d._get_split_source = _except_ours(c10d._get_split_source)
        _replace_classes(_NCCL_CLASSES, _create_for_nccl)


def _replace_classes(class_names: Sequence[str], create: Callable[..., _C.Backend]) -> None:
    replacement_for = functools.cache(functools.partial(_replacement_for, create=create))
    for module in (dist, dist.distributed_c10d, torch._C._distributed_c10d):
        for name in class_names:
            if name in vars(module):
                vars(module)[name] = replacement_for(vars(module)[name])


def add_methods(kind: Any) -> None:
    """Gives our backend's class what torch calls on any instance of the classes it replaces."""
    kind._set_default_timeout = kind.set_timeout
    if "nccl" in names():
        # These give what torch does and reports for every backend but NCCL.
        kind._add_ephemeral_timeout = lambda self, extension: None
        kind._group_start = kind._group_end = lambda self: None
        kind.uid = -1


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

    if not {*names()} <= {"gloo", "nccl"}:
        raise ArgumentError(f'{VARIABLE} is "{_setting}", but it takes gloo, nccl or gloo,nccl')


def _noting_group(new_group: Callable[..., Any]) -> Callable[..., Any]:
    """A backend's constructor is not told what the group is called, or its global ranks."""
    signature = inspect.signature(new_group)

    @functools.wraps(new_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        from wigwag._errors import ArgumentError

        _check_setting()
        given = signature.bind(*args, **kwargs).arguments
        backends = {pair.rpartition(":")[2] for pair in str(given["backend"]).lower().split(",")}
        if {"gloo", "ucc"} <= backends and "gloo" in names():
            raise ArgumentError(f"with {VARIABLE}, gloo and ucc each need a group of their own")
        description = given.get("group_desc") or "undefined"
        identity = given["group_name"], description, list(given["global_ranks_in_group"])
        return _call_with(_Group(identity, backends), new_group, *args, **kwargs)

    return wrapper


def _outside_the_job(new_debug_wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL gives each group a second backend, for its own checks."""
    return functools.partial(_call_with, None, new_debug_wrapper)


def _call_with(
    group: _Group | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token = _group.set(group)
    try:
        return function(*args, **kwargs)
    finally:
        _group.reset(token)


def _except_ours(get_split_source: Callable[..., Any]) -> Callable[..., Any]:
    """With a bound device, new_group would hand the default group's backend to NCCL's own code."""

    @functools.wraps(get_split_source)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        source = get_split_source(*args, **kwargs)
        return None if _is_ours(source) else source

    return wrapper


def _is_ours(backend: object) -> bool:
    extension = sys.modules.get("wigwag._C")
    return extension is not None and isinstance(backend, extension.Backend)


def _replacement_for(original: type, create: Callable[..., _C.Backend]) -> type:
    """A subclass of `original`, for its options and constants, whose instances are our backends."""
    pybind_metaclass: Any = type(original)

    class Metaclass(pybind_metaclass):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is replacement:
                return create(*args, **kwargs)
            return super().__call__(*args, **kwargs)  # a program's own subclass

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is not replacement:
                return bool(super().__instancecheck__(instance))
            return isinstance(instance, original) or _is_ours(instance)

    members = {"__module__": original.__module__}
    replacement: type = Metaclass(original.__name__, (original,), members)
    return replacement


# These two take the arguments of the classes' constructors. The fourth is a timeout or options.


def _create_for_gloo(
    store: Store,
    rank: int,
    size: int,
    timeout: Any = None,
    enable_reconfigure: bool = False,
    *,
    options: Any = None,
) -> _C.Backend:
    return _create("gloo", store, rank, size, *_read(timeout, options, enable_reconfigure))


def _create_for_nccl(
    store: Store,
    rank: int,
    size: int,
    timeout: Any = None,
    device: torch.device | None = None,  # ours uses that of its tensors
    *,
    options: Any = None,
) -> _C.Backend:
    timeout, reconfigurable = _read(timeout, options, False)
    if timeout in (None, dist.constants.default_pg_nccl_timeout):
        # WIGWAG_TIMEOUT takes the place of a default, and the backend knows only Gloo's.
        is_overridden = os.environ.get("WIGWAG_TIMEOUT")
        timeout = None if is_overridden else dist.constants.default_pg_nccl_timeout
    return _create("nccl", store, rank, size, timeout, reconfigurable)


def _read(timeout: Any, options: Any, reconfigurable: bool) -> tuple[Any, bool]:
    """The other options tune Gloo's or NCCL's own code, and do not apply."""
    from wigwag._errors import ArgumentError

    if options is None and hasattr(timeout, "_timeout"):
        options = timeout
    if options is not None:
        if not hasattr(options, "_timeout"):
            raise ArgumentError(f"the options must be Gloo's or NCCL's, but are {options!r}")
        return options._timeout, getattr(options, "enable_reconfigure", False)
    # pybind11 reads a float as seconds.
    return timedelta(seconds=timeout) if isinstance(timeout, float) else timeout, reconfigurable


def _create(
    name: str, store: Store, rank: int, size: int, timeout: Any, reconfigurable: bool
) -> _C.Backend:
    from wigwag import _backend

    _check_setting()
    if (group := _group.get()) is None:
        backend = _backend.create_standalone(store, rank, size, timeout, reconfigurable)
    else:
        backend = _backend.create_in_job(
            store,
            rank,
            size,
            _backend.checked_timeout(timeout),
            reconfigurable,
            *group.identity,
            is_for_gpu=name == "nccl",
            is_second=name == "nccl" and "gloo" in group.backends.intersection(names()),
        )
        # The backend records its own calls. Each first use of NCCL's name resets torch's entry.
        recording: set[str] = getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set())
        recording.update([name], (other for other in group.backends if name in other))
    if (dist.get_rank() if dist.is_initialized() else rank) == 0:
        _announce(name, os.getpid())
    return backend


@functools.cache
def _announce(name: str, pid: int) -> None:
    """Acts once for each name and process."""
    if os.environ.get("WIGWAG_LOG", "").strip().lower() not in ("off", "0", "false", "no"):
        sys.stderr.write(f"wigwag: serving torch's {name} backend, because {VARIABLE}={_setting}\n")
        sys.stderr.flush()
