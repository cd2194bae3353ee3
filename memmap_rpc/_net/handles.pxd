from libc.stdint cimport uint32_t, uint64_t


cdef struct Handle:
    uint64_t descriptor, arena, generation, offset, nbytes
    uint32_t slot, pin


cdef class Exports:
    cdef dict by_segment  # The least recently used comes first.
    cdef list evicted  # The receiver has yet to be told of these numbers.
    cdef uint64_t count

    cdef bint announce(self, int sock, regions) except -1
    cdef Handle pin(self, region) except *
    cdef trim(self)
    cdef evict(self, bint keep_used)


cdef class Imports:
    cdef dict by_number

    cdef bint add(self, const char* numbers, size_t nbytes, list descriptors) except -1
    cdef object pinned(self, Handle handle)
