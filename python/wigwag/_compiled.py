"""Makes a gate of the code from torch.compile that updates running statistics.

Inductor fuses a BatchNorm into kernels of its own, so no operator is dispatched. What is left to go
by is that the code writes to an input which is a floating-point vector. Code that writes to no
input, or only to others such as a cache of keys and values, does not wait.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from wigwag import _C, _captures
from wigwag._errors import Error

_MODULE = "torch._inductor.output_code"


def _statistics_among(code: Any, inputs: Sequence[object]) -> list[torch.Tensor]:
    written = _captures.plain_tensors(inputs[index] for index in code.mutated_input_idxs)
    return [tensor for tensor in written if tensor.dim() == 1 and tensor.is_floating_point()]


def _gated(call: Callable[[Any, Sequence[object]], object]) -> Callable[..., object]:
    @functools.wraps(call)
    def gated(code: Any, inputs: Sequence[object]) -> object:
        if not code.mutated_input_idxs or not (statistics := _statistics_among(code, inputs)):
            return call(code, inputs)
        _C.await_cuda_calls()
        makes_calls = "_c10d_functional" in code.source_code
        if _captures.is_capturing():
            restore = _captures.save(statistics, makes_calls)
            outputs = call(code, inputs)
            restore()
            return outputs
        if not makes_calls:
            return call(code, inputs)

        # The host cannot wait between a call in this code and the update.
        saved = [(tensor, tensor.clone()) for tensor in statistics]
        try:
            outputs = call(code, inputs)
            _C.await_cuda_calls()
        except Error:
            for tensor, old in saved:
                tensor.copy_(old)
            raise
        return outputs

    return gated


def _gate(module: ModuleType) -> None:
    module.CompiledFxGraph.__call__ = _gated(module.CompiledFxGraph.__call__)


class _GateOnImport:
    """Importing Inductor takes seconds, so that is left to the programs that use it."""

    is_searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _MODULE or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_gate(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE:  # a loader may serve other modules too
                _gate(module)

        spec.loader.exec_module = execute_and_gate  # type: ignore[method-assign]
        return spec


def install() -> None:
    if _MODULE in sys.modules:
        _gate(importlib.import_module(_MODULE))
    else:
        sys.meta_path.insert(0, _GateOnImport())
