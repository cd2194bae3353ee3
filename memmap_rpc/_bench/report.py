"""Results as a table, JSON or CSV."""

from __future__ import annotations

import csv
import dataclasses
import io
import itertools
import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from memmap_rpc import __version__
from memmap_rpc._bench.plan import Row

Machine = dict[str, Any]


def machine() -> Machine:
    """Versions, cores and load. Call it before the run adds to the load."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "memmap_rpc": __version__,
        "torch": metadata.version("torch"),
        "tensordict": metadata.version("tensordict"),
        "python": platform.python_version(),
        "linux": platform.release(),
        "cpu": model[1] if model else platform.machine(),
        "cores": len(psutil.Process().cpu_affinity() or ()),
        "load": round(os.getloadavg()[0], 2),
    }


def print_table(system: Machine, rows: list[Row]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 120
    if summary := [row for row in rows if row.case == "summary"]:
        console.print(_summary_table(summary), "")
    if details := [row for row in rows if row.case != "summary"]:
        console.print(_full_table(details))
    versions = ", ".join(f"{name} {system[name]}" for name in list(system)[:5])
    console.print(f"{versions}\n{system['cores']} cores ({system['cpu']}), load {system['load']}")


def publish(system: Machine, rows: list[Row], path: str | None = None) -> None:
    """How each script in `benchmarks` ends."""
    print_table(system, rows)
    if path:
        Path(path).write_text(as_json(system, rows))


def _new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)


def _summary_table(rows: list[Row]) -> Table:
    table = _new_table()
    table.add_column("median time of a call")
    headings = {"stock": "stock RPC", "memmap_rpc direct": "with enable()"}
    works = [list(same) for _, same in itertools.groupby(rows, lambda row: row.work)]
    for position, row in enumerate(works[0]):
        table.add_column(headings.get(row.contender, row.contender), justify="right", no_wrap=True)
        if position:
            table.add_column("speed-up", justify="right", no_wrap=True)
    for first, *others in works:
        cells = [cell for row in others for cell in (duration(row.median), _speedup(row))]
        table.add_row(first.work, duration(first.median), *cells)
    return table


def _full_table(rows: list[Row]) -> Table:
    table = _new_table()
    table.add_column("work")
    table.add_column("with", no_wrap=True)
    for heading in ("first", "median", "p99", "speed-up", "memory or rate"):
        table.add_column(heading, justify="right", no_wrap=True)
    for _, same_work in itertools.groupby(rows, title):
        baseline, *others = same_work
        for row, label in itertools.zip_longest([baseline, *others], title(baseline).split(": ")):
            table.add_row(label, *(_cells(row, is_baseline=row is baseline) if row else ()))
        table.add_section()
    return table


def as_json(system: Machine, rows: list[Row]) -> str:
    results = [dataclasses.asdict(row) for row in rows]
    return json.dumps({"machine": system, "results": results}, indent=1) + "\n"


def as_csv(_: Machine, rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in dataclasses.fields(Row))
    writer.writerows(dataclasses.astuple(row) for row in rows)
    return text.getvalue()


def title(row: Row) -> str:
    return f"{row.case} {_size(row.size)}: {row.work}" if row.size else f"{row.case}: {row.work}"


def ratio(speedup: float) -> str:
    return f"{speedup:,.0f}x" if speedup >= 100 else f"{speedup:.{1 if speedup >= 2 else 2}f}x"


def _speedup(row: Row) -> Text:
    if round(row.speedup, 2) < 1:
        return Text(f"loss {ratio(row.speedup)}", "bold red")
    return Text(ratio(row.speedup), "bold green")


def _cells(row: Row, *, is_baseline: bool) -> list[str | Text]:
    return [
        f"{row.contender} ({row.detail})" if row.detail else row.contender,
        *map(duration, (row.first, row.median, row.p99)),
        "" if is_baseline else _speedup(row),
        _amount(row),
    ]


def _amount(row: Row) -> str:
    if row.bandwidth is not None:
        return f"{row.bandwidth / 1e9:.3g} GB/s"
    return "" if row.memory is None else f"{row.memory / 1e6:,.0f} MB"


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} us"


def _size(size: int) -> str:
    units = (("GB", 10**9), ("MB", 10**6), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))
    return next((f"{size // n} {unit}" for unit, n in units if size % n == 0), f"{size:,} B")
