# cython: cdivision=True
"""Regions: the parts of segments that tensors live in."""

import os

cimport cython
cimport libc.errno as C
from posix.mman cimport MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, munmap

from memmap_rpc._memory import libc
from memmap_rpc._memory.arena import orphan_sweeper
from memmap_rpc._memory.segment import segment_at
from memmap_rpc.errors import SharingError

from memmap_rpc._memory.arena cimport SLOTS, open_arena
from memmap_rpc._memory.libc cimport fail
from memmap_rpc._memory.waits cimport add32, load64

cdef size_t PAGE = libc.PAGE
cdef object watch_for_orphans = orphan_sweeper.arm
# The addresses of the Region objects that are plain.
cdef set plain_regions = set()


cdef class Window:
    """A second mapping of one block. It can be made private without harm to the block's others."""

    def __dealloc__(self):
        if self.address:
            munmap(<void*>self.address, self.nbytes)


@cython.no_gc
cdef class Region:
    """A range of a segment that nobody reuses while this object lives."""

    def __dealloc__(self):
        if self.is_plain and plain_regions is not None:
            plain_regions.discard(<size_t><void*>self)
        if self.segment is None or not self.segment.id:
            return
        cdef Arena arena = <Arena>self.segment
        arena.regions -= 1
        if self.window is not None:
            if not self.is_parted:
                arena.windows[self.slot] = self.window
        elif self.is_parted and not _map_over(self, MAP_SHARED):
            return  # These addresses must never be used for the block again, so the lease stays.
        if self.is_leased:
            arena.release(self.slot)

    def view(self):
        """The region's bytes, valid while the region lives."""
        return libc.view(self.address, self.nbytes)

    cpdef Region within(self, uint64_t start, uint64_t nbytes):
        """A range of the same block, at the addresses of its segment."""
        if not self.segment.id:
            return in_file(self.segment, self.offset + start, nbytes)
        return lease(<Arena>self.segment, self.slot, self.generation, self.offset + start, nbytes)

    def secure(self):
        """A new descriptor that keeps the region intact while it is open or in transit."""
        if not self.segment.id:
            return os.dup(self.segment.fd)
        cdef uint32_t seat
        cdef int fd = (<Arena>self.segment).open_seat(&seat)
        if fd < 0:
            fail("open")
        (<Arena>self.segment).mark(seat, self.slot, 1)
        return fd

    cdef Slot* record(self) noexcept nogil:
        return &(<Arena>self.segment).slots[self.slot]

    cdef size_t first_page(self) noexcept nogil:
        return self.address - self.address % PAGE

    cdef size_t page_bytes(self) noexcept nogil:
        return (self.address % PAGE + (self.nbytes or 1) + PAGE - 1) // PAGE * PAGE

    cdef set_plain(self, bint is_plain):
        self.is_plain = is_plain
        if is_plain:
            plain_regions.add(<size_t><void*>self)
        else:
            plain_regions.discard(<size_t><void*>self)

    cdef open_window(self):
        """Give the region addresses that no other has. Call this before anything points here."""
        cdef Arena arena = <Arena>self.segment
        cdef Window window = arena.windows.pop(self.slot, None)
        cdef size_t start = self.record().offset, nbytes = self.record().capacity
        if window is None or window.offset != start or window.nbytes != nbytes:
            window = Window.__new__(Window)
            window.offset, window.nbytes = start, nbytes
            window.address = <size_t>arena.map_again(0, start, nbytes, MAP_SHARED)
            if not window.address:
                raise SharingError(f"Cannot map shared memory: {os.strerror(C.errno)}.")
        self.window, self.address = window, window.address + self.offset - start

    cdef bint freeze(self) noexcept nogil:
        """Keep all later writes to these addresses from the block. Every pointer stays valid.

        The block's own changes still show through on pages that have not been written here.
        """
        self.is_parted = self.is_parted or _map_over(self, MAP_PRIVATE | MAP_NORESERVE)
        return self.is_parted

    cdef part(self, bint frees_the_gil):
        """Make these addresses independent of the block. Other threads may go on using them."""
        if not self.freeze():
            raise SharingError(f"Cannot end the loan of a tensor: {os.strerror(C.errno)}.")
        if frees_the_gil:
            with nogil:
                _copy_on_write(self)
        else:
            _copy_on_write(self)
        if self.window is not None and self.is_leased:
            self.is_leased = False
            (<Arena>self.segment).release(self.slot)


cdef void _copy_on_write(Region region) noexcept nogil:
    cdef size_t page
    for page in range(region.page_bytes() // PAGE):
        add32(<uint32_t*>(region.first_page() + page * PAGE), 0)


cdef bint _map_over(Region region, int flags) noexcept nogil:
    cdef size_t first = region.first_page(), offset = region.offset - region.address % PAGE
    return region.segment.map_again(first, offset, region.page_bytes(), flags) != NULL


cdef Region lease(
    Arena arena, uint32_t slot, uint32_t generation, uint64_t offset, uint64_t nbytes
):
    cdef Region region = Region.__new__(Region)
    arena.hold(slot, generation, offset, nbytes)
    region.segment, region.slot, region.generation = arena, slot, generation
    region.offset, region.nbytes, region.address = offset, nbytes, arena.address + offset
    region.is_leased = True
    arena.regions += 1
    if arena.regions == 1 and not arena.is_owned:
        watch_for_orphans()
    return region


cpdef Region in_file(Segment segment, uint64_t offset, uint64_t nbytes):
    """A range of an ordinary file, which needs no lease."""
    cdef Region region = Region.__new__(Region)
    region.segment, region.offset, region.nbytes = segment, offset, nbytes
    region.address = segment.address + offset
    return region


def in_arena(int fd, uint32_t slot, uint32_t generation, uint64_t offset, uint64_t nbytes):
    """Hold a block of the arena that `fd` opens. The descriptor stays the caller's."""
    return lease(open_arena(fd), slot, generation, offset, nbytes)


def shared_at(size_t address, size_t nbytes):
    """A region for bytes that lie in a mapped file, or in a block that is held as shared."""
    cdef Segment segment = segment_at(address)
    if segment is None:
        return None
    cdef uint64_t offset = address - segment.address
    if not segment.id:
        return in_file(segment, offset, nbytes)
    cdef Arena arena = <Arena>segment
    cdef Slot* record
    cdef int slot
    for slot in range(SLOTS):
        record = &arena.slots[slot]
        if arena.is_shared[slot] and record.offset <= offset < record.offset + record.capacity:
            return lease(arena, slot, load64(&record.state) >> 32, offset, nbytes)
    return None
