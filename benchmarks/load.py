"""What `memmap-rpc bench` does not time: idleness, kept tensors, the threshold and deaths.

Usage: `python benchmarks/load.py [FILE.json]`.
"""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import time

import psutil
import torch
from torch.distributed import rpc

import memmap_rpc
from memmap_rpc._bench import report
from memmap_rpc._bench.cases import checksum, expected_checksum, pattern
from memmap_rpc._bench.plan import Row, ranked
from memmap_rpc._bench.timing import Step, measure, rate, summary
from memmap_rpc.collectives import BrokenWorldException, WorldManager

WORKERS = 6
kept = []


def idleness(rank):
    if rank:
        return []
    kept.append(rpc.rpc_sync(1, memmap_rpc.zeros, (1,)))  # Holding a peer's block keeps a watch on.
    workers = [psutil.Process(rpc.rpc_sync(each, os.getpid)) for each in range(WORKERS)]
    before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
    time.sleep(10)
    used = sum(sum(worker.cpu_times()[:2]) for worker in workers) - before
    used = max(used, 1 / os.sysconf("SC_CLK_TCK"))  # The kernel counts no finer.
    return [rate("idle", "CPU time in a second", f"{WORKERS} workers", 10, used)]


def keep(tensor):
    kept.append(tensor)


def many_kept(rank):
    if rank:
        return []
    times = []
    for number in range(10_000):
        tensor = memmap_rpc.empty(4096).fill_(number)
        start = time.perf_counter()
        rpc.rpc_sync(1, keep, (tensor,))
        times.append(time.perf_counter() - start)
    files = f"{psutil.Process(rpc.rpc_sync(1, os.getpid)).num_fds()} files open"
    return [
        Row("kept", "10,000 tensors", 0, "first 1,000", *summary(times[0], times[:1000])),
        Row(
            "kept",
            "10,000 tensors",
            0,
            "last 1,000",
            *summary(times[0], times[-1000:]),
            None,
            files,
        ),
    ]


def threshold(rank):
    rows = []
    for size in () if rank else (16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20):
        source = pattern(size)
        for way, limit, fresh in (("copied", None, True), ("fresh", 0, True), ("reused", 0, False)):
            memmap_rpc.enable(threshold=limit)
            step = Step(
                run=lambda _, tensor: rpc.rpc_sync(1, checksum, (tensor,)),
                expected=lambda _, size=size: expected_checksum(size, 0),
                prepare=lambda _, source=source, fresh=fresh: source.clone() if fresh else source,
            )
            rows.append(Row("threshold", "argument", size, way, *measure(step, 0.5, warm_up=5)))
    return rows


async def lose_a_member(rank, name, backend, clock):
    async with WorldManager() as manager:
        await manager.initialize_world(name, rank, 3, backend)
        await manager.communicator.barrier(name)
        if rank == 2:
            await asyncio.sleep(0.2)
            clock[rank] = time.monotonic()
            os.kill(os.getpid(), signal.SIGKILL)
        with contextlib.suppress(BrokenWorldException):
            await manager.communicator.barrier(name)
        clock[rank] = time.monotonic()


def member(*args):
    asyncio.run(lose_a_member(*args))


def deaths(backend):
    clock, delays = memmap_rpc.zeros(3, dtype=torch.float64), []
    for number in range(10):
        args = f"deaths {os.getpid()} {number}", backend, clock
        start = multiprocessing.get_context("forkserver").Process
        members = [start(target=member, args=(rank, *args)) for rank in range(3)]
        for step in (start.start, start.join):
            for process in members:
                step(process)
        delays.append(float(clock[:2].max() - clock[2]))
    return Row("death", "until both others raise", 0, backend, *summary(delays[0], delays))


if __name__ == "__main__":
    machine, rows = report.machine(), []
    for work, size in ((idleness, WORKERS), (many_kept, 2), (threshold, 2)):
        rows += memmap_rpc.spawn(work, size)[0]
    multiprocessing.set_forkserver_preload(["memmap_rpc.collectives", "memmap_rpc._bench.cases"])
    rows += map(deaths, ("gloo", "memmap"))
    report.publish(machine, ranked(rows), *sys.argv[1:])
