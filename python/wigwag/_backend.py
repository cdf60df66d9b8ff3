"""Registers the backend with torch.distributed."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch._C._distributed_c10d import _DistributedBackendOptions

    from wigwag import _C

NAME = "wigwag"


def register() -> None:
    """Makes the name known, without loading the extension module or starting CUDA."""
    devices = ["cpu", "cuda"] if torch.version.cuda else ["cpu"]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)


def _create(group: _DistributedBackendOptions, pg_options: object) -> _C.Backend:
    # `pg_options` are another backend's, if any: programs pass NCCL's whatever the backend is.
    from wigwag import _extension

    _extension.load()
    from wigwag import _C

    _skip_flight_recorder()
    backend = _C.create_backend(group.store, group.group_rank, group.group_size, group.timeout)
    if not group.global_ranks_in_group:  # the default group
        if torch.cuda.is_initialized():
            backend.connect_chosen_devices(torch.cuda.current_device(), torch.cuda.device_count())
        else:
            backend.connect_chosen_devices(None, 0)
    return backend


def _skip_flight_recorder() -> None:
    """Unless asked for, keeps torch from recording each call, as the library does that itself.

    torch's recorder takes a stack trace every time, which costs more than a small collective.
    """
    self_recording = getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", None)
    asked = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    if isinstance(self_recording, set) and not asked:
        self_recording.add(NAME)


def recent_calls(group: dist.ProcessGroup | None = None) -> str:
    """This rank's latest collectives on CPU tensors, oldest first, one a line.

    Something to log with an error. `group` is the default group unless given.
    """
    group = group or dist.group.WORLD
    backend = None if group is None else group._get_backend(torch.device("cpu"))
    describe = getattr(getattr(backend, "wrapped_pg", backend), "recent_calls", None)
    if describe is None:
        raise ValueError("recent_calls needs a process group whose backend is wigwag")
    return str(describe())
