"""Starts the package's compiled tools, such as wigwag-doctor, from the scripts that pip makes."""

import os
import signal
import sys
from pathlib import Path


def run() -> None:
    """Replaces this process with the tool that has this script's name."""
    name = Path(sys.argv[0]).resolve().name
    tool = Path(__file__).parent / "bin" / name
    if not tool.exists():
        sys.exit(
            f"{name} was left out when wigwag was built. Install CLI11 and nlohmann-json "
            "(libcli11-dev and nlohmann-json3-dev), and then install wigwag again."
        )
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and the tool would too
        signal.signal(number, signal.SIG_DFL)
    os.execv(tool, [name, *sys.argv[1:]])
