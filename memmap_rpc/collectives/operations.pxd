from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from memmap_rpc.collectives.agreement cimport Header, Kind, Verdict
from memmap_rpc.collectives.arithmetic cimport Reduction
from memmap_rpc.collectives.flat cimport Flat
from memmap_rpc.collectives.staging cimport StagingBuffer


cdef class Operation:
    cdef bint advance(self, bint is_patient) except -1


cdef class Collective(Operation):
    cdef StagingBuffer staging
    cdef Header call
    cdef list sources, targets, segments
    cdef Reduction how
    cdef int receivers, phase
    cdef bint is_sharded
    cdef Verdict verdict
    cdef int64_t total, lane, stride, width, start
    # For each rank. The last has the start of a source that is read in place, and else NULL.
    cdef PyObject** source_for
    cdef PyObject** target_from
    cdef int64_t* sends
    cdef int64_t* sizes
    cdef char** in_place

    cdef begin(self)
    cdef offer_sources(self)
    cdef find_sources(self)
    cdef int proceed(self) except -1 nogil
    cdef int stage(self) except -1 nogil
    cdef int consume(self) except -1 nogil
    cdef int gather_shards(self) except -1 nogil
    cdef int64_t piece_of(self, int64_t nbytes) noexcept nogil


cpdef Collective agree(
    StagingBuffer staging, Kind kind, Reduction how=*, int64_t nbytes=*, int root=*
)
cpdef Collective exchange(StagingBuffer staging, Kind kind, list sources, list targets, int root=*)
cpdef Collective broadcast(StagingBuffer staging, Flat flat, int root)
cpdef Collective reduce_scatter(StagingBuffer staging, Reduction how, list sources, Flat target)
cpdef Collective all_reduce(StagingBuffer staging, Reduction how, Flat flat, int root=*)
