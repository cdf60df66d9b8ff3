"""Whole programs, each in a new interpreter: how they start, and how they end."""

import re
import textwrap
from pathlib import Path

import pytest
import torch.distributed as dist
from programs import EXAMPLES, launch, outcomes, variables_of_agent

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run_ranks(body: str, folder: Path, device: str) -> list[tuple[int, str]]:
    """Runs `body` on two ranks that never import wigwag. They share one import of torch.

    In it, `tell(name)` lets the other rank's `wait_for(name)` return. A rank tells "exit" as its
    interpreter begins to end, and "gone" is told once rank 0's process has ended.
    """
    script = f"""
import atexit, datetime, os, pathlib, sys, threading, time, torch, torch.distributed as dist
assert "wigwag._C" not in sys.modules
folder = pathlib.Path("{folder}")
def tell(name):
    (folder / name).touch()
def wait_for(name):
    while not (folder / name).exists():
        time.sleep(0.001)
children = []
for rank in range(2):
    children.append(os.fork())
    if children[-1] == 0:
        break
else:
    for child in children:
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        tell("gone")
    os._exit(0)
output = os.open(folder / f"output{{rank}}", os.O_WRONLY | os.O_CREAT)
os.dup2(output, 1), os.dup2(output, 2)
dist.init_process_group("wigwag", f"file://{{folder}}/store", rank=rank, world_size=2)
atexit.register(tell, "exit")
data = torch.full((1 << 20,), rank + 1.0, device="{device}")
{textwrap.dedent(body)}"""
    ((status, statuses),) = outcomes(launch("-c", script))
    assert status == 0, statuses
    outputs = [(folder / f"output{rank}").read_text() for rank in range(2)]
    return list(zip(map(int, statuses.split()), outputs, strict=True))


@pytest.mark.parametrize("second_job", ["7", "8"])
def test_ranks_of_two_jobs_do_not_join_at_torchs_store(tmp_path: Path, second_job: str) -> None:
    script = f"""
import os, torch.distributed as dist
rank = int(os.fork() == 0)
os.environ.update(RANK=str(rank), WORLD_SIZE="2", SLURM_JOB_ID=["7", "{second_job}"][rank])
try:
    dist.init_process_group("wigwag", "file://{tmp_path}/store", rank=rank, world_size=2)
    os.write(1, b"joined\\n")
except dist.DistBackendError as error:
    os.write(1, f"{{error}}\\n".encode())
if rank == 0:
    os.wait()
"""
    ((status, output),) = outcomes(launch("-c", script))
    expected = "joined" if second_job == "7" else "rank 1 belongs to another job"
    assert (status, output.count(expected)) == (0, 2), output


@pytest.mark.parametrize("device", DEVICES)
def test_a_script_may_just_end_with_calls_in_flight(tmp_path: Path, device: str) -> None:
    body = """
        dist.all_reduce(data.clone())  # a group's first CUDA call waits for the peer
        if rank == 0:
            dist.irecv(torch.ones(1), 1, tag=1).get_future().then(lambda _: 0)  # never matched
            threading.Thread(target=dist.recv, args=[torch.ones(1)], daemon=True).start()
            dist.isend(data.clone(), 1)
            dist.all_reduce(data, async_op=True).get_future().then(lambda _: print("called back"))
        else:
            wait_for("exit")
            dist.all_reduce(data)
            print(data.sum().item() / len(data), end=" ")
            dist.recv(data, 0)
            print(data.sum().item() / len(data))
            wait_for("gone")  # so that rank 0's receives end with its own exit
    """
    assert run_ranks(body, tmp_path, device) == [(0, "called back\n"), (0, "3.0 1.0\n")]


def test_the_end_of_a_script_waits_for_a_callback_that_waits_for_a_message(tmp_path: Path) -> None:
    body = """
        if rank == 0:
            def answer(_):
                future = dist.irecv(data, 1).get_future()
                tell("posted")
                print(future.wait()[0].mean().item())
            dist.barrier(async_op=True).get_future().then(answer)
        else:
            wait_for("exit")
            dist.barrier()
            wait_for("posted")
            dist.send(data, 0)
    """
    assert run_ranks(body, tmp_path, "cpu") == [(0, "2.0\n"), (0, "")]


def test_the_end_of_a_script_waits_for_a_callbacks_call_on_another_group(tmp_path: Path) -> None:
    body = """
        def start(_):
            wait_for("started") if rank == 1 else time.sleep(0.1)  # the exit passes the idle group
            dist.all_reduce(data, async_op=True).get_future().then(lambda _: print(data[0].item()))
            tell("started")
        later = dist.new_group()
        if rank == 1:
            wait_for("exit")
        dist.barrier(later, async_op=True).get_future().then(start)
    """
    assert run_ranks(body, tmp_path, "cpu") == [(0, "3.0\n")] * 2


def test_a_script_may_end_while_a_destroyed_group_calls_back(tmp_path: Path) -> None:
    body = """
        began = threading.Event()
        def slow(_):
            began.set()
            wait_for("exit")
            for _ in range(20):  # an interpreter that did not wait would end meanwhile
                time.sleep(0.01)
            print("called back")
        if rank == 0:
            dist.irecv(data, 1).get_future().then(slow)  # fails when its group is destroyed
            dist.barrier()
            dist.destroy_process_group()
            began.wait()
        else:
            dist.barrier()
            wait_for("gone")
    """
    assert run_ranks(body, tmp_path, "cpu") == [(0, "called back\n"), (0, "")]


def test_an_old_receive_does_not_cost_a_script_its_last_call(tmp_path: Path) -> None:
    body = """
        dist.barrier()
        if rank == 0:
            dist.irecv(torch.ones(1), 1)  # at the end, older than the limit for stalls there
            dist.group.WORLD.set_timeout(datetime.timedelta(seconds=2))  # which lowers that limit
            time.sleep(2)
            dist.all_reduce(data, async_op=True)
        else:
            wait_for("exit")
            time.sleep(0.3)  # for the receive to time out, if it is going to
            dist.all_reduce(data)
            print(data.mean().item())
    """
    assert run_ranks(body, tmp_path, "cpu") == [(0, ""), (0, "3.0\n")]


def test_an_uncaught_exception_does_not_wait_for_calls_in_flight(tmp_path: Path) -> None:
    body = """
        dist.barrier()
        if rank == 0:
            dist.all_reduce(data, async_op=True)
            raise KeyError("typo")
        dist.recv(data, 0)
    """
    (status, output), (peer_status, peer_output) = run_ranks(body, tmp_path, "cpu")
    assert status == 1 and output.endswith("KeyError: 'typo'\n"), output
    assert peer_status == 1 and "wigwag.AbortError" in peer_output, peer_output
    assert "rank 0" in peer_output and "KeyError('typo')" in peer_output


def test_sys_exit_does_not_wait_long_for_a_call_that_is_stuck(tmp_path: Path) -> None:
    body = """
        if rank == 0:
            dist.all_reduce(data, async_op=True)
            sys.exit(3)
        dist.recv(data, 0)
    """
    (status, output), (peer_status, peer_output) = run_ranks(body, tmp_path, "cpu")
    assert status == 3 and output.startswith("wigwag: a call failed, and its error was never"), (
        output
    )
    assert peer_status == 1 and "wigwag.TimeoutError" in peer_output, peer_output
    for text in (output, peer_output):
        assert "10 s (the limit at the end of rank 0's program)" in text, text


@pytest.mark.parametrize("device", DEVICES)
def test_an_error_that_nobody_has_seen_fails_the_script(tmp_path: Path, device: str) -> None:
    body = """
        work = dist.all_reduce(data[rank:], async_op=True)
        sys.last_value = KeyError("handled long ago") if data.is_cpu and rank == 0 else None
        while sys.last_value and not work.is_completed():
            pass
        print("done")
    """
    for status, output in run_ranks(body, tmp_path, device):
        assert status == 1 and "done\n" in output, output
        assert output.count("wigwag: ") == 1 and "of 1048575 float32" in output, output


@pytest.mark.parametrize("device", DEVICES)
def test_a_child_of_multiprocessing_finishes_its_calls_or_fails(
    tmp_path: Path, device: str
) -> None:
    script = f"""
import multiprocessing, torch, torch.distributed as dist
def run(rank, differs):
    dist.init_process_group("wigwag", f"file://{tmp_path}/{{differs}}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1 << 20, device="{device}")[rank * differs :], async_op=True)
for differs in (0, 1):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(rank, differs)) for rank in range(2)]
    [rank.start() for rank in ranks]
    print("status", [(rank.join(), rank.exitcode)[1] for rank in ranks], flush=True)
"""
    ((_, output),) = outcomes(launch("-c", script))
    assert re.findall(r"status (.*)", output) == ["[0, 0]", "[1, 1]"], output
    assert output.count("never raised") == 2, output


def test_a_destroy_that_was_imported_by_name_ends_the_group_before_it_raises() -> None:
    script = """
import inspect, torch, torch.distributed as dist
from torch.distributed import destroy_process_group
signature = inspect.signature(destroy_process_group)
dist.init_process_group("wigwag", store=dist.HashStore(), rank=0, world_size=1)
works = [dist.group.WORLD.send([torch.ones(2)], 0, 0), dist.group.WORLD.recv([torch.ones(1)], 0, 0)]
while not works[1].is_completed():
    pass
try:
    destroy_process_group(group=None)
except dist.DistBackendError as error:
    print(type(error).__name__, dist.is_initialized())
assert inspect.signature(destroy_process_group) == signature
"""
    assert outcomes(launch("-c", script)) == [(0, "MismatchError False\n")]


def test_it_can_be_imported_before_torch_and_its_errors_are_torchs_too() -> None:
    script = """
from wigwag import check
import wigwag, torch, torch.distributed as dist
dist.init_process_group("wigwag", store=dist.HashStore(), rank=0, world_size=1)
try:
    dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
except dist.DistBackendError as error:
    print(isinstance(error, wigwag.ArgumentError))
"""
    assert outcomes(launch("-c", script)) == [(0, "True\n")]


def test_it_serves_cpu_tensors_under_a_torch_without_cuda() -> None:
    script = """
import torch, torch.distributed as dist
torch.version.cuda = None
vars(torch._C).pop("_cuda_synchronize", None)
dist.init_process_group("wigwag", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
"""
    assert outcomes(launch("-c", script)) == [(0, "")]


def test_a_broken_package_does_not_break_import_torch() -> None:
    script = "import sys; sys.modules['wigwag'] = None; import torch; print(torch.ones(2).sum())"
    assert outcomes(launch("-c", script)) == [(0, "tensor(2.)\n")]


def test_the_manuals_first_program() -> None:
    """With the store and the variables that torchrun would give it."""
    page = (EXAMPLES.parent / "docs/getting_started.md").read_text()
    (script,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    job = variables_of_agent(store) | {"WORLD_SIZE": "2"}
    ranks = [launch("-c", script, RANK=str(rank), **job) for rank in range(2)]
    assert outcomes(*ranks) == [(0, "2 ranks: gradient 3\n"), (0, "")]


@pytest.mark.parametrize("device", DEVICES)
def test_the_training_example(device: str) -> None:
    options = ["--device", device, "--steps", 20, "--width", 32, "--layers", 1]
    ((status, output),) = outcomes(launch(EXAMPLES / "train_ddp.py", *options))
    assert status == 0 and output.count("\nok ") == 3, output


@pytest.mark.parametrize("device", DEVICES)
def test_the_example_that_trains_through_a_kill(device: str) -> None:
    ((status, output),) = outcomes(launch(EXAMPLES / "train_through_a_kill.py", "--device", device))
    assert status == 0 and "going on without ranks [0]" in output, output


@pytest.mark.parametrize("device", DEVICES)
def test_the_example_that_replaces_a_rank_ends_as_an_undisturbed_run(device: str) -> None:
    example = EXAMPLES / "train_with_a_replacement.py"
    ((status, output),) = outcomes(launch(example, "--device", device))
    assert status == 0 and "lost ranks [0]\nadmitted ranks [2]" in output, output
    digests = re.findall(r"^(\w+) run, rank \d: weights ([0-9a-f]{16})$", output, re.M)
    assert digests == [(run, digests[0][1]) for run in ["undisturbed"] * 3 + ["disturbed"] * 3]


@pytest.mark.parametrize("device", DEVICES)
def test_the_examples_that_measure(device: str) -> None:
    """Each checks its own results. Only the shape of its table is checked here."""
    small = "--layers 1 --vocabulary 64 --batch 1 --tokens 2 --steps 1 --turns 1"
    (status, table), (gpt2_status, gpt2_table) = outcomes(
        launch(EXAMPLES / "bench_allreduce.py", "--device", device, "--sizes", 4096),
        launch(EXAMPLES / "bench_gpt2.py", "--device", device, *small.split()),
    )
    assert status == 0 and re.search(r"^ +4096( +[0-9.]+){3}$", table, re.M), table
    rows = re.findall(r"^ +(\w+)(?: +[0-9.]+){3}$", gpt2_table, re.M)
    assert (gpt2_status, rows) == (0, ["bare", "silent", "wigwag", "gloo"]), gpt2_table


def test_the_example_that_times_decoding() -> None:
    small = "--ranks 3 --layers 2 --vocabulary 64 --tokens 3 --turns 1"
    ((status, table),) = outcomes(launch(EXAMPLES / "bench_decoding.py", *small.split()))
    rows = re.findall(r"^ +(\w+)(?: +[0-9.]+){2}$", table, re.M)
    assert (status, rows) == (0, ["none", "barrier", "wigwag", "gloo"]), table


@pytest.mark.gpu
def test_the_example_of_a_cpu_step_in_a_graph() -> None:
    ((status, output),) = outcomes(launch(EXAMPLES / "cpu_step_in_graph.py"))
    assert status == 0 and output.endswith(": ok\n"), output
