# cython: cdivision=True
"""Staging buffers: the one step that every collective is made of.

In a step, each rank puts a part for each rank in its outbox, and gets the address of each rank's
part for it. Within a host, the outboxes lie in one region:

    | signal | sleepers | broken |...| (step, header)[n][2] |...| outbox[n][2] |

A rank fills outbox k % 2, stores k as its step, and waits until all have. Nobody fills that outbox
again before step k + 2, which it reaches only after all have begun step k + 1, and so are done with
what they read in step k. That is why two outboxes need no closing barrier.
"""

import torch

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint32_t, uint64_t

from memmap_rpc._memory.waits cimport (
    Spinner, add32, full_fence, futex_wait, futex_wake, load32, load64, store32, store64,
)
from memmap_rpc.collectives.agreement cimport header_bytes

from memmap_rpc import _memory as memory
from memmap_rpc._memory import libc
from memmap_rpc._util import deadlines
from memmap_rpc.collectives.zero_copy import ZeroCopySources

# With 256 KiB, an all_reduce of 1 MiB or more takes a quarter longer. With 4 MiB it gains nothing.
OUTBOX_BYTES, FAR_OUTBOX_BYTES = 1 << 20, 4 << 20
cdef double IMPATIENT_SECONDS = 100e-6

cdef enum:
    SPACING = 128  # Processors fetch cache lines in pairs.


cdef struct Control:
    uint32_t signal, sleepers, is_broken


cdef class StagingBuffer:
    """The members are ranks of the mesh. Here they go by their positions among the members."""

    def __cinit__(self, mesh, members, str channel):
        self.mesh, self.members, self.channel = mesh, tuple(members), channel
        self.rank, self.size = self.members.index(mesh.rank), len(members)
        self.labels = tuple([mesh.labels[member] for member in members])
        self.parts = <char**>PyMem_Malloc(2 * self.size * sizeof(char*))
        if self.parts == NULL:
            raise MemoryError
        self.headers = <Header**>(self.parts + self.size)

    def __dealloc__(self):
        PyMem_Free(self.parts)

    cdef int publish(self, int64_t stride, const int64_t* sizes, bint has_header) except -1 nogil:
        """Begin a step. The part for rank j is `sizes[j]` bytes at `outbox + j * stride`."""
        with gil:
            raise NotImplementedError

    cdef int wait(self, bint is_patient) except -1 nogil:
        """Returns whether the step is over. Without patience, this gives up after a moment."""
        with gil:
            raise NotImplementedError


cdef class NearStagingBuffer(StagingBuffer):
    """For ranks of one host."""

    cdef readonly object region
    cdef Control* control
    cdef char* slots
    cdef char* outboxes
    cdef size_t slot_bytes
    cdef uint64_t step
    cdef int64_t stride
    cdef Spinner spinner, brief_spinner

    def __init__(self, mesh, members, channel):
        self.slot_bytes = libc.round_up(8 + header_bytes(self.size), SPACING)
        cdef size_t outboxes_at = libc.round_up(SPACING + 2 * self.size * self.slot_bytes)
        wanted = max(OUTBOX_BYTES, self.size * libc.PAGE)
        self.region = self._common_region(outboxes_at + 2 * self.size * wanted)
        self.capacity = (self.region.nbytes - outboxes_at) // (2 * self.size)  # Rank 0 chose it.
        cdef char* base = <char*><size_t>self.region.address
        self.control, self.slots, self.outboxes = <Control*>base, base + SPACING, base + outboxes_at
        self.spinner, self.brief_spinner = Spinner(), Spinner(IMPATIENT_SECONDS)
        self.zero_copy = ZeroCopySources(mesh, members, channel)
        self.begin_next()
        mesh.observers.append(self._on_news)

    cdef inline uint64_t* step_of(self, int rank) noexcept nogil:
        """Its header follows."""
        return <uint64_t*>(self.slots + (2 * rank + self.step % 2) * self.slot_bytes)

    cdef inline char* outbox_of(self, int rank) noexcept nogil:
        return self.outboxes + (2 * rank + self.step % 2) * self.capacity

    cdef inline void begin_next(self) noexcept nogil:
        self.step += 1
        self.outbox, self.header = self.outbox_of(self.rank), <Header*>(self.step_of(self.rank) + 1)

    cdef inline bint is_over(self) noexcept nogil:
        cdef int rank
        for rank in range(self.size):
            if load64(self.step_of(rank)) < self.step:
                return False
        # A rank that has given up may be changing what others read, so then no step may end well.
        return not load32(&self.control.is_broken)

    cdef inline void wake(self) noexcept nogil:
        add32(&self.control.signal, 1)
        futex_wake(&self.control.signal)

    cdef int publish(self, int64_t stride, const int64_t* sizes, bint has_header) except -1 nogil:
        self.stride = stride
        store64(self.step_of(self.rank), self.step)
        full_fence()
        if load32(&self.control.sleepers) and self.is_over():  # The last to arrive does this.
            self.wake()
        return 0

    cdef int wait(self, bint is_patient) except -1 nogil:
        cdef int rank
        if self.is_over():
            pass
        elif not is_patient:
            if self.brief_spinner.is_resting():
                return False
            if not self.brief_spinner.spin_until(_is_over, <void*>self):
                return False
        elif self.spinner.is_resting() or not self.spinner.spin_until(_is_over, <void*>self):
            with gil:
                self.sleep()
        for rank in range(self.size):
            self.parts[rank] = self.outbox_of(rank) + self.rank * self.stride
            self.headers[rank] = <Header*>(self.step_of(rank) + 1)
        self.begin_next()
        return True

    cdef sleep(self):
        cdef double deadline = deadlines.after(self.mesh.timeout)
        cdef uint32_t seen
        cdef int rank
        add32(&self.control.sleepers, 1)
        try:
            while True:
                # Taken before the look at the steps: a rank that arrived and then left is no loss.
                seen, left = load32(&self.control.signal), self.mesh.left
                full_fence()
                if self.is_over():
                    return
                missing = [
                    self.members[rank]
                    for rank in range(self.size)
                    if load64(self.step_of(rank)) < self.step
                ]
                if missing or load32(&self.control.is_broken):
                    self.mesh.check_wait(missing, left, deadline)
                    with nogil:
                        futex_wait(&self.control.signal, seen, deadline)
                    PyErr_CheckSignals()
        finally:
            add32(&self.control.sleepers, -1)

    def _on_news(self):
        if self.mesh.failure is not None and self.mesh.is_working:
            store32(&self.control.is_broken, 1)
        self.wake()

    def _common_region(self, nbytes):
        if self.rank:
            [(_, block)] = self.mesh.take(self.channel, self.members[:1])
            return memory.region_of(block)
        region = memory.pool.zeros(nbytes)
        for member in self.members[1:]:
            self.mesh.connections[member].send([self.channel], memory.bytes_of(region))
        return region


cdef bint _is_over(void* staging) noexcept nogil:
    return (<NearStagingBuffer>staging).is_over()


cdef class FarStagingBuffer(StagingBuffer):
    """For ranks of several hosts. Each part is copied into a frame."""

    cdef list outboxes, others, frames
    cdef bytearray header_room
    cdef char* own_part

    def __init__(self, mesh, members, channel):
        self.capacity = max(FAR_OUTBOX_BYTES, self.size * libc.PAGE)
        self.outboxes = [memory.prototypes[torch.uint8].new_empty(self.capacity) for _ in "ab"]
        self.others = [member for member in members if member != mesh.rank]
        cdef int rank
        self.header_room = bytearray(self.size * header_bytes(self.size))
        for rank in range(self.size):
            self.headers[rank] = <Header*>(<char*>self.header_room + rank * header_bytes(self.size))
        self.header = self.headers[self.rank]
        self.outbox = <char*><size_t>self.outboxes[0].data_ptr()

    cdef int publish(self, int64_t stride, const int64_t* sizes, bint has_header) except -1 nogil:
        cdef int rank
        with gil:
            header = (<char*>self.header)[: header_bytes(self.size) if has_header else 0].hex()
            for rank in range(self.size):
                if rank != self.rank:
                    connection, block = self.mesh.connections[self.members[rank]], None
                    if sizes[rank] > 0:
                        block = connection.new_block(sizes[rank])
                        part = <size_t>self.outbox + rank * stride
                        libc.copy(block.data_ptr(), part, sizes[rank])
                    connection.send([self.channel, header], block)
        self.own_part = self.outbox + self.rank * stride
        return 0

    cdef int wait(self, bint is_patient) except -1 nogil:
        cdef int rank
        cdef size_t length = header_bytes(self.size)
        if not is_patient:
            return False
        with gil:
            self.frames = self.mesh.take(self.channel, self.others)  # The parts point into these.
            self.frames.insert(self.rank, (["", ""], None))
            for rank in range(self.size):
                (_, header), block = self.frames[rank]
                self.parts[rank] = self.own_part
                if block is not None:
                    self.parts[rank] = <char*><size_t>block.data_ptr()
                if header:
                    memoryview(self.header_room)[rank * length :][:length] = bytes.fromhex(header)
            self.outboxes.reverse()
            self.outbox = <char*><size_t>self.outboxes[0].data_ptr()
        return True
