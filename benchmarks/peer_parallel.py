"""The same batches through memmap_rpc.parallel, and through TorchOpt on stock RPC."""

import functools
import os

import torch
from torch.distributed import rpc

import memmap_rpc
from memmap_rpc import parallel
from memmap_rpc._bench import splitting, timing
from memmap_rpc._launch import launch, rendezvous_file
from memmap_rpc._torch_rpc.lifetime import join_locally


def keep_busy(split, flag):
    step = splitting.step(split, None)
    while not flag[0]:
        step.run()


def halves_at_once(split, seconds):
    """What the memory allows: half of the work, timed while the other worker does the same."""
    half, flag = split._replace(size=split.size // 2), memmap_rpc.zeros(1)
    other = rpc.rpc_async(1, keep_busy, (half, flag), timeout=0)
    builders = {"limit: two halves": functools.partial(splitting.step, half, None)}
    rows = list(timing.in_turns("parallel", split.name, split.size, builders, seconds))
    flag[0] = 1
    other.wait()
    return rows


def take_part(report, rank, meeting, contender, transports, seconds):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")  # TorchOpt reads these as it is imported.
    from torchopt import distributed

    apis = {"TorchOpt": distributed}
    if contender == "memmap_rpc":
        memmap_rpc.enable()
        apis = {"memmap_rpc": parallel, "one process": None}
    join_locally(f"worker{rank}", rank, 2, f"file:///proc/self/fd/{meeting}", transports)
    rows = []
    for split in splitting.splits(None) if rank == 0 else ():
        builders = {
            name: functools.partial(splitting.step, split, api) for name, api in apis.items()
        }
        rows += timing.in_turns("parallel", split.name, split.size, builders, seconds)
        if contender == "memmap_rpc" and split.size > 1 << 20:
            rows += halves_at_once(split, seconds)
    rpc.shutdown()
    report(rows)


def run(seconds):
    rows = []
    for setting in (("memmap_rpc", ["uv"]), ("TorchOpt", ["uv"]), ("TorchOpt", None)):
        with rendezvous_file() as meeting:
            args = meeting, *setting, seconds
            rows += launch(take_part, ["worker0", "worker1"], args, None)[0]
    return rows
