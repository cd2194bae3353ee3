from libc.stdint cimport uint8_t, uint64_t

from memmap_rpc._codec.buffers cimport Reader


cdef class Delivery:
    cdef bytes body
    cdef bint is_spilled
    cdef object handles
    cdef uint64_t weight  # The bytes of the large copies that it holds.
    cdef public object copies, shared
    cdef readonly object borrowed
    # These belong to the layers above.
    cdef readonly uint8_t kind
    cdef readonly uint64_t id
    cdef readonly bytes note
    cdef public object refs, target, scope
    cdef public str function  # The name of a request's, once it has been loaded.
    cdef readonly double arrived_at
    cdef readonly bint is_queued
    cdef public object device_map  # For a reply: that of its call, backwards.

    cpdef load(self, carried=*)
    cdef land(self, list tensors, Reader* body)
    cdef list tensors(self, Reader* body, carried)
    cdef tuple storage_of(self, const char* at, Reader inline_data, size_t itemsize, carried)
    cpdef list end_loans(self)
