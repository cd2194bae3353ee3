"""Seeded random sends, forwards, drops, timeouts and kills among four workers.

The run is a series of rounds. In each, the workers form a group and call each other, and one is
killed at a random moment. The survivors take their tensors into the next round, where a new worker
joins them. Worker 0 is never killed, so a leak has the whole run to show. Every tensor is checked
when it arrives and when it is dropped. Then the same is done on `memmap_rpc.rpc`, where there is
one living group, and each killed worker is replaced while the others go on calling.

Usage: `make soak ARGS="--calls 10000 --kills 2"`.
"""

import argparse
import collections
import ctypes
import dataclasses
import faulthandler
import logging
import os
import random
import re
import statistics
import sys
import tempfile
import threading
import time
import traceback
import warnings

import torch
from harness import CALLS, CONTEXT, MIB, arena_files, processes, rpc, succeed

import memmap_rpc
from memmap_rpc._torch_rpc.lifetime import join_locally

WORKERS = 4
MOST_HELD = 40
LENGTHS = (1, 100, 1024, 1500, 5000, 40_000)
ROUND_SECONDS = 120  # A round that takes longer has hung.
PATTERN = torch.arange(max(LENGTHS), dtype=torch.int32) * 7919

held = collections.deque()  # (seed, tensor)
holding = threading.Lock()
wrong = []
events = collections.Counter()  # Of tensors checked and of calls failed, since the last report.


def make(seed, length, shared=False):
    tensor = PATTERN[:length] + seed
    return memmap_rpc.share(tensor) if shared else tensor


def check(seed, tensor):
    events["checked"] += 1
    if not torch.equal(tensor, make(seed, len(tensor))):
        wrong.append(f"the tensor of seed {seed} holds {tensor}")


def hold(seed, tensor):
    check(seed, tensor)
    with holding:
        held.append((seed, tensor))
        dropped = held.popleft() if len(held) > MOST_HELD else None
    if dropped:
        check(*dropped)


def relay(seed, tensor, to):
    hold(seed, tensor)
    rpc.rpc_sync(to, hold, (seed, tensor))


def increment(tensor):
    tensor += 1


def scribble_late(tensor):
    time.sleep(0.004)
    tensor.data.fill_(-1)
    return make(0, 5000)


def pick(rng):
    with holding:
        return rng.choice(held) if held else (0, make(0, 1))


def act(rng, rref_ids):
    """Do one random thing, and return how many calls that took."""
    to, seed, length = rng.randrange(WORKERS), rng.randrange(1 << 20), rng.choice(LENGTHS)
    [call] = rng.choices(CALLS, weights=(6, 4, 3, 1))
    rref_ids += 6 * (call in CALLS[2:])
    [what] = rng.choices(
        ("send", "fetch", "write", "forward", "relay", "forget", "drop", "time out"),
        weights=(20, 20, 20, 15, 10, 5, 10, 1),
    )
    if what == "send":
        call(to, hold, seed, make(seed, length, rng.random() < 0.3))
    elif what == "fetch":
        hold(seed, call(to, make, seed, length, rng.random() < 0.3))
    elif what == "write":
        tensor = make(seed, length, shared=length < 1024)
        for _ in range(count := rng.randint(1, 3)):  # From the second on, it may have been moved.
            call(to, increment, tensor)
        hold(seed + count, tensor)
        return count
    elif what == "forward":
        call(to, hold, *pick(rng))
    elif what == "relay":
        call(to, relay, *pick(rng), rng.randrange(WORKERS))
        return 2
    elif what == "forget":
        rpc.rpc_async(to, make, (seed, length))
    elif what == "drop":
        with holding:
            dropped = held.pop() if held else None
        if dropped:
            check(*dropped)
        return 0
    else:
        rpc.rpc_sync(to, scribble_late, (make(seed, length, rng.random() < 0.5),), timeout=0.001)
    return 1


def worker(rank, orders, log, rref_ids, setup):
    setup()
    taken = int(rref_ids)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    logging.disable()
    torch.set_num_threads(1)
    while order := orders.recv():
        number, meeting, seed, quota, victim, direct = order
        faulthandler.dump_traceback_later(ROUND_SECONDS - 10)  # The log then shows a hang.
        memmap_rpc.enable(threshold=4096, direct=direct)
        # Torch counts its groups and its barriers, and a new worker starts both at 0.
        torch.distributed.rpc._init_counter = number
        rpc.api._all_gather_sequence_id.clear()
        join_locally(f"worker{rank}", rank, WORKERS, f"file://{meeting}", ["uv"])
        # The survivors still know the RRefs of this rank's dead, and torch hangs if an id recurs.
        for _ in range(taken):
            rpc.RRef(0)
        taken = 0
        rng, calls = random.Random(f"{seed} {number} {rank}"), 0
        orders.send("joined")
        while calls < quota or rank == victim:
            try:
                calls += act(rng, rref_ids)
            except RuntimeError as error:
                if "set timeout (1 ms)" in str(error):
                    calls += 1
                elif f"call to worker{victim} failed" in str(error):
                    events["failed"] += 1
                else:
                    wrong.append(traceback.format_exc())
                    break
        with holding:
            for each in held:
                check(*each)
        orders.send((calls, events.pop("checked", 0), events.pop("failed", 0), wrong))
        orders.recv()
        rpc.shutdown(graceful=False)


def receive(pipe):
    if not pipe.poll(ROUND_SECONDS):
        raise TimeoutError("A worker hangs.")
    return pipe.recv()


@dataclasses.dataclass
class Tally:
    calls: int = 0
    checked: int = 0  # Tensors.
    failed: int = 0  # Calls to a worker that was killed.
    memory: list = dataclasses.field(default_factory=list)  # The bytes of arenas, for each round.


def soak(calls, kills, seed, direct=True, log=os.devnull, setup=int):
    """Each worker first calls `setup`."""
    rng, tally, workers = random.Random(seed), Tally(), {}
    rref_ids = memmap_rpc.zeros(WORKERS, dtype=torch.long)  # How many each rank has used.
    quota = -(-calls // kills // (WORKERS - 1))  # The victim's calls are not counted.
    with processes() as start, tempfile.TemporaryDirectory() as folder:
        for number in range(kills):
            for rank in set(range(WORKERS)) - set(workers):
                ours, theirs = CONTEXT.Pipe()
                workers[rank] = start(worker, rank, theirs, log, rref_ids[rank], setup), ours
                theirs.close()
            victim = rng.randrange(1, WORKERS)
            for _, pipe in workers.values():
                pipe.send((number, f"{folder}/{number}", seed, quota, victim, direct))
            for _, pipe in workers.values():
                receive(pipe)
            time.sleep(rng.uniform(0, quota * 1e-3))
            workers.pop(victim)[0].kill()
            for _, pipe in workers.values():
                count, checked, failed, problems = receive(pipe)
                if problems:
                    raise AssertionError(f"In round {number}: {problems[0]}")
                tally.calls += count
                tally.checked += checked
                tally.failed += failed
            arenas = {}
            for process, _ in workers.values():
                arenas.update(arena_files(process.pid))
            tally.memory.append(sum(arenas.values()))
            for _, pipe in workers.values():
                pipe.send("leave")
    return tally


class Mallinfo(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


def own_memory():
    """Bytes in use. Not the RSS, which rises for minutes as free space collects in each arena."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    counters = mallinfo().counters
    return counters[4] + counters[7] + 64 * sys.getallocatedblocks()  # Mapped, heap and Python's.


def calm(rank, calls, seed):
    """The same calls in one lasting group. Returns samples of this worker's own memory.

    Only here can that be judged: each kill makes a new group, and stock torch leaks with each.
    """
    memmap_rpc.enable(threshold=4096)
    warnings.simplefilter("ignore")  # It keeps buffers that come again, on purpose.
    rng, done, samples = random.Random(f"{seed} {rank}"), 0, []
    for part in range(1, 41):
        while done < part * calls / 40 / WORKERS:
            try:
                done += act(rng, torch.tensor(0))
            except RuntimeError as error:
                if "set timeout (1 ms)" not in str(error):
                    raise
        samples.append(own_memory())
    assert not wrong, wrong[0]
    return samples


def act_on_refs_and_gradients(rng):
    first, second, seed = rng.randrange(WORKERS), rng.randrange(WORKERS), rng.randrange(1 << 20)
    if rng.random() < 0.5:
        made = rpc.remote(first, make, (seed, rng.choice(LENGTHS)))
        hold(seed, rpc.rpc_sync(second, rpc.RRef.to_here, (made,)))
        return 2
    x = torch.full((2,), 3.0, requires_grad=True)
    with rpc.autograd.context() as context_id:
        squared = rpc.remote(first, torch.square, (x,))
        rpc.autograd.backward(
            context_id, [rpc.rpc_sync(second, rpc.RRef.to_here, (squared,)).sum()]
        )
        if (gradient := rpc.autograd.get_gradients(context_id)[x].tolist()) != [6, 6]:
            wrong.append(f"the gradient is {gradient}")
    return 2


def member(rank, url, seed, log, counts, lives, orders):
    """`lives` has twice the number of each rank's deaths, less one while it is being replaced."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rpc.use_own()
    memmap_rpc.enable(threshold=4096)
    options = rpc.TensorPipeRpcBackendOptions(init_method=url, rpc_timeout=ROUND_SECONDS)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=WORKERS, rpc_backend_options=options)
    orders.send("joined")
    rng = random.Random(f"{seed} {rank} {int(lives[rank])}")
    while True:
        while not (orders.poll() or wrong):
            before = lives.tolist()
            try:
                is_plain = rng.random() < 0.9
                counts[rank] += act(rng, 0) if is_plain else act_on_refs_and_gradients(rng)
            except RuntimeError as error:
                blamed = map(int, re.findall(r"call to worker(\d) failed", str(error)))
                is_due = any(before[other] % 2 or before[other] != lives[other] for other in blamed)
                if not (is_due or "set timeout (1 ms)" in str(error)):
                    wrong.append(traceback.format_exc())
        if orders.recv() == "leave":
            return rpc.shutdown()
        orders.send((wrong, own_memory(), len(os.listdir("/proc/self/fd"))))


def replacing(calls, kills, seed, log=os.devnull):
    """For each kill: the bytes of arenas, and worker 0's own memory and count of open files."""
    rng, samples, workers = random.Random(seed), [], {}
    counts, lives = (memmap_rpc.zeros(WORKERS, dtype=torch.long) for _ in range(2))
    with processes() as start, tempfile.TemporaryDirectory() as folder:

        def join(*ranks):
            for rank in ranks:
                ours, theirs = CONTEXT.Pipe()
                args = rank, f"file://{folder}/store", seed, log, counts, lives, theirs
                workers[rank] = start(member, *args), ours
            for rank in ranks:
                receive(workers[rank][1])

        join(*range(WORKERS))
        for number in range(1, kills + 1):
            deadline = time.monotonic() + ROUND_SECONDS
            while counts.sum() < number * calls / kills and time.monotonic() < deadline:
                time.sleep(rng.uniform(0, 0.01))
            reports, arenas = [], {}
            for process, pipe in workers.values():
                pipe.send("report")
                reports.append(receive(pipe))
                arenas.update(arena_files(process.pid))
            if problems := [problem for report in reports for problem in report[0]]:
                raise AssertionError(f"Before kill {number}: {problems[0]}")
            samples.append((sum(arenas.values()), *reports[0][1:]))
            lives[victim := rng.randrange(1, WORKERS)] += 1
            workers[victim][0].kill()
            join(victim)
            lives[victim] += 1
        for _, pipe in workers.values():
            pipe.send("leave")
        succeed(*(process for process, _ in workers.values()))
    return int(counts.sum()), samples


def grows(name, samples):
    quarter = max(1, len(samples) // 4)
    starts = range(0, len(samples), quarter)
    levels = [statistics.median(samples[at:][:quarter]) / MIB for at in starts]
    print(f"{name}, by quarter: {', '.join(f'{level:.1f}' for level in levels)} MiB")
    return levels[-1] > levels[min(1, len(levels) - 1)] + 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--calm", type=int, default=100_000, help="further calls, with no kills")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tensorpipe", action="store_true", help="make no direct calls")
    parser.add_argument("--log", default=os.devnull, help="a file for the workers' stderr")
    given = parser.parse_args()
    CONTEXT.set_forkserver_preload(["memmap_rpc._torch_rpc.lifetime", "memmap_rpc.rpc", "pytest"])
    start = time.monotonic()
    tally = soak(given.calls, given.kills, given.seed, not given.tensorpipe, given.log)
    seconds = time.monotonic() - start
    print(f"{tally.calls:,} calls and {given.kills} kills in {seconds:.0f} s, with no hang")
    print(f"{tally.checked:,} tensors were right, and {tally.failed:,} calls met a dead worker")
    grew = grows("shared memory", tally.memory)
    heaps = memmap_rpc.spawn(calm, WORKERS, (given.calm, given.seed), timeout=60 + given.calm / 100)
    for rank, samples in enumerate(heaps):
        grew |= grows(f"worker {rank}'s own memory over {given.calm:,} calls in one group", samples)
    calls, samples = replacing(given.calls, given.kills, given.seed, given.log)
    print(f"{calls:,} calls and {given.kills} replacements in one group: no wrong byte, no hang")
    shared, own, files = zip(*samples, strict=True)
    grew |= grows("shared memory", shared) | grows("worker 0's own memory", own)
    half = len(files) // 2
    most = max(files[:half], default=max(files)), max(files[half:])
    print("worker 0's open files, at most: {} in the first half and {} in the second".format(*most))
    grew |= most[1] > most[0] + 30
    return "Memory grew after warm-up." if grew else 0


if __name__ == "__main__":
    sys.exit(main())
