"""Making connections, over Unix sockets.

The sockets have abstract addresses, which leave no file behind and have no permissions. So both
ends check the other's uid.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable

from memmap_rpc._codec import boot_id
from memmap_rpc._net.connection import Connection
from memmap_rpc._util import deadlines
from memmap_rpc._util.threads import start_thread

_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def listen(address: str) -> socket.socket:
    sock = _new_socket()
    _listeners.add(sock)
    try:
        sock.bind("\0" + address)
        sock.listen(socket.SOMAXCONN)
    except OSError:
        sock.close()
        raise
    return sock


def accept(listener: socket.socket) -> Connection | None:
    """The next connection of this user's that is waiting, if there is one."""
    while True:
        try:
            sock = listener.accept()[0]
        except BlockingIOError:
            return None
        with sock:
            if _uid_of(sock) == os.geteuid():
                return Connection(sock.detach())


def connect(address: str, deadline: float, label: bytes = b"") -> Connection:
    """Raises ConnectionError if nobody listens, and TimeoutError if the backlog stays full."""

    def is_connected() -> bool:
        with contextlib.suppress(BlockingIOError):  # The listener lives, but is not accepting.
            sock.connect("\0" + address)
            return True
        return False

    with _new_socket() as sock:
        if not deadlines.poll_until(is_connected, deadline):
            raise TimeoutError
        if (uid := _uid_of(sock)) != os.geteuid():
            raise PermissionError(f"The other end of a connection belongs to uid {uid}.")
        connection = Connection(sock.detach())
    connection.open(label)
    return connection


def listening(prefix: str) -> list[str]:
    """The addresses that start with `prefix`, from the kernel's list of sockets."""
    with open("/proc/self/net/unix", errors="replace") as sockets:
        # The flags 00010000 mark a listener, as opposed to a connection that it has accepted.
        return re.findall(rf" 00010000 .* @({prefix}\w+)$", sockets.read(), re.MULTILINE)


def host_id() -> str:
    """The same for exactly those processes that can connect to each other."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/net")
    return f"{boot_id()} {namespace} {os.geteuid()}"


class Listener:
    """Calls `serve` with each connection to an address, on a thread of the connection's own."""

    def __init__(self, address: str, serve: Callable[[Connection], None]) -> None:
        self._serve = serve
        self._socket = listen(address)
        self._closed = False
        self._thread = start_thread("listener", self._accept)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(RuntimeError):  # A finalizer may run this on that very thread.
            self._thread.join(1.0)  # The address stays bound for as long as it is inside poll().
        self._socket.close()

    def _accept(self) -> None:
        readable = select.poll()
        with contextlib.suppress(ValueError):  # Closed already.
            readable.register(self._socket, select.POLLIN)
        while not self._closed:
            readable.poll()
            try:
                if (connection := accept(self._socket)) is not None:
                    start_thread("server", self._serve, connection)
            except (OSError, RuntimeError):  # Closed, or out of descriptors or threads for now.
                time.sleep(0 if self._closed else 0.05)
            connection = None


def _new_socket() -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.setblocking(False)
    return sock


def _uid_of(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def _close_inherited_listeners() -> None:
    # Otherwise a process that died would seem alive for as long as a child of its own lived.
    for sock in list(_listeners):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited_listeners)
