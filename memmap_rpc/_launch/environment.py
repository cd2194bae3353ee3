"""A worker's place in its job, from the variables that torchrun or SLURM set."""

from __future__ import annotations

import contextlib
import datetime
import functools
import re
import time
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from memmap_rpc._util import deadlines
from memmap_rpc.errors import MemmapRpcError

_ARRIVED = "memmap_rpc/arrived"


class Job(NamedTuple):
    rank: int
    world_size: int
    url: str  # Where the workers meet.
    step: str | None = None  # Under SLURM. Other steps of the job may meet at the same place.


def read_job(variables: Mapping[str, str]) -> Job:
    # torchrun first, since it may itself run under SLURM.
    step = None
    if "RANK" in variables or "SLURM_PROCID" not in variables:
        rank, size = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
        host, port = _text(variables, "MASTER_ADDR"), _number(variables, "MASTER_PORT")
    else:
        tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in variables else "SLURM_NTASKS"
        rank, size = _number(variables, "SLURM_PROCID"), _number(variables, tasks)
        number = _number(variables, "SLURM_STEP_ID") if "SLURM_STEP_ID" in variables else 0
        step = f"{variables.get('SLURM_JOB_ID')}.{number}"
        nodes = (
            "SLURM_STEP_NODELIST" if "SLURM_STEP_NODELIST" in variables else "SLURM_JOB_NODELIST"
        )
        host = variables.get("MASTER_ADDR") or _first_host(_text(variables, nodes))
        if "MASTER_PORT" in variables:
            port = _number(variables, "MASTER_PORT")
        else:  # Below Linux's ephemeral ports, and different for steps that share a node.
            port = 20000 + (_number(variables, "SLURM_JOB_ID") + 101 * number) % 10000
    if rank >= size:
        raise MemmapRpcError(f"Cannot join as rank {rank} of a world of {size}.")
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    return Job(rank, size, url, step)


@contextlib.contextmanager
def store_of(job: Job, timeout: float) -> Iterator[dist.Store]:
    """Each step has a store of its own. The one at the job's port only says where that is."""
    limit = datetime.timedelta(seconds=timeout)
    if job.step is None:
        yield next(dist.rendezvous(job.url, job.rank, job.world_size, timeout=limit))[0]
        return
    url: Any = urllib.parse.urlparse(job.url)
    at = functools.partial(dist.TCPStore, url.hostname, timeout=limit, wait_for_workers=False)
    key, deadline = f"memmap_rpc/step/{job.step}", deadlines.after(timeout)
    store: Any = None if job.rank else at(0, is_master=True)
    while True:  # The directory ends with the step that hosts it, and then another takes over.
        try:
            if store is None:
                (store := at(int(at(url.port).get(key)))).add(_ARRIVED, 1)
            elif job.rank == 0:
                directory = _directory(at, url.port)
                while store.add(_ARRIVED, 0) < job.world_size - 1:
                    if deadlines.has_passed(deadline):
                        raise TimeoutError("Not every task of the step has started.")
                    directory.set(key, str(store.port))
                    time.sleep(0.02)
            break
        except dist.DistNetworkError:
            if deadlines.has_passed(deadline):
                raise
    yield store


def _directory(at: Any, port: int) -> Any:
    try:
        return at(port, is_master=True, multi_tenant=True)
    except dist.DistNetworkError:  # Another step has the port.
        return at(port, timeout=datetime.timedelta(seconds=2))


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
