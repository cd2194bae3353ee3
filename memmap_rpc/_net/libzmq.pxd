from libc.stdint cimport uint32_t, uint64_t


cdef struct Part:  # A zmq_msg_t.
    uint64_t opaque[8]


cdef class Frame:
    cdef Part part
    cdef char* data
    cdef size_t size
    cdef bint has_more


cdef class Assembly:
    cdef char* data
    cdef size_t size, filled

    cdef bint is_complete(self) noexcept
    cdef add(self, Frame piece)


cdef class Outflow:
    cdef uint32_t out
    cdef list buffers

    cdef bint await_return(self, double deadline) except -1


cdef bint is_readable(void* socket) noexcept
cdef Frame receive(void* socket)
cdef int send(void* socket, const char* data, size_t size, bint has_more) noexcept
cdef int send_in_place(void* socket, piece, Outflow outflow) except -1
