"""Tells CMake where torch is, without the seconds that importing it takes."""

import importlib.util
import runpy
import sys
from pathlib import Path

spec = importlib.util.find_spec("torch")
if spec is None or spec.origin is None:
    sys.exit(1)
root = Path(spec.origin).parent
version = runpy.run_path(str(root / "version.py"))
print(root, version["__version__"], version["cuda"] or "OFF", sep=";", end="")
