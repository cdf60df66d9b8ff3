"""The installed package: its libraries, its tools, and how it gets the backend for a torch."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import wigwag
from programs import launch, outcomes
from wigwag import _backend_cache, _backend_compiler, _build_info, _core
from wigwag._backend_compiler import MODULE_FILE, Torch

PACKAGE = Path(wigwag.__file__).parent
TORCH = Path(torch.__file__).parent.resolve()
SCRIPTS = Path(sysconfig.get_path("scripts"))
BACKEND = _backend_cache.backend_folder(TORCH) / MODULE_FILE


def symbols(file: Path, which: str) -> list[str]:
    listing = subprocess.check_output(["nm", "-DCj", which, file], text=True)
    return listing.splitlines()


def another_torch(folder: Path, version: str, commit: str = "abc") -> Path:
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "version.py").write_text(f"__version__ = {version!r}\ngit_version = {commit!r}\n")
    return folder


class Compiler:
    """Stands for the compiler, which takes minutes. Its output is the backend that is in use."""

    def __init__(self, folder: Path) -> None:
        self.log, self.script = folder / "compiler.log", folder / "compiler"
        self.log.touch()
        self.does(f'cp {shlex.quote(str(BACKEND))} "$output"')

    def does(self, command: str) -> None:
        lines = ["#!/bin/sh", "for output; do :; done", f'echo "$1" >>{self.log}', command]
        self.script.write_text("\n".join(lines))
        self.script.chmod(0o755)

    @property
    def builds(self) -> int:
        return self.log.read_text().split().count("-c")


@pytest.fixture
def compiler(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Compiler:
    compiler = Compiler(tmp_path)
    monkeypatch.setenv("CXX", str(compiler.script))
    monkeypatch.delenv("CXXFLAGS", raising=False)
    monkeypatch.setenv("WIGWAG_CACHE_DIR", str(tmp_path / "cache"))
    return compiler


def test_the_modules_share_one_library_that_is_free_of_torch() -> None:
    assert symbols(BACKEND, "--defined-only") == ["PyInit__C"]
    for module in BACKEND, Path(_core.__file__):
        assert "wigwag::Communicator::shrink()" in symbols(module, "--undefined-only")
    for file in BACKEND, _backend_cache.LIBRARY:
        assert not [name for name in symbols(file, "--demangle") if "fmt::" in name]
    needed = subprocess.check_output(["ldd", _backend_cache.LIBRARY], text=True)
    assert "torch" not in needed and "libc10" not in needed and "libcuda" not in needed
    assert (PACKAGE / "py.typed").exists()


def test_the_tools_are_on_the_path() -> None:
    environment = os.environ | {"WIGWAG_INTERFACE": "lo"}
    sweep = [
        "allreduce",
        "--spawn",
        "2",
        "--sizes",
        "8",
        "--rounds",
        "1",
        "-n",
        "5",
        "--peer",
        "bare",
    ]
    for tool, arguments, said in ("bench", sweep, "bare"), ("doctor", [], wigwag.__version__):
        command = [SCRIPTS / f"wigwag-{tool}", *arguments]
        assert said in subprocess.check_output(command, text=True, env=environment, timeout=120)


def test_the_installed_source_needs_no_header_but_torchs_and_pythons(tmp_path: Path) -> None:
    source = PACKAGE / "backend_source"
    arguments = _backend_compiler.compile_arguments(Torch.at(TORCH), source, _build_info.WITH_CUDA)
    listing = subprocess.check_output(
        [_build_info.COMPILER, "-M", *arguments], text=True, cwd=tmp_path
    )
    headers = [word for word in listing.split() if "wigwag/" in word or "/cuda_runtime" in word]
    theirs = (str(source), str(TORCH), sysconfig.get_path("include"))
    assert headers and [header for header in headers if not header.startswith(theirs)] == []


def test_the_headers_are_found_where_conda_keeps_them(tmp_path: Path) -> None:
    folder = another_torch(tmp_path / "lib/python3/site-packages/torch", "3.0.0")
    for part in "include", "lib":
        (folder / part).mkdir()
    (folder / "lib/libc10.so").symlink_to("../../../../libc10.so")
    arguments = _backend_compiler.compile_arguments(Torch.at(folder), tmp_path / "source", False)
    for headers in "include", "include/torch/csrc/api/include":
        assert str(tmp_path.resolve() / headers) in arguments


def test_ranks_that_start_at_once_build_the_backend_once(
    compiler: Compiler, tmp_path: Path
) -> None:
    """The compiler goes on only when all the other ranks are waiting for its lock."""
    script = f"""
import fcntl, os, pathlib, torch, torch.distributed as dist, wigwag._backend_cache as cache
cache._PREBUILT = pathlib.Path("{tmp_path}/nothing")
os.mkdir("{tmp_path}/waiting")
def flock(file, how, real=fcntl.flock):
    pathlib.Path("{tmp_path}/waiting", str(os.getpid())).touch()
    real(file, how)
fcntl.flock = flock
children = [os.fork()]
children += [os.fork()] if children[0] else []
rank = children.index(0) + 1 if 0 in children else 0
dist.init_process_group("wigwag", "file://{tmp_path}/store", rank=rank, world_size=3)
dist.all_reduce(data := torch.tensor(rank + 1))
dist.destroy_process_group()
import wigwag._C
assert data == 6 and wigwag._C.__file__.startswith("{tmp_path}/cache/torch-")
assert rank > 0 or [os.waitpid(child, 0)[1] for child in children] == [0, 0]
"""
    all_wait = f'until [ "$(ls {tmp_path}/waiting | wc -l)" = 3 ]; do sleep 0.01; done'
    compiler.does(f'{all_wait}; cp {shlex.quote(str(BACKEND))} "$output"')
    ((status, output),) = outcomes(launch("-c", script))
    assert status == 0 and output.count("wigwag: building the backend for torch") == 1, output
    assert compiler.builds == 1


def test_each_build_of_torch_gets_its_own_backend_once(compiler: Compiler, tmp_path: Path) -> None:
    builds = [("3.0.0", "a"), ("3.1.0+cu130", "b"), ("3.1.0a0+git", "c"), ("3.1.0a0+git", "d")]
    torches = [another_torch(tmp_path / commit, version, commit) for version, commit in builds]
    folders = [_backend_cache.backend_folder(folder) for folder in torches * 2]
    assert folders[:4] == folders[4:] and len({*folders}) == compiler.builds == 4
    assert all({*os.listdir(folder)} == {MODULE_FILE, "lock"} for folder in folders)


def test_a_changed_package_does_not_take_an_old_backend(
    compiler: Compiler, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    newer = another_torch(tmp_path / "torch", "3.0.0")
    monkeypatch.setattr(_backend_cache, "_SOURCE", source := tmp_path / "source")
    source.mkdir()
    for text in "old", "new":
        (source / "header.h").write_text(text)
        _backend_cache.backend_folder(newer)
    assert compiler.builds == 2


def test_a_prebuilt_backend_serves_the_releases_of_its_minor_version_only(
    compiler: Compiler, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_backend_cache, "_PREBUILT", tmp_path)
    (prebuilt := tmp_path / "torch-3.1").mkdir()
    (prebuilt / MODULE_FILE).touch()
    served = {"3.1.0": True, "3.1.2+cpu": True, "3.10.0": False, "3.1.0.dev20270101": False}
    for version, is_served in served.items():
        folder = _backend_cache.backend_folder(another_torch(tmp_path / version, version))
        assert (folder == prebuilt) == is_served, version
    assert compiler.builds == 2


def test_a_build_that_fails_or_is_killed_leaves_nothing_that_would_be_loaded(
    compiler: Compiler, tmp_path: Path
) -> None:
    newer = another_torch(tmp_path / "site/torch", "3.0.0")

    def build() -> tuple[int, str]:
        return outcomes(launch(SCRIPTS / "wigwag-build-backend", PYTHONPATH=str(newer.parent)))[0]

    compiler.does('echo half >"$output"; [ "$1" = -c ] || kill -KILL $PPID')
    assert build()[0] == -9
    compiler.does('echo half >"$output"; [ "$1" = -c ] || { echo "undefined symbol"; exit 1; }')
    status, output = build()
    assert status == 1 and "for torch 3.0.0" in output and "undefined symbol" in output, output
    compiler.does('echo whole >"$output"')
    status, output = build()
    assert status == 0 and Path(output.splitlines()[-1], MODULE_FILE).read_text() == "whole\n"


def test_it_builds_where_files_cannot_be_locked(
    compiler: Compiler, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def flock(*arguments: object) -> None:
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    folder = _backend_cache.backend_folder(another_torch(tmp_path / "torch", "3.0.0"))
    assert (folder / MODULE_FILE).exists()


@pytest.mark.parametrize(
    ("version", "variables", "said"),
    [
        ("2.3.0", {}, "needs torch 2.11 or later, but this is torch 2.3.0"),
        ("3.0.0", {"CXX": "no-such-compiler"}, "cannot run the compiler no-such-compiler"),
        ("3.0.0", {"WIGWAG_CACHE_DIR": sys.executable}, "Set WIGWAG_CACHE_DIR to a folder"),
    ],
)
def test_it_says_why_there_can_be_no_backend(
    compiler: Compiler,
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
    version: str,
    variables: dict[str, str],
    said: str,
) -> None:
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ImportError, match=said):
        _backend_cache.backend_folder(another_torch(tmp_path / "torch", version))


def test_the_working_folder_never_stands_in_for_a_home(
    compiler: Compiler, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    newer = another_torch(tmp_path / "torch", "3.0.0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WIGWAG_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert _backend_cache.backend_folder(newer).parent == tmp_path / "home/.cache/wigwag"

    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # as for a container's unlisted user
    with pytest.raises(ImportError, match=r"has no home\. Set WIGWAG_CACHE_DIR"):
        _backend_cache.backend_folder(newer)
