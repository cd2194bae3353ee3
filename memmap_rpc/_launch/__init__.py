"""Switching on, and starting workers: new processes, or the members of a torchrun or SLURM job."""

from memmap_rpc._launch.enabling import disable, enable, has_torch_rpc, hook_as_run_says
from memmap_rpc._launch.environment import read_job
from memmap_rpc._launch.processes import Report, launch
from memmap_rpc._launch.starting import init, join_job, rendezvous_file, run_workers, workers
