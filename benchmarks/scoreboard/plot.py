"""The standings as one picture."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from scoreboard.standings import Standings, name_of_size

COLUMNS = 3


def plot(all_standings: list[Standings], path: Path) -> None:
    """A panel for each contest, with a line for each baseline. Above 1, Wigwag is the faster."""
    columns = min(COLUMNS, len(all_standings))
    rows = -(-len(all_standings) // columns)
    figure = Figure(figsize=(5.2 * columns, 3.4 * rows), layout="constrained")
    colours: dict[str, str] = {}
    for index, standings in enumerate(all_standings):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.axhline(1, color="black", linewidth=1.5, label="Wigwag")
        for baseline in standings.baselines:
            colour = colours.setdefault(baseline.name, f"C{len(colours)}")
            axes.plot(baseline.speedups, marker="o", color=colour, label=baseline.name)
        axes.set_xticks(range(len(standings.sizes)), list(map(name_of_size, standings.sizes)))
        axes.set_yscale("log", base=2)
        speedups = [speedup for baseline in standings.baselines for speedup in baseline.speedups]
        axes.set_ylim(min([0.5, *speedups]) / 1.2, max([2, *speedups]) * 1.2)
        axes.yaxis.set_major_locator(LogLocator(base=2))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
        axes.set(title=standings.title, ylabel="time, relative to Wigwag's")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text stays text, and the file small
        figure.savefig(path)
