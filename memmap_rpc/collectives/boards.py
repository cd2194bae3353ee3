"""Boards: the one step that every collective is made of.

In a step, each rank puts parcels in its outbox and gets the address of each rank's parcel for it.
Within a host, the outboxes lie in one region:

    | signal | broken | steps[n] | asleep[n] | header[n][2] |...| outbox[n][2] |

A rank fills outbox k % 2, stores k in `steps`, and waits until all have. Nobody fills that outbox
again before step k + 2, which it reaches only after all have begun step k + 1, and so are done with
what they read in step k. That is why two outboxes need no closing barrier.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

import torch

from memmap_rpc import _memory as memory
from memmap_rpc._memory import Futex, Region, fence, libc
from memmap_rpc.collectives.loans import Loans
from memmap_rpc.collectives.mesh import Mesh

# Large enough that a step's Python is a tenth of its work, and small enough to stay in the cache.
_OUTBOX_BYTES = 1 << 20
_WIRE_OUTBOX_BYTES = 4 << 20
_BROKEN_AT, _STEPS_AT = 8, 64


class Board:
    """The members are ranks of the mesh. Here they go by their positions among the members."""

    loans: Loans | None = None
    capacity: int
    outbox: int  # The address of this rank's parcels for the coming step.
    headers: tuple[bytes, ...]  # Everyone's, from the last step that had any.

    def __init__(self, mesh: Mesh, members: Sequence[int], channel: str) -> None:
        self.mesh, self.members, self._channel = mesh, tuple(members), channel
        self.rank, self.size = self.members.index(mesh.rank), len(members)
        self.labels = tuple(mesh.labels[member] for member in members)

    def step(self, stride: int, sizes: Sequence[int], header: bytes = b"") -> list[int]:
        """The parcel for rank j is `sizes[j]` bytes at `outbox + j * stride`.

        The addresses that are returned hold until the next step begins.
        """
        raise NotImplementedError


class MemoryBoard(Board):
    """For ranks of one host."""

    def __init__(self, mesh: Mesh, members: Sequence[int], channel: str) -> None:
        super().__init__(mesh, members, channel)
        size = self.size
        self.capacity = max(_OUTBOX_BYTES, size * libc.PAGE)
        header_bytes = libc.round_up(512 + 96 * size, 64)
        headers_at = libc.round_up(_STEPS_AT + 9 * size, 64)
        outboxes_at = libc.round_up(headers_at + 2 * size * header_bytes)
        self._region = self._common_region(outboxes_at + 2 * size * self.capacity)
        view, base = self._region.view(), self._region.address + outboxes_at
        self._signal = Futex(self._region, 0)
        self._broken = view[_BROKEN_AT:][:1]
        self._steps = view[_STEPS_AT:][: 8 * size].cast("q")
        self._asleep = view[_STEPS_AT + 8 * size :][:size]
        slots = [range(parity, 2 * size, 2) for parity in (0, 1)]
        self._outboxes = [[base + slot * self.capacity for slot in row] for row in slots]
        # A header is its length in four bytes, and then itself.
        views = [[view[headers_at + slot * header_bytes :] for slot in row] for row in slots]
        self._headers = [[(v[:4].cast("I"), v[4:header_bytes]) for v in row] for row in views]
        self._count = 0
        self.loans = Loans(mesh, members, channel)
        self._spinner = memory.Spinner()
        self.outbox = self._outboxes[1][self.rank]
        mesh.observers.append(self._on_news)

    def step(self, stride: int, sizes: Sequence[int], header: bytes = b"") -> list[int]:
        self._count = count = self._count + 1
        rank, headers = self.rank, self._headers[count & 1]
        if header:
            length, text = headers[rank]
            length[0] = len(header)
            text[: len(header)] = header
        fence()
        self._steps[rank] = count
        fence()
        if self._have_all_arrived():
            if any(self._asleep):  # The last to arrive wakes the others.
                self._signal.wake_all()
        elif not self._spinner.spin(self._have_all_arrived):
            self._sleep()
        fence()
        if header:
            self.headers = tuple([text[: length[0]].tobytes() for length, text in headers])
        self.outbox, offset = self._outboxes[~count & 1][rank], rank * stride
        return [outbox + offset for outbox in self._outboxes[count & 1]]

    def _have_all_arrived(self) -> bool:
        # A rank that has given up may be changing what it lent, so then no step may end well.
        return min(self._steps) >= self._count and not self._broken[0]

    def _sleep(self) -> None:
        deadline = time.monotonic() + self.mesh.timeout
        self._asleep[self.rank] = 1
        try:
            while True:
                # Taken before the look at `steps`: a rank that arrived and then left is no loss.
                seen, left = self._signal.read(), self.mesh.left
                fence()
                if self._have_all_arrived():
                    return
                steps = zip(self.members, self._steps, strict=True)
                missing = [member for member, step in steps if step < self._count]
                if missing or self._broken[0]:
                    self._signal.wait(seen, self.mesh.patience(missing, left, deadline))
        finally:
            self._asleep[self.rank] = 0

    def _on_news(self) -> None:
        if self.mesh.failure is not None and self.mesh.is_working:
            self._broken[0] = 1
        fence()
        self._signal.wake_all()

    def _common_region(self, nbytes: int) -> Region:
        if self.rank:
            [(_, block)] = self.mesh.take(self._channel, self.members[:1])
            assert block is not None
            return memory.region_of(block)
        region = memory.pool.zeros(nbytes)
        for member in self.members[1:]:
            self.mesh.wires[member].send([self._channel], memory.bytes_of(region))
        return region


class WireBoard(Board):
    """For ranks of several hosts. Each parcel is copied into a frame."""

    def __init__(self, mesh: Mesh, members: Sequence[int], channel: str) -> None:
        super().__init__(mesh, members, channel)
        self.capacity = max(_WIRE_OUTBOX_BYTES, self.size * libc.PAGE)
        self._outboxes = [memory.prototypes[torch.uint8].new_empty(self.capacity) for _ in "ab"]
        self._others = [member for member in members if member != mesh.rank]
        self.outbox = self._outboxes[0].data_ptr()

    def step(self, stride: int, sizes: Sequence[int], header: bytes = b"") -> list[int]:
        for position, member in enumerate(self.members):
            if position != self.rank:
                wire, block = self.mesh.wires[member], None
                if (nbytes := sizes[position]) > 0:
                    block = wire.new_block(nbytes)
                    libc.copy(block.data_ptr(), self.outbox + position * stride, nbytes)
                wire.send([self._channel, header.decode()], block)
        frames = self.mesh.take(self._channel, self._others)
        self._held = frames  # The addresses point into these.
        if header:
            headers = [note[1].encode() for note, _ in frames]
            self.headers = (*headers[: self.rank], header, *headers[self.rank :])
        addresses = [self.outbox if block is None else block.data_ptr() for _, block in frames]
        addresses.insert(self.rank, self.outbox + self.rank * stride)
        self._outboxes.reverse()
        self.outbox = self._outboxes[0].data_ptr()
        return addresses
