"""A worker's door to other hosts: a ZeroMQ ROUTER that takes calls, and a DEALER for each callee.

Both ends of a connection show that they have the group's key before either reads a message:

    caller  HELLO      the version, a nonce, the address that it wants, and its own label
    callee  CHALLENGE  a nonce, and a signature of all so far
    caller  PROOF      another signature of the same
    callee  WELCOME

The callee then knows the caller by its route, which the caller chooses so that nobody can guess it.
ZeroMQ's own CURVE would do that too, but it also encrypts, and so copies every tensor.
A connection is never made again by itself, since a call might then be lost unnoticed.
"""

from __future__ import annotations

import functools
import hmac
import os
import secrets
import sys
import weakref
from collections.abc import Callable
from typing import Any

import psutil
import zmq

from memmap_rpc._net.channel import KEY_CURE, NO_SOCKET, VERSION, CutOffError, other_version
from memmap_rpc._net.far import CHALLENGE, HELLO, PROOF, REFUSAL, WELCOME, FarConnection, Socket
from memmap_rpc._util import timer
from memmap_rpc.errors import PeerError

NO_KEY = f"The two workers do not have the same key. {KEY_CURE}"
_ENDINGS = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
_NONCE_BYTES = 16
_NEVER_MILLISECONDS = 2**30
_LINGER_SECONDS = 1.0
_SWEEP_SECONDS = 2.0  # A ROUTER says that a connection has ended only when it is sent to.


class Gateway:
    """A worker that is silent for `patience` seconds counts as gone. Safe from any thread."""

    def __init__(self, ip: str, key: bytes, patience: float) -> None:
        self._key, self._patience = key, patience
        self._context: zmq.Context[Any] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 1 << 15)
        self._router = self._new_socket(zmq.ROUTER, ip)
        self._router.set(zmq.ROUTER_MANDATORY, 1)
        self._router.set(zmq.BACKLOG, 4096)
        try:
            self._router.bind(_endpoint(ip, "*"))
        except zmq.ZMQError as error:
            self._context.destroy(0)
            raise OSError(error.errno, f"Cannot listen at {ip}: {error.strerror}") from None
        self.endpoint: str = self._router.get_string(zmq.LAST_ENDPOINT)
        self._endpoints = {self.endpoint}  # Also those that it has connected to.
        self._sockets: set[Socket] = set()
        self._callers: dict[bytes, FarConnection] = {}
        self._proofs: dict[bytes, tuple[bytes, bytes]] = {}  # Each one's due, and its label.
        self._sweeper = timer.PeriodicCallback(_SWEEP_SECONDS, self._sweep)
        _gateways.add(self)

    def start(
        self, executor: Any, address: str, on_caller: Callable[[FarConnection], object]
    ) -> None:
        self._executor, self._address, self._on_caller = executor, address.encode(), on_caller
        self._door = Socket(self._router, executor, self._on_caller_says, is_router=True)
        self._sockets.add(self._door)
        self._door.start()

    def connect(self, endpoint: str, address: str, label: bytes) -> FarConnection:
        """This does not wait. If the callee cannot be reached, the connection hangs up."""
        hello = b"%b%c%b%b %b" % (HELLO, VERSION, _nonce(), address.encode(), label)

        is_proven = False

        def on_callee_says(_: bytes, text: bytes) -> None:
            nonlocal is_proven
            said = hello + text[: 1 + _NONCE_BYTES]
            if text.startswith(REFUSAL):
                connection.hang_up(text[1:].decode(errors="replace"))
            elif is_proven and text == WELCOME:
                connection.open()
            elif hmac.compare_digest(text[1 + _NONCE_BYTES :], self._sign(CHALLENGE, said)):
                is_proven = True
                connection.say(PROOF + self._sign(PROOF, said))
            else:
                connection.hang_up(NO_KEY)

        def on_end(_: bytes, event: bytes) -> None:
            dealer.read()
            dealer.handle_others()
            # Every other failure is first reported as the closing of a socket.
            is_retry = int.from_bytes(event[:2], sys.byteorder) == zmq.EVENT_CONNECT_RETRIED
            connection.hang_up(NO_SOCKET if is_retry and not connection.has_hung_up else None)

        def close() -> None:
            for each in (dealer, monitor):  # In this order, so that every event has a reader.
                each.close()
                self._sockets.discard(each)

        socket = None
        try:
            self._endpoints.add(endpoint)
            socket = self._new_socket(zmq.DEALER, endpoint.rpartition(":")[0].removeprefix("tcp:"))
            socket.set(zmq.ROUTING_ID, b"-" + _nonce())
            events = socket.get_monitor_socket(_ENDINGS)
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            if socket is not None:
                socket.close()
            if self._door.is_closed:
                raise CutOffError("This process has shut down.") from None
            raise OSError(error.errno, error.strerror) from None
        dealer = Socket(socket, self._executor, on_callee_says)
        monitor = Socket(events, self._executor, on_end)
        connection = FarConnection(dealer, b"", close)
        self._sockets |= {dealer, monitor}
        connection.say(hello)
        dealer.start()
        monitor.start()
        return connection

    def close(self) -> None:
        """Replies that are still on their way get a moment to leave."""
        _gateways.discard(self)
        for socket in list(self._sockets):
            socket.close(_LINGER_SECONDS if socket is self._door else 0)
        self._context.destroy()

    def _new_socket(self, kind: int, ip: str) -> zmq.Socket[Any]:
        socket: zmq.Socket[Any] = self._context.socket(kind)
        patience = round(1000 * self._patience)
        for option, value in (
            (zmq.IPV6, ":" in ip),
            (zmq.LINGER, 0),
            (zmq.RCVHWM, 0),  # With a full queue, it would stop reading heartbeats too.
            (zmq.HEARTBEAT_IVL, patience // 4),
            (zmq.HEARTBEAT_TIMEOUT, patience - patience // 4),
            (zmq.TCP_MAXRT, patience),  # No heartbeat leaves while data is stuck before it.
            (zmq.CONNECT_TIMEOUT, patience),
            (zmq.HANDSHAKE_IVL, patience),
            (zmq.RECONNECT_IVL, _NEVER_MILLISECONDS),  # -1 would drop the replies that are unread.
        ):
            socket.set(option, int(value))
        return socket

    def _sign(self, role: bytes, text: bytes) -> bytes:
        return hmac.digest(self._key, role + text, "sha256")

    def _on_caller_says(self, route: bytes, text: bytes) -> None:
        if (caller := self._callers.get(route)) is None:
            if text.startswith(HELLO) and len(route) == 1 + _NONCE_BYTES:
                self._greet(route, text)
            return
        proof, label = self._proofs.pop(route, (b"", b""))
        if caller.is_open:
            caller.hang_up()
        elif proof and hmac.compare_digest(text, proof):
            caller.open(label)
            self._on_caller(caller)
            caller.say(WELCOME)
        else:
            caller.refuse(PeerError(NO_KEY))

    def _greet(self, route: bytes, hello: bytes) -> None:
        caller = FarConnection(self._door, route, functools.partial(self._forget, route))
        wanted, _, label = hello[2 + _NONCE_BYTES :].partition(b" ")
        if hello[1:2] != bytes([VERSION]):
            caller.refuse(PeerError(other_version(int.from_bytes(hello[1:2], "little"))))
        elif wanted != self._address:
            caller.refuse(PeerError())  # That worker is gone, and this one has got its port.
        else:
            said = hello + (challenge := CHALLENGE + _nonce())
            self._callers[route] = caller
            self._proofs[route] = PROOF + self._sign(PROOF, said), label
            caller.say(challenge + self._sign(CHALLENGE, said))
            self._sweeper.arm()

    def _forget(self, route: bytes) -> None:
        self._callers.pop(route, None)
        self._proofs.pop(route, None)

    def _sweep(self) -> bool:
        for caller in list(self._callers.values()):
            caller.say(b"")
            if caller.has_hung_up and not caller.is_open:
                caller.close()
        return bool(self._callers) and not self._door.is_closed


def _nonce() -> bytes:
    return secrets.token_bytes(_NONCE_BYTES)


_gateways: weakref.WeakSet[Gateway] = weakref.WeakSet()


def _leave_to_parent() -> None:
    for gateway in list(_gateways):
        for socket in gateway._sockets:
            socket.leave_to_parent()
    # ZeroMQ does not tell its descriptors. A child that kept them would make its parent seem alive.
    if endpoints := {endpoint for gateway in _gateways for endpoint in gateway._endpoints}:
        with open(os.devnull) as nothing:
            for each in psutil.Process().net_connections("tcp"):
                if any(end and _endpoint(*end) in endpoints for end in (each.laddr, each.raddr)):
                    os.dup2(nothing.fileno(), each.fd, inheritable=False)
    _gateways.clear()


def _endpoint(ip: str, port: object) -> str:
    return f"tcp://[{ip}]:{port}" if ":" in ip else f"tcp://{ip}:{port}"


os.register_at_fork(after_in_child=_leave_to_parent)
