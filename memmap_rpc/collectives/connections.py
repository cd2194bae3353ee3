"""Ordered frames between two ranks, over the runtime's rings or, between hosts, over gloo.

A frame is a note, which is a list that JSON can hold, and perhaps a block of bytes.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import queue
import struct
from typing import Any, Protocol

import torch

from memmap_rpc import _memory as memory
from memmap_rpc import _net as net
from memmap_rpc._codec import Policy, encode, pack
from memmap_rpc._memory import libc
from memmap_rpc._util import deadlines
from memmap_rpc._util.threads import start_thread
from memmap_rpc.errors import BrokenError, PeerError

Note = list[Any]
Frame = tuple[Note, torch.Tensor | None]

SMALL_BLOCK = 32 << 10  # Up to this size, a block travels inside its frame.
_FOREVER = datetime.timedelta(days=3650)
_ENVELOPE = 1024
_LENGTHS = struct.Struct("<qq")  # Of the note, and of the block or -1.


class Connection(Protocol):
    def new_block(self, nbytes: int) -> torch.Tensor:
        """Bytes to fill and send."""

    def send(self, note: Note, block: torch.Tensor | None = None) -> None:
        """Blocks only for a peer that is far behind. If it is gone, `receive` says so."""

    def receive(self) -> Frame:
        """For one thread. Raises PeerError at the end."""

    def cut(self) -> None:
        """Make `receive` raise."""

    def close(self) -> None:
        """Call this once `receive` is over."""


def _private_block(nbytes: int) -> torch.Tensor:
    return memory.prototypes[torch.uint8].new_empty(nbytes)


class NearConnection:
    def __init__(self, connection: net.Connection, timeout: float) -> None:
        self._connection, self._timeout = connection, timeout

    def new_block(self, nbytes: int) -> torch.Tensor:
        if nbytes <= SMALL_BLOCK:
            return _private_block(nbytes)
        return memory.bytes_of(memory.pool.empty(nbytes))

    def send(self, note: Note, block: torch.Tensor | None = None) -> None:
        message = pack(encode((note, block)), Policy())
        try:
            self._connection.send(message, deadlines.after(self._timeout))
        except net.ENDED:
            pass
        except TimeoutError:
            self.cut()  # So that the word of this failure does not wait as long again.
            raise PeerError(f"a rank has read nothing for {self._timeout:g} s") from None

    def receive(self) -> Frame:
        frame: Frame = self._connection.receive(deadlines.NEVER).load()
        return frame

    def cut(self) -> None:
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()


class GlooConnection:
    """Gloo aborts on a message of the wrong size, so each frame starts with a fixed envelope."""

    def __init__(self, gloo: Any, peer: int) -> None:
        self._gloo, self._peer = gloo, peer
        self._outgoing: queue.SimpleQueue[list[torch.Tensor] | None] = queue.SimpleQueue()
        self._writer = start_thread("gloo writer", self._write)

    def new_block(self, nbytes: int) -> torch.Tensor:
        return _private_block(nbytes)

    def send(self, note: Note, block: torch.Tensor | None = None) -> None:
        text = json.dumps(note).encode()
        head = _LENGTHS.pack(len(text), -1 if block is None else len(block)) + text
        whole = torch.frombuffer(bytearray(head.ljust(_ENVELOPE)), dtype=torch.uint8)
        parts = [whole[:_ENVELOPE], whole[_ENVELOPE:], *([] if block is None else [block])]
        self._outgoing.put([part for part in parts if len(part)])

    def receive(self) -> Frame:
        head = self._read_bytes(_ENVELOPE)
        length, nbytes = _LENGTHS.unpack_from(head)
        text = head[_LENGTHS.size :]
        text += self._read_bytes(max(0, length - len(text)))
        return json.loads(text), None if nbytes < 0 else self._read(nbytes)

    def cut(self) -> None:
        # The one way to wake gloo's waiters: a wait that times out closes all of its connections.
        with contextlib.suppress(RuntimeError):
            never_sent = self._gloo.recv([_private_block(1)], self._peer, 1)
            never_sent.wait(datetime.timedelta(milliseconds=1))

    def close(self) -> None:
        self._outgoing.put(None)
        self._writer.join(1)
        self._gloo = None

    def _read_bytes(self, nbytes: int) -> bytes:
        block = self._read(nbytes)
        return bytes(libc.view(block.data_ptr(), nbytes)) if nbytes else b""

    def _read(self, nbytes: int) -> torch.Tensor:
        block = _private_block(nbytes)
        try:
            if nbytes:
                self._gloo.recv([block], self._peer, 0).wait(_FOREVER)
        except RuntimeError as error:
            raise BrokenError(str(error)) from None
        return block

    def _write(self) -> None:
        gloo = self._gloo
        with contextlib.suppress(RuntimeError):
            while parts := self._outgoing.get():
                for sending in [gloo.send([part], self._peer, 0) for part in parts]:
                    sending.wait(_FOREVER)
                del parts, sending
