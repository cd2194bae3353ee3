"""Runs a program of each library that uses torch's RPC: on stock, under `run`, and on our own."""

import os
import subprocess
from pathlib import Path

from harness import DEADLINE, free_port, python

PROGRAMS = sorted((Path(__file__).parent / "programs").glob("with_*.py"))
RUN = "-m", "memmap_rpc", "run"
WAYS = {"stock": (), "run": RUN, "--replace-rpc": (*RUN, "--replace-rpc")}


def output(program, way):
    environment = {**os.environ, "TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    return python(*WAYS[way], program, free_port(), env=environment, timeout=2 * DEADLINE)


def compare_all():
    """Returns how many programs failed, or did not print the same in every way."""
    broken = 0
    for program in PROGRAMS:
        try:
            outputs = {way: output(program, way) for way in WAYS}
            assert outputs["stock"] and len({*outputs.values()}) == 1, outputs
            print(f"{program.name}: the same on {', '.join(WAYS)}", flush=True)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            broken += 1
            print(f"\n=== {program.name} failed ===\n{error}", flush=True)
    return broken
