"""How the ranks of a new group find each other through a store, and get their wires."""

from __future__ import annotations

import contextlib
import datetime
import json
import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from memmap_rpc import _net as net
from memmap_rpc._net import Connection
from memmap_rpc.collectives.wires import GlooWire, NearWire, Wire
from memmap_rpc.errors import MismatchError, PeerError

# Takes a store, a rank, a size and a timeout.
GlooMaker = Callable[[dist.Store, int, int, datetime.timedelta], Any]


class _Card(NamedTuple):
    """What a rank says of itself. The store may also hold cards of earlier attempts and groups."""

    version: int
    nonce: str
    # The nonces on the cards that this rank has read. One who finds its own knows the card is new.
    has_seen: list[str | None]
    shares_memory: bool
    host: str
    address: str


def meet(
    store: dist.Store,
    rank: int,
    labels: Sequence[int],
    timeout: float,
    make_gloo: GlooMaker,
    share_memory: bool,
    give_up: threading.Event,
) -> tuple[dict[int, Wire], list[list[int]]]:
    """A wire to each other rank, and the ranks of each host."""
    deadline, size = time.monotonic() + timeout, len(labels)
    store = dist.PrefixStore("memmap_rpc", store)
    host = net.host_id() if share_memory else str(rank)
    address = f"memmap_rpc/rank/{secrets.token_hex(16)}"
    own = _Card(net.VERSION, secrets.token_hex(6), [], share_memory, host, address)
    arrivals: queue.SimpleQueue[Connection] = queue.SimpleQueue()
    with contextlib.closing(net.Listener(address, arrivals.put)):
        cards = _swap_cards(store, rank, own, labels, timeout, give_up)
        hosts: dict[str, list[int]] = {}
        for other, card in enumerate(cards):
            hosts.setdefault(card.host, []).append(other)
        near = {peer: cards[peer].address for peer in hosts[host]}
        connections = _connect_all(rank, near, arrivals, max(deadline, time.monotonic() + 1))
    wires: dict[int, Wire] = {
        peer: NearWire(connection, timeout) for peer, connection in connections.items()
    }
    if len(hosts) > 1:
        limit = datetime.timedelta(seconds=timeout)
        gloo = make_gloo(dist.PrefixStore(cards[0].nonce, store), rank, size, limit)
        wires |= {peer: GlooWire(gloo, peer) for peer in range(size) if peer not in near}
    return wires, list(hosts.values())


def _swap_cards(
    store: dist.Store,
    rank: int,
    own: _Card,
    labels: Sequence[int],
    timeout: float,
    give_up: threading.Event,
) -> list[_Card]:
    """Poll until all have seen the same cards. The store's own wait would not yield to Ctrl-C."""
    deadline, ranks, pause = time.monotonic() + timeout, range(len(labels)), 0.001
    present: list[int] = []
    while True:
        present += [r for r in ranks if r != rank and r not in present and store.check([str(r)])]
        texts = store.multi_get([str(other) for other in present]) if present else []
        cards = dict(zip(present, map(_parse, texts), strict=True)) | {rank: own}
        seen = [cards[other].nonce if other in cards else None for other in ranks]
        if seen != own.has_seen:
            cards[rank] = own = own._replace(has_seen=seen)
            store.set(str(rank), json.dumps(own))
        fresh = {other: card for other, card in cards.items() if own.nonce in card.has_seen}
        for other, card in fresh.items():
            _compare(own, card, labels[other])
        if len(fresh) == len(labels) and all(card.has_seen == seen for card in fresh.values()):
            return [cards[other] for other in ranks]
        if time.monotonic() > deadline or give_up.wait(pause := min(1.5 * pause, 0.05)):
            missing = [labels[other] for other in ranks if other not in fresh]
            raise TimeoutError(f"The ranks {missing} did not join within {timeout:g} s.")


def _parse(text: bytes) -> _Card:
    if (fields := json.loads(text))[0] != net.VERSION:
        raise PeerError(net.other_version(fields[0]))
    return _Card(*fields)


def _compare(ours: _Card, theirs: _Card, label: int) -> None:
    if (size := len(theirs.has_seen)) != len(ours.has_seen):
        raise MismatchError(f"Rank {label} joins a group of {size}, not of {len(ours.has_seen)}.")
    if theirs.shares_memory != ours.shares_memory:
        raise MismatchError(f"Rank {label} joins with another backend.")


def _connect_all(
    rank: int, addresses: dict[int, str], arrivals: queue.SimpleQueue[Connection], deadline: float
) -> dict[int, Connection]:
    """Each rank connects to the lower ones of its host, and says who it is."""
    connections: dict[int, Connection] = {}
    with contextlib.ExitStack() as cleanup:
        try:
            for peer in addresses:
                if peer < rank:
                    connections[peer] = net.connect(addresses[peer], deadline)
                    cleanup.callback(connections[peer].close)
                    NearWire(connections[peer], 1).send([rank])
            while len(connections) < len(addresses) - 1:
                connection = arrivals.get(timeout=max(0.0, deadline - time.monotonic()))
                cleanup.callback(connection.close)
                [peer], _ = connection.receive(deadline).load()
                connections[peer] = connection
        except (OSError, queue.Empty, PeerError):
            missing = sorted(addresses.keys() - connections.keys() - {rank}) or sorted(connections)
            raise PeerError(f"One of the ranks {missing} died or stalled while joining.") from None
        cleanup.pop_all()
    return connections
