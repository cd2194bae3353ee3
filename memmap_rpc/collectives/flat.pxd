from libc.stdint cimport int64_t


cdef class Flat:
    cdef readonly object tensor, dtype
    cdef readonly int64_t nbytes
    cdef readonly size_t address  # 0 unless the bytes simply lie there.
    cdef int64_t start
    cdef object use  # Keeps `share` from moving the bytes at `address`.
    cdef bint skips_cache  # When it is written to.

    cpdef Flat window(self, int64_t start, int64_t nbytes)
    cdef list split(self, int64_t nbytes, int count)
    cdef int copy_out(self, int64_t start, int64_t nbytes, char* to) except -1 nogil
    cdef int copy_in(self, int64_t start, int64_t nbytes, const char* source) except -1 nogil
    cdef (size_t, size_t) bounds(self)


cpdef Flat as_source(tensor)
cpdef Flat as_target(tensor)
