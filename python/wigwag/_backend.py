"""Gives torch.distributed its backends: new ones, and those of a shrunk or grown job."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from wigwag import _extension, _replace
from wigwag._errors import ArgumentError

if TYPE_CHECKING:
    from torch._C._distributed_c10d import _DistributedBackendOptions

    from wigwag import _C

NAME = "wigwag"

# The backend that the last `shrink`, `grow` or `join` made. Once it is the default group's, new
# groups are made as its subgroups, since the store may have died with rank 0.
_successor: _C.Backend | None = None
_successor_awaits_group = False


def register() -> None:
    """Makes the name known, without loading the extension module or starting CUDA."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=_devices())
    _keep_gloo_as_default_backend()
    _replace.install()


@functools.cache
def _keep_gloo_as_default_backend() -> None:
    """Undoes what registering a backend does to other groups on older versions of torch.

    There a group such as "cpu:gloo" gets Gloo as its default backend only if no backend has been
    registered. Otherwise it gets none: its name is "undefined", and torch's checks for Gloo fail.
    """
    c10d: Any = dist.distributed_c10d
    if hasattr(c10d, "_get_default_backend_type_for_backend_config"):
        return
    new_group = c10d._new_process_group_helper

    @functools.wraps(new_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        group, store = new_group(*args, **kwargs)
        is_affected = (
            list(dist.Backend._plugins) == [NAME.upper()]
            and type(group) is dist.ProcessGroup
            and group.name() == "undefined"
        )
        if is_affected:
            config = c10d._world.pg_backend_config[group]
            if "gloo" in config or NAME not in config:
                group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        return group, store

    c10d._new_process_group_helper = wrapper


def _devices() -> list[str]:
    return ["cpu", "cuda"] if torch.version.cuda else ["cpu"]


def prepare_process() -> None:
    _extension.load()
    if _replace.names():
        from wigwag import _C

        _replace.add_methods(_C.Backend)
    _take_over_flight_recorder()
    _extension.watch_for_ctrl_c()
    _extension.finish_calls_at_exit(os.getpid())


def _create(group: _DistributedBackendOptions, pg_options: object) -> _C.Backend:
    # `pg_options` are another backend's, if any: programs pass NCCL's whatever the backend is.
    reconfigurable = getattr(group, "enable_reconfigure", False)
    arguments = group.store, group.group_rank, group.group_size, group.timeout
    description = getattr(group, "group_desc", "")
    identity = group.group_id, description, group.global_ranks_in_group
    return create_in_job(*arguments, reconfigurable, *identity, is_for_gpu=True)


def create_in_job(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    reconfigurable: bool,
    name: str,
    description: str,
    global_ranks: list[int],
    *,
    is_for_gpu: bool,
    is_second: bool = False,
) -> _C.Backend:
    """The backend of a group that torch keeps track of. No `global_ranks` means all.

    A group that replaces both Gloo and NCCL has two backends. The second is for CUDA tensors.
    """
    prepare_process()
    from wigwag import _C

    if not dist.is_initialized():
        _C.begin_job()
    identity = _C.GroupIdentity(name, description, global_ranks)
    if _successor is not None:
        if _successor_awaits_group and not is_second:
            _successor.set_identity(identity)
            return _successor
        if _successor_awaits_group or _successor is backend_of(dist.group.WORLD):
            return _successor.subgroup(store, global_ranks or list(range(size)), timeout, identity)
    create = _C.create_unconnected_backend if reconfigurable else _C.create_backend
    backend = create(store, rank, size, timeout, identity)
    if is_for_gpu and not dist.is_initialized() and not reconfigurable:
        if torch.cuda.is_initialized():
            backend.connect_chosen_devices(torch.cuda.current_device(), torch.cuda.device_count())
        else:
            backend.connect_chosen_devices(None, 0)
    return backend


def create_standalone(
    store: Store, rank: int, size: int, timeout: timedelta | None, reconfigurable: bool
) -> _C.Backend:
    """A backend that has nothing to do with the default group, from a program's own arguments."""
    check_store(store)
    if not (isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size):
        raise ArgumentError(f"rank {rank!r} is not one of a group of {size!r} ranks")
    if reconfigurable and not hasattr(dist.ProcessGroup, "reconfigure"):
        raise ArgumentError(f"reconfigure needs torch 2.14 or later, not {torch.__version__}")
    timeout = checked_timeout(timeout)
    prepare_process()
    from wigwag import _C

    create = _C.create_unconnected_backend if reconfigurable else _C.create_backend
    return create(store, rank, size, timeout, _C.GroupIdentity("", "", []))


def make_default(backend: _C.Backend, name: str, store: Store, device: torch.device | None) -> None:
    """Makes the default group, of which there must be none, from a backend that is connected."""
    global _successor, _successor_awaits_group
    _successor, _successor_awaits_group = backend, True
    excepthook = sys.excepthook  # torch wraps it once more for each default group
    try:
        dist.init_process_group(
            name,
            store=store,
            rank=backend.rank(),
            world_size=backend.size(),
            timeout=backend.options._timeout,
        )
    finally:
        _successor_awaits_group = False
        sys.excepthook = excepthook
    # Bound only now, or torch would connect the GPUs before there is a group to shrink again.
    dist.distributed_c10d._get_default_group().bound_device_id = device


def create_process_group(
    store: Store,
    rank: int,
    world_size: int,
    timeout: timedelta | None = None,
    *,
    enable_reconfigure: bool = False,
) -> dist.ProcessGroup:
    """Connects `world_size` ranks through `store`, as a group that needs no default group.

    torch does not keep track of it: end it with its `shutdown()` or `abort()`. With
    `enable_reconfigure`, this returns at once, and the group connects in its `reconfigure`.
    """
    backend = create_standalone(store, rank, world_size, timeout, enable_reconfigure)
    group = dist.ProcessGroup(store, rank, world_size)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    for device in _devices():
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


def check_store(store: object) -> None:
    if not isinstance(store, Store):
        raise ArgumentError(f"the store must be a torch.distributed.Store, but is {store!r}")


def checked_timeout(timeout: object) -> timedelta:
    """None gives torch's default, for which the backend takes WIGWAG_TIMEOUT."""
    if timeout is None:
        return dist.constants.default_pg_timeout
    if not isinstance(timeout, timedelta) or timeout < timedelta(milliseconds=1):
        raise ArgumentError(f"the timeout must be a timedelta of 1 ms or more, but is {timeout!r}")
    return timeout


@functools.cache
def _take_over_flight_recorder() -> None:
    """Tells torch that the backend records its own calls. See backend/c10d/recorder.h.

    They go where Gloo's do, which a dump reads by default. So must one that asks for ours by name.
    """
    self_recording: set[str] = getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    self_recording.add(NAME)

    def with_our_name(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("backend") == NAME:
                del kwargs["backend"]
            return function(*(arg for arg in args if arg != NAME), **kwargs)

        return wrapper

    c10d = vars(torch._C._distributed_c10d)
    for name in "_dump_fr_trace", "_dump_fr_trace_json", "_dump_fr_trace_file", "_reset_fr_trace":
        if name in c10d:
            c10d[name] = with_our_name(c10d[name])


def backend_of(group: dist.ProcessGroup | None) -> _C.Backend | None:
    if isinstance(group, dist.ProcessGroup):
        for device in sorted(group._device_types, key=str):  # the CPU's first
            backend = group._get_backend(device)
            backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG
            if backend.name() == NAME:
                return cast("_C.Backend", backend)
    return None


def require_backend(caller: str, group: dist.ProcessGroup | None = None) -> _C.Backend:
    backend = backend_of(dist.group.WORLD if group is None else group)
    if backend is None:
        kind = "default process group" if group is None else "process group"
        raise ArgumentError(f"{caller} needs a {kind} whose backend is wigwag")
    return backend


def recent_calls(group: dist.ProcessGroup | None = None) -> str:
    """This rank's latest collectives on CPU tensors, oldest first, one a line.

    Something to log with an error. `group` is the default group unless given.
    """
    return require_backend("recent_calls", group).recent_calls()


def check() -> None:
    """Waits for the CUDA calls on the current stream, and raises the error of any that failed.

    `backward()` and `optimizer.step()` do this by themselves. Call it before an update of weights
    or other state that is written by hand, and that a collective has fed since the last of those.
    It does not wait for the stream's other work.
    """
    _extension.load()
    from wigwag import _C

    _C.await_cuda_calls()
