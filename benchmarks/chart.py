"""Draws the README's chart from the results in benchmarks/results. Usage: `make results`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from memmap_rpc._bench.report import duration, ratio

HERE = Path(__file__).parent
MIB, DIRECT = 1 << 20, "memmap_rpc direct"
# A label, and the file, case, work, size and contender of its result.
BARS = [
    ("Change a row of 400 MB, remote", "inplace", "inplace", "remote", 400_000_000, DIRECT),
    ("The same, rpc_sync", "inplace", "inplace", "rpc_sync", 400_000_000, DIRECT),
    ("Read a reused 64 MiB argument", "rpc", "send", "reused", 64 * MIB, DIRECT),
    ("Read a fresh 64 MiB argument", "rpc", "send", "fresh", 64 * MIB, DIRECT),
    ("Read a 64 MiB result", "rpc", "echo", "result", 64 * MIB, DIRECT),
    ("Read a 1 MiB result", "rpc", "echo", "result", MIB, DIRECT),
    ("Empty rpc_sync", "rpc", "call", "rpc_sync", 0, DIRECT),
    ("Empty remote().to_here()", "rpc", "call", "remote", 0, DIRECT),
    ("Training step, memmap_rpc.rpc", "layers", "train", "step", 8192, "memmap_rpc.rpc"),
    ("Training step, enable()", "layers", "train", "step", 8192, DIRECT),
    ("parallelize, mean of 64 MiB", "layers", "parallel", "mean", 64 * MIB, DIRECT),
    ("all_reduce of 4 KiB", "layers", "collectives", "all_reduce", 4096, "memmap"),
    ("all_reduce of 64 MiB", "layers", "collectives", "all_reduce", 64 * MIB, "memmap"),
]


def find(file, *wanted):
    rows = json.loads((HERE / "results" / f"{file}.json").read_text())["results"]
    return next(r for r in rows if (r["case"], r["work"], r["size"], r["contender"]) == wanted)


def main():
    figure = Figure(figsize=(8.5, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for height, (_, *where) in enumerate(BARS):
        row = find(*where)
        gain, ours = row["speedup"], row["median"]
        axes.barh(height, gain - 1, left=1, color="#2b7bba" if gain >= 1 else "#c0392b")
        text = f"{ratio(gain)}  ({duration(ours * gain)} → {duration(ours)})"
        axes.text(max(gain, 1) * 1.1, height, text, va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(0.5, 2e6)
    axes.set_xticks([1, 10, 100, 1000, 10_000], ["1x", "10x", "100x", "1,000x", "10,000x"])
    axes.minorticks_off()
    axes.set_yticks(range(len(BARS)), [bar[0] for bar in BARS])
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over stock TensorPipe or gloo (medians, 2 cores)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE.parent / "docs" / "speed.png")


if __name__ == "__main__":
    main()
