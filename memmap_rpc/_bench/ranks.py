"""Running a case in every rank of a new "memmap" process group."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from memmap_rpc._bench.plan import Plan, Row
from memmap_rpc._launch import Report, launch, rendezvous_file


def run(case: Callable[..., list[Row]], plan: Plan, *args: Any) -> list[Row]:
    """Each rank calls `case(plan, *args)`. The rows are those of rank 0."""
    names = [f"rank {rank}" for rank in range(plan.world_size)]
    with rendezvous_file() as meeting:
        return list(launch(_take_part, names, (meeting, case, plan, *args), None)[0])


def _take_part(report: Report, rank: int, meeting: int, case: Any, plan: Plan, *args: Any) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(f"/proc/self/fd/{meeting}", plan.world_size)
    dist.init_process_group("memmap", store=store, rank=rank, world_size=plan.world_size)
    rows = case(plan, *args)
    dist.destroy_process_group()
    report(rows)


def slowest(times: list[float]) -> list[float]:
    """For each position, the longest time of any rank."""
    dist.all_reduce(merged := torch.tensor(times, dtype=torch.float64), dist.ReduceOp.MAX)
    return merged.tolist()
