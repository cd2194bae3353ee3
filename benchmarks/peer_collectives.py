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

SIZES = (256, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)


class NoOp(dist.ProcessGroup):
    """What is left of a call when the backend does nothing: torch's own Python wrapper."""

    def allreduce(self, *_):
        pass

    all_gather_single = broadcast = reduce_scatter_single = all_to_all_single = allreduce


def take_part(folder, seconds):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    torch.set_num_threads(1)
    url = f"file://{folder}/store"
    dist.init_process_group("memmap", init_method=url, rank=world.rank, world_size=world.size)

    def on_mpich(work, output, tensor):
        output, tensor = output.numpy(), tensor.numpy()
        return {
            "all_reduce": lambda: world.Allreduce(MPI.IN_PLACE, tensor),
            "all_gather": lambda: world.Allgather(tensor, output),
            "broadcast": lambda: world.Bcast(tensor),
            "reduce_scatter": lambda: world.Reduce_scatter_block(tensor, output),
            "all_to_all": lambda: world.Alltoall(tensor, output),
        }[work]

    contenders = {
        "memmap": collectives.on_group(None),
        "memmap, shared": collectives.on_group(None, memmap_rpc.empty),
        "MPICH": collectives.Contender(on_mpich),
        "limit: no-op": collectives.on_group(NoOp(world.rank, 2))._replace(is_checked=False),
    }
    rows = collectives.compare(contenders, collectives.WORKS, SIZES, seconds)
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
