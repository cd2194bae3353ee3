"""memmap_rpc beside its peers, each used as its own documentation advises.

Usage: `make peers`, or `make peers ARGS="replay --seconds 3 --json peers.json"`. Ray looks for
outside addresses as it starts, so the whole run moves into a network namespace with only loopback.
"""

import argparse
import importlib
import os
import socket
import sys

import torch

from memmap_rpc._bench import report
from memmap_rpc._bench.plan import ranked

SUBJECTS = ("calls", "polling", "serving", "replay", "parallel", "collectives")


def isolate():
    """Start again with no network but loopback, unless that is how things are."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    if os.environ.get("MEMMAP_RPC_PEERS_ISOLATED"):
        sys.exit("A new network namespace has interfaces other than loopback; Ray must not run.")
    os.environ["MEMMAP_RPC_PEERS_ISOLATED"] = "1"
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    shell = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    os.execvp("unshare", [*unshare, *shell, sys.executable, *sys.argv])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", help=f"some of: {' '.join(SUBJECTS)}")
    parser.add_argument("--seconds", type=float, default=1.0, help="time given to each row")
    parser.add_argument("--json", help="also write the results to this file")
    given = parser.parse_args()
    if unknown := set(given.subjects) - set(SUBJECTS):
        parser.error(f"no such subject: {', '.join(unknown)}")
    isolate()
    torch.set_num_threads(1)
    machine, rows = report.machine(), []
    for subject in given.subjects or SUBJECTS:
        rows += ranked(importlib.import_module(f"peer_{subject}").run(given.seconds))
    print("Speed-ups are over memmap_rpc, so here a loss is a peer's.")
    report.publish(machine, rows, given.json)


if __name__ == "__main__":
    main()
