"""How the ranks of a new group find each other through a store, such as torch's TCPStore.

The store may still hold the cards of earlier attempts and groups, and ranks may disagree on how
many of those there were. So each card has a nonce, and each rank echoes that of rank 0. Once all
have, rank 0 writes the roster. A rank that finds its own nonce there knows that the roster is new.
Only rank 0 polls the others' cards, so each of those does as little in a large group as in a small.
"""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from memmap_rpc._net.channel import VERSION, other_version
from memmap_rpc.errors import MismatchError, PeerError


class _Card(NamedTuple):
    version: int
    nonce: str
    size: int
    echo: str | None
    facts: Any


def swap_cards(
    store: Any,
    rank: int,
    facts: Any,
    labels: Sequence[int],
    timeout: float,
    gives_up: Callable[[], bool] = bool,
) -> tuple[str, list[Any]]:
    """A random name for the group, and each rank's `facts`, which are anything that JSON holds.

    `labels` has the name of each rank for errors. This polls, since a store's own wait would not
    yield to Ctrl-C. The ranks must meet once more before any of them swaps cards again.
    """
    deadline, pause = time.monotonic() + timeout, 0.001
    swap = _Swap(store, rank, len(labels), facts)
    while (roster := swap.follow() if rank else swap.lead()) is None:
        if time.monotonic() > deadline or gives_up():
            missing = [labels[other] for other in swap.missing()]
            raise TimeoutError(f"The ranks {missing} did not join within {timeout:g} s.")
        time.sleep(pause := min(1.5 * pause, 0.05))
    for other, card in roster.items():
        if card.size != len(labels):
            raise MismatchError(
                f"Rank {labels[other] if other < len(labels) else other} joins a group of "
                f"{card.size}, not of {len(labels)}."
            )
    return roster[0].nonce, [roster[other].facts for other in range(len(labels))]


class _Swap:
    """One rank's part. Each look gives the roster by rank, or None if it is not there yet."""

    def __init__(self, store: Any, rank: int, size: int, facts: Any) -> None:
        self._store, self._rank = store, rank
        self._own = _Card(VERSION, secrets.token_hex(16), size, None, facts)
        self._absent = set(range(1, size))
        self._stale: dict[int, _Card] = {}  # The last roster that turned out to be an old one.
        self._echo(None if rank else self._own.nonce)

    def lead(self) -> dict[int, _Card] | None:
        if self._absent:
            fresh = self._fresh(self._absent)
            self._absent -= {*fresh}
            if self._absent and all(card.size == self._own.size for card in fresh.values()):
                return None
        roster = self._fresh(range(self._own.size))  # A rank may have been restarted meanwhile.
        self._absent = set(range(self._own.size)) - {*roster}
        if self._absent and all(card.size == self._own.size for card in roster.values()):
            return None
        self._store.set(f"roster/{self._own.nonce}", json.dumps(list(roster.items())))
        return roster

    def follow(self) -> dict[int, _Card] | None:
        # The roster comes first: rank 0 may be gone, and another may have written its card.
        key = f"roster/{self._own.echo}"
        if not self._stale and self._store.check([key]):
            roster = {other: _Card(*card) for other, card in json.loads(self._store.get(key))}
            if self._rank in roster and roster[self._rank].nonce == self._own.nonce:
                return roster
            self._stale = roster
        if (first := self._cards([0]).get(0)) is not None and first.nonce != self._own.echo:
            self._stale = {}
            self._echo(first.nonce)
        return None

    def missing(self) -> list[int]:
        ranks, old = range(self._own.size), {card.nonce for card in self._stale.values()}
        here = {other for other, card in self._fresh(ranks).items() if card.nonce not in old}
        return [other for other in ranks if other not in here] or [0]

    def _echo(self, nonce: str | None) -> None:
        self._own = self._own._replace(echo=nonce)
        self._store.set(str(self._rank), json.dumps(self._own))

    def _fresh(self, ranks: Any) -> dict[int, _Card]:
        cards = self._cards(ranks).items()
        return {other: card for other, card in cards if card.echo == self._own.echo}

    def _cards(self, ranks: Any) -> dict[int, _Card]:
        present = [other for other in sorted(ranks) if self._store.check([str(other)])]
        texts = self._store.multi_get(list(map(str, present))) if present else []
        return dict(zip(present, map(_parse, texts), strict=True))


def _parse(text: bytes) -> _Card:
    if (fields := json.loads(text))[0] != VERSION:
        raise PeerError(other_version(fields[0]))
    return _Card(*fields)
