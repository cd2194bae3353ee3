"""A worker's runtime: its address, its threads, its peers and the values that it owns."""

from __future__ import annotations

import itertools
import os
import secrets
import threading
import weakref
from typing import Any

from memmap_rpc import _net as net
from memmap_rpc._codec import Delivery
from memmap_rpc._runtime import kinds
from memmap_rpc._runtime.failures import Failure
from memmap_rpc._runtime.host import Host
from memmap_rpc._runtime.inbox import Inbox
from memmap_rpc._runtime.owned import Owned, Table
from memmap_rpc._runtime.peer import Peer
from memmap_rpc._runtime.pool import Lane, LeaderFollowers
from memmap_rpc._runtime.refs import Ref
from memmap_rpc._runtime.server import Server
from memmap_rpc._util import deadlines, timer
from memmap_rpc.errors import PeerError

_RETRY_SECONDS = 0.05


class Runtime:
    """Serves calls from `start` until `close`. A process can have several. Safe from any thread.

    Its address is `prefix` and a random incarnation. Each caller's asynchronous calls share
    `threads` threads, and so do the callbacks of this worker's futures.
    """

    def __init__(self, name: str, prefix: str, host: Host | None = None, threads: int = 16) -> None:
        self.name, self.address = name, f"{prefix}{secrets.token_hex(8)}"
        self.label = f"{self.address} {name}".encode()
        self.host = host or Host()
        self.is_closed = False
        # For calls, refs and tokens. The start is random, so that no two workers' ids collide.
        self.ids = itertools.count(secrets.randbits(62))
        self.pool, self.callbacks, self.table = LeaderFollowers(), Lane(threads), Table()
        self._threads = threads
        self._peers: dict[str, Peer] = {}
        self.itself = self.peer(self.address, name)
        self._server = Server(self)
        self._accepting = threading.Lock()

    def start(self) -> None:
        self._listener = net.listen(self.address)
        try:
            self.pool.watch(self._listener.fileno(), self._accept)
            self.pool.start()
        except BaseException:
            self._listener.close()
            raise
        _running.add(self)

    def peer(self, address: str, name: str) -> Peer:
        return self._peers.get(address) or self._peers.setdefault(
            address, Peer(self, address, name)
        )

    def own(self, value: Any) -> Ref:
        """A ref to a value of this worker's."""
        owned = Owned(next(self.ids), value)
        return self.host.ref_class(self.itself, owned.id, None, owned)

    def expect(self) -> int:
        """The id of a new ref, for a peer to `store` a message into. Then `take` or `forget` it."""
        return self.table.get(next(self.ids)).id

    def take(self, ref_id: int, sender: Peer) -> Delivery:
        """The message that `sender` has stored under this id, and named by another transport."""
        if (owned := self.table.find(ref_id)) is None or not owned.is_ready:
            self.catch_up(sender)
            owned = self.table.find(ref_id)
        if owned is None or not owned.is_ready:
            raise PeerError(f"The tensors of a call never arrived: {sender.name} is gone.")
        self.forget(ref_id)
        delivery: Delivery = owned.value
        return delivery

    def forget(self, ref_id: int) -> None:
        self.table.drop([(ref_id, ref_id)], if_known=True)

    def catch_up(self, sender: Peer) -> None:
        """Admit all that `sender` has sent so far, even over a connection not yet accepted."""
        self._accept()
        for inbox in list(self._server.inboxes):
            if inbox.label is None:
                inbox.open()
            if (inbox.label or b"").startswith(f"{sender.address} ".encode()):
                inbox.catch_up()

    def reap(self, dead: Peer) -> None:
        """Release all that a dead worker held."""
        self.catch_up(dead)
        gifts = self.table.reap(dead)[1]
        for holder, tokens in gifts.items():
            audit = dead.address, dead.name, tokens
            self.pool.submit(holder.tell, (kinds.AUDIT, audit, deadlines.NEVER))

    def is_waiting(self) -> bool:
        """Whether a call of this worker's is unanswered, or its callbacks are still running."""
        return any(p.is_waiting() for p in list(self._peers.values())) or self.callbacks.is_busy

    def close(self, deadline: float) -> None:
        """Fail the calls in flight, and wait until `deadline` for running functions."""
        if self.is_closed:
            return
        self.is_closed = True
        _running.discard(self)
        # The listener goes last: once it has, the others take it that nothing more can be sent.
        with self._accepting:
            for peer in list(self._peers.values()):
                peer.disconnect()
            for inbox in list(self._server.inboxes):
                inbox.close()
            self._listener.close()
        self.table.clear(Failure(f"{self.name} has shut down.", net.CutOffError))
        self.pool.close()
        own = self.pool.owns_this_thread()
        deadlines.poll_until(lambda: self.pool.unfinished <= own, deadline)

    def _accept(self) -> None:
        with self._accepting:
            try:
                while not self.is_closed and (connection := net.accept(self._listener)):
                    self._server.inboxes.add(
                        Inbox(connection, self.pool, self._server, self._threads)
                    )
            except OSError:  # Out of descriptors for now.
                timer.call_later(_RETRY_SECONDS, self._accept)


_running: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _leave_to_parent() -> None:
    for runtime in list(_running):
        runtime.is_closed = True


os.register_at_fork(after_in_child=_leave_to_parent)
