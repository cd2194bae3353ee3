# cython: cdivision=True
"""Arenas: sealed memfds that hold blocks, and a record of who holds each block.

    0        64               64 KiB                    64 KiB + 16 MiB
    | Header | Slot[SLOTS] ...| marks[SEATS][SLOTS] ... | blocks ...

A slot describes one block. Each holder of the arena has a *seat*: a row of marks, and an
open-file-description lock on one byte of the file, which ends when the holder does. A lease is a
mark in that row, so it takes no system call. The kernel is asked only whether a seat that has
marked a slot is still locked. Byte 0 is locked by the owner, and only it recycles slots while it
lives.

A holder adds its mark, and then reads the slot's state. A recycler puts its seat in the state,
reads the marks, and then swaps in the next generation. Each writes before it reads, so one sees the
other. A holder that sees a recycler clears the state, which makes that swap fail. So a holder
either has the contents that it was promised, or is told that they are gone. Nobody ever waits for
another process, which may be stopped or dead.

Nothing here runs Python code, so neither another thread nor a signal handler can come in between.
"""

import os

cimport cython
cimport libc.errno as C
from libc.string cimport memcmp, memcpy, memset
from posix.unistd cimport close, pread

from memmap_rpc._memory import libc
from memmap_rpc._util import timer
from memmap_rpc.errors import PeerError

from memmap_rpc._memory.libc cimport (
    F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, epoch, fail, punch_hole, set_lock,
)
from memmap_rpc._memory.segment cimport find, mapped, open_again
from memmap_rpc._memory.waits cimport add32, full_fence, load32, load64, replace64, store64


cdef enum:
    OWNER = 0  # The byte that the owner locks. Those of the seats follow it.
    MARKS = 1 << 16  # A multiple of every page size.
    PROBES = 16  # How many old seats a newcomer tries before it takes a new one.

cdef const char* MAGIC = b"mmrpc\0a2"
cdef size_t FIRST_BLOCK = MARKS + SEATS * SLOTS * sizeof(uint32_t)
cdef uint64_t RECYCLER = 0xFFFFFFFFU


cdef class Owner:
    cdef void on_release(self, Arena arena, uint32_t slot) noexcept:
        """This process has let go of a block of its own. Others may still hold it."""


@cython.no_gc
cdef class Arena(Segment):
    def __cinit__(self):
        self.seated, self.windows = {}, {}

    def __dealloc__(self):
        Segment.unlist(self)

    def generation(self, uint32_t slot):
        return load64(&self.slots[slot % SLOTS].state) >> 32

    cdef uint32_t* marks(self, uint32_t seat) noexcept nogil:
        return <uint32_t*>(self.address + MARKS) + seat * SLOTS

    cdef void mark(self, uint32_t seat, uint32_t slot, uint32_t count) noexcept nogil:
        cdef uint64_t* word = &self.slots[slot].state
        add32(&self.marks(seat)[slot], count)
        full_fence()
        cdef uint64_t state = load64(word)
        while state & RECYCLER and not replace64(word, state, state & ~RECYCLER):
            state = load64(word)

    cdef hold(self, uint32_t slot, uint32_t generation, uint64_t offset, uint64_t nbytes):
        """Take a lease on `slot`, provided that it has not been recycled and has that range."""
        if slot >= SLOTS:
            raise PeerError(f"A handle is out of bounds: an arena has no slot {slot}.")
        self.mark(self.seat, slot, 1)
        cdef Slot* record = &self.slots[slot]
        cdef bint is_current = load64(&record.state) >> 32 == generation
        cdef uint64_t start = record.offset, end = start + record.capacity
        if is_current and FIRST_BLOCK <= start <= offset <= end <= self.size:
            if nbytes <= end - offset:
                return
        self.release(slot)
        if not is_current:
            raise PeerError("A tensor's handle is stale: its sender let go before it arrived.")
        raise PeerError(f"A handle is out of bounds: {nbytes} bytes at {offset}, in slot {slot}.")

    cdef void release(self, uint32_t slot) noexcept:
        if add32(&self.marks(self.seat)[slot], -1) == 1:
            self.is_shared[slot] = False
            if self.is_owned:
                self.owner.on_release(self, slot)

    cdef int open_seat(self, uint32_t* seat) noexcept nogil:
        """A new descriptor that has a seat for as long as it is open, or in transit. -1 if none."""
        cdef int code, fd = open_again(self.fd)
        if fd >= 0 and not _take_seat(self, fd, seat):
            code = C.errno
            close(fd)
            fd, C.errno = -1, code
        return fd

    cdef bint recycle(self, uint32_t slot) noexcept:
        """Void all handles to `slot`, unless some process holds it."""
        cdef uint64_t* word = &self.slots[slot].state
        cdef uint64_t state = load64(word), closing = (state & ~RECYCLER) + 1 + self.seat
        cdef uint32_t seat
        if self.marks(self.seat)[slot] or not replace64(word, state, closing):
            return False
        for seat in range(min(load32(&self.header.seats), <uint32_t>SEATS)):
            if load32(&self.marks(seat)[slot]) and not _clear_if_empty(self, seat):
                return False
        return replace64(word, closing, (closing | RECYCLER) + 1)

    cdef bint shrink(self, uint32_t slot, uint64_t nbytes) noexcept:
        """Give back a block's pages beyond `nbytes`. Returns False if the system refuses."""
        cdef Slot* record = &self.slots[slot]
        if not punch_hole(self.fd, record.offset + nbytes, record.capacity - nbytes):
            return False
        store64(&record.resident, nbytes)
        return True


cdef bint _take_seat(Arena arena, int fd, uint32_t* seat) noexcept nogil:
    cdef Header* header = arena.header
    cdef int attempt, used = min(load32(&header.seats), <uint32_t>SEATS)
    for attempt in range(PROBES + 2 * SEATS):
        if attempt >= min(used, PROBES) and load32(&header.seats) < SEATS:
            seat[0] = add32(&header.seats, 1) % SEATS
        else:
            seat[0] = add32(&header.cursor, 1) % (used if attempt < PROBES and used else SEATS)
        if set_lock(fd, F_OFD_SETLK, F_WRLCK, 1 + seat[0], 1) >= 0:
            memset(arena.marks(seat[0]), 0, SLOTS * sizeof(uint32_t))
            return set_lock(fd, F_OFD_SETLK, F_RDLCK, 1 + seat[0], 1) >= 0
        if C.errno != C.EAGAIN and C.errno != C.EACCES:
            return False
    C.errno = C.EUSERS
    return False


cdef bint _clear_if_empty(Arena arena, uint32_t seat) noexcept:
    """Erase the marks of a seat whose holder is gone."""
    if seat in arena.seated or set_lock(arena.fd, F_OFD_SETLK, F_WRLCK, 1 + seat, 1) < 0:
        return False
    memset(arena.marks(seat), 0, SLOTS * sizeof(uint32_t))
    set_lock(arena.fd, F_OFD_SETLK, F_UNLCK, 1 + seat, 1)
    return True


cdef Arena _map(int fd, size_t size, uint64_t id):
    cdef Arena arena = Arena.__new__(Arena)
    arena.map(fd, size, id)
    arena.header, arena.slots = <Header*>arena.address, <Slot*>(arena.address + sizeof(Header))
    if not _take_seat(arena, arena.fd, &arena.seat):
        arena.unlist()
        fail("fcntl")
    arena.id, arena.seated[arena.seat] = id, 1
    return arena


cdef Arena create_arena(size_t span, Owner owner):
    """A new arena with room for `span` bytes of blocks."""
    cdef uint64_t id = int.from_bytes(os.urandom(8), "little") >> 1 | 1
    cdef int fd = libc.sealed_memfd("memmap_rpc", FIRST_BLOCK + span)
    try:
        arena = _map(fd, FIRST_BLOCK + span, id)
    finally:
        close(fd)
    memcpy(arena.header.magic, MAGIC, 8)
    arena.header.id = id
    libc.try_read_lock(arena.fd, OWNER)
    arena.owner, arena.is_owned = owner, True
    return arena


cdef Arena open_arena(int fd):
    """The arena that `fd` opens, which is mapped only once. The descriptor stays the caller's."""
    cdef Header header
    if (
        pread(fd, &header, sizeof(header), 0) != sizeof(header)
        or memcmp(header.magic, MAGIC, 8)
        or not header.id
        or not libc.is_sealed(fd)
        or libc.file_size(fd) < FIRST_BLOCK
    ):
        raise PeerError("A handle came with a descriptor that is not an arena.")
    return find(header.id) or _map(fd, libc.file_size(fd), header.id)


cdef list all_arenas():
    cdef list arenas = []
    for found in mapped.values():
        if (<Segment><void*><size_t>found).id:
            arenas.append(<Arena><void*><size_t>found)
    return arenas


def bytes_held():
    """The size of all blocks that this process has a lease on."""
    cdef Arena arena
    cdef int slot
    cdef uint64_t total = 0
    for arena in all_arenas():
        for slot in range(SLOTS):
            total += arena.slots[slot].resident if arena.marks(arena.seat)[slot] else 0
    return total


@cython.no_gc
cdef class Seat:
    """A seat that the two ends of a connection have in common. It lasts while either is there."""

    def __dealloc__(self):
        if self.arena is not None and self.epoch == epoch:
            self.arena.seated[self.number] -= 1
            if not self.arena.seated[self.number]:
                del self.arena.seated[self.number]
                set_lock(self.arena.fd, F_OFD_SETLK, F_UNLCK, 1 + self.number, 1)

    cdef void pin(self, uint32_t slot) noexcept:
        self.arena.mark(self.number, slot, 1)

    cdef void unpin(self, uint32_t slot) noexcept:
        if self.epoch == epoch and slot < SLOTS and load32(&self.arena.marks(self.number)[slot]):
            add32(&self.arena.marks(self.number)[slot], -1)


cdef Seat join_seat(Arena arena, uint32_t number):
    """Lock a seat that a descriptor from `open_seat` has, so that this one can then be closed."""
    if number >= SEATS:
        raise PeerError(f"A handle is out of bounds: an arena has no seat {number}.")
    if set_lock(arena.fd, F_OFD_SETLK, F_RDLCK, 1 + number, 1) < 0:
        fail("fcntl")
    cdef Seat seat = Seat.__new__(Seat)
    arena.seated[number] = arena.seated.get(number, 0) + 1
    seat.arena, seat.number, seat.epoch = arena, number, epoch
    return seat


def clear_orphans():
    """One kept tensor must not pin all that its dead owner had pooled.

    Returns whether this process still has regions in any other process's arena.
    """
    cdef Arena arena
    cdef int slot
    cdef bint holds_any = False
    for arena in all_arenas():
        if arena.is_owned or not arena.regions:
            continue
        holds_any = True
        if set_lock(arena.fd, F_OFD_GETLK, F_WRLCK, OWNER, 1) == F_UNLCK:
            for slot in range(SLOTS):
                if arena.slots[slot].resident and arena.recycle(slot):
                    arena.shrink(slot, 0)
    return holds_any


orphan_sweeper = timer.PeriodicCallback(1.0, clear_orphans)
