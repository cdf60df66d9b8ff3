"""wigwag.jax, on real JAX processes. jax_ranks.py has what the ranks do and check."""

import re
from pathlib import Path

import pytest
from isolated import run_isolated

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


def run_ranks(scenario: str, size: int, folder: Path, **variables: str) -> tuple[str, str]:
    _, output = run_isolated(HERE / "jax_ranks.py", scenario, size, folder=folder, **variables)
    return "".join(re.findall(r"^statuses: (.*)", output, re.M)), output


@pytest.mark.parametrize(
    ("scenario", "size"),
    [
        ("collectives", 3),
        ("axes_of_a_mesh", 4),
        ("meshes_of_some_processes", 3),
        ("automatic_sharding", 4),
        ("pool_threads", 3),
        ("after_the_main_thread", 2),
        ("local_work_while_a_group_is_made", 2),
        ("two_meshes_at_once", 2),
        ("two_meshes_in_opposite_orders", 2),
        ("mismatch", 3),
        ("first_call", 2),
        ("mismatched_permutation", 2),
        ("exit_with_calls_queued", 2),
        ("unsupported", 2),
        ("too_large", 2),
        ("missed_group", 2),
        ("absent_rank", 2),
        ("enabled_after_initialize", 2),
    ],
)
def test_every_rank_passes(tmp_path: Path, scenario: str, size: int) -> None:
    statuses, output = run_ranks(scenario, size, tmp_path)
    assert statuses == str([0] * size), output


def test_groups_work_over_tcp(tmp_path: Path) -> None:
    statuses, output = run_ranks("axes_of_a_mesh", 4, tmp_path, WIGWAG_TRANSPORT="tcp")
    assert statuses == "[0, 0, 0, 0]", output


def test_a_death_is_an_error_that_names_the_rank(tmp_path: Path) -> None:
    _, output = run_ranks("death", 3, tmp_path)
    assert len(re.findall("^told$", output, re.M)) == 2, output


def test_an_uncaught_exception_ends_the_other_ranks_waits(tmp_path: Path) -> None:
    statuses, output = run_ranks("uncaught_exception", 2, tmp_path)
    assert statuses == "[0, 1]", output


def test_the_groups_that_are_read_are_those_that_xla_makes(tmp_path: Path) -> None:
    logging = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "cpu_cliques=3"}
    status, output = run_isolated(HERE / "xla_groups.py", folder=tmp_path, **logging)
    read = set(re.findall(r"^read (.*)", output, re.M))
    made = set(re.findall(r"new communicator for clique key devices=(\[.*?\])", output))
    assert status == 0 and len(made) > 100, output
    assert read == made


def test_it_may_come_before_jax_is_imported_and_leaves_one_process_alone(tmp_path: Path) -> None:
    script = """
import sys, wigwag.jax
assert "jax" not in sys.modules
wigwag.jax.enable()
import jax
jax.config.update("jax_num_cpu_devices", 2)
print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jax.numpy.arange(1, 3)))
"""
    assert run_isolated("-c", script, folder=tmp_path) == (0, "[3 3]\n")


@pytest.mark.parametrize(
    ("before", "error"),
    [
        ("import jax; jax.devices()", "ArgumentError: JAX has already started its backend"),
        ("os.environ['MPITRAMPOLINE_DELAY_INIT'] = '1'", "SetupError: .* did not load Wigwag"),
        ("sys.modules['jax'] = None", "ModuleNotFoundError: .* needs JAX"),
    ],
)
def test_it_says_why_it_cannot_be_enabled(tmp_path: Path, before: str, error: str) -> None:
    script = f"import os, sys, wigwag.jax; {before}; wigwag.jax.enable()"
    status, output = run_isolated("-c", script, folder=tmp_path)
    assert status == 1 and re.search(error, output), output


def test_another_mpi_function_fails_and_says_so(tmp_path: Path) -> None:
    script = """
import ctypes
from wigwag._jax.library import PATH
print(ctypes.CDLL(str(PATH)).MPIABI_Bcast())
"""
    status, output = run_isolated("-u", "-c", script, folder=tmp_path)
    assert status == 0 and re.fullmatch(r"wigwag: MPI_Bcast is not supported: .*\n1\n", output)


def test_the_training_example_matches_gloo(tmp_path: Path) -> None:
    status, output = run_isolated(EXAMPLES / "train_jax.py", folder=tmp_path, WIGWAG_LOG="info")
    assert status == 0 and "\nok: " in output, output
    first, last = re.findall(r"^wigwag: loss ([\d.]+) at first, ([\d.]+)", output, re.M)[0]
    assert float(last) < float(first) / 2
    assert len(re.findall(r"^wigwag: rank \d of 3: ", output, re.M)) == 3, output


def test_the_example_that_measures(tmp_path: Path) -> None:
    """It checks its own results. Only the shape of its table is checked here."""
    status, table = run_isolated(EXAMPLES / "bench_jax.py", "--sizes", 4096, folder=tmp_path)
    rows = re.findall(r"^ +4096 +(\w+)(?: +[0-9.]+){3}$", table, re.M)
    assert (status, rows) == (0, ["call", "loop"]), table
