"""A worker's runtime: its address, its threads, its peers and the values that it owns."""

from __future__ import annotations

import hashlib
import itertools
import os
import secrets
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from memmap_rpc import _net as net
from memmap_rpc._codec import Delivery
from memmap_rpc._memory import call_listers
from memmap_rpc._runtime import kinds
from memmap_rpc._runtime.executor import Executor, Lane
from memmap_rpc._runtime.failures import Failure
from memmap_rpc._runtime.frontend import Frontend
from memmap_rpc._runtime.inbox import Inbox
from memmap_rpc._runtime.owned import Owned, Table
from memmap_rpc._runtime.peer import Peer
from memmap_rpc._runtime.refs import Ref, new_ref
from memmap_rpc._runtime.server import Server
from memmap_rpc._util import deadlines, timer
from memmap_rpc.errors import PeerError

if TYPE_CHECKING:
    from memmap_rpc._net.gateway import Gateway

MIN_THREADS = 16
_RETRY_SECONDS = 0.05
_GIVEN_UP = PeerError("That worker lost its connection to this one, and counts it as dead.")


class Runtime:
    """Serves calls from `start` until `close`. A process can have several. Safe from any thread.

    Its address is `prefix` and a random incarnation. With a gateway, the address goes on with its
    host and its endpoint, so it is all that any worker needs to connect. Each caller's asynchronous
    calls share `threads` threads, and so do the callbacks of this worker's futures. If that is 1,
    all callers' functions run one at a time.
    """

    def __init__(
        self,
        name: str,
        prefix: str,
        frontend: Frontend,
        threads: int = MIN_THREADS,
        gateway: Gateway | None = None,
    ) -> None:
        self.name, self.address, self._gateway = name, f"{prefix}{secrets.token_hex(8)}", gateway
        network, _, user = net.host_id().rpartition(" ")
        self._place = f"{hashlib.sha256(network.encode()).hexdigest()[:16]}-{user}"
        if gateway is not None:
            self.address += f"|{self._place}|{gateway.endpoint}"
        self.label = f"{self.address} {name}".encode()
        self.frontend = frontend
        self.is_closed, self.has_gateway = False, gateway is not None
        # For calls, refs and tokens. The start is random, so that no two workers' ids collide.
        self.ids: Iterator[int] = itertools.count(secrets.randbits(62))
        self._threads, self._only_lane = (
            max(threads, MIN_THREADS),
            Lane(1) if threads == 1 else None,
        )
        self.executor, self.callbacks, self.table = Executor(), Lane(self._threads), Table()
        self._peers: dict[str, Peer] = {}
        self.itself = self.peer(self.address, name)
        self._server = Server(self)
        self._accepting = threading.Lock()

    def start(self) -> None:
        self._listener = net.listen(self.address.partition("|")[0])
        try:
            self.executor.watch(self._listener.fileno(), self._accept)
            self.executor.start()
            if self._gateway is not None:
                self._gateway.start(self.executor, self.address, self._open_inbox)
        except BaseException:
            self._listener.close()
            raise
        _running.add(self)

    def peer(self, address: str, name: str) -> Peer:
        return self._peers.get(address) or self._peers.setdefault(
            address, Peer(self, address, name)
        )

    def labelled(self, label: str) -> Peer:
        return self.peer(*label.split(" ", 1))

    def is_far(self, address: str) -> bool:
        return "|" in address and address.split("|")[1] != self._place

    def connect(self, address: str, deadline: float) -> net.Channel:
        if self._gateway is not None and self.is_far(address):
            return self._gateway.connect(address.split("|")[2], address, self.label)
        return net.connect(address.partition("|")[0], deadline, self.label)

    def own(self, value: Any) -> Ref:
        """A ref to a value of this worker's."""
        owned = Owned(next(self.ids), value)
        return new_ref(self.itself, owned.id, None, owned)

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
        """Admit all that `sender` has sent so far, even over a connection not yet accepted.

        One that is far and counts as dead may only be cut off from here. It is not heard again.
        """
        self._accept()
        for inbox in list(self._server.inboxes):
            if inbox.label is None:
                inbox.open()
            if (inbox.label or b"").startswith(f"{sender.address} ".encode()):
                inbox.catch_up()
                if sender.is_dead and inbox.is_far:
                    inbox.close(_GIVEN_UP)

    def reap(self, dead: Peer) -> None:
        """Release all that a dead worker held."""
        dead.drain()
        dead.disconnect()
        self.catch_up(dead)
        for holder, tokens in self.table.reap(dead)[1].items():
            audit = dead.address, dead.name, tokens
            self.executor.submit(holder.tell, (kinds.AUDIT, audit, deadlines.NEVER))

    def is_waiting(self) -> bool:
        """Whether a call of this worker's is unanswered, or its callbacks are still running."""
        return any(p.is_waiting() for p in list(self._peers.values())) or self.callbacks.is_busy

    def calls_made(self) -> int:
        """How many calls the program has made, which leaves out the library's own."""
        return sum(peer.calls_made for peer in list(self._peers.values()))

    def activity(self) -> Iterator[tuple[str, str, str, float]]:
        yield from self._server.activity()
        for peer in list(self._peers.values()):
            for function, made_at in peer.calls_in_flight():
                yield "waiting", function, peer.name, made_at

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
        if self._gateway is not None:
            self._gateway.close()
        self.table.clear(Failure(f"{self.name} has shut down.", net.CutOffError))
        self.executor.close()
        self.await_tasks(deadline)

    def await_tasks(self, deadline: float) -> None:
        own = self.executor.owns_this_thread()
        deadlines.poll_until(lambda: self.executor.unfinished <= own, deadline)

    def _accept(self) -> None:
        with self._accepting:
            try:
                while not self.is_closed and (connection := net.accept(self._listener)):
                    self._open_inbox(connection)
            except OSError:  # Out of descriptors for now.
                timer.call_later(_RETRY_SECONDS, self._accept)

    def _open_inbox(self, connection: net.Channel) -> None:
        if connection.label and self.labelled(connection.label.decode()).is_dead:
            connection.refuse(_GIVEN_UP)
        else:
            lane = self._only_lane or Lane(self._threads)
            self._server.inboxes.add(Inbox(connection, self.executor, self._server, lane))


_running: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _leave_to_parent() -> None:
    for runtime in list(_running):
        runtime.is_closed = True


os.register_at_fork(after_in_child=_leave_to_parent)
call_listers.append(lambda: [c for r in list(_running) if not r.is_closed for c in r.activity()])
