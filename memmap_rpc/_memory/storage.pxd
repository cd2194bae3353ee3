from libc.stdint cimport int64_t

from memmap_rpc._memory.region cimport Region


cdef enum Role:
    PRIVATE  # A plain tensor's, wherever its bytes lie.
    SHARED  # The same memory wherever it goes.
    LENT  # Another worker's, until the call that brought it ends.


cdef class Place:
    cdef readonly Region region  # None if the storage is not in shared memory, or has left it.
    cdef Role role
    cdef int64_t credit  # See `_codec/loans.pyx`.
    cdef object old_buffer  # Where the storage was before it moved.


cdef Place place_of(storage)
cdef Place new_place(storage, Region region, Role role)
cdef set_role(storage, Place place, Role role)
cdef anchored(Place place, dtype)
cpdef make_resizable(storage)
cdef storage_in(Region region, Role role)
cpdef Region locate(tensor, storage, bint with_torchs=*)
