"""Importing this makes the tests' processes share one cache of bytecode, if torch came without any.

The tests start dozens of interpreters, and compiling torch takes each of them several seconds.
"""

import importlib.util
import os
import sys
from pathlib import Path

_torch = importlib.util.find_spec("torch")
if sys.dont_write_bytecode and _torch and _torch.cached and not os.path.exists(_torch.cached):
    sys.pycache_prefix = str(Path(__file__).resolve().parents[2] / "build-pycache")
    sys.dont_write_bytecode = False
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
