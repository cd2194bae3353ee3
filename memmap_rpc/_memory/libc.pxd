from cpython.exc cimport PyErr_CheckSignals


cdef extern from "Python.h":
    # While the collector is off, allocating runs no Python code, and so lets no other thread in.
    int PyGC_Disable()
    int PyGC_Enable()


cdef extern from "<fcntl.h>" nogil:
    enum: F_RDLCK, F_WRLCK, F_UNLCK, F_OFD_GETLK, F_OFD_SETLK


cdef class Descriptor:
    cdef int number
    cdef unsigned long epoch

    cdef int get(self) noexcept
    cpdef close(self)


cdef unsigned long epoch

cdef int set_lock(int fd, int command, short kind, long long start, long long length) noexcept nogil
cdef void copy_bytes(char* target, const char* source, size_t nbytes) noexcept
cdef int fail(str call) except -1
cdef bint punch_hole(int fd, long offset, long nbytes) noexcept
cdef void begin_epoch() noexcept
