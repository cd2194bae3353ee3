"""A queue of records in shared memory, from one writer to one reader.

    | Control | 16 MiB of records, each starting on a cache line |

`head` and `tail` only grow; a record lies at its position modulo the capacity. The writer fills a
record and then moves `head`. The reader copies it out and then moves `tail`. So a writer that is
killed leaves whole records only, and they outlive it.

The ring is large so that it is the only queue: what a stopped reader has not read waits here, and
nowhere else. But pages exist only where they were written. Whenever the ring is empty and past its
first 64 KiB, the writer starts again at the beginning, and says so in `restart`.

A record is quiet or urgent. To be sure that no urgent one is missed, the writer moves `urgent` and
then looks at `reader`, while a reader that is about to sleep sets `reader` and then looks at
`urgent`. One of the two must see the other's write.

The other process can write all of this at any time. Nothing that it writes makes this one touch
memory outside the ring.
"""

from libc.string cimport memcpy
from posix.mman cimport MADV_REMOVE, madvise

from memmap_rpc._codec.buffers cimport malformed
from memmap_rpc._memory.waits cimport exchange32, full_fence, load32, load64, store32, store64


cdef enum:
    LINE = 64
    WARM_BYTES = 64 << 10
    KEPT_BYTES = 256 << 10  # The pages beyond these are given back when the ring is idle.
    # How much shared memory may have been filled for the records that are unread.
    MAX_WEIGHT = 1 << 30


cdef class Ring:
    """One end of a ring. It relies on the GIL: no method lets go of it."""

    def __cinit__(self, mapping, size_t address):
        self.mapping = mapping
        self.control, self.data = <Control*>address, <char*>address + CONTROL_BYTES

    # The writer's end.

    cdef bint reserve(self, size_t nbytes) noexcept:
        """Whether there is room. If there is, `append` up to `nbytes`, and then `publish`."""
        cdef uint64_t tail = max(load64(&self.control.tail), self.control.restart)
        cdef uint64_t offset = self.position % CAPACITY
        if tail == self.position and offset >= WARM_BYTES:
            tail = self.position = self.position - offset + CAPACITY
            offset = 0
            store64(&self.control.restart, tail)
        if self.position - tail + nbytes > CAPACITY:
            return False
        if self.weight - load64(&self.control.weight_read) > MAX_WEIGHT:
            return False
        self.is_bloated |= offset + nbytes > KEPT_BYTES
        self.cursor = self.position
        return True

    cdef void append(self, const void* source, size_t nbytes) noexcept:
        cdef size_t offset = self.cursor % CAPACITY, first = min(nbytes, CAPACITY - offset)
        memcpy(self.data + offset, source, first)
        if first < nbytes:
            memcpy(self.data, <char*>source + first, nbytes - first)
        self.cursor += nbytes

    cdef void publish(self, uint64_t weight) noexcept:
        self.weight += weight
        self.position = _next_line(self.cursor)
        store64(&self.control.head, self.position)

    cdef uint32_t urge(self) noexcept:
        """Make all that was published urgent. Returns how the reader must be woken."""
        store64(&self.control.urgent, self.control.head)
        full_fence()
        if load32(&self.control.reader) == AWAKE:
            return AWAKE
        return exchange32(&self.control.reader, AWAKE)

    cdef bint is_drained(self) noexcept:
        return load64(&self.control.tail) == self.control.head

    cdef void shrink(self) noexcept:
        if self.is_bloated and self.is_drained():
            madvise(self.data + KEPT_BYTES, CAPACITY - KEPT_BYTES, MADV_REMOVE)
            self.is_bloated = False

    # The reader's end.

    cdef bint has_record(self) noexcept nogil:
        return load64(&self.control.head) != self.position

    cdef bint ask_for(self, uint32_t signal) noexcept nogil:
        """Say how to be woken. Returns whether an urgent record is there already."""
        store32(&self.control.reader, signal)
        if signal == AWAKE:
            return False
        full_fence()
        return load64(&self.control.urgent) > self.position and self.has_record()

    cdef Py_ssize_t unread(self) except -1:
        """How many bytes are there. `consume` one record's, and then `release`."""
        cdef uint64_t head = load64(&self.control.head)
        if head == self.position:
            return 0
        self.cursor = max(self.position, load64(&self.control.restart))
        if head <= self.cursor or head - self.cursor > CAPACITY or (head | self.cursor) % LINE:
            malformed("the ring's positions make no sense")
        return head - self.cursor

    cdef void consume(self, void* target, size_t nbytes) noexcept:
        cdef size_t offset = self.cursor % CAPACITY, first = min(nbytes, CAPACITY - offset)
        memcpy(target, self.data + offset, first)
        if first < nbytes:
            memcpy(<char*>target + first, self.data, nbytes - first)
        self.cursor += nbytes

    cdef void release(self, uint64_t weight) noexcept:
        self.position = _next_line(self.cursor)
        if weight:
            self.weight += weight
            store64(&self.control.weight_read, self.weight)
        store64(&self.control.tail, self.position)


cdef inline uint64_t _next_line(uint64_t position) noexcept:
    return (position + LINE - 1) // LINE * LINE
