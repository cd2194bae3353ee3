from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t


cpdef enum Kind:
    BARRIER
    ALL_REDUCE
    REDUCE
    BROADCAST
    ALL_GATHER
    GATHER
    SCATTER
    ALL_TO_ALL
    REDUCE_SCATTER
    SPARSE_ALL_REDUCE
    COALESCED  # `root` is the number of calls, and `nbytes` a hash of their sizes.


cdef struct Header:
    # What all ranks must have in common. Whatever a call lacks is -1 here, or 0 if it is unsigned.
    int64_t nbytes
    uint32_t dtype
    int32_t root
    uint8_t kind, op
    # See zero_copy.py.
    uint8_t is_zero_copy, is_fresh_start
    uint32_t announced
    # For each rank, the bytes to send and to expect follow, and then a source's segment and offset.


cdef inline size_t header_bytes(int ranks) noexcept nogil:
    return sizeof(Header) + 32 * ranks


cdef inline int64_t* sends_of(const Header* header) noexcept nogil:
    return <int64_t*>(header + 1)


cdef inline int64_t* expects_of(const Header* header, int ranks) noexcept nogil:
    return sends_of(header) + ranks


cdef inline int64_t* places_of(const Header* header, int ranks) noexcept nogil:
    return sends_of(header) + 2 * ranks


cdef struct Verdict:
    bint is_agreed
    bint has_zero_copy, is_all_zero_copy
    int64_t largest  # The most bytes that one rank has for another.


cdef uint32_t code_of(dtype) except? 0
cdef Verdict judge(Header** headers, int ranks) noexcept nogil
cdef str complaint(Header** headers, tuple labels)
