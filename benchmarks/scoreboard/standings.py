"""One contest's figures, gathered from the reports of its runs, and their table."""

from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from scoreboard.plan import CORES

Report = dict[str, Any]  # what wigwag-bench --json writes


@dataclass
class Baseline:
    name: str
    is_mpi: bool = False
    microseconds: list[float] = field(default_factory=list)
    speedups: list[float] = field(default_factory=list)  # its time over Wigwag's in the same run


@dataclass
class Standings:
    title: str
    sizes: list[int]
    microseconds: list[float]  # Wigwag's
    baselines: list[Baseline]


def standings_of(title: str, reports: list[Report]) -> Standings:
    """Each contender's times come from the first run that it is in.

    A report's further sweeps, which differ in their type, are baselines of its first.
    """
    baselines: dict[str, Baseline] = {}
    for report in reports:
        first, *others = report["sweeps"]
        own = [row["wigwag"]["time_us"] for row in first["rows"]]
        entries = [(f"Wigwag, {sweep['type']}", "wigwag", sweep) for sweep in others]
        for peer in first["speedup"]:
            name = "bare loop" if peer == "bare" else report["versions"][peer]
            if peer == "gloo" and 2 * report["ranks"] > CORES:
                name += ", short of cores"  # each of its ranks keeps an I/O thread busy too
            entries.append((name, peer, first))
        for name, key, sweep in entries:
            theirs = [row[key]["time_us"] for row in sweep["rows"]]
            if len(theirs) == len(own):  # tiny sizes round to fewer rows of a wider type
                speedups = [a / b for a, b in zip(theirs, own, strict=True)]
                baselines.setdefault(name, Baseline(name, key == "mpi", theirs, speedups))
    rows = reports[0]["sweeps"][0]["rows"]
    return Standings(
        title,
        [row["bytes"] for row in rows],
        [row["wigwag"]["time_us"] for row in rows],
        sorted(baselines.values(), key=lambda baseline: not baseline.is_mpi),
    )


def name_of_size(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size} B"


def _time(microseconds: float) -> str:
    return f"{microseconds:,.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def _speedup(speedup: float) -> str:
    return f"**{speedup:.2f}x**" if speedup < 1 else f"{speedup:.2f}x"


def table_of(standings: Standings) -> str:
    """In Markdown. Wigwag's losses are bold."""
    rows = [
        ["", *map(name_of_size, standings.sizes), "Geometric mean"],
        ["---", *["--:"] * (len(standings.sizes) + 1)],
        ["Wigwag", *map(_time, standings.microseconds), ""],
    ]
    for baseline in standings.baselines:
        pairs = zip(baseline.microseconds, baseline.speedups, strict=True)
        cells = [f"{_time(time)} ({_speedup(speedup)})" for time, speedup in pairs]
        rows.append([baseline.name, *cells, _speedup(geometric_mean(baseline.speedups))])
    mpis = [baseline.speedups for baseline in standings.baselines if baseline.is_mpi]
    if len(mpis) > 1:
        least = [min(column) for column in zip(*mpis, strict=True)]
        rows.append(["The fastest MPI", *map(_speedup, [*least, geometric_mean(least)])])
    return f"## {standings.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
