"""A job of three ranks in which rank 1 keeps the others waiting, for tests to look at."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from programs import launch, outcomes

TOOL = Path(sys.executable).parent / "wigwag-status"
NAME = 'a "b" \\ \n \x1b[2J é'

# Rank 1 is late for five calls, and makes the sixth only once the test says so.
RANK = f"""
import json, os, sys, time, numpy as np, wigwag
rank, folder = int(sys.argv[1]), sys.argv[2]
world = wigwag.Communicator(wigwag.FileStore(folder + "/store"), rank, 3)
world.set_name({NAME!r})
data = np.ones(4, np.float32)
if rank == 0:
    world.send(data, 2)
if rank == 2:
    world.receive(data, 0)
for call in range(5):
    while rank == 1 and min(
        member["calls_entered"]
        for member in json.loads(wigwag.status().json())["groups"][0]["ranks"][::2]
    ) <= call:
        time.sleep(0.01)
    time.sleep(0.02 * (rank == 1))
    world.allreduce(data)
while rank == 1 and not os.path.exists(folder + "/go"):
    time.sleep(0.01)
world.barrier()
"""


def run_tool(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [TOOL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def is_stalled(pid: int) -> bool:
    output = run_tool(pid, "--json").stdout
    job = json.loads(output) if output else {"findings": []}
    return any(
        finding["text"].startswith("ranks 0 and 2 have waited") and "call #6" in finding["text"]
        for finding in job["findings"]
    )


@contextlib.contextmanager
def stalled_job(folder: Path) -> Iterator[list[int]]:
    """Gives the ranks' pids."""
    ranks = [launch("-c", RANK, rank, folder, WIGWAG_INTERFACE="lo") for rank in range(3)]
    try:
        deadline = time.monotonic() + 120
        while not is_stalled(ranks[0].pid):
            assert time.monotonic() < deadline and all(rank.poll() is None for rank in ranks)
            time.sleep(0.1)
        yield [rank.pid for rank in ranks]
    finally:
        (folder / "go").touch()
        results = outcomes(*ranks)
    assert [status for status, _ in results] == [0, 0, 0], results
