from libc.stdint cimport uint64_t

from memmap_rpc._codec.packing cimport Message
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._memory.libc cimport Descriptor
from memmap_rpc._net.channel cimport Channel
from memmap_rpc._net.handles cimport Exports, Imports
from memmap_rpc._net.ring cimport Ring


cdef class Connection(Channel):
    cdef Descriptor socket
    cdef Ring outgoing  # None until the connection has been opened.
    cdef Exports exports
    cdef Imports imports
    cdef uint64_t losses  # How often the other end was known to have lost descriptors.
    cdef bint is_cut, will_sweep
    cdef bint is_watched  # Then so is the other end, which takes in descriptors as they come.

    cdef map_rings(self, int fd, bint is_opener)
    cdef bint write_record(self, Message message) except -1
    cdef take_packets(self)
    cdef on_hello(self, bytes packet, list descriptors)
    cdef Delivery read(self, list evicted)
