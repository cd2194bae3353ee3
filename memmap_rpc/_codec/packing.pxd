from libc.stdint cimport uint8_t, uint64_t

from memmap_rpc._codec.entries cimport Encoded
from memmap_rpc._codec.loans cimport Loans
from memmap_rpc._codec.rule cimport Policy


cdef class Message:
    cdef readonly bytes body
    cdef readonly object regions, carried
    cdef readonly Loans loans
    cdef readonly bint is_spilled
    cdef readonly uint64_t weight
    # These belong to the layers above.
    cdef public uint8_t kind
    cdef public uint64_t id
    cdef public bytes note
    cdef public str function  # The name of a request's.
    cdef readonly bint is_sent


cpdef Message pack(Encoded encoded, Policy policy, device_map=*)
