from libc.stdint cimport uint64_t


cdef enum:
    CHUNK = 4096  # Each has a digest of its own.


cdef struct Digest:
    uint64_t first, second


cdef inline size_t chunks_in(size_t nbytes) noexcept nogil:
    return (nbytes + CHUNK - 1) // CHUNK


cdef inline bint differ(Digest a, Digest b) noexcept nogil:
    return a.first != b.first or a.second != b.second


cdef Digest digest(const char* chunk, size_t nbytes) noexcept nogil
cdef size_t threads_for(size_t nbytes) except 0
cdef void copy_in(
    size_t threads, char* target, const char* source, size_t nbytes, Digest* digests
) noexcept nogil
cdef int copy(char* target, const char* source, size_t nbytes, Digest* digests) except -1
