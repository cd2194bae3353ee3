"""A worker changes a 400 MB tensor in place, 100 times, and the caller sees every change.

This is plain torch RPC but for one line. Pass --plain to use an ordinary tensor.
"""

import os
import sys
import tempfile
import time

import torch
import torch.multiprocessing as mp
from tensordict import MemoryMappedTensor
from torch.distributed import rpc

import memmap_rpc

kept = []


def keep(tensor):
    print(tensor)
    kept.append(tensor)


def add_one():
    kept[0][10] += 1
    return kept[0]


def main(rank, meeting_file, plain):
    memmap_rpc.enable(mode="reference" if plain else "inplace")  # The one line.

    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{meeting_file}", num_worker_threads=16, _transports=["uv"]
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        tensor = torch.zeros(10000, 10000)
        if not plain:
            tensor = MemoryMappedTensor.from_tensor(tensor)
        rpc.remote("worker1", keep, args=(tensor,)).to_here()

        start = time.perf_counter()
        for step in range(1, 101):
            rpc.remote("worker1", add_one).to_here()
            assert (tensor[10] == step).all()
        print(f"100 calls, {(time.perf_counter() - start) * 10:.2f} ms each")
    rpc.shutdown()


if __name__ == "__main__":
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(main, args=(f"{folder}/meeting", "--plain" in sys.argv), nprocs=2)
