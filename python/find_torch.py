"""Tells CMake where torch is, if anywhere, without the seconds that importing it takes."""

import importlib.util
from pathlib import Path

spec = importlib.util.find_spec("torch")
if spec is not None and spec.origin is not None:
    print(Path(spec.origin).parent, end="")
