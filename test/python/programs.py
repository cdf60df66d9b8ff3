"""Starts whole programs, each in a new interpreter."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def launch(*arguments: object, **variables: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | variables,
        start_new_session=True,
    )


def variables_of_agent(store) -> dict[str, str]:
    """Has ranks meet at a `TCPStore` of the test, as at torchrun's. Its port is never free."""
    return {
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def outcomes(*programs: subprocess.Popen[str]) -> list[tuple[int, str]]:
    try:
        outputs = [program.communicate(timeout=300)[0] for program in programs]
        return [(p.returncode, output) for p, output in zip(programs, outputs, strict=True)]
    finally:
        for program in programs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)  # its ranks too
