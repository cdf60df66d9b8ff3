"""The scoreboard's arithmetic, and the scoreboard as a whole. The argument is wigwag-bench."""

import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from scoreboard.standings import standings_of, table_of

BENCH = Path(sys.argv.pop(1))


def report_of(mpi, own, theirs):
    rows = [
        {"bytes": size, "wigwag": {"time_us": a}, "mpi": {"time_us": b}}
        for size, a, b in zip((8, 4 << 20), own, theirs, strict=True)
    ]
    return {"versions": {"mpi": mpi}, "sweeps": [{"speedup": {"mpi": None}, "rows": rows}]}


class Scoreboard(unittest.TestCase):
    def setUp(self):
        self.out = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.out)

    def run_scoreboard(self, *flags):
        command = [sys.executable, "-m", "scoreboard", "--bench", BENCH, "--out", self.out]
        command += ["--ranks", "2", "--sizes", "8,16K", "--time", "0.001", *flags]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def test_ratios_come_from_one_run_and_losses_show(self):
        reports = [report_of("A", (1, 1000), (8, 500)), report_of("B", (3, 3000), (13.5, 6000))]
        self.assertEqual(
            table_of(standings_of("title", reports)).splitlines()[4:],
            [
                "| Wigwag | 1.00 | 1,000 |  |",
                "| A | 8.00 (8.00x) | 500 (**0.50x**) | 2.00x |",
                "| B | 13.5 (4.50x) | 6,000 (2.00x) | 3.00x |",
                "| The fastest MPI | 4.50x | **0.50x** | 1.50x |",
            ],
        )

    def test_writes_json_tables_and_a_plot(self):
        result = self.run_scoreboard("--cases", "rewritten,shared,tcp,bfloat16")
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertIn("[16/16", result.stdout)
        runs = json.loads((self.out / "scoreboard.json").read_text())["runs"]
        self.assertEqual(runs[0]["report"]["buffers"], "rewritten")
        self.assertEqual(sum(run["report"]["shared"] for run in runs), 5)
        self.assertIn("WIGWAG_TRANSPORT=tcp", runs[-2]["report"]["variables"])
        tables = (self.out / "scoreboard.md").read_text()
        self.assertRegex(tables, r"\| Wigwag, float32 \| [0-9.,]+ \(")
        for run in runs:
            if version := run["report"]["versions"].get("mpi"):
                self.assertIn(f"| {version} |", tables)
        if importlib.util.find_spec("matplotlib"):
            self.assertIn("allreduce over TCP", (self.out / "scoreboard.svg").read_text())
        else:
            self.assertIn("matplotlib is not installed", result.stdout)

    def test_a_failed_run_is_reported_and_the_rest_go_on(self):
        result = self.run_scoreboard("--cases", "bfloat16", "--ranks", "5000,2")
        self.assertEqual(result.returncode, 1)
        tables = (self.out / "scoreboard.md").read_text()
        self.assertRegex(tables, "FAILED: .*--spawn 5000")
        self.assertIn("## bfloat16 allreduce, 2 ranks", tables)

    def test_a_run_ends_at_its_limit(self):
        result = self.run_scoreboard("--cases", "bfloat16", "--time", "3000", "--limit", "0.3")
        self.assertEqual(result.returncode, 1)
        self.assertIn("timed out", result.stdout)

    def test_bad_options_are_refused(self):
        for flag, value in (("--cases", "fast"), ("--ranks", "2,x"), ("--peer-dir", self.out)):
            result = self.run_scoreboard(flag, value)
            self.assertEqual(result.returncode, 2)
            self.assertRegex(result.stderr, f"error: (argument )?{flag}: ")


if __name__ == "__main__":
    unittest.main()
