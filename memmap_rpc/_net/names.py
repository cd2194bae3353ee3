"""Names under which unrelated processes of one user find a value, with no server.

Every holder listens on an abstract socket whose address starts with the name, and hands the value
to whoever connects. The kernel's list of sockets is the directory, so a name lasts exactly as long
as its last holder.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import secrets
import time
import weakref
from typing import Any

from memmap_rpc._codec import Policy, encode, pack
from memmap_rpc._net.connection import Connection
from memmap_rpc._net.sockets import Listener, connect, listening
from memmap_rpc._util import deadlines
from memmap_rpc.errors import PeerError

_ANSWER_SECONDS = 1.0  # A holder that takes longer is stopped or starved: another is asked.


class Announcement:
    """Offers `value` under a name until `close`. A forked child goes on offering it."""

    def __init__(self, kind: str, name: str, value: Any, *, is_new: bool) -> None:
        """If `is_new`, raises FileExistsError when the name is in use."""
        self._prefix, self._value = _prefix(kind, name), value
        taken = FileExistsError(f"A {kind} named {name!r} exists already.")
        if is_new and listening(self._prefix):
            raise taken
        try:
            # Of two processes that make the same name at once, only one can bind this address.
            self._listen("first" if is_new else secrets.token_hex(8))
        except OSError as error:
            raise (taken if error.errno == errno.EADDRINUSE else error) from None
        _announcements.add(self)

    def close(self) -> None:
        _announcements.discard(self)
        self._listener.close()

    def _listen(self, suffix: str) -> None:
        self._listener = Listener(self._prefix + suffix, self._hand_over)

    def _hand_over(self, connection: Connection) -> None:
        with contextlib.closing(connection), contextlib.suppress(PeerError, TimeoutError):
            connection.send(pack(encode(self._value), Policy()), deadlines.after(_ANSWER_SECONDS))


def find(kind: str, name: str, timeout: float | None) -> Any:
    """The value that some holder offers under this name, waiting for one to appear."""
    prefix, start = _prefix(kind, name), time.monotonic()
    while True:
        for address in listening(prefix):
            deadline = deadlines.after(_ANSWER_SECONDS)
            with (
                contextlib.suppress(ConnectionError, PermissionError, TimeoutError, PeerError),
                contextlib.closing(connect(address, deadline)) as connection,
            ):
                return connection.receive(deadline).load()
        if timeout is not None and time.monotonic() - start >= timeout:
            raise TimeoutError(
                f"No process of this user holds a {kind} named {name!r}, after {timeout:g} s."
            )
        time.sleep(0.05)


def checked_name(name: str | None) -> str | None:
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"name must be a string that is not empty, not {name!r}.")
    return name


def _prefix(kind: str, name: str) -> str:
    checked_name(name)
    digest = hashlib.sha256(repr((os.geteuid(), kind, name)).encode()).hexdigest()[:32]
    return f"memmap_rpc/name/{digest}/"


_announcements: weakref.WeakSet[Announcement] = weakref.WeakSet()


def _announce_in_child() -> None:
    for announcement in list(_announcements):
        announcement._listen(secrets.token_hex(8))


os.register_at_fork(after_in_child=_announce_in_child)
