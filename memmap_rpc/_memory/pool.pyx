# cython: cdivision=True
"""This process's blocks of shared memory: reused while warm, given back when idle.

Copying 64 MiB takes 10 ms into pages that exist and 50 ms into new ones, which is why blocks are
reused. A block's capacity is up to a quarter more than it needs, so that it also suits the next
tensor, but only the pages that are needed are ever committed.

There is no lock for a signal handler to run into. The lists are consistent wherever Python code can
run, or the GIL is let go.
"""

import errno
import functools
import os
from collections import OrderedDict

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint32_t

from memmap_rpc._memory import libc, limits
from memmap_rpc._memory.limits import describe
from memmap_rpc._util import timer
from memmap_rpc.errors import OutOfMemoryError

from memmap_rpc._memory cimport pages
from memmap_rpc._memory.arena cimport FIRST_BLOCK, SLOTS, Arena, create_arena
from memmap_rpc._memory.libc cimport punch_hole
from memmap_rpc._memory.region cimport lease
from memmap_rpc._memory.waits cimport load64, now

cdef size_t PAGE = libc.PAGE
# An arena's span costs addresses, not memory. Each new one is twice as large as all that is in use.
cdef size_t MIN_SPAN = 32 << 20, MAX_SPAN = 1 << 30
cdef double IDLE_SECONDS = 2.0
# Reading the limits takes 0.4 ms, so one reading covers this much growth.
cdef size_t GROWTH_PER_CHECK = 16 << 20


@functools.cache
def can_punch_holes():
    """Whether part of a memfd can be given back. Otherwise, as in gVisor, only whole arenas can."""
    with open(libc.sealed_memfd("memmap_rpc probe", PAGE), "rb") as file:
        return punch_hole(file.fileno(), 0, PAGE)


@cython.no_gc
cdef class _Block:
    cdef Arena arena
    cdef uint32_t slot
    cdef size_t offset, capacity
    cdef double released_at


@cython.no_gc
cdef class _Layout:
    """The blocks of one arena."""

    cdef Arena arena
    cdef list blocks  # In the order of their offsets.
    cdef dict by_slot

    def __cinit__(self, Arena arena):
        self.arena, self.blocks, self.by_slot = arena, [], {}

    cdef _Block add(self, size_t capacity):
        """A new block in the first gap that is wide enough, or None."""
        cdef _Block block
        cdef size_t start = FIRST_BLOCK, index = 0
        cdef uint32_t slot = len(self.blocks)
        if slot == SLOTS:
            return None
        for block in self.blocks:
            if block.offset - start >= capacity:
                break
            start, index = block.offset + block.capacity, index + 1
        if start + capacity > self.arena.size:
            return None
        while slot in self.by_slot:
            slot -= 1
        block = _Block.__new__(_Block)
        block.arena, block.slot, block.offset, block.capacity = self.arena, slot, start, capacity
        self.arena.slots[slot].offset, self.arena.slots[slot].capacity = start, capacity
        self.blocks.insert(index, block)
        self.by_slot[slot] = block
        return block

    cdef remove(self, _Block block):
        self.arena.slots[block.slot].capacity = 0
        self.arena.windows.pop(block.slot, None)
        self.blocks.remove(self.by_slot.pop(block.slot))


cdef class Pool(Owner):
    """Safe to use from any thread, and from a signal handler."""

    def __cinit__(self):
        self.sweeper = timer.PeriodicCallback(1.0, self._sweep)
        self._reset()

    def _reset(self):
        self.committed = self.credit = 0
        self.layouts, self.released = {}, {}

    def empty(self, size_t nbytes, *, size_t shift=0):
        """A block with arbitrary contents, starting `shift` bytes into a page."""
        cdef size_t warm
        return self.allocate(nbytes, shift, NULL, 0, &warm)

    def zeros(self, size_t nbytes):
        cdef size_t warm
        cdef Region region = self.allocate(nbytes, 0, NULL, 0, &warm)
        libc.zero(region.address, warm)
        return region

    def copy_of(self, size_t address, size_t nbytes):
        """A block with a copy of the bytes at `address`."""
        cdef size_t warm
        cdef Region region = self.allocate(nbytes, 0, <char*>address, nbytes, &warm)
        pages.copy(<char*>region.address, <char*>address, warm, NULL)
        return region

    def trim(self):
        """Give back every block that no process holds, without waiting for it to grow idle."""
        self.free_idle(INFINITY)

    cdef Region allocate(
        self, size_t nbytes, size_t shift, const char* source, size_t length, size_t* warm
    ):
        """A region whose first `warm` bytes had pages already, and hold their old contents.

        The rest are those of `source` as far as its `length` goes, and then zeros.
        """
        cdef size_t need = ((shift + nbytes or 1) + PAGE - 1) // PAGE * PAGE, had
        cdef size_t capacity = _capacity_for(need)
        cdef _Block block = self.reuse(capacity)
        cdef bint is_new = block is None
        try:
            if is_new:
                self.admit(need, need)
                try:
                    block = self.new_block(capacity)
                except BaseException:
                    self.committed -= need
                    raise
            record = &block.arena.slots[block.slot]
            generation = load64(&record.state) >> 32
            region = lease(block.arena, block.slot, generation, block.offset + shift, nbytes)
            had, record.terms, record.writes, record.keeps = record.resident, 0, 0, 0
            warm[0] = min(max(had, shift) - shift, nbytes)
            if had < need:
                if not is_new:
                    self.admit(need - had, need)
                record.resident = need
                try:
                    _commit(region, warm[0], source, length)
                except BaseException:
                    self.committed -= need - had if block.arena.shrink(block.slot, had) else 0
                    raise
                libc.prefault(block.arena.address + block.offset + had, need - had)
        except OSError as error:
            raise OutOfMemoryError(
                f"Cannot allocate {describe(nbytes)} of shared memory: {error}"
            ) from error
        return region

    cdef reuse(self, size_t capacity):
        cdef _Block block
        cdef Py_ssize_t tries = 0
        released = self.released.get(capacity)
        if not released:
            return None
        # The newest are warmest in the cache, but their readers may not have finished.
        for block in reversed(released):
            if block.arena.recycle(block.slot):
                del released[block]
                return block
            if (tries := tries + 1) == 3:
                break
        # A try takes 2 us and a new page 3, so a large block is worth a long search. The rotation
        # keeps blocks that a receiver holds for good from blocking the queue.
        for _ in range(min(len(released) - 3, <Py_ssize_t>(4 + capacity // (4 * PAGE)))):
            block = released.popitem(False)[0]
            if block.arena.recycle(block.slot):
                return block
            released[block] = None
        return None

    cdef new_block(self, size_t capacity):
        cdef _Layout layout
        cdef size_t span = max(capacity, MIN_SPAN)
        self.sweeper.arm()  # The first time starts a thread, which a destructor must not.
        for layout in self.layouts.values():
            if (block := layout.add(capacity)) is not None:
                return block
        if can_punch_holes():
            span = max(span, min(2 * _capacity_for(self.committed), MAX_SPAN))
        try:
            arena = create_arena(span, self)
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.EFBIG):
                raise
            arena = create_arena(capacity, self)  # This may still fit `ulimit -v` or `-f`.
        layout = self.layouts[arena] = _Layout(arena)
        return layout.add(capacity)

    cdef admit(self, size_t growth, size_t need):
        """Count `growth` as committed, if there is room for it."""
        if self.obstacle(growth) is not None:
            self.free_idle(INFINITY)
            if (obstacle := self.obstacle(growth)) is not None:
                raise OutOfMemoryError(
                    f"Cannot allocate {describe(need)} of shared memory: {obstacle}, and "
                    f"{describe(self.committed)} that this process allocated are still in use."
                )
        self.credit -= growth
        self.committed += growth

    cdef str obstacle(self, size_t growth):
        if growth > self.credit:
            room, limit = limits.headroom()
            if growth > room:
                return f"{limit} has {describe(room)} to spare"
            self.credit = min(room, growth + GROWTH_PER_CHECK)
        if self.max_bytes is not None and self.committed + growth > self.max_bytes:
            return f"max_bytes is {describe(self.max_bytes)}"
        return None

    cdef void on_release(self, Arena arena, uint32_t slot) noexcept:
        cdef _Layout layout = self.layouts.get(arena)
        cdef _Block block = None if layout is None else layout.by_slot.get(slot)
        if block is None:  # A stale handle has named this slot.
            return
        block.released_at = now()
        if (released := self.released.get(block.capacity)) is None:
            released = self.released.setdefault(block.capacity, OrderedDict())
        released[block] = None
        self.sweeper.arm()

    cdef free_idle(self, double released_before):
        cdef _Layout layout
        cdef _Block block
        cdef bint can_punch = can_punch_holes()
        for layout in list(self.layouts.values()):
            idle = [
                block
                for block in list(layout.blocks)
                if block.released_at < released_before
                and block in self.released.get(block.capacity, ())
                and block.arena.recycle(block.slot)
            ]
            if not can_punch and len(idle) < len(layout.blocks):
                continue
            for block in idle:
                del self.released[block.capacity][block]
            for block in idle:
                self.committed -= block.arena.slots[block.slot].resident
                if can_punch:
                    block.arena.shrink(block.slot, 0)
                layout.remove(block)
            if not layout.blocks:
                layout.arena.header.is_retired = True
                self.layouts.pop(layout.arena, None)

    def _sweep(self):
        self.free_idle(now() - IDLE_SECONDS)
        return any(self.released.values())


cdef size_t _capacity_for(size_t need) noexcept:
    cdef size_t step = PAGE
    while need > 8 * step:
        step *= 2
    return (need + step - 1) // step * step


cdef _commit(Region region, size_t done, const char* source, size_t length):
    """Make the pages now, where a shortage is an error and not a SIGBUS."""
    # The kernel need not zero pages that a write fills: 38 ms for 64 MiB, against 60.
    while done < length:
        rest = libc.view(<size_t>source + done, length - done)
        done += os.pwrite(region.segment.fd, rest, region.offset + done)
    if done < region.nbytes:
        libc.reserve(region.segment.fd, region.offset + done, region.nbytes - done)


pool = Pool()
os.register_at_fork(after_in_child=pool._reset)
