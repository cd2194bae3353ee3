"""Runs each case of a plan in the way that it needs."""

from __future__ import annotations

import dataclasses

from memmap_rpc._bench import collectives, data_parallel, replay, rpc_workers, serving, weights
from memmap_rpc._bench.plan import RPC_CASES, Plan, Row, ranked

_OWN_RUNNERS = {
    "serve": serving.run,
    "replay": replay.run,
    "weights": weights.run,
    "collectives": collectives.run,
    "ddp": data_parallel.run,
}


def run(plan: Plan, rank: int | None, port: int) -> list[Row]:
    rows = []
    if over_rpc := tuple(case for case in plan.cases if case in RPC_CASES):
        rows += rpc_workers.run(dataclasses.replace(plan, cases=over_rpc), rank, port)
    for case in plan.cases:
        if case in _OWN_RUNNERS:
            rows += _OWN_RUNNERS[case](plan)
    return ranked(rows)
