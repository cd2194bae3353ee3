"""What `memmap-rpc bench` does not time: many callers, idleness, kept tensors, deaths and more.

Usage: `python benchmarks/load.py`.
"""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import statistics
import time

import psutil
import torch
from torch.distributed import rpc

import memmap_rpc
from memmap_rpc._bench.cases import checksum, expected_checksum, pattern
from memmap_rpc._bench.timing import Step, measure
from memmap_rpc.collectives import BrokenWorldException, WorldManager

CALLERS = 5
kept = []


def call_for(seconds, is_own):
    count, deadline, api = 0, time.monotonic() + seconds, memmap_rpc.rpc if is_own else rpc
    while time.monotonic() < deadline:
        count += 1
        if api.rpc_sync(0, abs, (-count,)) != count:
            raise AssertionError("wrong result")
    return count / seconds


def calls_per_second(is_own=False):
    calls = [rpc.rpc_async(rank, call_for, (2, is_own)) for rank in range(1, CALLERS + 1)]
    return torch.futures.wait_all(calls)


def many_callers(rank):
    if rank:
        return
    ours, own = calls_per_second(), calls_per_second(is_own=True)
    kept.append(rpc.rpc_sync(1, memmap_rpc.zeros, (1,)))  # Holding a peer's block keeps a watch on.
    workers = [psutil.Process(rpc.rpc_sync(r, os.getpid)) for r in range(CALLERS + 1)]
    for worker in workers:
        worker.cpu_percent()
    time.sleep(10)
    busy = sum(worker.cpu_percent() for worker in workers)
    print(f"Idle: {len(workers)} workers use {busy:.1f}% of a core together")
    for other in range(CALLERS, -1, -1):
        rpc.rpc_sync(other, memmap_rpc.disable)
    stock = calls_per_second()
    for what, of in ((f"{CALLERS} callers", sum), ("The slowest of them", min)):
        print(
            f"{what}: {of(ours):,.0f} calls/s with enable(), {of(own):,.0f} on memmap_rpc.rpc, "
            f"and {of(stock):,.0f} on stock (uv)"
        )


def keep(tensor):
    kept.append(tensor)


def many_kept(rank):
    if rank:
        return
    times = []
    for number in range(10_000):
        tensor = memmap_rpc.empty(4096).fill_(number)
        start = time.perf_counter()
        rpc.rpc_sync(1, keep, (tensor,))
        times.append(time.perf_counter() - start)
    first, last = (statistics.median(part) * 1e6 for part in (times[:1000], times[-1000:]))
    descriptors = psutil.Process(rpc.rpc_sync(1, os.getpid)).num_fds()
    print(
        f"10,000 kept: {first:.0f} us a call at first, {last:.0f} at last; {descriptors} files open"
    )


def threshold(rank):
    if rank:
        return
    print("Microseconds a call:  size   copied      lent, fresh      lent, reused")
    for size in (16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20):
        source, medians = pattern(size), []
        for limit, fresh in ((None, True), (0, True), (0, False)):
            memmap_rpc.enable(threshold=limit)
            step = Step(
                run=lambda _, tensor: rpc.rpc_sync(1, checksum, (tensor,)),
                expected=lambda _, size=size: expected_checksum(size, 0),
                prepare=lambda _, source=source, fresh=fresh: source.clone() if fresh else source,
            )
            medians.append(measure(step, 0.5, warm_up=5).median * 1e6)
        print("{:22} KiB {:8.0f} {:16.0f} {:17.0f}".format(size >> 10, *medians))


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
        delays.append(float(clock[:2].max() - clock[2]) * 1e3)
    print(
        f"From a kill until both others raise, on {backend}: {max(delays):.0f} ms at worst, of 10"
    )


if __name__ == "__main__":
    memmap_rpc.spawn(many_callers, CALLERS + 1)
    memmap_rpc.spawn(many_kept, 2)
    memmap_rpc.spawn(threshold, 2)
    deaths("memmap")
    deaths("gloo")
