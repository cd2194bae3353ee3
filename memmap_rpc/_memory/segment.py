"""Mapped files, and the parts of them that tensors live in."""

from __future__ import annotations

import bisect
import itertools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from memmap_rpc._memory import libc

DELETED = " (deleted)"

_serials = itertools.count(1)
_by_address: list[tuple[int, int, weakref.ref[Segment]]] = []  # With each one's serial.


def path_of(fd: int) -> str:
    """Where an open file is now. The kernel appends DELETED if that is nowhere."""
    return os.readlink(f"/proc/self/fd/{fd}")


def name_of(fd: int) -> str | None:
    return None if (path := path_of(fd)).endswith(DELETED) else path


def reopen(fd: int) -> int:
    """A new open-file description of the same file: unlike a dup, it has locks of its own."""
    return os.open(f"/proc/self/fd/{fd}", os.O_RDWR | os.O_CLOEXEC)


class Segment:
    """A file mapped into this process until the last reference to it goes."""

    id = 0  # Only an arena has one.

    def __init__(self, fd: int, size: int) -> None:
        """Map `size` bytes of `fd`, which stays the caller's."""
        self.size = size
        self.serial = next(_serials)  # Never used again in this process, unlike a descriptor.
        self.name = name_of(fd)  # As it was when the file was mapped.
        # The storages that torch or tensordict had put in this file, by offset and length.
        self.origins: dict[tuple[int, int], weakref.ref[Any]] = {}
        self.in_use = True  # Cleared by each sweep of the cache, set again by each use.
        # A mapping keeps its description alive, locks and all, so it gets one that never has any.
        mapped = reopen(fd)
        try:
            self.address = libc.map_shared(mapped, size)
        finally:
            os.close(mapped)
        self._on_release(libc.unmap, self.address, size)
        bisect.insort(_by_address, entry := (self.address, self.serial, weakref.ref(self)))
        self._on_release(_by_address.remove, entry)
        self.fd = reopen(fd)
        self._on_release(os.close, self.fd)

    def _on_release(self, action: Callable[..., None], *args: Any) -> None:
        # Not at exit: other threads and exit handlers may still be using tensors then.
        weakref.finalize(self, action, *args).atexit = False

    def secure(self, slots: Iterable[int]) -> int:
        """A new descriptor that keeps `slots` intact for as long as it is open, or in transit."""
        return os.dup(self.fd)


def segment_at(address: int) -> Segment | None:
    """The segment that is mapped there."""
    known = _by_address[:]  # Another thread may change it.
    if not (count := bisect.bisect(known, (address + 1,))):
        return None
    segment = known[count - 1][2]()
    return segment if segment and address < segment.address + segment.size else None


class Region:
    """A range of a segment that nobody reuses while this object lives."""

    __slots__ = ("__weakref__", "generation", "nbytes", "offset", "place", "segment", "slot")

    place: weakref.ref[Any]  # Set once a storage lies here.

    def __init__(
        self, segment: Segment, offset: int, nbytes: int, slot: int = 0, generation: int = 0
    ) -> None:
        self.segment = segment
        self.offset = offset
        self.nbytes = nbytes
        self.slot = slot
        self.generation = generation

    @property
    def address(self) -> int:
        return self.segment.address + self.offset

    def view(self) -> memoryview:
        """The region's bytes, valid while the region lives."""
        return libc.view(self.address, self.nbytes)
