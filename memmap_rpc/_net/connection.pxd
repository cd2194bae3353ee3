from libc.stdint cimport uint64_t

from memmap_rpc._codec.packing cimport Message
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._memory.libc cimport Descriptor
from memmap_rpc._net.handles cimport Exports, Imports
from memmap_rpc._net.ring cimport Ring


cdef class Connection:
    cdef Descriptor socket
    cdef Ring incoming, outgoing  # None until the connection has been opened.
    cdef Exports exports
    cdef Imports imports
    cdef uint64_t losses  # How often the other end was known to have lost descriptors.
    cdef readonly bytes label
    cdef readonly str refusal  # Why the other end hung up, if it said.
    cdef readonly bint has_hung_up
    cdef bint is_cut, will_sweep

    cdef bint is_closed(self) noexcept
    cdef map_rings(self, int fd, bint is_opener)
    cdef bint try_send(self, Message message) except -1
    cdef bint write(self, Message message) except -1
    cdef void wake(self) noexcept
    cdef wait_to_send(self, Message message, double deadline)
    cdef pump(self)
    cdef on_hello(self, bytes packet, list descriptors)
    cdef bint arm(self) noexcept
    cdef void disarm(self) noexcept
    cdef Delivery take(self)
    cdef Delivery read(self, list evicted)
    cdef object ending(self)
    cpdef close(self)
