"""The `collectives` case: the memmap backend beside gloo. Each time is that of the slowest rank."""

from __future__ import annotations

import asyncio
import itertools
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import memmap_rpc
from memmap_rpc._bench import progress, timing
from memmap_rpc._bench.plan import Plan, Row
from memmap_rpc._launch import Report, launch, rendezvous_file
from memmap_rpc.collectives import WorldManager

SIZES = (4 << 10, 1 << 20, 16 << 20, 64 << 20)
_WARM_UP = 3


class Contender(NamedTuple):
    """Each function takes an output and an input, and returns the call to time."""

    all_reduce: Callable[[torch.Tensor, torch.Tensor], Callable[[], Any]]
    all_gather: Callable[[torch.Tensor, torch.Tensor], Callable[[], Any]]
    empty: Callable[..., torch.Tensor] = torch.empty
    # For a call that is a coroutine: runs it, and gives the seconds that it took.
    timer: Callable[[Callable[[], Any]], float] | None = None


def on_group(group: Any, empty: Callable[..., torch.Tensor] = torch.empty) -> Contender:
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    return Contender(
        lambda _, tensor: lambda: dist.all_reduce(tensor, group=group),
        lambda output, tensor: lambda: gather(output, tensor, group=group),
        empty,
    )


def run(plan: Plan) -> list[Row]:
    names = [f"rank {rank}" for rank in range(plan.world_size)]
    with rendezvous_file() as meeting:
        results = launch(_take_part, names, (plan, meeting, secrets.token_hex(8)), None)
    return list(results[0])


def _take_part(report: Report, rank: int, plan: Plan, meeting: int, world: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(f"/proc/self/fd/{meeting}", plan.world_size)
    dist.init_process_group("memmap", store=store, rank=rank, world_size=plan.world_size)
    loop, manager = asyncio.new_event_loop(), WorldManager()
    loop.run_until_complete(manager.initialize_world(world, rank, plan.world_size))
    talk = manager.communicator

    async def timed(call: Callable[[], Any]) -> float:
        dist.barrier()
        start = time.perf_counter()
        await call()
        return time.perf_counter() - start

    contenders = {
        "gloo": on_group(dist.new_group(backend="gloo")),
        "memmap": on_group(None),
        "memmap, shared": on_group(None, memmap_rpc.empty),
        "memmap, asyncio": Contender(
            lambda _, tensor: lambda: talk.all_reduce(tensor, world_name=world),
            lambda out, tensor: lambda: talk.all_gather(out.chunk(plan.world_size), tensor, world),
            timer=lambda call: loop.run_until_complete(timed(call)),
        ),
    }
    rows = compare(contenders, plan.sizes or SIZES, plan.seconds)
    manager.cleanup()
    loop.close()
    dist.destroy_process_group()
    report(rows)


def compare(contenders: Mapping[str, Contender], sizes: Iterable[int], seconds: float) -> list[Row]:
    """Every rank calls this, within a "memmap" default group. A size is one rank's input."""
    todo: Any = list(itertools.product(("all_reduce", "all_gather"), sizes))
    rows = []
    for work, size in todo if dist.get_rank() else progress.shown(todo, lambda _: "collectives"):
        for _, (name, contender) in itertools.product(range(timing.TURNS), contenders.items()):
            times = _measure(contender, work, size, seconds / timing.TURNS)
            rows.append(Row("collectives", work, size, name, *times, bandwidth=size / times.median))
    return rows


def _measure(contender: Contender, work: str, size: int, seconds: float) -> timing.Times:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pattern = torch.arange(size // 4).remainder_(1009).float()
    tensor = contender.empty(size // 4)
    output = contender.empty(ranks, size // 4) if work == "all_gather" else tensor[None]
    call = getattr(contender, work)(output.view(-1), tensor)
    factors = range(1, ranks + 1) if work == "all_gather" else [ranks * (ranks + 1) // 2]
    expected = torch.stack([factor * pattern for factor in factors])

    def once() -> float:
        output.zero_()
        torch.mul(pattern, rank + 1, out=tensor)
        elapsed = (contender.timer or _timed)(call)
        dist.barrier()  # Checking must not take a core from a rank that is still at work.
        if not torch.equal(output, expected):
            raise timing.WrongResultError(f"{work} of {size} bytes gave a wrong result.")
        return elapsed

    def slowest(times: list[float]) -> list[float]:
        dist.all_reduce(merged := torch.tensor(times, dtype=torch.float64), dist.ReduceOp.MAX)
        return merged.tolist()

    first, start = once(), time.perf_counter()
    for _ in range(_WARM_UP):
        once()
    first, pace = slowest([first, (time.perf_counter() - start) / _WARM_UP])
    count = max(timing.MIN_CALLS, int(seconds / pace))
    return timing.summary(first, slowest([once() for _ in range(count)]))


def _timed(call: Callable[[], Any]) -> float:
    dist.barrier()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
