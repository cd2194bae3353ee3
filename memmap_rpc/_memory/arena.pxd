from libc.stdint cimport uint32_t, uint64_t

from memmap_rpc._memory.segment cimport Segment


cdef enum:
    SLOTS = 512
    SEATS = 8192


cdef struct Header:
    char magic[8]
    uint64_t id
    uint32_t seats, cursor  # How many seats were ever taken, and where to look for a free one.
    uint64_t is_retired  # Its owner has freed every block, and will never use it again.
    uint64_t unused[4]


cdef enum:  # The terms of a loan.
    JOINED = 1  # Several calls have this mirror, so no callee may take it for its own.
    CLAIMED = 2  # The callee has taken this mirror for its own, so no other call may join.
    PARTED = 4  # The lender has left this block, so writes to it must be written back.


cdef struct Slot:  # One cache line.
    uint64_t state  # The generation in the upper half. In the lower, 1 + the recycler's seat, or 0.
    uint64_t offset, capacity
    uint64_t resident  # How many bytes of the block have pages. The rest is a hole.
    uint64_t terms, writes, keeps  # Where the two sides of a loan meet: see `_codec/loans.pxd`.
    uint64_t unused


cdef class Arena


cdef class Owner:
    cdef void on_release(self, Arena arena, uint32_t slot) noexcept


cdef class Arena(Segment):
    cdef Header* header
    cdef Slot* slots
    cdef uint32_t seat  # This process's own.
    cdef Owner owner  # Set if this process made the arena. A forked child did not.
    cdef bint is_owned
    cdef dict seated  # For each seat that `fd` locks, how many users it has in this process.
    cdef Py_ssize_t regions  # How many this process has here.
    cdef bint is_shared[SLOTS]  # Whether this process holds the slot as a shared storage.
    cdef dict windows  # By slot, a second mapping of its block that is not in use.
    cdef int fd_for_child
    cdef uint32_t seat_for_child

    cdef uint32_t* marks(self, uint32_t seat) noexcept nogil
    cdef void mark(self, uint32_t seat, uint32_t slot, uint32_t count) noexcept nogil
    cdef hold(self, uint32_t slot, uint32_t generation, uint64_t offset, uint64_t nbytes)
    cdef void release(self, uint32_t slot) noexcept
    cdef int open_seat(self, uint32_t* seat) noexcept nogil
    cdef bint recycle(self, uint32_t slot) noexcept
    cdef bint shrink(self, uint32_t slot, uint64_t nbytes) noexcept


cdef class Seat:
    cdef Arena arena
    cdef uint32_t number
    cdef unsigned long epoch

    cdef void pin(self, uint32_t slot) noexcept
    cdef void unpin(self, uint32_t slot) noexcept


cdef size_t FIRST_BLOCK

cdef Arena create_arena(size_t span, Owner owner)
cdef Arena open_arena(int fd)
cdef Seat join_seat(Arena arena, uint32_t number)
cdef list all_arenas()
