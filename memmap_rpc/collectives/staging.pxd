from libc.stdint cimport int64_t

from memmap_rpc.collectives.agreement cimport Header


cdef class StagingBuffer:
    cdef readonly object mesh, zero_copy
    cdef readonly tuple members, labels
    cdef readonly int rank, size
    cdef readonly int64_t capacity  # Of an outbox.
    cdef str channel
    # This rank's, for the coming step.
    cdef char* outbox
    cdef Header* header
    # Every rank's, from the last step. They hold until the next is published.
    cdef char** parts
    cdef Header** headers

    cdef int publish(self, int64_t stride, const int64_t* sizes, bint has_header) except -1 nogil
    cdef int wait(self, bint is_patient) except -1 nogil
