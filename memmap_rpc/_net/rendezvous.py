"""How the ranks of a new group find each other through a store, such as torch's TCPStore.

The store may still hold the cards of earlier attempts and groups, and ranks may disagree on how
many of those there were. So each card has a nonce, and lists the nonces that its writer has read.
A rank that finds its own nonce on a card knows that the card is new.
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
    has_seen: list[str | None]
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
    deadline, ranks, pause = time.monotonic() + timeout, range(len(labels)), 0.001
    own = _Card(VERSION, secrets.token_hex(16), [], facts)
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
            if (size := len(card.has_seen)) != len(labels):
                raise MismatchError(
                    f"Rank {labels[other]} joins a group of {size}, not of {len(labels)}."
                )
        if len(fresh) == len(labels) and all(card.has_seen == seen for card in fresh.values()):
            return cards[0].nonce, [cards[other].facts for other in ranks]
        if time.monotonic() > deadline or gives_up():
            missing = [labels[other] for other in ranks if other not in fresh]
            raise TimeoutError(f"The ranks {missing} did not join within {timeout:g} s.")
        time.sleep(pause := min(1.5 * pause, 0.05))


def _parse(text: bytes) -> _Card:
    if (fields := json.loads(text))[0] != VERSION:
        raise PeerError(other_version(fields[0]))
    return _Card(*fields)
