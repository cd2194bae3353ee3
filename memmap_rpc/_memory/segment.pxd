from libc.stdint cimport uint64_t


cdef class Segment:
    cdef readonly int fd
    cdef readonly size_t address, size
    cdef readonly uint64_t id  # Only an arena has one.
    cdef readonly uint64_t serial  # Never used again in this process, unlike a descriptor.
    cdef public object name  # As it was when the file was mapped.
    # The storages that torch or tensordict had put in this file, by offset and length.
    cdef readonly dict origins
    cdef object key

    cdef map(self, int fd, size_t size, key)
    cdef void unlist(self) noexcept
    cdef char* map_again(
        self, size_t address, size_t offset, size_t nbytes, int flags
    ) noexcept nogil


cdef dict mapped

cdef int open_again(int fd) noexcept nogil
cpdef Segment find(key)
