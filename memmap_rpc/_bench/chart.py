"""A picture of the speed-ups. This needs matplotlib."""

from __future__ import annotations

import itertools

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from memmap_rpc._bench import report
from memmap_rpc._bench.plan import Row


def draw(rows: list[Row], path: str) -> None:
    """One line for each piece of work, with a mark for each contender but its baseline."""
    lines = [(name, list(same)[1:]) for name, same in itertools.groupby(rows, report.title)]
    lines = [(name, same) for name, same in lines if same]
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(lines)), dpi=110, layout="constrained")
    axes = figure.subplots()
    contenders = dict.fromkeys(row.contender for _, same in lines for row in same)
    for contender, marker in zip(contenders, itertools.cycle("oDsv^P")):
        points = [
            (row.speedup, height)
            for height, (_, same) in enumerate(lines)
            for row in same
            if row.contender == contender
        ]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=contender, zorder=3)
    for height, (_, same) in enumerate(lines):
        best = max(row.speedup for row in same)
        axes.text(best * 1.15, height, report.ratio(best), va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_xlabel(
        "speed-up of the median over the table's first contender (left of the line is a loss)"
    )
    axes.set_yticks(range(len(lines)), [name for name, _ in lines])
    axes.set_ylim(max(len(lines), 1) - 0.5, -0.5)
    axes.margins(x=0.12)
    axes.grid(color="0.9")
    if contenders:
        figure.legend(loc="outside upper center", ncols=min(len(contenders), 4), frameon=False)
    figure.savefig(path)
