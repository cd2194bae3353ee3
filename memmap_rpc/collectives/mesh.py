"""One rank's connections to all others, and what they tell it about the health of the group.

A rank that ends in good order says goodbye, which fails only those who still wait for it. Any other
end of a connection, and any failure of one rank, breaks the whole group for good.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from memmap_rpc import _net as net
from memmap_rpc._util import deadlines
from memmap_rpc._util.threads import start_thread
from memmap_rpc.collectives.connections import Connection, Frame, Note
from memmap_rpc.errors import BrokenError, MemmapRpcError, PeerError

_GOODBYE, _FAILURE = "goodbye", "failure"
Handler = Callable[[int, Note, torch.Tensor | None], None]


class Mesh:
    """Safe to use from any thread. The first item of a note names its channel."""

    def __init__(
        self, rank: int, connections: dict[int, Connection], labels: Sequence[int], timeout: float
    ) -> None:
        self.rank, self.size, self.connections, self.timeout = (
            rank,
            len(labels),
            connections,
            timeout,
        )
        self.labels = labels  # What users call each rank: its number in the default group.
        self.failure: str | None = None
        self.is_closed = False  # By this rank.
        self.left: set[int] = set()
        self.is_working = False  # Whether this rank is inside a collective.
        # A channel without a handler keeps its frames for `take`. Handlers run on the readers.
        self.handlers: dict[str, Handler] = {}
        self.observers: list[Callable[[], None]] = []  # Told when `failure` or `left` changes.
        self._changed = threading.Condition()
        self._inbox: dict[tuple[str, int], collections.deque[Frame]]
        self._inbox = collections.defaultdict(collections.deque)
        self._readers: list[threading.Thread] = []
        _meshes.add(self)

    def start(self) -> None:
        self._readers = [start_thread("reader", self._read, peer) for peer in self.connections]

    def name(self, *ranks: int) -> str:
        return f"rank{'s' * (len(ranks) > 1)} {', '.join(str(self.labels[r]) for r in ranks)}"

    def take(self, channel: str, peers: Sequence[int]) -> list[Frame]:
        """The next frame on `channel` from each of `peers`."""
        deadline = deadlines.after(self.timeout)
        with self._changed:
            queues = [self._inbox[channel, peer] for peer in peers]
            while missing := [p for p, frames in zip(peers, queues, strict=True) if not frames]:
                self.check_wait(missing, self.left, deadline)
                self._changed.wait(deadlines.left(deadline))
            return [frames.popleft() for frames in queues]

    def check_wait(self, missing: Sequence[int], left: set[int], deadline: float) -> None:
        """Raise if it is of no use to wait for ranks that were missing after those had left."""
        self.check(left.intersection(missing))
        if deadlines.has_passed(deadline):
            raise self.timed_out(missing)

    def timed_out(self, missing: Sequence[int]) -> PeerError:
        return PeerError(
            f"{self.name(self.rank)} timed out after {self.timeout:g} s of waiting for "
            f"{self.name(*missing)}"
        )

    def check(self, needed: Iterable[int] = ()) -> None:
        if self.failure is not None:
            kind = net.CutOffError if self.is_closed else BrokenError
            raise kind(f"The group is broken: {self.failure}.")
        if gone := self.left.intersection(needed):
            raise BrokenError(f"{self.name(*sorted(gone))} left the group")

    def fail(self, reason: str) -> None:
        """Break the group, for every rank. Only the first reason counts."""
        if self._set_failure(reason):
            self._tell_everyone([_FAILURE, reason])

    def fail_by(self, error: BaseException) -> None:
        is_explained = isinstance(error, PeerError)
        self.fail(str(error) if is_explained else f"{self.name(self.rank)} raised {error!r}")

    def close(self, patience: float) -> None:
        """Say goodbye, and wait for the answers: they show that all that was sent has arrived."""
        self._tell_everyone([_GOODBYE])
        self._set_failure("this rank has closed it")
        deadline = deadlines.after(patience)
        for reader in self._readers:
            reader.join(deadlines.left(deadline))
        for connection in self.connections.values():
            connection.cut()
        for reader in self._readers:
            reader.join(1)
        for connection in self.connections.values():
            connection.close()
        with self._changed:
            self._inbox.clear()
            self.handlers.clear()
            self.observers.clear()

    def _set_failure(self, reason: str) -> bool:
        with self._changed:
            if self.failure is not None:
                return False
            self.failure = reason
        self._announce()
        return True

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()
        for observer in list(self.observers):
            observer()

    def _tell_everyone(self, note: Note) -> None:
        for connection in self.connections.values():
            with contextlib.suppress(MemmapRpcError):
                connection.send(note)

    def _read(self, peer: int) -> None:
        try:
            while self._handle(peer, *self.connections[peer].receive()):
                pass
        except net.ENDED:
            self.fail(f"{self.name(peer)} died")
        except Exception as error:
            self.fail_by(error)

    def _handle(self, peer: int, note: Note, block: torch.Tensor | None) -> bool:
        if (channel := note[0]) == _GOODBYE:
            self.left = self.left | {peer}  # Replaced, so that a reader's set never changes.
            self._announce()
            self.connections[peer].send([_GOODBYE])
            return False
        if channel == _FAILURE:
            self._set_failure(note[1])
        elif channel in self.handlers:
            self.handlers[channel](peer, note, block)
        else:
            with self._changed:
                self._inbox[channel, peer].append((note, block))
                self._changed.notify_all()
        return True


_meshes: weakref.WeakSet[Mesh] = weakref.WeakSet()


def _leave_groups_to_parent() -> None:
    for mesh in list(_meshes):
        mesh.failure = "it belongs to the process that this one was forked from"


os.register_at_fork(after_in_child=_leave_groups_to_parent)
