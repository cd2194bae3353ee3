"""Arenas: sealed memfds cut into equal slots, with leases that the kernel counts.

    0        32              32 + 8n          page boundary
    | header | generation[n] | resident[n] ...| slot 0 | slot 1 | ... | slot n-1 |

The header is the magic, a random id, the slot size and n. `resident[i]` says how many bytes of
slot i have pages; the rest of the file is a hole.

Each slot has a range of lock positions, far beyond the end of the file. A lease is an
open-file-description read lock on any byte of that range. A reader locks and then checks the
generation. Whoever recycles a slot wins the write lock on the whole range and then bumps the
generation. So a reader either holds the contents that it was promised or is told that they are
gone, and a killed reader's leases end with its descriptors. The owner takes no leases: it holds
byte 0 of the file, and nobody else recycles a slot while that lock is there.
"""

from __future__ import annotations

import functools
import os
import secrets
import struct
import threading
import weakref
from collections.abc import Callable, Iterable

from memmap_rpc._memory import libc
from memmap_rpc._memory.segment import Region, Segment, reopen
from memmap_rpc._util import timer
from memmap_rpc.errors import PeerError

# The kernel keeps a file's locks in one list, so this bounds the time that a lease takes.
MAX_SLOTS = 512

_MAGIC = b"mmrpc\0a1"
_HEADER = struct.Struct("<8sQQQ")
_OWNER = 0
LEASE_SPAN = 1 << 40

# Guards every arena, the pool and the cache of segments. Its holder waits for nothing else.
lock = threading.Lock()


class Arena(Segment):
    """One memfd of slots. Call every method but `secure` with `lock` held."""

    def __init__(self, fd: int, arena_id: int, slot_size: int, slots: int) -> None:
        super().__init__(fd, _file_size(slot_size, slots))
        self.id = arena_id
        self.slot_size = slot_size
        self.slots = slots
        self.first_slot = _file_size(0, slots)
        counters = libc.view(self.address + _HEADER.size, 16 * slots).cast("Q")
        self.generation, self.resident = counters[:slots], counters[slots:]
        # How many regions of this process are in each slot. Slots with none are left out.
        self.holds: dict[int, int] = {}
        # Set if and only if this process owns the arena: told when its last region of a slot goes.
        self.on_release: Callable[[Arena, int], None] | None = None

    @classmethod
    def create(cls, slot_size: int, slots: int) -> Arena:
        arena_id = secrets.randbits(63) + 1
        fd = libc.sealed_memfd("memmap_rpc", _file_size(slot_size, slots))
        try:
            os.write(fd, _HEADER.pack(_MAGIC, arena_id, slot_size, slots))
            arena = cls(fd, arena_id, slot_size, slots)
        finally:
            os.close(fd)
        libc.try_read_lock(arena.fd, _OWNER)
        return arena

    @classmethod
    def open(cls, fd: int, arena_id: int, slot: int, offset: int, nbytes: int) -> Arena:
        """Map another process's arena, but only if it has the range that is asked for."""
        try:
            sealed = libc.is_sealed(fd)
            magic, found_id, slot_size, slots = _HEADER.unpack(os.pread(fd, _HEADER.size, 0))
        except (OSError, struct.error):
            sealed = False
        if not (
            sealed
            and (magic, found_id) == (_MAGIC, arena_id)
            and slots <= MAX_SLOTS
            and os.fstat(fd).st_size == _file_size(slot_size, slots)
        ):
            raise PeerError("A handle came with a descriptor that is not the arena that it names.")
        _check_range(_file_size(0, slots), slot_size, slots, slot, offset, nbytes)
        return cls(fd, arena_id, slot_size, slots)

    def offset_of(self, slot: int) -> int:
        return self.first_slot + slot * self.slot_size

    def lease(self, slot: int, generation: int, offset: int, nbytes: int) -> Region:
        """Hold a range of `slot`, provided that the slot has not been recycled."""
        _check_range(self.first_slot, self.slot_size, self.slots, slot, offset, nbytes)
        count = self.holds.get(slot, 0)
        must_lock = count == 0 and self.on_release is None
        is_held = not must_lock or libc.try_read_lock(self.fd, leases_of(slot))
        if not is_held or self.generation[slot] != generation:
            if must_lock:
                self._unlock(slot)
            raise PeerError("A tensor's handle is stale: its sender let go before it arrived.")
        region = Region(self, offset, nbytes, slot, generation)
        self.holds[slot] = count + 1
        _leases[weakref.ref(region, _region_died)] = (self, slot)
        return region

    def release(self, slot: int) -> None:
        if self.holds[slot] > 1:
            self.holds[slot] -= 1
            return
        del self.holds[slot]
        if self.on_release is None:
            self._unlock(slot)
        else:
            self.on_release(self, slot)

    def recycle(self, slot: int, *, keep_pages: bool) -> bool:
        """Void all handles to `slot`, unless some process holds it."""
        if slot in self.holds or not libc.try_write_lock(self.fd, leases_of(slot), LEASE_SPAN):
            return False
        try:
            self.generation[slot] += 1
            if not keep_pages:
                self.shrink(slot, 0)
        finally:
            self._unlock(slot)
        return True

    def shrink(self, slot: int, nbytes: int) -> None:
        """Free the pages of `slot` beyond `nbytes`, a multiple of the page size."""
        libc.punch_hole(self.fd, self.offset_of(slot) + nbytes, self.slot_size - nbytes)
        self.resident[slot] = nbytes

    def is_orphan(self) -> bool:
        """Whether the process that made this arena is gone."""
        return self.on_release is None and not libc.is_locked_by_another(self.fd, _OWNER)

    def secure(self, slots: Iterable[int]) -> int:
        fd = reopen(self.fd)
        try:
            for slot in slots:
                libc.wait_for_read_lock(fd, leases_of(slot))
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _unlock(self, slot: int) -> None:
        libc.unlock(self.fd, leases_of(slot), LEASE_SPAN)


def leases_of(slot: int) -> int:
    """Where the lock positions of a slot begin."""
    return (slot + 1) * LEASE_SPAN


_leases: dict[weakref.ref[Region], tuple[Arena, int]] = {}


def held_regions() -> list[Region]:
    return [region for reference in list(_leases) if (region := reference()) is not None]


def _region_died(reference: weakref.ref[Region]) -> None:
    # The collector can run this anywhere, even in a thread that holds the lock.
    if lock.locked():
        timer.call_later(0, functools.partial(_release, reference))
    else:
        _release(reference)


def _release(reference: weakref.ref[Region]) -> None:
    with lock:
        arena, slot = _leases.pop(reference)
        arena.release(slot)


def _file_size(slot_size: int, slots: int) -> int:
    return libc.round_up(_HEADER.size + 16 * slots) + slot_size * slots


def _check_range(first: int, size: int, slots: int, slot: int, offset: int, nbytes: int) -> None:
    start = first + slot * size
    if not (slot < slots and start <= offset and offset + nbytes <= start + size):
        raise PeerError(f"A handle is out of bounds: {nbytes} bytes at {offset}, in slot {slot}.")
