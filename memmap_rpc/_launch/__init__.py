"""Starting workers: new processes on this host, or the members of a torchrun or SLURM job."""

from memmap_rpc._launch.environment import read_job
from memmap_rpc._launch.processes import Report, launch
from memmap_rpc._launch.workers import (
    init,
    join_job,
    join_locally,
    leave_store,
    rendezvous_file,
    spawn,
)

__all__ = [
    "Report",
    "init",
    "join_job",
    "join_locally",
    "launch",
    "leave_store",
    "read_job",
    "rendezvous_file",
    "spawn",
]
