from memmap_rpc._memory.pages cimport Digest


cdef class Merger:
    cdef char* target
    cdef size_t reach  # From the target's first byte to its last.
    cdef size_t nbytes  # Of the copy, which has no gaps if there is a geometry.
    cdef size_t itemsize
    cdef bint has_gaps  # Some bytes within reach belong to none of the tensors.
    cdef tuple geometry  # Each dimension's size and stride in bytes, with the innermost first.
    cdef object original  # A tensor with the bytes that the copy began with, if they were saved.
    cdef char* saved  # Its data.

    cdef aim_at(self, size_t target, size_t reach, list tensors, compact)
    cdef bint overlaps(self, Merger other) noexcept
    cdef save_original(self)
    cdef const char* source(self) noexcept
    cdef bint differs(self, const char* theirs, Digest* known, size_t start, size_t stop) noexcept
    cdef str merge(self, const char* theirs, Digest* known, size_t start, size_t stop)
    cdef bint merge_elements(self, const char* chunk, size_t start, size_t nbytes) except -1
