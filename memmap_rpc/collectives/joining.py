"""Connecting the ranks of a new group, once they have found each other through the rendezvous."""

from __future__ import annotations

import contextlib
import datetime
import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from memmap_rpc import _net as net
from memmap_rpc._util import deadlines
from memmap_rpc.collectives.connections import Connection, GlooConnection, NearConnection
from memmap_rpc.errors import MismatchError, PeerError

# Takes a store, a rank, a size and a timeout.
GlooMaker = Callable[[dist.Store, int, int, datetime.timedelta], Any]


def connect(
    store: dist.Store,
    rank: int,
    labels: Sequence[int],
    timeout: float,
    make_gloo: GlooMaker,
    share_memory: bool,
    give_up: threading.Event,
) -> tuple[dict[int, Connection], list[list[int]]]:
    """A connection to each other rank, and the ranks of each host."""
    deadline, size = deadlines.after(timeout), len(labels)
    store = dist.PrefixStore("memmap_rpc", store)
    host = net.host_id() if share_memory else str(rank)
    address = f"memmap_rpc/rank/{secrets.token_hex(16)}"
    arrivals: queue.Queue[net.Connection] = queue.Queue()
    with contextlib.closing(net.Listener(address, arrivals.put)):
        own = share_memory, host, address
        name, cards = net.swap_cards(store, rank, own, labels, timeout, give_up.is_set)
        hosts: dict[str, list[int]] = {}
        for other, (shares_too, their_host, _) in enumerate(cards):
            if shares_too != share_memory:
                raise MismatchError(f"Rank {labels[other]} joins with another backend.")
            hosts.setdefault(their_host, []).append(other)
        near = {peer: cards[peer][2] for peer in hosts[host]}
        rings = _connect_all(rank, near, arrivals, max(deadline, deadlines.after(1)))
    connections: dict[int, Connection] = {
        peer: NearConnection(ring, timeout) for peer, ring in rings.items()
    }
    if len(hosts) > 1:
        limit = datetime.timedelta(seconds=timeout)
        gloo = make_gloo(dist.PrefixStore(name, store), rank, size, limit)
        connections |= {
            peer: GlooConnection(gloo, peer) for peer in range(size) if peer not in near
        }
    return connections, list(hosts.values())


def _connect_all(
    rank: int,
    addresses: dict[int, str],
    arrivals: queue.Queue[net.Connection],
    deadline: float,
) -> dict[int, net.Connection]:
    """Each rank connects to the lower ones of its host, and says who it is."""
    connections: dict[int, net.Connection] = {}
    with contextlib.ExitStack() as cleanup:
        try:
            for peer in addresses:
                if peer < rank:
                    connections[peer] = net.connect(addresses[peer], deadline)
                    cleanup.callback(connections[peer].close)
                    NearConnection(connections[peer], 1).send([rank])
            while len(connections) < len(addresses) - 1:
                connection = arrivals.get(timeout=deadlines.left(deadline))
                cleanup.callback(connection.close)
                [peer], _ = connection.receive(deadline).load()
                connections[peer] = connection
        except (OSError, queue.Empty, PeerError):
            missing = sorted(addresses.keys() - connections.keys() - {rank}) or sorted(connections)
            raise PeerError(f"One of the ranks {missing} died or stalled while joining.") from None
        cleanup.pop_all()
    return connections
