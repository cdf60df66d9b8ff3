"""Compiles the torch backend, `wigwag._C`, for one torch. It needs only a C++ compiler.

The package's build runs this file as a script, so it imports nothing from the package.
"""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

MODULE_FILE = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"


class CompileError(Exception):
    """The backend could not be built. The message has the compiler's output, if it ran."""


@dataclass(frozen=True)
class Torch:
    """An installed torch package."""

    folder: Path
    version: str
    commit: str

    @classmethod
    def at(cls, folder: Path) -> "Torch":
        facts = runpy.run_path(str(folder / "version.py"))
        return cls(folder.resolve(), facts["__version__"], str(facts.get("git_version")))

    @property
    def minor_version(self) -> tuple[int, int]:
        major, minor = re.findall(r"\d+", self.version)[:2]
        return int(major), int(minor)

    @property
    def interface(self) -> str:
        """Names torch's C++ interface, which only the releases of one minor version share."""
        release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+\w+)?", self.version)
        return f"torch-{release[1]}" if release else f"torch-{self.version}-{self.commit[:12]}"

    @property
    def headers(self) -> Path:
        """conda keeps them in its environment's own folder, as it does the libraries."""
        if (self.folder / "include/torch").exists():
            return self.folder / "include"
        return (self.folder / "lib/libc10.so").resolve().parents[1] / "include"


def compile_arguments(torch: Torch, source: Path, with_cuda: bool) -> list[str]:
    """All files are one translation unit, since reading torch's headers takes most of the time."""
    backend = source / "python/backend"
    files = [
        file
        for file in sorted(backend.glob("*/*.cc"))
        if file.parent.name != "cuda" or (file.name != "no_cuda.cc") == with_cuda
    ]
    system_headers = [
        torch.headers,
        torch.headers / "torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    return [
        *["-std=c++20", "-O2", "-fPIC", "-DNDEBUG", "-DUSE_DISTRIBUTED"],
        *["-fvisibility=hidden", "-fvisibility-inlines-hidden"],
        # GCC draws these two from `"text" + std::string`, and from the included sources.
        *["-Wall", "-Wextra", "-Wno-restrict", "-Wno-subobject-linkage"],
        "-Wno-unknown-warning-option",
        *[f"-I{folder}" for folder in (source, source / "include", backend / "cuda/include")],
        *[word for folder in system_headers for word in ("-isystem", str(folder))],
        *[word for file in files for word in ("-include", str(file))],
        str(backend / "module.cc"),
    ]


def _link_arguments(torch: Torch, source: Path, library: Path) -> list[str]:
    """The libraries are loaded before the module is, so it needs no path to them."""
    return [
        *["-shared", "-pthread", "-Wl,--as-needed"],
        f"-Wl,--version-script={source / 'python/backend/exports.map'}",
        str(library),
        *[str(torch.folder / f"lib/lib{name}.so") for name in ("torch_python", "torch_cpu", "c10")],
    ]


def _run(command: list[str], source: Path) -> None:
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=source,
            env=os.environ | {"CCACHE_BASEDIR": str(source)},  # every copy of the source shares it
            check=False,
        )
    except OSError as error:
        raise CompileError(f"cannot run the compiler {command[0]}: {error.strerror}") from None
    if result.returncode != 0:
        output = result.stdout.decode(errors="replace").splitlines()[-60:]
        raise CompileError("\n".join([f"{command[0]} ended with {result.returncode}:", *output]))


def build(
    torch: Torch, *, source: Path, library: Path, with_cuda: bool, compiler: str, folder: Path
) -> None:
    """Puts MODULE_FILE into `folder`, whole or not at all. CXX and CXXFLAGS apply."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise CompileError(f"{sysconfig.get_path('include')} lacks Python.h: install python3-dev")
    command = shlex.split(os.environ.get("CXX", "")) or [compiler]
    command += shlex.split(os.environ.get("CXXFLAGS", ""))
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        with tempfile.TemporaryDirectory(prefix="wigwag-") as scratch:
            unit = f"{scratch}/backend.o"
            _run([*command, "-c", *compile_arguments(torch, source, with_cuda), "-o", unit], source)
            linking = _link_arguments(torch, source, library)
            _run([*command, unit, *linking, "-o", str(partial)], source)
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(folder / MODULE_FILE)
    finally:
        partial.unlink(missing_ok=True)


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--torch", "--source", "--library", "--output":
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--with-cuda", choices=["True", "False"], required=True)
    arguments = parser.parse_args()
    torch = Torch.at(arguments.torch)
    try:
        build(
            torch,
            source=arguments.source.resolve(),
            library=arguments.library.resolve(),
            with_cuda=arguments.with_cuda == "True",
            compiler="c++",
            folder=arguments.output.resolve() / torch.interface,
        )
    except CompileError as error:
        sys.exit(f"{error}\nTo install without the torch backend, set WIGWAG_TORCH_DIRS=OFF.")


if __name__ == "__main__":
    _main()
