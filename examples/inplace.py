"""A worker changes one row of a 400 MB tensor in place, and the caller sees every change.

The worker first keeps a memmap tensor, and then gets a plain one as the argument of each call. Both
are timed against stock RPC, whose callee changes a copy. This is plain torch RPC but for one line.
Pass --plain to have the worker keep an ordinary tensor.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings

import torch
import torch.multiprocessing as mp
from tensordict import MemoryMappedTensor
from torch.distributed import rpc

import memmap_rpc

SHAPE = 10000, 10000
kept = {}


def keep(tensor):
    kept["tensor"] = tensor


def add_one_to_kept():
    kept["tensor"][10] += 1
    return kept["tensor"]


def add_one(tensor):
    tensor[10] += 1


def time_calls(count, func, args=()):
    """The median time of a call, in milliseconds."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        rpc.remote("worker1", func, args).to_here()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def time_both(count, for_keeping, argument):
    rpc.remote("worker1", keep, args=(for_keeping,)).to_here()
    return time_calls(count, add_one_to_kept), time_calls(count, add_one, (argument,))


def compare(plain):
    for_keeping, argument = torch.zeros(SHAPE), torch.zeros(SHAPE)
    if not plain:
        for_keeping = MemoryMappedTensor.from_tensor(for_keeping)
    ours = time_both(100, for_keeping, argument)
    assert (for_keeping[10] == 100).all() and (argument[10] == 100).all()

    for worker in ("worker1", "worker0"):
        rpc.rpc_sync(worker, memmap_rpc.disable)
    tensor = torch.zeros(SHAPE)
    stock = time_both(3, tensor, tensor)
    assert not tensor.any()

    for name, fast, slow in zip(("A kept tensor", "A plain argument"), ours, stock, strict=True):
        print(f"{name}: 100 calls, {fast:.3f} ms each, against {slow:.0f} ms on stock RPC")


def main(rank, meeting_file, plain):
    memmap_rpc.enable(mode="reference" if plain else "inplace")  # The one line.

    # Torch's init_rpc warns about a deprecated call that it makes itself.
    warnings.filterwarnings("ignore", "You are using a Backend .* as a ProcessGroup")
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{meeting_file}", num_worker_threads=16, _transports=["uv"]
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        compare(plain)
    rpc.shutdown()


if __name__ == "__main__":
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(main, args=(f"{folder}/meeting", "--plain" in sys.argv), nprocs=2)
