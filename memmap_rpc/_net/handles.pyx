"""How regions cross a connection, so that a message keeps its own memory alive.

A segment's descriptor goes over the socket once, under a number, and messages name regions by that
number. For an arena it is a new open-file description, which the two processes then have in common.
Before it sends a message, the sender *pins* each block by taking a lease through that description.
The receiver ends the pin once it has a lease of its own, or drops the message. So a pin lasts even
if the sender is killed, and no acknowledgement is needed.

Each pin locks a byte of its own, so that two messages with one block do not end each other's.
Consecutive bytes count as one lock in the kernel, whose list of locks therefore stays short.
"""

import os

cimport cython
cimport libc.errno as C
from libc.stdio cimport snprintf
from libc.string cimport memcpy
from posix.fcntl cimport O_CLOEXEC, O_RDWR, open as open_file

from memmap_rpc import _memory as memory
from memmap_rpc.errors import PeerError, SharingError

from memmap_rpc._memory.libc cimport F_OFD_SETLK, F_RDLCK, F_UNLCK, Descriptor, set_lock
from memmap_rpc._net.packets cimport MAX_FDS, SEGMENTS, send_packet


cdef enum:
    # Each takes a descriptor at both ends, and sending one again costs only 10 us.
    MAX_EXPORTS = 8

cdef long long LEASE_SPAN = memory.LEASE_SPAN


cdef inline int _set_pin(Descriptor descriptor, Handle* handle, short kind) noexcept:
    cdef long long start = (handle.slot % (1 << 20) + 1) * LEASE_SPAN + 1 + handle.pin
    return set_lock(descriptor.get(), F_OFD_SETLK, kind, start, 1)


cdef class _Export:
    cdef uint64_t number
    cdef Descriptor descriptor  # None for an ordinary file, which needs no pins.
    cdef dict pins  # For each slot, how many there have been.
    cdef bint is_used


cdef class Exports:
    """The segments that the other end has a descriptor of. No method runs Python code."""

    def __cinit__(self):
        self.by_segment, self.evicted = {}, []

    cdef bint announce(self, int sock, regions) except -1:
        """Send the descriptors that are missing. Returns False if the socket has no room."""
        cdef char packet[1 + 8 * MAX_FDS]
        cdef int fds[MAX_FDS]
        cdef dict batch = {}
        cdef _Export export
        cdef Py_ssize_t left = len(regions)
        packet[0] = SEGMENTS
        for region in regions:
            left -= 1
            segment = region.segment
            if segment.serial not in self.by_segment and segment.serial not in batch:
                export = _Export.__new__(_Export)
                export.number = self.count = self.count + 1
                fds[len(batch)] = segment.fd
                if segment.id:
                    export.descriptor, export.pins = _reopen(segment.fd), {}
                    fds[len(batch)] = export.descriptor.get()
                memcpy(packet + 1 + 8 * len(batch), &export.number, 8)
                batch[segment.serial] = export
            if len(batch) == MAX_FDS or (batch and not left):
                if send_packet(sock, packet, 1 + 8 * len(batch), fds, len(batch)) < 0:
                    # The second means that this user has too many descriptors in transit.
                    if C.errno in (C.EAGAIN, C.ETOOMANYREFS, C.EPIPE, C.ECONNRESET):
                        return False
                    raise _cannot_pass()
                self.by_segment.update(batch)
                batch.clear()
        return True

    cdef Handle pin(self, region) except *:
        segment = region.segment
        cdef _Export export = self.by_segment.pop(segment.serial)
        self.by_segment[segment.serial] = export
        export.is_used = True
        cdef Handle handle = Handle(
            export.number, segment.id, region.generation, region.offset, region.nbytes,
            region.slot, 0,
        )
        if export.descriptor is not None:
            handle.pin = export.pins.get(handle.slot, 0)
            export.pins[handle.slot] = <uint32_t>(handle.pin + 1)
            if _set_pin(export.descriptor, &handle, F_RDLCK) < 0:
                raise _cannot_pass()
        return handle

    cdef trim(self):
        if len(self.by_segment) > MAX_EXPORTS:
            for serial in list(self.by_segment)[: len(self.by_segment) - MAX_EXPORTS]:
                self.evicted.append((<_Export>self.by_segment.pop(serial)).number)

    cdef evict(self, bint keep_used):
        """Forget every segment, or those that were not used since the last time."""
        cdef _Export export
        for serial, export in list(self.by_segment.items()):
            if not (keep_used and export.is_used):
                self.evicted.append(export.number)
                del self.by_segment[serial]
            export.is_used = False


cdef Descriptor _reopen(int fd):
    cdef char path[32]
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd)
    fd = open_file(path, O_RDWR | O_CLOEXEC)
    if fd < 0:
        raise _cannot_pass()
    return Descriptor(fd)


cdef _cannot_pass():
    cdef int code = C.errno
    return SharingError(f"Cannot pass shared memory to another process: {os.strerror(code)}.")


cdef class _Import:
    cdef Descriptor descriptor  # None if this process had no room for it.
    cdef object file  # The segment of an ordinary file, once it has been mapped.


cdef class Imports:
    """The descriptors that the other end has sent."""

    def __cinit__(self):
        self.by_number = {}

    cdef bint add(self, const char* numbers, size_t nbytes, list descriptors) except -1:
        """Returns False if some descriptors were lost on arrival."""
        cdef uint64_t number
        cdef _Import entry
        cdef Py_ssize_t index, count = nbytes // 8
        for index in range(count):
            memcpy(&number, numbers + 8 * index, 8)
            entry = self.by_number[number] = _Import.__new__(_Import)
            entry.descriptor = descriptors[index] if index < len(descriptors) else None
        return len(descriptors) >= count

    cdef object pinned(self, Handle handle):
        cdef Pinned pinned = Pinned.__new__(Pinned)
        pinned.handle, pinned.source = handle, self.by_number.get(handle.descriptor)
        if pinned.source is not None and handle.arena:
            pinned.pinned_by = pinned.source.descriptor
        return pinned


@cython.no_gc_clear
cdef class Pinned:
    """A region of a message that has arrived. The pin ends with this object, or with `claim`."""

    cdef Handle handle
    cdef _Import source
    cdef Descriptor pinned_by
    cdef object region

    def __dealloc__(self):
        self.unpin()

    cdef unpin(self):
        if self.pinned_by is not None:
            _set_pin(self.pinned_by, &self.handle, F_UNLCK)
        self.pinned_by = self.source = None

    def claim(self):
        source = self.source  # Another thread may be claiming too.
        if self.region is None:
            self.region = self.lease(source)
            self.unpin()
        return self.region

    cdef lease(self, _Import source):
        cdef Handle* at = &self.handle
        if source is None:
            raise PeerError("Refused a message that names a descriptor that did not come with it.")
        if source.descriptor is None:
            raise SharingError(
                "Cannot receive shared memory: too many open files. Raise ulimit -n."
            )
        file = source.file
        if file is not None and not at.arena and <object>at.offset + at.nbytes <= file.size:
            return memory.Region(file, at.offset, at.nbytes)  # Its sender has checked its length.
        fields = at.arena, at.slot, at.generation, at.offset, at.nbytes
        region = memory.claim(source.descriptor.get(), fields)
        if not at.arena:
            source.file = region.segment
        return region
