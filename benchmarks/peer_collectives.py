"""The same collectives on the memmap backend and on MPICH, in the same two processes."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import memmap_rpc
from memmap_rpc._bench import collectives


def take_part(folder, seconds):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    torch.set_num_threads(1)
    url = f"file://{folder}/store"
    dist.init_process_group("memmap", init_method=url, rank=world.rank, world_size=world.size)

    def all_reduce(_, tensor):
        array = tensor.numpy()
        return lambda: world.Allreduce(MPI.IN_PLACE, array)

    def all_gather(output, tensor):
        arrays = tensor.numpy(), output.numpy()
        return lambda: world.Allgather(*arrays)

    contenders = {
        "memmap": collectives.on_group(None),
        "memmap, shared": collectives.on_group(None, memmap_rpc.empty),
        "MPICH": collectives.Contender(all_reduce, all_gather),
    }
    rows = collectives.compare(contenders, collectives.SIZES, seconds)
    dist.destroy_process_group()
    if world.rank == 0:
        Path(folder, "rows").write_bytes(pickle.dumps(rows))


def run(seconds):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", "2", "-hosts", "127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*mpiexec, sys.executable, __file__, folder, str(seconds)], check=True)
        return pickle.loads(Path(folder, "rows").read_bytes())


if __name__ == "__main__":
    take_part(sys.argv[1], float(sys.argv[2]))
