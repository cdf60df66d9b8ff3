"""A test that takes the argument `me` runs on every rank of a job, once for each job in JOBS.

`@pytest.mark.jobs("cpu3")` chooses other jobs. `@pytest.mark.ruins_ranks` says that the processes
cannot serve another test afterwards. In the modules of ON_NCCL, each `cuda` job also runs as an
`nccl` job, whose ranks have GPUs of their own, or are told so.
"""

import inspect
import tempfile
from pathlib import Path

import bytecode_cache  # noqa: F401 (before torch)
import pytest
import torch
from ranks import Job

JOBS = ("cpu2", "cpu3", "cuda2")
ON_NCCL = ("test_collectives", "test_cuda_failures", "test_cuda_steps", "test_training")
_running: dict[str, Job] = {}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "me" in metafunc.fixturenames:
        chosen = metafunc.definition.get_closest_marker("jobs")
        names = list(chosen.args if chosen else JOBS)
        if metafunc.module.__name__ in ON_NCCL:
            names += [name.replace("cuda", "nccl") for name in names if name.startswith("cuda")]
        jobs = [
            pytest.param(name, marks=[] if name.startswith("cpu") else [pytest.mark.gpu])
            for name in names
        ]
        metafunc.parametrize("me", jobs)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    arguments = {
        name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters
    }
    if "me" not in arguments:
        return None
    name = str(arguments.pop("me"))
    job = _running.pop(name, None) or Job(name[:-1], int(name[-1]))
    last = pyfuncitem.get_closest_marker("ruins_ranks") is not None
    try:
        with tempfile.TemporaryDirectory() as folder:
            job.run(pyfuncitem.obj, Path(folder), arguments, last)
        if not last:
            _running[name] = job
    finally:
        if name not in _running:
            job.kill()
    return True


def pytest_sessionfinish() -> None:
    for job in _running.values():
        job.kill()
