"""How regions cross a connection, so that a message keeps its own memory alive.

A segment's descriptor goes over the socket once, under a number, and messages name regions by that
number. An arena's descriptor comes with a seat, which the two processes then have in common. Before
it sends a message, the sender *pins* each block by a mark in that seat. The receiver ends the pin
once it has a lease of its own, or drops the message. So a pin lasts even if the sender is killed,
and no acknowledgement is needed.
"""

import os

cimport cython
cimport libc.errno as C
from libc.string cimport memcpy

from memmap_rpc import _memory as memory
from memmap_rpc.errors import PeerError, SharingError

from memmap_rpc._memory.arena cimport Arena, Seat, join_seat, open_arena
from memmap_rpc._memory.libc cimport Descriptor
from memmap_rpc._memory.region cimport in_file, lease
from memmap_rpc._memory.segment cimport Segment
from memmap_rpc._net.packets cimport MAX_FDS, SEGMENTS, send_packet


cdef enum:
    # Each takes a descriptor at the other end, and sending one again costs only 10 us.
    MAX_FILES = 8


cdef struct Announcement:  # One goes with each descriptor. It has 16 bytes.
    uint64_t number
    uint32_t is_arena, seat


cdef class _Export:
    cdef uint64_t number
    cdef Seat seat  # None for an ordinary file, which needs no pins.
    cdef bint is_used


cdef class Exports:
    """The segments that the other end has a descriptor of. No method runs Python code."""

    def __cinit__(self):
        self.by_segment, self.evicted, self.dropped = {}, [], []

    cdef bint announce(self, int sock, regions, uint64_t limit) except -1:
        """Send the descriptors that are missing, while `count` is within `limit`.

        Returns False if some must wait.
        """
        cdef char packet[1 + 16 * MAX_FDS]
        cdef int fds[MAX_FDS]
        cdef dict batch = {}
        cdef list opened = []
        cdef Region region
        cdef _Export export
        cdef Announcement news
        cdef Py_ssize_t size, left = len(regions)
        packet[0] = SEGMENTS
        for region in regions:
            left -= 1
            segment, size = region.segment, len(batch)
            if segment.serial not in self.by_segment and segment.serial not in batch:
                if self.count > limit:
                    return False
                export = _Export.__new__(_Export)
                news = Announcement(self.count + 1 + size, segment.id != 0, 0)
                export.number, fds[size] = news.number, segment.fd
                if segment.id:
                    fds[size] = (<Arena>segment).open_seat(&news.seat)
                    if fds[size] < 0:
                        raise _cannot_pass()
                    opened.append(Descriptor(fds[size]))
                    export.seat = join_seat(<Arena>segment, news.seat)
                memcpy(packet + 1 + sizeof(news) * size, &news, sizeof(news))
                batch[segment.serial] = export
                size += 1
            if size == MAX_FDS or (size and not left):
                if send_packet(sock, packet, 1 + sizeof(news) * size, fds, size) < 0:
                    # The second means that this user has too many descriptors in transit.
                    if C.errno in (C.EAGAIN, C.ETOOMANYREFS, C.EPIPE, C.ECONNRESET):
                        return False
                    raise _cannot_pass()
                self.count += size
                self.files += size - len(opened)
                self.by_segment.update(batch)
                batch.clear()
                opened.clear()
                self.forget_retired()
        return True

    cdef forget_retired(self):
        cdef _Export export
        for serial, export in list(self.by_segment.items()):
            if export.seat is not None and export.seat.arena.header.is_retired:
                self.forget(serial)

    cdef Handle pin(self, Region region) except *:
        serial = region.segment.serial
        cdef _Export export = self.by_segment[serial]
        export.is_used = True
        if export.seat is not None:
            export.seat.pin(region.slot)
        else:
            self.by_segment[serial] = self.by_segment.pop(serial)
        return Handle(export.number, region.offset, region.nbytes, region.slot, region.generation)

    cdef trim(self):
        if self.files > MAX_FILES:
            files = [key for key, each in self.by_segment.items() if (<_Export>each).seat is None]
            for serial in files[:-MAX_FILES]:
                self.forget(serial)

    cdef evict(self, bint keep_used):
        """Forget every segment, or those that were not used since the last time."""
        cdef _Export export
        for serial, export in list(self.by_segment.items()):
            if not (keep_used and export.is_used):
                self.forget(serial)
            export.is_used = False

    cdef forget(self, serial):
        cdef _Export export = self.by_segment.pop(serial)
        self.files -= export.seat is None
        self.evicted.append(export.number)
        if export.seat is not None:  # Unmapping an arena lets go of the GIL, so that must wait.
            self.dropped.append(export)


cdef _cannot_pass():
    cdef int code = C.errno
    return SharingError(f"Cannot pass shared memory to another process: {os.strerror(code)}.")


cdef class _Import:
    """It has a seat, a descriptor or a problem."""

    cdef Seat seat
    cdef Descriptor descriptor
    cdef Segment file  # That of the descriptor, once it has been mapped.
    cdef str problem


cdef class Imports:
    """The descriptors that the other end has sent."""

    def __cinit__(self):
        self.by_number = {}

    cdef bint add(self, const char* announced, size_t nbytes, list descriptors) except -1:
        """Returns False if some descriptors were lost on arrival."""
        cdef Announcement news
        cdef _Import entry
        cdef Py_ssize_t index
        cdef bint has_all = True
        for index in range(<Py_ssize_t>(nbytes // sizeof(news))):
            memcpy(&news, announced + sizeof(news) * index, sizeof(news))
            entry = self.by_number[news.number] = _Import.__new__(_Import)
            self.count += 1
            if index >= len(descriptors):
                entry.problem = "too many open files. Raise ulimit -n"
            elif not news.is_arena:
                entry.descriptor = descriptors[index]
            else:
                try:
                    entry.seat = join_seat(open_arena(descriptors[index].fileno()), news.seat)
                except OSError as error:
                    entry.problem = error.strerror
            has_all &= entry.problem is None
        return has_all

    cdef object pinned(self, Handle handle):
        cdef Pinned pinned = Pinned.__new__(Pinned)
        pinned.handle, pinned.source = handle, self.by_number.get(handle.descriptor)
        return pinned


@cython.no_gc
cdef class Pinned:
    """A region of a message that has arrived. The pin ends with this object, or with `claim`."""

    cdef Handle handle
    cdef _Import source
    cdef Region region

    def __dealloc__(self):
        self.unpin()

    cdef void unpin(self) noexcept:
        source, self.source = self.source, None
        if source is not None and source.seat is not None:
            source.seat.unpin(self.handle.slot)

    def claim(self):
        if self.region is None:
            self.region = self.region_in(self.source)
            self.unpin()
        return self.region

    cdef Region region_in(self, _Import source):
        cdef Handle* at = &self.handle
        if source is None:
            raise PeerError("Refused a message that names a descriptor that did not come with it.")
        if source.problem is not None:
            raise SharingError(f"Cannot receive shared memory: {source.problem}.")
        if source.seat is not None:
            return lease(source.seat.arena, at.slot, at.generation, at.offset, at.nbytes)
        file = source.file
        if file is not None and at.offset <= file.size and at.nbytes <= file.size - at.offset:
            return in_file(file, at.offset, at.nbytes)  # Its sender has checked its length.
        cdef Region region = memory.map_file(source.descriptor.get(), at.offset, at.nbytes)
        source.file = region.segment
        return region
