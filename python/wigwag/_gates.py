"""Makes torch raise the error of a failed CUDA call before its output can be read or kept.

backend/cuda/cuda_failures.h has the rule, and cuda_gates.cc there has the gates in torch's
operators. These are the ones that no operator passes through. _steps.py, _captures.py and
_compiled.py have those for optimizers, for CUDA graphs and for torch.compile.
"""

import functools
import logging
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
import torch.utils.dlpack
from torch.distributed.algorithms.model_averaging import utils as averaging
from torch.nn.parallel import DistributedDataParallel

from wigwag import _C, _captures, _compiled, _steps
from wigwag._errors import Error

P = ParamSpec("P")
T = TypeVar("T")

_OPTIMIZER_HOOKS = (
    "torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook",
    "torch.distributed.algorithms.ddp_comm_hooks.optimizer_overlap_hooks",
)


def _raising_after(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def gated(*args: P.args, **kwargs: P.kwargs) -> T:
        result = function(*args, **kwargs)
        _C.raise_cuda_failure()
        return result

    return gated


def _waiting_before(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def gated(*args: P.args, **kwargs: P.kwargs) -> T:
        _C.await_cuda_calls()
        return function(*args, **kwargs)

    return gated


def _saving_in_graphs(
    state: Callable[..., Iterable[object]], makes_calls: bool, function: Callable[P, T]
) -> Callable[P, T]:
    """`state` gives the tensors that `function` updates, from the same arguments."""

    @functools.wraps(function)
    def gated(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling() or not _captures.is_capturing():
            return function(*args, **kwargs)
        restore = _captures.save(state(*args, **kwargs), makes_calls)
        result = function(*args, **kwargs)
        restore()
        return result

    return gated


def _broadcast_tensors(process_group: object, tensors: list[object], *_: Any, **__: Any) -> Any:
    return tensors


def _scale_and_count(scaler: Any, *_: Any, **__: Any) -> Any:
    return vars(scaler).values()


def _passing_our_errors_on(handle_error: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(handle_error)
    def gated(*args: P.args, **kwargs: P.kwargs) -> None:
        if isinstance(error := sys.exc_info()[1], Error):
            raise error
        handle_error(*args, **kwargs)

    return gated


def _noting_batch(check: Callable[[list[dist.P2POp]], None]) -> Callable[[list[dist.P2POp]], None]:
    @functools.wraps(check)
    def noting(messages: list[dist.P2POp]) -> None:
        check(messages)
        _C.note_batch(any(message.tensor.is_cuda and message.tag == 0 for message in messages))

    return noting


def _gating_optimizer_hooks(register: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(register)
    def gated(model: object, state: object, hook: Callable[..., Any]) -> None:
        if getattr(hook, "__module__", None) in _OPTIMIZER_HOOKS:
            hook = _steps.updating_weights(True)(hook)
        register(model, state, hook)

    return gated


def _gate(owner: object, name: str, how: Callable[[Any], object]) -> None:
    gated = how(getattr(owner, name))
    if isinstance(owner, type):
        _C.set_method(owner, name, gated)
    else:
        setattr(owner, name, gated)


def install() -> None:
    _C.gate_operators()
    _steps.install()
    _compiled.install()

    for graph in (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)):
        if graph is not None:  # torch 2.11 lacks the second
            _gate(graph, "capture_begin", _captures.noting_capture)
            _gate(graph, "replay", _captures.gating_replay)

    # Outside a graph, the optimizer's step has raised before this would lower the scale.
    _gate(torch.GradScaler, "update", functools.partial(_saving_in_graphs, _scale_and_count, False))

    # After these a program reads what it has copied to the host without blocking.
    _gate(torch._C, "_cuda_synchronize", _raising_after)
    _gate(torch._C, "_accelerator_synchronizeDevice", _raising_after)
    for kind in (torch.Stream, torch.Event, torch.cuda.Stream, torch.cuda.Event):
        _gate(kind, "synchronize", _raising_after)
        _gate(kind, "query", _raising_after)

    # Other libraries and processes read what these hand out.
    _gate(torch.Tensor, "__dlpack__", _waiting_before)
    _gate(torch.Tensor, "__cuda_array_interface__", lambda old: property(_waiting_before(old.fget)))
    _gate(torch.utils.dlpack, "to_dlpack", _waiting_before)
    _gate(torch, "to_dlpack", _waiting_before)
    _gate(torch.UntypedStorage, "_share_cuda_", _waiting_before)

    # It empties the file before it reads a tensor. The second serves `from torch import save`.
    _gate(torch.serialization, "save", _waiting_before)
    _gate(torch.serialization, "_open_zipfile_writer", _waiting_before)
    torch.save = torch.serialization.save

    # DDP broadcasts weights and buffers with this, and in place if one is alone in its bucket.
    _gate(dist, "_broadcast_coalesced", _steps.updating_weights(True))
    saving = functools.partial(_saving_in_graphs, _broadcast_tensors, True)
    _gate(dist, "_broadcast_coalesced", saving)

    # Here torch updates weights from a call's output outside any optimizer's step.
    _gate(DistributedDataParallel, "register_comm_hook", _gating_optimizer_hooks)
    _gate(averaging, "average_parameters", _steps.updating_weights(True))

    # `batch_isend_irecv` calls this first, however the program has imported it.
    _gate(dist.distributed_c10d, "_check_p2p_op_list", _noting_batch)

    # logging swallows what is raised while it formats a tensor, and a thread is told only once.
    _gate(logging.Handler, "handleError", _passing_our_errors_on)
