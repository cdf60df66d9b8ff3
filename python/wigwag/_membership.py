"""Changes who is in the default group: `shrink`, `grow` and `join`."""

from __future__ import annotations

import json
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from wigwag import _backend, _replace
from wigwag._errors import ArgumentError

if TYPE_CHECKING:
    from wigwag import _C

# How often the job has grown. torch numbers the groups of each default group from 0, so this keeps
# the keys of other backends apart in a store that serves many grows.
_grows = 0


def shrink() -> list[int]:
    """After a failure, makes the surviving ranks the default group, and returns those it lost.

    Every survivor calls this once. They agree by themselves on who is left, and keep their order
    but are numbered from 0 again. All other groups are destroyed: make them again, and with them
    whatever holds a group, such as a DistributedDataParallel. A rank that the others have left out,
    or that is cut off with a minority, gets a `PeerError`.
    """
    failed = _backend.require_backend("shrink")
    world = dist.distributed_c10d._get_default_group()
    name, store, device = dist.get_backend(), world.get_group_store(), world.bound_device_id
    survivors, lost = failed.shrink_to_survivors()
    dist.destroy_process_group()
    _backend.make_default(survivors, name, PrefixStore("survivors", store), device)
    return lost


def finished_calls() -> int:
    """The number of the default group's last collective on CPU tensors that has succeeded here.

    A collective has the same number on all ranks. `shrink` and `grow` start the numbers again.
    """
    return _backend.require_backend("finished_calls").finished_calls()


def finished_before_shrink() -> int:
    """After `shrink`, the least `finished_calls` that any survivor had in the old default group."""
    finished = _backend.require_backend("finished_before_shrink").finished_before_shrink()
    if finished is None:
        raise ArgumentError("finished_before_shrink needs a default group that shrink has made")
    return finished


def grow(store: Store, count: int) -> list[int]:
    """Admits `count` processes that call `join(store)` to the default group. Returns their ranks.

    Every member calls this, and keeps its rank. As after `shrink`, all other groups are destroyed.
    If a newcomer dies or does not come within the group's timeout, every member gets a
    `SetupError`, and all groups stay as they were.
    """
    members = _backend.require_backend("grow")
    _backend.check_store(store)
    if not isinstance(count, int) or not 0 < count < 2**31:
        raise ArgumentError(f"the count of newcomers must be a positive int, but is {count!r}")
    device = dist.distributed_c10d._get_default_group().bound_device_id
    settings = {
        "grows": _grows + 1,
        "backend": dist.get_backend(),
        "replaced": ",".join(_replace.names()),
        "timeout": members.options._timeout.total_seconds(),
        "device": device and device.type,
    }
    grown, agreed = members.grow(store, count, json.dumps(settings))
    try:
        dist.destroy_process_group()
    finally:
        _enter(grown, store, agreed, device)
    return list(range(members.size(), grown.size()))


def join(store: Store, timeout: timedelta | None = None) -> None:
    """Waits until a job admits this process with `grow`, and makes that job the default group.

    It takes the place of `init_process_group`. `timeout` limits this wait alone, since the group's
    timeout is the members'. A default group that has failed, as on a rank that was fenced out, is
    destroyed first.
    """
    _backend.check_store(store)
    timeout = _backend.checked_timeout(timeout)
    if dist.is_initialized():
        old = _backend.backend_of(dist.group.WORLD)
        if old is None or not old.has_failed():
            raise ArgumentError(
                "join is for a process that has no working default group. Members call grow, "
                "and one that is to move to another job calls destroy_process_group first"
            )
        dist.destroy_process_group()
    _backend.prepare_process()
    from wigwag import _C

    grown, agreed = _C.join(store, timeout)
    _enter(grown, store, agreed, device=None)


def _enter(grown: _C.Backend, store: Store, agreed: str, device: torch.device | None) -> None:
    global _grows
    settings = json.loads(agreed)
    replaced = settings["replaced"]
    if _backend.NAME not in settings["backend"] and replaced != ",".join(_replace.names()):
        raise ArgumentError(f"the job runs with {_replace.VARIABLE}={replaced}, so set it here too")
    _grows = settings["grows"]
    grown.set_timeout(timedelta(seconds=settings["timeout"]))
    # With a bound device, new_group connects the GPUs at once, so all ranks need one or none.
    if device is None and (kind := settings["device"]):
        device = torch.device(kind, torch.cuda.current_device() if kind == "cuda" else 0)
    _backend.make_default(grown, settings["backend"], PrefixStore(f"grown{_grows}", store), device)
