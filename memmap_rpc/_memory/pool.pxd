from memmap_rpc._memory.arena cimport Owner
from memmap_rpc._memory.region cimport Region


cdef class Pool(Owner):
    cdef public object max_bytes
    cdef readonly size_t committed  # The sum of `resident` over all of this pool's blocks.
    cdef size_t credit  # How much it may grow before the limits are read again.
    cdef dict layouts  # By arena.
    # By capacity, the blocks that this process has let go of, with the oldest first.
    cdef dict released
    cdef object sweeper

    cdef Region allocate(
        self, size_t nbytes, size_t shift, const char* source, size_t length, size_t* warm
    )
    cdef reuse(self, size_t capacity)
    cdef new_block(self, size_t capacity)
    cdef admit(self, size_t growth, size_t need)
    cdef str obstacle(self, size_t growth)
    cdef free_idle(self, double released_before)
