"""Calls between two hosts, made of network namespaces, on stock RPC and on `memmap_rpc.rpc`.

Usage, as root: `PYTHONPATH=tests python benchmarks/hosts.py [FILE.json]`.
"""

import os
import sys

import torch
from containers import ADDRESSES, INTERFACE, contain, two_hosts
from harness import CONTEXT, processes
from torch.distributed import rpc as torch_rpc

from memmap_rpc import rpc as own_rpc
from memmap_rpc._bench import report
from memmap_rpc._bench.cases import checksum, expected_checksum, pattern
from memmap_rpc._bench.plan import Row, ranked
from memmap_rpc._bench.timing import TURNS, Step, measure

SIZES = (0, 256, 64 << 10, 1 << 20, 16 << 20, 64 << 20)
# Between hosts, TensorPipe has one transport, and two channels that take a tensor over it.
CONTENDERS = {
    "stock": (torch_rpc, {"_transports": ["uv"]}),
    "stock, basic": (torch_rpc, {"_transports": ["uv"], "_channels": ["basic"]}),
    "memmap_rpc.rpc": (own_rpc, {}),
}


def step(rpc, size):
    if not size:
        return Step(lambda n, _: rpc.rpc_sync(1, abs, (n,)), lambda n: n)
    tensor = pattern(size)
    return Step(
        lambda *_: rpc.rpc_sync(1, checksum, (tensor,)),
        lambda n: expected_checksum(size, n),
        lambda n: tensor[0].fill_(n),
    )


def worker(rank, label, port, results):
    os.environ.update(TP_SOCKET_IFNAME=INTERFACE, GLOO_SOCKET_IFNAME=INTERFACE)
    torch.set_num_threads(1)
    rpc, more = CONTENDERS[label]
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://{ADDRESSES[0]}:{port}", **more)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    rows, (name, _, detail) = [], label.partition(", ")
    for size in SIZES if rank == 0 else ():
        times = measure(step(rpc, size), 0.5, warm_up=3)
        rows.append(Row("hosts", "argument" if size else "empty", size, name, *times, None, detail))
    rpc.shutdown()
    if rank == 0:
        results.send(rows)


def main():
    machine, rows = report.machine(), []
    with two_hosts() as hosts:
        for port, label in enumerate([*CONTENDERS] * TURNS, 29500):
            ours, theirs = CONTEXT.Pipe()
            with processes() as start:
                for rank, host in enumerate(hosts):
                    start(contain, host, worker, rank, label, port, theirs)
                theirs.close()
                rows += ours.recv()
    report.publish(machine, ranked(rows), *sys.argv[1:])


if __name__ == "__main__":
    CONTEXT.set_forkserver_preload(["memmap_rpc.rpc", "harness"])
    main()
