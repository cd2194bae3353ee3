"""Sending and receiving through the libzmq that pyzmq has loaded, without pyzmq's methods.

Those let go of the GIL, and run signal handlers after each step. So they would need a lock around
each socket, and Ctrl-C could lose a message. Nothing here blocks, lets go of the GIL or runs Python
code, except `await_return`.
"""

import ctypes

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.mman cimport MADV_HUGEPAGE, madvise

import zmq
from zmq.backend.cython import _zmq

from memmap_rpc._util import timer

from memmap_rpc._memory.waits cimport add32, futex_wait, futex_wake, load32, now

cdef enum:  # From zmq.h.
    DONTWAIT = 1
    SNDMORE = 2
    EVENTS = 15
    POLLIN = 1

ctypedef void (*Release)(void* data, void* hint) noexcept nogil
ctypedef int (*Plain)(Part* part) noexcept
ctypedef int (*Transfer)(Part* part, void* socket, int flags) noexcept

cdef object library = ctypes.CDLL(_zmq.__file__)


cdef void* _find(str name) except NULL:
    return <void*><size_t>ctypes.cast(getattr(library, name), ctypes.c_void_p).value


cdef Plain msg_init = <Plain>_find("zmq_msg_init"), msg_close = <Plain>_find("zmq_msg_close")
cdef Plain msg_more = <Plain>_find("zmq_msg_more")
cdef Transfer msg_send = <Transfer>_find("zmq_msg_send"), msg_recv = <Transfer>_find("zmq_msg_recv")
ctypedef void* (*Data)(Part* part) noexcept
cdef Data msg_data = <Data>_find("zmq_msg_data")
ctypedef size_t (*Size)(Part* part) noexcept
cdef Size msg_size = <Size>_find("zmq_msg_size")
ctypedef int (*Wrap)(Part* part, void* data, size_t size, Release release, void* hint) noexcept
cdef Wrap msg_init_data = <Wrap>_find("zmq_msg_init_data")
ctypedef int (*Send)(void* socket, const void* data, size_t size, int flags) noexcept
cdef Send send_copy = <Send>_find("zmq_send")
ctypedef int (*Get)(void* socket, int option, void* value, size_t* size) noexcept
cdef Get get_option = <Get>_find("zmq_getsockopt")
ctypedef int (*Code)() noexcept
cdef Code last_error = <Code>_find("zmq_errno")


cdef class Frame:
    """A part of a message that has arrived."""

    def __cinit__(self):
        msg_init(&self.part)

    def __dealloc__(self):
        msg_close(&self.part)


cdef class Assembly:
    """A buffer that is filled from frames. Without warm pages, it asks for huge ones."""

    def __cinit__(self, uint64_t size):
        if size >> 48:
            raise MemoryError
        self.data, self.size = <char*>malloc(size), size
        if self.data == NULL:
            raise MemoryError
        if size >= 4 << 20:
            madvise(<void*>((<size_t>self.data | 0xFFFF) + 1), size - 0x10000, MADV_HUGEPAGE)

    def __dealloc__(self):
        free(self.data)

    def __len__(self):
        return self.filled

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.filled, False, flags)

    cdef bint is_complete(self) noexcept:
        return self.filled == self.size

    cdef add(self, Frame piece):
        if piece.size > self.size - self.filled:
            raise ValueError("its pieces are too long")
        memcpy(self.data + self.filled, piece.data, piece.size)
        self.filled += piece.size


cdef class Outflow:
    """Buffers that ZeroMQ reads where they lie. After `keep`, they last until it has done so."""

    def __cinit__(self):
        self.buffers = []

    cdef bint await_return(self, double deadline) except -1:
        """Returns whether all have been read."""
        cdef uint32_t out
        while (out := load32(&self.out)) and now() < deadline:
            with nogil:
                futex_wait(&self.out, out, deadline)
            PyErr_CheckSignals()
        return not out

    def keep(self):
        if load32(&self.out):
            timer.call_later(1, self.keep)


cdef void _give_back(void* data, void* out) noexcept nogil:
    if add32(<uint32_t*>out, -1) == 1:
        futex_wake(<uint32_t*>out)


cdef bint is_readable(void* socket) noexcept:
    """This also takes the news off the socket's descriptor, as any use of the socket may."""
    cdef int events = 0
    cdef size_t size = sizeof(events)
    while get_option(socket, EVENTS, &events, &size) < 0 and last_error() == EINTR:
        pass
    return events & POLLIN


cdef Frame receive(void* socket):
    """Call this only if the socket is readable, or the last frame has more."""
    cdef Frame frame = Frame.__new__(Frame)
    while msg_recv(&frame.part, socket, DONTWAIT) < 0:
        if last_error() != EINTR:
            raise zmq.ZMQError(last_error())
    frame.data, frame.size = <char*>msg_data(&frame.part), msg_size(&frame.part)
    frame.has_more = msg_more(&frame.part)
    return frame


cdef int send(void* socket, const char* data, size_t size, bint has_more) noexcept:
    """Returns 0 or an errno. Only the first frame of a message can fail."""
    while send_copy(socket, data, size, DONTWAIT | (SNDMORE if has_more else 0)) < 0:
        if last_error() != EINTR:
            return last_error()
    return 0


cdef int send_in_place(void* socket, piece, Outflow outflow) except -1:
    """Send the last frame of a message."""
    cdef Part part
    cdef const unsigned char[::1] data = piece
    outflow.buffers.append(piece)
    add32(&outflow.out, 1)
    msg_init_data(&part, <void*>&data[0], data.shape[0], _give_back, &outflow.out)
    while msg_send(&part, socket, DONTWAIT) < 0 and last_error() == EINTR:
        pass
    msg_close(&part)  # It is empty, unless the connection has just ended.
    return 0
