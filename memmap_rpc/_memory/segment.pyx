"""Files that are mapped into this process."""

import os

cimport cython
from libc.stdio cimport snprintf
from posix.fcntl cimport O_CLOEXEC, O_RDWR, open as open_file
from posix.mman cimport MAP_FAILED, MAP_FIXED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport close

from memmap_rpc._memory.libc cimport fail

DELETED = " (deleted)"

# Every segment, by its serial, and the newest of each key. The values are the objects' addresses: a
# weak reference's callback is Python code, in which a KeyboardInterrupt would be lost.
cdef dict mapped = {}
cdef dict by_key = {}
cdef uint64_t serials = 0


def path_of(int fd):
    """Where an open file is now. The kernel appends DELETED if that is nowhere."""
    return os.readlink(f"/proc/self/fd/{fd}")


def name_of(int fd):
    path = path_of(fd)
    return None if path.endswith(DELETED) else path


cdef int open_again(int fd) noexcept nogil:
    cdef char path[32]
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd)
    return open_file(path, O_RDWR | O_CLOEXEC)


def reopen(int fd):
    """A new open-file description of the same file: unlike a dup, it has locks of its own."""
    fd = open_again(fd)
    return fd if fd >= 0 else fail("open")


@cython.no_gc
cdef class Segment:
    """A file that is mapped until the last reference to it goes."""

    def __cinit__(self):
        self.fd, self.origins = -1, {}

    def __init__(self, int fd, size_t size, key):
        """Map `size` bytes of `fd`, which stays the caller's. `find` knows it by `key`."""
        self.name = name_of(fd)
        self.map(fd, size, key)

    def __dealloc__(self):
        self.unlist()
        with nogil:
            if self.address:
                munmap(<void*>self.address, self.size)
            if self.fd >= 0:
                close(self.fd)

    cdef map(self, int fd, size_t size, key):
        global serials
        # A mapping keeps its description alive, locks and all, so it gets one that never has any.
        cdef int without_locks = reopen(fd)
        cdef void* start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, without_locks, 0)
        try:
            if start == MAP_FAILED:
                fail("mmap")
        finally:
            close(without_locks)
        self.address, self.size = <size_t>start, size
        self.fd = reopen(fd)
        self.serial = serials = serials + 1
        self.key = key
        mapped[self.serial] = by_key[key] = <size_t><void*>self

    cdef void unlist(self) noexcept:
        if mapped is not None and mapped.pop(self.serial, None) is not None:
            if by_key.get(self.key) == <size_t><void*>self:
                del by_key[self.key]

    cdef char* map_again(
        self, size_t address, size_t offset, size_t nbytes, int flags
    ) noexcept nogil:
        """Map pages of the file once more: at `address`, unless that is 0. NULL on failure."""
        cdef int without_locks = open_again(self.fd)
        cdef void* start = mmap(
            <void*>address,
            nbytes,
            PROT_READ | PROT_WRITE,
            flags | (MAP_FIXED if address else 0),
            without_locks if without_locks >= 0 else self.fd,  # Its locks then only end later.
            offset,
        )
        if without_locks >= 0:
            close(without_locks)
        return NULL if start == MAP_FAILED else <char*>start


cpdef Segment find(key):
    found = by_key.get(key)
    return None if found is None else <Segment><void*><size_t>found


def segment_at(size_t address):
    """The segment that is mapped there."""
    cdef Segment segment
    for found in mapped.values():
        segment = <Segment><void*><size_t>found
        if segment.address <= address < segment.address + segment.size:
            return segment
    return None
