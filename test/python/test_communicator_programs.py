"""Whole programs that use `wigwag.Communicator`, where torch cannot be imported."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from programs import EXAMPLES, launch, outcomes

MPIRUN = shutil.which("mpirun.openmpi")
needs_mpirun = pytest.mark.skipif(MPIRUN is None, reason="needs Open MPI")
FITTED = "ranks: weights 0.000 1.000 2.000 3.000 4.000 5.000 6.000 7.000\n"


@pytest.fixture(autouse=True)
def without_torch(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('no torch', name='torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("WIGWAG_INTERFACE", "lo")


def run_ranks(size: int, body: str, folder: Path) -> list[tuple[int, str]]:
    script = f"""
import atexit, os, signal, sys, threading, time, numpy as np, wigwag
rank = int(sys.argv[1])
store = wigwag.FileStore("{folder}/store")
world = wigwag.Communicator(store, rank, {size})
data = np.arange(4.0) + rank
store.set(f"ready{{rank}}", b"1")  # not a collective, which the first rank's failure could fail
while not all(store.get(f"ready{{other}}") for other in range({size})):
    time.sleep(0.001)
{textwrap.dedent(body)}"""
    return outcomes(*[launch("-c", script, rank) for rank in range(size)])


def mpirun(size: int, *arguments: object) -> str:
    command = [MPIRUN, "--allow-run-as-root", "--oversubscribe", "--timeout", 120, "-np", size]
    command += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    return subprocess.check_output(
        list(map(str, [*command, sys.executable, *arguments])), text=True
    )


def test_only_torchs_functions_need_torch() -> None:
    script = """
import pydoc, sys, wigwag
assert not {"torch", "numpy", "wigwag._core"} & {*sys.modules}
assert issubclass(wigwag.PeerError, RuntimeError) and not hasattr(wigwag, "nothing")
assert "allreduce_async" in pydoc.render_doc(wigwag)
wigwag.shrink
"""
    ((status, output),) = outcomes(launch("-c", script))
    assert status == 1 and "wigwag.shrink is for torch, which is not installed" in output, output


def test_a_program_does_not_import_a_torch_that_is_there(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].partition(os.pathsep)[2])
    script = """
import importlib.util, sys, wigwag
try:
    wigwag.Communicator(wigwag.MemoryStore(), 0, 1, wigwag.Options(timeout=9)).allreduce(b"a")
except wigwag.ArgumentError:
    print(importlib.util.find_spec("torch").origin.endswith("__init__.py"), "torch" in sys.modules)
"""
    assert outcomes(launch("-c", script)) == [(0, "True False\n")]


@needs_mpirun
def test_the_example_under_mpirun() -> None:
    assert mpirun(3, EXAMPLES / "least_squares.py") == f"3 {FITTED}"


def test_the_example_with_the_variables_of_srun() -> None:
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0"}
    step |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    ranks = [launch(EXAMPLES / "least_squares.py", SLURM_PROCID=rank, **step) for rank in "01"]
    assert outcomes(*ranks) == [(0, f"2 {FITTED}"), (0, "")]


@needs_mpirun
@pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs mpi4py")
def test_the_benchmark_beside_mpi4py() -> None:
    output = mpirun(2, EXAMPLES / "bench_numpy.py", "--bytes", 1024, "--rounds", 1)
    assert output.splitlines()[-1].split()[0] == "1024"


def test_the_survivors_of_a_death_shrink_and_go_on(tmp_path: Path) -> None:
    body = """
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        world.allreduce(data.copy())
    except wigwag.PeerError as error:
        world = world.shrink()
        world.allreduce(data)
        print(error.ranks, world.rank, world.size, data)
    """
    assert run_ranks(3, body, tmp_path) == [
        (0, "(1,) 0 2 [2. 4. 6. 8.]\n"),
        (-9, ""),
        (0, "(1,) 1 2 [2. 4. 6. 8.]\n"),
    ]


def test_ctrl_c_ends_a_wait_and_aborts_the_group(tmp_path: Path) -> None:
    body = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setswitchinterval(1000)  # the thread runs on only when the call releases the GIL
    def interrupt():
        about_to_wait.wait()
        os.kill(os.getpid(), signal.SIGINT)
    about_to_wait = threading.Event()
    try:
        if rank == 0:
            threading.Thread(target=interrupt).start()
            about_to_wait.set()
        world.receive(data, 1 - rank)
    except (KeyboardInterrupt, wigwag.AbortError) as error:
        print(type(error).__name__, "interrupted" in str(error))
    """
    assert run_ranks(2, body, tmp_path) == [
        (0, "KeyboardInterrupt False\n"),
        (0, "AbortError True\n"),
    ]


@pytest.mark.parametrize("ending", ["world.close()", "del world"])
def test_ctrl_c_is_not_lost_while_a_communicator_closes(tmp_path: Path, ending: str) -> None:
    body = f"""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setswitchinterval(1000)  # the thread runs on only when closing releases the GIL
    def interrupt():
        about_to_wait.wait()
        os.kill(os.getpid(), signal.SIGINT)
    about_to_wait = threading.Event()
    try:
        if rank == 0:
            world.barrier_async()
            (thread := threading.Thread(target=interrupt)).start()
            about_to_wait.set()
            {ending}
            thread.join()
        else:
            world.receive(data, 0)
    except (KeyboardInterrupt, wigwag.AbortError) as error:
        print(type(error).__name__)
    """
    assert run_ranks(2, body, tmp_path) == [(0, "KeyboardInterrupt\n"), (0, "AbortError\n")]


@pytest.mark.parametrize("daemon", ["pass", "threading.Event().wait()", "world.receive(data, 1)"])
def test_a_script_may_just_end_with_calls_in_flight(tmp_path: Path, daemon: str) -> None:
    """A daemon thread keeps the script's globals alive."""
    body = f"""
    def run():
        {daemon}
    if rank == 0:
        threading.Thread(target=run, daemon=True).start()
        world.send_async(np.arange(1e6), 1)
        world.receive(data, 1, tag=1)
        atexit.register(store.set, "ending", b"1")
    else:
        world.send(data, 0, tag=1)
        while not store.get("ending"):
            time.sleep(0.001)
        time.sleep(0.3)  # lets a rank that does not wait end; the test passes without it
        world.receive(large := np.zeros(10**6), 0)
        print(np.array_equal(large, np.arange(1e6)))
    """
    assert run_ranks(2, body, tmp_path) == [(0, ""), (0, "True\n")]


def test_an_uncaught_exception_does_not_wait_for_calls_in_flight(tmp_path: Path) -> None:
    body = """
    if rank == 0:
        request = world.allreduce_async(data)
        raise KeyError("oops")
    world.receive(data, 0)
    """
    (first, _), (second, output) = run_ranks(2, body, tmp_path)
    assert (first, second) == (1, 1)
    assert "wigwag.AbortError" in output and "exiting on KeyError('oops')" in output, output


ENDINGS = """
import multiprocessing, sys, numpy as np, wigwag
rank, folder, how = int(sys.argv[1]), sys.argv[2], sys.argv[3]
kept = []

def main():
    world = wigwag.Communicator(wigwag.FileStore(folder), rank, 2, wigwag.Options(timeout=60))
    if rank == 1:
        world.send(b"ready", 0)
        if how == "returns":
            world.receive(large := np.zeros(10**7), 0)
            sys.exit(not large.all())
        world.receive(np.ones(1), 0)
    world.receive(bytearray(5), 1)
    if how in ("global", "returns"):
        kept.append(world)
    if how == "returns":
        world.send_async(np.ones(10**7), 1)
        return
    world.allreduce_async(np.ones(4))
    if how in ("exits", "global"):
        sys.exit(3)
    raise KeyError("oops")

if __name__ == "__main__" and len(sys.argv) > 4:
    child = multiprocessing.get_context(sys.argv[4]).Process(target=main)
    child.start()
    child.join()
    sys.exit(child.exitcode)
elif __name__ == "__main__":
    try:
        main()
    except KeyError:
        sys.exit(3)
"""


def launch_ending(folder: Path, how: str, *method: str) -> list[subprocess.Popen[str]]:
    (script := folder / f"{how}.py").write_text(ENDINGS)
    return [launch(script, rank, folder / f"store-{how}", how, *method) for rank in range(2)]


def test_sys_exit_does_not_wait_long_for_a_call_that_is_stuck(tmp_path: Path) -> None:
    ranks = [rank for how in ("exits", "global", "raises") for rank in launch_ending(tmp_path, how)]
    results = outcomes(*ranks)
    assert [status for status, _ in results] == [3, 1] * 3, results
    for _, output in results:
        assert "10 s (the limit at the end of rank 0's program)" in output, output


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("how", ["exits", "raises"])
def test_a_failing_child_does_not_wait_for_calls_in_flight(
    tmp_path: Path, how: str, method: str
) -> None:
    (first, _), (second, output) = outcomes(*launch_ending(tmp_path, how, method))
    status, cause = (3, "SystemExit(3)") if how == "exits" else (1, "KeyError('oops')")
    assert (first, second) == (status, 1)
    assert "wigwag.AbortError" in output and f"exiting on {cause}" in output, output


def test_a_forked_child_finishes_its_calls(tmp_path: Path) -> None:
    assert outcomes(*launch_ending(tmp_path, "returns", "fork")) == [(0, ""), (0, "")]


@pytest.mark.parametrize("ending", ["world.close()", "pass"])
def test_an_error_that_was_never_raised_fails_the_program(tmp_path: Path, ending: str) -> None:
    body = f"""
    request = world.allreduce_async(data[rank:])
    if rank == 1:
        try:
            request.wait()
        except wigwag.MismatchError:
            pass
    {ending}
    """
    (first, output), (second, _) = run_ranks(2, body, tmp_path)
    assert (first, second) == (1, 0)
    assert "unreported error" in output, output


def test_a_daemon_thread_whose_call_ends_during_shutdown_does_no_harm(tmp_path: Path) -> None:
    body = """
    class Last:
        def __del__(self, sleep=time.sleep):
            assert self.is_finalizing()
            self.world.send(b"a", 1)
            self.world.receive(self.byte, 1, 1)
            sleep(0.2)  # lets the thread ask for the GIL; the test passes without it
    if rank == 0:
        threading.Thread(target=world.receive, args=(data, 1), daemon=True).start()
        sys.last = last = Last()
        last.world, last.byte, last.is_finalizing = world, bytearray(1), sys.is_finalizing
        del last
    else:
        world.receive(bytearray(1), 0)
        world.send(data, 0)
        world.send(b"b", 0, 1)
    """
    assert run_ranks(2, body, tmp_path) == [(0, ""), (0, "")]
