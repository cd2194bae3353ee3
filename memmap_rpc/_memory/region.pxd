from libc.stdint cimport uint32_t, uint64_t

from memmap_rpc._memory.arena cimport Arena, Slot
from memmap_rpc._memory.segment cimport Segment


cdef class Window:
    cdef size_t address, offset, nbytes


cdef class Region:
    cdef readonly Segment segment
    cdef readonly uint64_t offset, nbytes
    cdef readonly uint32_t slot, generation
    cdef readonly size_t address
    cdef bint is_leased
    cdef Window window  # Set if the region's addresses are not those of its segment.
    cdef readonly bint is_parted  # Its addresses no longer show the block, but a private copy.
    cdef bint is_plain  # A plain tensor lives here, which a forked child must not have in common.
    cdef int loans  # How many loans let another process write here now.
    cdef void* copy_for_child

    cdef Slot* record(self) noexcept nogil
    cdef size_t first_page(self) noexcept nogil
    cdef size_t page_bytes(self) noexcept nogil
    cdef set_plain(self, bint is_plain)
    cdef open_window(self)
    cdef bint freeze(self) noexcept nogil
    cdef part(self, bint frees_the_gil)
    cpdef Region within(self, uint64_t start, uint64_t nbytes)


cdef set plain_regions

cdef Region lease(Arena arena, uint32_t slot, uint32_t generation, uint64_t offset, uint64_t nbytes)
cpdef Region in_file(Segment segment, uint64_t offset, uint64_t nbytes)
