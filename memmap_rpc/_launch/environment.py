"""A worker's place in its job, from the variables that torchrun or SLURM set."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from memmap_rpc.errors import MemmapRpcError


class Job(NamedTuple):
    rank: int
    world_size: int
    url: str  # Where the workers meet.


def read_job(variables: Mapping[str, str]) -> Job:
    # torchrun first, since it may itself run under SLURM.
    if "RANK" in variables or "WORLD_SIZE" in variables or "SLURM_PROCID" not in variables:
        rank, size = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
        host, port = _text(variables, "MASTER_ADDR"), _number(variables, "MASTER_PORT")
    else:
        rank, size = _number(variables, "SLURM_PROCID"), _number(variables, "SLURM_NTASKS")
        nodes = (
            "SLURM_STEP_NODELIST" if "SLURM_STEP_NODELIST" in variables else "SLURM_JOB_NODELIST"
        )
        host = variables.get("MASTER_ADDR") or _first_host(_text(variables, nodes))
        if "MASTER_PORT" in variables:
            port = _number(variables, "MASTER_PORT")
        else:  # Below Linux's ephemeral ports, and different for jobs that share a node.
            port = 20000 + _number(variables, "SLURM_JOB_ID") % 10000
    if rank >= size:
        raise MemmapRpcError(f"Cannot join as rank {rank} of a world of {size}.")
    return Job(rank, size, f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}")


def _text(variables: Mapping[str, str], name: str) -> str:
    if value := variables.get(name, "").strip():
        return value
    raise MemmapRpcError(
        f"Joining a group needs the variable {name}, which is not set. Start this program with "
        "torchrun or srun, or use memmap_rpc.spawn()."
    )


def _number(variables: Mapping[str, str], name: str) -> int:
    if not (value := _text(variables, name)).isdecimal():
        raise MemmapRpcError(f"The variable {name} must be a whole number, not {value!r}.")
    return int(value)


def _first_host(nodes: str) -> str:
    """The first of a SLURM list: "rack[1-2]-gpu[07,09],cpu1" gives "rack1-gpu07"."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).split(",")[0]
