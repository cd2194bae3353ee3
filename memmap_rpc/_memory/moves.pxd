from memmap_rpc._memory.storage cimport Role


cdef class Use:
    cdef size_t address, nbytes
    cdef object owner
    cdef void* before
    cdef void* after


cpdef Use use(size_t address, size_t nbytes, owner=*)
cpdef str obstacle(tensor, storage)
cdef bint move(storage, list only_users, Role role) except -1
