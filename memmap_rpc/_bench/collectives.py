"""The `collectives` case: the memmap backend beside gloo. Each time is that of the slowest rank."""

from __future__ import annotations

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import memmap_rpc
from memmap_rpc._bench import progress, ranks, timing
from memmap_rpc._bench.plan import Plan, Row
from memmap_rpc.collectives import WorldManager

SIZES = (4 << 10, 1 << 20, 16 << 20, 64 << 20)
WORKS = ("all_reduce", "all_gather", "broadcast", "reduce_scatter", "all_to_all")
_WARM_UP = 3


class Contender(NamedTuple):
    # Takes the name of a work, an output and an input, and returns the call to time.
    prepare: Callable[[str, torch.Tensor, torch.Tensor], Callable[[], Any]]
    empty: Callable[..., torch.Tensor] = torch.empty
    # For a call that is a coroutine: runs it, and gives the seconds that it took.
    timer: Callable[[Callable[[], Any]], float] | None = None
    is_checked: bool = True


def on_group(group: Any, empty: Callable[..., torch.Tensor] = torch.empty) -> Contender:
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def prepare(work: str, output: torch.Tensor, input: torch.Tensor) -> Callable[[], Any]:
        calls: dict[str, Callable[[], Any]] = {
            "all_reduce": lambda: dist.all_reduce(input, group=group),
            "all_gather": lambda: gather(output, input, group=group),
            "broadcast": lambda: dist.broadcast(input, group_src=0, group=group),
            "reduce_scatter": lambda: scatter(output, input, group=group),
            "all_to_all": lambda: dist.all_to_all_single(output, input, group=group),
        }
        return calls[work]

    return Contender(prepare, empty)


def in_world(talk: Any, world: str, loop: asyncio.AbstractEventLoop) -> Contender:
    def prepare(work: str, output: torch.Tensor, input: torch.Tensor) -> Callable[[], Any]:
        outputs, inputs = (each.chunk(dist.get_world_size()) for each in (output, input))
        calls: dict[str, Callable[[], Any]] = {
            "all_reduce": lambda: talk.all_reduce(input, world_name=world),
            "all_gather": lambda: talk.all_gather(outputs, input, world),
            "broadcast": lambda: talk.broadcast(input, 0, world),
            "reduce_scatter": lambda: talk.reduce_scatter(output, inputs, world_name=world),
            "all_to_all": lambda: talk.all_to_all(outputs, inputs, world),
        }
        return calls[work]

    async def timed(call: Callable[[], Any]) -> float:
        dist.barrier()
        start = time.perf_counter()
        await call()
        return time.perf_counter() - start

    return Contender(prepare, timer=lambda call: loop.run_until_complete(timed(call)))


def run(plan: Plan) -> list[Row]:
    return ranks.run(_in_each_rank, plan, secrets.token_hex(8))


def _in_each_rank(plan: Plan, world: str) -> list[Row]:
    loop, manager = asyncio.new_event_loop(), WorldManager()
    loop.run_until_complete(manager.initialize_world(world, dist.get_rank(), plan.world_size))
    contenders = {
        "gloo": on_group(dist.new_group(backend="gloo")),
        "memmap": on_group(None),
        "memmap, shared": on_group(None, memmap_rpc.empty),
        "memmap, asyncio": in_world(manager.communicator, world, loop),
    }
    rows = compare(contenders, WORKS[:2], plan.sizes or SIZES, plan.seconds)
    manager.cleanup()
    loop.close()
    return rows


def compare(
    contenders: Mapping[str, Contender], works: Iterable[str], sizes: Iterable[int], seconds: float
) -> list[Row]:
    """Every rank calls this, within a "memmap" default group. A size is one rank's input."""
    todo: Any = list(itertools.product(works, sizes))
    rows = []
    for work, size in todo if dist.get_rank() else progress.shown(todo, lambda _: "collectives"):
        for _, (name, contender) in itertools.product(range(timing.TURNS), contenders.items()):
            times = _measure(contender, work, size, seconds / timing.TURNS)
            rows.append(Row("collectives", work, size, name, *times, bandwidth=size / times.median))
    return rows


def _measure(contender: Contender, work: str, size: int, seconds: float) -> timing.Times:
    rank, count = dist.get_rank(), dist.get_world_size()
    pattern = torch.arange(size // 4 // count * count).remainder_(1009).float()
    shard, total = pattern.chunk(count)[rank], count * (count + 1) // 2
    expected = {  # Rank r gives (r + 1) * pattern.
        "all_reduce": lambda: total * pattern,
        "all_gather": lambda: torch.cat([(other + 1) * pattern for other in range(count)]),
        "broadcast": lambda: pattern,
        "reduce_scatter": lambda: total * shard,
        "all_to_all": lambda: torch.cat([(other + 1) * shard for other in range(count)]),
    }[work]()
    tensor = contender.empty(len(pattern))
    output = tensor if work in ("all_reduce", "broadcast") else contender.empty(len(expected))
    call = contender.prepare(work, output, tensor)

    def once() -> float:
        output.zero_()
        torch.mul(pattern, rank + 1, out=tensor)
        elapsed = (contender.timer or _timed)(call)
        dist.barrier()  # Checking must not take a core from a rank that is still at work.
        if not torch.equal(output, expected) and contender.is_checked:
            raise timing.WrongResultError(f"{work} of {size} bytes gave a wrong result.")
        return elapsed

    first, start = once(), time.perf_counter()
    for _ in range(_WARM_UP):
        once()
    first, pace = ranks.slowest([first, (time.perf_counter() - start) / _WARM_UP])
    calls = max(timing.MIN_CALLS, int(seconds / pace))
    return timing.summary(first, ranks.slowest([once() for _ in range(calls)]))


def _timed(call: Callable[[], Any]) -> float:
    dist.barrier()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
