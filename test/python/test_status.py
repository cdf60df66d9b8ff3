"""wigwag-status and `wigwag.status`, and what other programs make of their output."""

import json
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from programs import launch, outcomes
from prometheus_client.parser import text_string_to_metric_families
from ranks import Rank, same, wait_in_way, wait_until
from stalled_job import NAME, TOOL, run_tool, stalled_job


@pytest.fixture(scope="module")
def pids(tmp_path_factory: pytest.TempPathFactory) -> Iterator[list[int]]:
    with stalled_job(tmp_path_factory.mktemp("job")) as started:
        yield started


def test_the_tables_end_with_the_verdict(pids: list[int]) -> None:
    result = run_tool(pids[2])
    assert result.returncode == 0 and "\x1b" not in result.stdout
    lines = result.stdout.splitlines()
    assert lines[0] == "A job of 3 ranks on 1 host"
    assert lines[-1].startswith("Verdict: Ranks 0 and 2 have waited")
    assert f"pid {pids[1]}) is busy" in lines[-1]


def test_the_json_says_who_is_waited_for_and_keeps_the_name(pids: list[int]) -> None:
    job = json.loads(run_tool("--json", pids[1]).stdout)
    (group,) = job["groups"]
    assert group["name"] == f'group "{NAME}"'
    assert group["waiting_for"] == [1] and 1 in job["culprits"]
    assert [member["rank"] for member in group["ranks"]] == [0, 1, 2]
    assert group["ranks"][1]["delay_caused_seconds"] >= 5 * 0.02
    assert [rank["pid"] for rank in job["ranks"]] == pids
    (link,) = (link for link in job["links"] if link["rank"] == 2)
    assert (link["peer"], link["transport"]) == (0, "shm") and link["received_bytes"] >= 16


def test_prometheus_reads_the_metrics(pids: list[int], tmp_path: Path) -> None:
    assert run_tool(pids[0], "--metrics", "--output", tmp_path / "wigwag.prom").returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["wigwag.prom"]
    text = (tmp_path / "wigwag.prom").read_text()
    families = {family.name: family for family in text_string_to_metric_families(text)}
    calls = families["wigwag_calls"]
    assert calls.type == "counter"
    assert [(s.labels["rank"], s.value) for s in calls.samples] == [("0", 5), ("1", 5), ("2", 5)]
    assert calls.samples[0].labels["group"] == r'group "a "b" \ \u000a \u001b[2J é"'
    assert families["wigwag_group_waiting_seconds"].samples[0].value >= 1
    assert families["wigwag_rank_blamed"].samples[1].value == 1


def test_the_trace_tells_waiting_from_moving(pids: list[int], tmp_path: Path) -> None:
    assert run_tool(pids[0], "--trace", tmp_path / "trace.json").returncode == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    waits = [event for event in events if event["name"] == "waiting for rank 1"]
    assert len(waits) == 2 * 6 and all(wait["dur"] >= 20_000 for wait in waits)
    assert sum(event["name"] == "allreduce" for event in events) == 3 * 5
    assert {"moving", "send to rank 2", "receive from rank 0"} <= {e["name"] for e in events}


def test_watching_goes_on_until_the_job_ends(tmp_path: Path) -> None:
    with stalled_job(tmp_path) as started:
        command = [TOOL, str(started[0]), "--json", "--watch=0.05"]
        watch = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        waits = [json.loads(watch.stdout.readline())["groups"][0]["waits"][0] for _ in range(2)]
    assert waits[0]["seconds"] < waits[1]["seconds"]
    assert "is in no job" in watch.communicate(timeout=120)[1]


def test_the_pid_may_be_that_of_the_launcher() -> None:
    script = f"""
import os, subprocess, sys
rank = '''
import sys, wigwag
world = wigwag.Communicator(wigwag.MemoryStore(), 0, 1)
print(flush=True)
sys.stdin.read()'''
with subprocess.Popen([sys.executable, "-c", rank], stdin=-1, stdout=-1) as child:
    child.stdout.readline()
    subprocess.run(["{TOOL}", str(os.getpid())], check=True)
"""
    ((status, output),) = outcomes(launch("-c", script))
    assert status == 0 and output.startswith("A job of 1 rank"), output


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["999999999"], 1, "process 999999999 is in no job"),
        (["0"], 2, "PID must be a number above 0"),
        (["1", "2"], 2, "only one PID"),
        (["--json", "--metrics"], 2, "only one of"),
        (["--watch=soon"], 2, "the interval must be a number"),
        (["--colour"], 2, "--colour"),
        (["999999999", "--metrics", "--output", "/nowhere/file"], 1, "cannot write /nowhere/file"),
    ],
)
def test_bad_arguments_are_explained(arguments: list[str], status: int, text: str) -> None:
    result = run_tool(*arguments)
    assert (result.returncode, result.stdout) == (status, "") and text in result.stderr


@pytest.mark.jobs("cpu3")
def test_a_torch_rank_sees_all_groups_with_global_ranks(me: Rank) -> None:
    pair = dist.new_group([1, 2], group_desc="pair")
    if me.rank > 0:
        dist.all_reduce(torch.ones(3), group=pair)
    dist.barrier()
    status = wigwag.status()
    job = json.loads(status.json())
    assert job["ranks"][me.rank]["pid"] == os.getpid()
    (group,) = (group for group in job["groups"] if group["name"] == 'group "pair" [1, 2]')
    assert [(r["rank"], r["calls_finished"]) for r in group["ranks"]] == [(1, 1), (2, 1)]
    with pytest.raises(wigwag.ArgumentError, match="asked for with"):
        status.trace()
    dist.barrier()
    if me.rank > 0:
        dist.destroy_process_group(pair)


@pytest.mark.jobs("cpu2", "cuda2")
@pytest.mark.parametrize("how", ["work", "future", "chain", "all"])
def test_any_wait_for_a_receive_is_shown(me: Rank, how: str) -> None:
    def is_awaited() -> bool:
        groups = json.loads(wigwag.status().json())["groups"]
        waits = [wait for group in groups for wait in group["waits"]]
        return any((wait["call"], wait["waiting_for"]) == ("a receive", [1]) for wait in waits)

    data = me.mine(5)
    if me.rank == 0:
        wait_in_way(how, dist.irecv(data, 1))
    else:
        wait_until(is_awaited)
        dist.send(data, 0)
    same(data, me.all(5)[1])


@pytest.mark.jobs("cpu3")
@pytest.mark.ruins_ranks
def test_a_frozen_rank_is_named_at_the_end_of_a_chain_across_groups(me: Rank) -> None:
    """Only rank 1 knows that rank 2 is in the second group."""
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    me.barrier()
    if me.rank == 2:
        me.stop(signal.SIGSTOP)
    dist.barrier(second if me.rank == 1 else first, async_op=True)
    if me.rank == 1:
        return

    def ask() -> dict[str, Any]:
        return json.loads(wigwag.status().json())

    wait_until(lambda: sum(bool(group["waits"]) for group in ask()["groups"]) == 2)
    for _ in range(5):
        job = ask()
        awaited = sorted(group["waiting_for"] for group in job["groups"] if group["waits"])
        assert awaited == [[1], [2]], job["verdict"]
        assert "for rank 2; rank 2 (" in job["verdict"] and "is frozen" in job["verdict"]
