"""Runs a program where it can reach nothing but loopback, and can leave no process behind.

Frameworks probe their surroundings, start servers on every interface, and start daemons.
"""

import os
import subprocess
import sys
from pathlib import Path

LIMIT_SECONDS = 600


def run_isolated(*arguments: object, folder: Path, **variables: str) -> tuple[int, str]:
    """Runs Python with `arguments` in `folder`, and gives its status and its output."""
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    # The shell stays, as the namespace's first process, to collect the programs' orphans.
    prepare = 'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && hostname localhost && "$@"; exit $?'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [*unshare, "sh", "-c", prepare, "sh", sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=LIMIT_SECONDS,
        check=False,
    )
    return result.returncode, result.stdout
