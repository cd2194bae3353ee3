ctypedef void (*Fold)(void* out, const void* left, const void* right, size_t count) noexcept nogil
ctypedef void (*Divide)(void* values, size_t count, int divisor) noexcept nogil
ctypedef void (*Convert)(void* out, const void* values, size_t count) noexcept nogil


cdef class Reduction:
    cdef readonly str name
    cdef readonly object dtype, real_dtype, wide_dtype
    cdef int number  # Its position among the operations, from 1.
    cdef size_t item_bytes
    cdef bint is_narrow
    cdef Fold fold
    cdef Divide divide
    cdef Convert widen, narrow

    cdef int combine(self, char* target, char** sources, int count, size_t nbytes) except -1 nogil
    cdef int convert(self, void* out, void* values, size_t count, bint widens) except -1 nogil


cpdef Reduction reduction(str name, dtype)
