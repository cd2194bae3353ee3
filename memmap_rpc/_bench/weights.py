"""The `weights` case: `publish` and `pull` beside one copy between warm buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import memmap_rpc
from memmap_rpc._bench import progress, timing
from memmap_rpc._bench.plan import Plan, Row
from memmap_rpc._bench.timing import Step

_SIZE = 100_000_000
_LAYERS = 50


def run(plan: Plan) -> list[Row]:
    torch.set_num_threads(1)
    sizes = progress.shown(plan.sizes or (_SIZE,), lambda _: "weights")
    return [row for size in sizes for row in _compare(size, plan.seconds)]


def _compare(size: int, seconds: float) -> Iterator[Row]:
    source, target = torch.zeros(2, size // 4).unbind()
    given, into = (
        {f"layer{i}": x for i, x in enumerate(t.chunk(_LAYERS))} for t in (source, target)
    )
    weights = memmap_rpc.Weights(given)

    def step(before: Callable[[], Any], timed: Callable[[], Any], after: Callable[[], Any]) -> Step:
        return Step(
            run=lambda *_: timed(),
            expected=lambda number: [number, number],
            prepare=lambda number: (source.fill_(number), before()),
            observe=lambda _: (after(), [int(extreme) for extreme in target.aminmax()])[1],
        )

    def nothing() -> None:
        pass

    publish, pull = functools.partial(weights.publish, given), functools.partial(weights.pull, into)
    copy = functools.partial(step, nothing, lambda: target.copy_(source), nothing)
    for work, calls in (("publish", (nothing, publish, pull)), ("pull", (publish, pull, nothing))):
        builders = {"warm copy": copy, "memmap_rpc": functools.partial(step, *calls)}
        yield from timing.in_turns("weights", work, size, builders, seconds)
    version = weights.version
    idle = Step(lambda *_: weights.pull(into, newer_than=version), lambda _: version)
    yield from timing.in_turns(
        "weights", "nothing new", size, {"memmap_rpc": lambda: idle}, seconds
    )
