from libc.stdint cimport uint32_t, uint64_t

from memmap_rpc._memory.region cimport Region


cdef struct Handle:
    uint64_t descriptor, offset, nbytes
    uint32_t slot, generation


cdef class Exports:
    cdef dict by_segment  # The least recently used comes first.
    cdef list evicted  # The receiver has yet to be told of these numbers.
    cdef list dropped  # What `forget` has left for its caller to let go of.
    cdef uint64_t count  # How many descriptors have been sent.
    cdef Py_ssize_t files  # How many of the segments are ordinary files.

    cdef bint announce(self, int sock, regions, uint64_t limit) except -1
    cdef Handle pin(self, Region region) except *
    cdef forget_retired(self)
    cdef trim(self)
    cdef evict(self, bint keep_used)
    cdef forget(self, serial)


cdef class Imports:
    cdef dict by_number
    cdef uint64_t count  # How many descriptors have been announced.

    cdef bint add(self, const char* announced, size_t nbytes, list descriptors) except -1
    cdef object pinned(self, Handle handle)
