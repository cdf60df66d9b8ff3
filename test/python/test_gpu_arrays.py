"""`wigwag.Communicator` with CuPy arrays. The scenarios are in gpu_array_ranks.py."""

import importlib.util
import re
from pathlib import Path

import pytest
from programs import EXAMPLES, launch, outcomes
from test_communicator_programs import FITTED, mpirun, needs_mpirun

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(importlib.util.find_spec("cupy") is None, reason="needs CuPy"),
]
RANK = Path(__file__).with_name("gpu_array_ranks.py")


def run(scenario: str, size: int, folder: Path, status: int = 0, **variables: str) -> list[str]:
    arguments = [(RANK, folder, rank, size, scenario) for rank in range(size)]
    results = outcomes(*[launch(*own, WIGWAG_INTERFACE="lo", **variables) for own in arguments])
    report = "".join(f"\n--- status {got}\n{output}" for got, output in results)
    assert [got for got, _ in results] == [status] * size, report
    return [output for _, output in results]


@pytest.mark.parametrize(
    ("scenario", "size", "transport"),
    [
        ("collectives", 3, "auto"),
        ("collectives", 2, "tcp"),
        ("messages", 3, "auto"),
        ("streams", 2, "auto"),
        ("requests", 2, "auto"),
        ("refusals", 2, "auto"),
        ("capture", 2, "auto"),
        ("other_libraries", 2, "auto"),
        ("mismatches", 2, "auto"),
        ("groups_and_a_death", 3, "auto"),
        ("growth", 3, "auto"),
        ("interrupt", 2, "auto"),
    ],
)
def test_scenario(tmp_path: Path, scenario: str, size: int, transport: str) -> None:
    outputs = run(scenario, size, tmp_path, WIGWAG_TRANSPORT=transport)
    assert not re.search("never (raised|thrown)", "".join(outputs)), outputs


def test_an_error_that_nobody_waited_for_fails_the_program(tmp_path: Path) -> None:
    for output in run("unseen_error", 2, tmp_path, status=1):
        assert re.search("a GPU call failed, and its error was never raised: .*float32", output)


@needs_mpirun
def test_the_example(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("WIGWAG_INTERFACE", "lo")
    assert mpirun(2, EXAMPLES / "least_squares_gpu.py") == f"2 {FITTED}"
