"""Finds the torch backend for the installed torch: in the package, in the cache, or by building."""

import argparse
import contextlib
import fcntl
import hashlib
import importlib.util
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from wigwag import _backend_compiler, _build_info
from wigwag._backend_compiler import MODULE_FILE, CompileError, Torch

_PACKAGE = Path(__file__).resolve().parent
_PREBUILT = _PACKAGE / "backend_prebuilt"
_SOURCE = _PACKAGE / "backend_source"
LIBRARY = _PACKAGE / "lib/libwigwag-python.so"


def backend_folder(torch_folder: Path) -> Path:
    """The folder that holds `wigwag._C` for this torch. Raises ImportError if there can be none."""
    torch = Torch.at(torch_folder)
    if torch.minor_version < (2, 11):
        raise ImportError(f"wigwag needs torch 2.11 or later, but this is torch {torch.version}")
    prebuilt = _PREBUILT / torch.interface
    if (prebuilt / MODULE_FILE).exists():
        return prebuilt

    cached = _cache() / f"{torch.interface}-{_digest(torch)}"
    try:
        if not (cached / MODULE_FILE).exists():
            _build_once(torch, cached)
    except OSError as error:
        raise ImportError(
            f"wigwag cannot write its backend for torch {torch.version}: {error}. "
            "Set WIGWAG_CACHE_DIR to a folder that you can write."
        ) from None
    except CompileError as error:
        raise ImportError(
            f"wigwag could not build its backend for torch {torch.version}: {error}\n"
            "It needs GCC 12 or later, which CXX can name. Or run wigwag-build-backend on a like "
            f"machine that has one and shares {_cache()}."
        ) from None
    return cached


def _cache() -> Path:
    if chosen := os.environ.get("WIGWAG_CACHE_DIR"):
        return Path(chosen).absolute()
    # Never relative, or code would be loaded from whichever folder the job starts in.
    for caches in os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"):
        if os.path.isabs(caches):
            return Path(caches, "wigwag")
    raise ImportError(
        "wigwag cannot keep its backend for torch, since this user has no home. "
        "Set WIGWAG_CACHE_DIR to a folder that you can write."
    )


def _digest(torch: Torch) -> str:
    """Covers all that a build depends on, since unlike environments and hosts may share a home."""
    facts = torch.version, torch.commit, MODULE_FILE, platform.libc_ver(), _build_info.WITH_CUDA
    digest = hashlib.sha256(repr(facts).encode())
    for file in [Path(_backend_compiler.__file__), *sorted(_SOURCE.rglob("*.*"))]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _build_once(torch: Torch, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder / "lock"):
        if MODULE_FILE in os.listdir(folder):  # NFS may answer `exists` from before the wait
            return
        print(
            f"wigwag: building the backend for torch {torch.version} in {folder}. "
            "This takes about a minute, once.",
            file=sys.stderr,
            flush=True,
        )
        _backend_compiler.build(
            torch,
            source=_SOURCE,
            library=LIBRARY,
            with_cuda=_build_info.WITH_CUDA,
            compiler=_build_info.COMPILER if os.path.exists(_build_info.COMPILER) else "c++",
            folder=folder,
        )


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    """The lock only saves work: a build appears by a rename, so several may run at once.

    The kernel releases it if its holder is killed. Some file systems have no locks.
    """
    with file.open("a") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if a thread has forked


def main() -> None:
    """The program wigwag-build-backend."""
    argparse.ArgumentParser(
        description="Builds Wigwag's backend for the installed torch, unless it is built already, "
        "and prints its folder. Otherwise the first job that needs it does so."
    ).parse_args()
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"wigwag-build-backend: {sys.executable} has no torch")
    try:
        print(backend_folder(Path(spec.origin).parent))
    except ImportError as error:
        sys.exit(str(error))
