from libc.stdint cimport uint64_t

from memmap_rpc._codec.loans cimport Way
from memmap_rpc._memory.pages cimport Digest
from memmap_rpc._memory.region cimport Region
from memmap_rpc._memory.storage cimport Place


cdef class Borrowed:
    cdef uint64_t id
    cdef Way way
    cdef object storage
    cdef Place place
    cdef Region region  # None if it came in the message.
    cdef size_t address, nbytes
    cdef Digest* digests  # Of a copy's chunks, as they arrived.
    cdef bytearray own_digests
    cdef list tensors  # Each with its version on arrival.
    cdef list on_loan  # See `as_lent`.

    cdef add(self, tensor, bint stays_plain)
    cdef tuple end(self)
    cdef bint differs_where_it_is_now(self) except -1
    cdef tuple changes(self)


cdef Borrowed borrow_region(uint64_t id, Way way, Region region, size_t nbytes)
cdef Borrowed borrow_value(uint64_t id, storage)
