"""Flags through which a CUDA stream and a host thread signal each other.

A flag is one int64 that only grows and has one writer. It lies in pinned memory, or on the GPU if
only streams use it. A sequence number is one int64 on the GPU. Kernels read it when they run, so
each replay of a CUDA graph sees its own. All these calls enqueue on the current stream of the
sequence number's device, return at once, and can be captured.
"""

from datetime import timedelta

import torch

from wigwag import _build_info, _extension
from wigwag._errors import ArgumentError, Error


def write_flag(flag: torch.Tensor, seq: torch.Tensor) -> None:
    """Sets `flag` to `seq` once the stream's earlier work is done and visible to the host."""
    _check(seq, flag=flag)
    from wigwag import _C

    _C.write_flag(flag, seq)


def wait_flag(
    flag: torch.Tensor,
    seq: torch.Tensor,
    *,
    timeout: timedelta = timedelta(minutes=30),
    abort: torch.Tensor | None = None,
    failed: torch.Tensor | None = None,
) -> None:
    """Holds the stream until `flag` is at least `seq`.

    The wait also ends after `timeout`, or once the flag `abort` is not 0. It then sets the flag
    `failed` to 1, and the stream runs on. The thread that is to release the wait must not call CUDA
    first, since that call may block behind the wait.
    """
    if timeout <= timedelta(0):
        raise ArgumentError(f"timeout must be positive, but is {timeout}")
    optional = {"abort": abort, "failed": failed}
    _check(seq, flag=flag, **{name: t for name, t in optional.items() if t is not None})
    from wigwag import _C

    _C.wait_flag(flag, seq, timeout, abort, failed)


def seq_add_one(seq: torch.Tensor) -> None:
    """Adds one to `seq`."""
    _check(seq)
    from wigwag import _C

    _C.seq_add_one(seq)


def map_pinned_tensor(t: torch.Tensor) -> torch.Tensor:
    """A tensor on the current GPU that shares the memory of the pinned CPU tensor `t`."""
    _check_is_tensor("t", t)
    if not t.is_cpu:
        raise ArgumentError(f"t must be a pinned CPU tensor, but is on {t.device}")
    _check_is_pinned("t", t)
    _load_with_cuda()
    from wigwag import _C

    return _C.map_pinned_tensor(t, torch.device("cuda", torch.cuda.current_device()))


def _check(seq: torch.Tensor, **flags: torch.Tensor) -> None:
    for name, tensor in {**flags, "seq": seq}.items():
        _check_is_tensor(name, tensor)
        if tensor.dtype != torch.int64:
            raise ArgumentError(f"{name} must be torch.int64, but is {tensor.dtype}")
        if tensor.numel() != 1:
            raise ArgumentError(f"{name} must have one element, but has {tensor.numel()}")
    for name, flag in flags.items():
        if flag.is_cpu:
            _check_is_pinned(name, flag)
        elif flag.device != seq.device:
            raise ArgumentError(f"{name} is on {flag.device}, but seq is on {seq.device}")
    if not seq.is_cuda:
        raise ArgumentError(f"seq must be a CUDA tensor, but is on {seq.device}")
    _load_with_cuda()


def _check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, but is {type(value).__name__}")


def _check_is_pinned(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_pinned():
        raise ArgumentError(f"{name} is not in pinned memory: make it with pin_memory=True")


def _load_with_cuda() -> None:
    if not _build_info.WITH_CUDA:
        raise Error(
            "this wigwag was built without CUDA. "
            "Put the CUDA Toolkit's nvcc on PATH and install wigwag again"
        )
    _extension.load()
