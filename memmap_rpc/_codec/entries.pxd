from libc.stdint cimport int64_t


cdef enum:
    MAX_SIMPLE_DIMS = 8


cdef class Entry:
    cdef readonly object tensor, storage, scope, source
    cdef readonly bint dense, is_parameter, needs_grad
    cdef readonly Py_ssize_t nbytes
    cdef public str refusal
    cdef public bint is_array  # Its sender may refill it as soon as the call has been made.
    # A simple tensor is contiguous, is not empty and has few dimensions. Only it has the rest.
    cdef bint is_simple
    cdef size_t address
    cdef int ndim
    cdef int64_t geometry[2 * MAX_SIMPLE_DIMS]  # The shape, and then the strides.

    cdef fill(self, tensor, scope, of)
    cdef bint fill_from_dlpack(self) except -1


cdef class Encoded:
    cdef readonly bytes payload
    cdef readonly object entries, refs, others, modules
    cdef public bint has_devices
