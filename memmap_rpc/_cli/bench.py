"""`memmap-rpc bench`: its options, and where its results go."""

from __future__ import annotations

import argparse
import importlib.util
import os
from pathlib import Path

import psutil

from memmap_rpc._bench import report
from memmap_rpc._bench.plan import CASES, DEFAULT_CASES, RPC_CASES, Plan
from memmap_rpc._cli import options
from memmap_rpc._cli.options import UsageError
from memmap_rpc._util import forking

_STDOUT = "-"
# The caller's tensor, stock RPC's copies of it on both sides, and a block or two of the pool.
_COPIES_AT_PEAK = 4


def main(argv: list[str]) -> int:
    plan, given = parse(argv)
    machine = report.machine()
    # Started now, the fork server imports torch while this process does.
    forking.start_server("memmap_rpc._bench.runner")
    from memmap_rpc._bench import runner

    rows = runner.run(plan, given.rank, given.port)
    if given.rank:
        return 0
    if _STDOUT not in (given.json, given.csv):
        report.print_table(machine, rows)
    for target, text in ((given.json, report.as_json), (given.csv, report.as_csv)):
        if target == _STDOUT:
            print(text(machine, rows), end="")
        elif target is not None:
            Path(target).write_text(text(machine, rows), encoding="utf-8")
    if given.plot is not None:
        from memmap_rpc._bench import chart

        chart.draw(rows, given.plot)
    return 0


def parse(argv: list[str]) -> tuple[Plan, argparse.Namespace]:
    parser = _parser()
    given = parser.parse_args(argv)
    cases = [name.lower() for text in given.case or [given.cases] for name in options.words(text)]
    for name in cases:
        if name not in CASES:
            raise UsageError(f"{name!r} is not a case. Choose from {', '.join(CASES)}.")
    if given.rank is not None and given.rank >= given.world_size:
        raise UsageError(f"--rank {given.rank} is not below --world_size {given.world_size}")
    if given.rank is not None and not set(cases) <= set(RPC_CASES):
        raise UsageError(f"--rank works only with the cases {', '.join(RPC_CASES)}")
    if given.json == given.csv is not None:
        raise UsageError(f"--json and --csv cannot both go to {given.json!r}")
    available = psutil.virtual_memory().available
    for size in given.sizes or ():
        if size * (_COPIES_AT_PEAK + given.world_size - 2) > available:
            raise UsageError(f"--sizes: {size} bytes is too much, with {available} available")
    if not (cases or given.sizes or given.json or given.csv or given.plot):
        cases = ["summary"]
    plan = Plan(
        cases=tuple(dict.fromkeys(cases or DEFAULT_CASES)),
        sizes=given.sizes,
        tensortype=given.tensortype,
        world_size=given.world_size,
        seconds=given.seconds,
        capacities=(given.capacity // 10_000 * 1000, given.capacity // 1000 * 1000),
    )
    return plan, given


def _parser() -> options.Parser:
    parser = options.Parser("bench", "Compare memmap_rpc with stock torch, in one run.")
    described = "; ".join(f"{name}: {what}" for name, what in CASES.items())
    default = f"summary or, with --sizes, --json, --csv or --plot, {' '.join(DEFAULT_CASES)}"
    parser.add_argument("case", nargs="*", help=f"{described} (default: {default})")
    parser.add_argument(
        "--config",
        is_config_file=True,
        env_var="MEMMAP_RPC_CONFIG",
        metavar="FILE",
        help="read options from lines of name = value",
    )
    parser.option("cases", default="", help="the cases to run if none is named")
    parser.option("sizes", type=_sizes, help="tensor sizes, such as 4K,1M,64M or 400MB")
    parser.option(
        "tensortype",
        type=str.lower,
        choices=("memmap", "tensor"),
        default="memmap",
        help="what inplace sends: a nameless MemoryMappedTensor, or the result of share()",
    )
    parser.option(
        "capacity",
        type=options.number(int, 100_000, 100_000_000),
        default=Plan.capacities[-1],
        help="rows of the replay buffer; a tenth as many are timed too (1000000)",
    )
    parser.option("world_size", type=options.number(int, 2, 64), default=2, help="workers (2)")
    parser.option(
        "rank", type=options.number(int, 0, 63), help="run only this rank; 0 shows the results"
    )
    parser.option(
        "port",
        type=options.number(int, 1, 65534),
        default=29507,
        help="with --rank, the ranks meet on this port and the next (29507)",
    )
    parser.option(
        "seconds",
        type=options.number(float, 0.001, 600),
        default=Plan.seconds,
        help=f"time given to each row ({Plan.seconds})",
    )
    for name in ("json", "csv"):
        parser.option(
            name,
            nargs="?",
            const=_STDOUT,
            type=_output,
            metavar="FILE",
            help=f"write {name.upper()} to FILE or, without one, in place of the table",
        )
    parser.option("plot", type=_picture, metavar="FILE.png", help="draw the speed-ups")
    return parser


def _sizes(text: str) -> tuple[int, ...]:
    sizes = []
    for word in options.words(text) or [text]:
        if (size := options.size(word)) < 4:
            raise argparse.ArgumentTypeError(f"{word!r} is less than one element of 4 bytes")
        sizes.append(size - size % 4)
    return tuple(dict.fromkeys(sizes))


def _output(text: str) -> str | None:
    if text.lower() in (_STDOUT, "true", "yes", "on", "1"):
        return _STDOUT
    if text.lower() in ("false", "no", "off", "0"):
        return None
    if text in CASES:
        raise argparse.ArgumentTypeError(f"{text!r} is a case, not a file: name cases first")
    return _writable(text)


def _picture(text: str) -> str:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .png, .svg or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("plotting needs matplotlib: pip install matplotlib")
    return _writable(text)


def _writable(text: str) -> str:
    """Checked now, so that no run ends with nowhere to put its results."""
    path = Path(text).expanduser()
    may_write = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not may_write:
        raise argparse.ArgumentTypeError(f"cannot write to {text!r}")
    return str(path)
