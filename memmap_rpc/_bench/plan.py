"""What to measure, and what came of it. This module does not import torch."""

from __future__ import annotations

import dataclasses

RPC_CASES = {  # `cases.py` has their work.
    "summary": "the main figures, in a short table",
    "call": "the cost of a call itself",
    "inplace": "a worker changes one row of a tensor that it keeps, and returns the tensor",
    "send": "the callee reads all of an argument",
    "lend": "a plain argument is changed in place or kept, or cannot be moved",
    "holders": "200 shared tensors are sent while other processes hold them",
    "echo": "the caller reads all of a result",
    "train": "a training step of a model whose two stages are in two workers",
    "parallel": "a batch is split over the workers",
}
CASES = RPC_CASES | {  # Each of the others has a module, which `runner.py` names.
    "serve": "one callee runs a small network for many callers, in batches or not",
    "replay": "adding to a replay buffer, and sampling from it",
    "weights": "publishing and pulling weights",
    "collectives": "all_reduce and all_gather",
    "ddp": "a training step of a small transformer under DistributedDataParallel",
}
DEFAULT_CASES = ("call", "inplace", "send", "echo")


@dataclasses.dataclass(frozen=True)
class Plan:
    cases: tuple[str, ...] = DEFAULT_CASES
    sizes: tuple[int, ...] | None = None  # None leaves each case its own.
    tensortype: str = "memmap"
    world_size: int = 2
    seconds: float = 0.05
    capacities: tuple[int, ...] = (100_000, 1_000_000)


@dataclasses.dataclass(frozen=True)
class Row:
    """One contender's times for one piece of work, in seconds a call."""

    case: str
    work: str
    size: int
    contender: str
    first: float
    median: float
    p99: float
    calls: int
    memory: int | None = None  # Growth of all workers' PSS, in bytes.
    detail: str = ""  # Which variant of the contender was the fastest.
    bandwidth: float | None = None  # Bytes a second.
    speedup: float = 1.0  # The median of the work's first contender, over this one's.


def ranked(rows: list[Row]) -> list[Row]:
    """Each contender's fastest row for each piece of work, with its speed-up filled in."""
    works: dict[tuple[str, str, int], dict[str, Row]] = {}
    for row in rows:
        best = works.setdefault((row.case, row.work, row.size), {})
        if row.contender not in best or row.median < best[row.contender].median:
            best[row.contender] = row
    return [
        dataclasses.replace(row, speedup=next(iter(best.values())).median / row.median)
        for best in works.values()
        for row in best.values()
    ]
