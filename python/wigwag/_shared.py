"""Arrays and tensors that the other ranks of a host can map."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

from wigwag._core import _shared_bytes
from wigwag._errors import ArgumentError


def shared_zeros(shape: int | Sequence[int], dtype: Any) -> Any:
    """Zeros in memory that the other ranks of this host can map, which speeds large calls up.

    It is a torch tensor for a torch dtype, and otherwise a NumPy array. No other rank takes part.
    A forked child does not inherit the memory, and must not touch it.
    """
    extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    count = math.prod(extents)
    if min(extents, default=0) < 0 or count >= 1 << 56:
        raise ArgumentError(f"shared_zeros: no array has the shape {extents}")

    if (torch := sys.modules.get("torch")) and isinstance(dtype, torch.dtype):
        if str(dtype).startswith("torch.q"):
            raise ArgumentError(f"shared_zeros: a tensor of {dtype} cannot lie in shared memory")
        if count == 0:
            return torch.zeros(extents, dtype=dtype, device="cpu")
        memory = _shared_bytes(count * dtype.itemsize)
        return torch.frombuffer(memory, dtype=dtype).view(extents).detach()

    import numpy as np

    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise ArgumentError("shared_zeros: Python objects cannot lie in shared memory")
    if count * dtype.itemsize == 0:
        return np.zeros(extents, dtype)
    return np.ndarray(extents, dtype, _shared_bytes(count * dtype.itemsize))
