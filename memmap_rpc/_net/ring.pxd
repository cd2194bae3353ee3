from libc.stdint cimport uint32_t, uint64_t


cdef enum:
    CAPACITY = 16 << 20
    CONTROL_BYTES = 1 << 16  # A multiple of every page size.
    RING_BYTES = CONTROL_BYTES + CAPACITY

cdef enum:  # How the reader wants to hear of an urgent record.
    AWAKE  # Not at all: it is looking, or has been woken already.
    DOORBELL
    FUTEX


cdef struct Control:  # Each part has a cache line to itself.
    uint64_t head, urgent, restart
    uint64_t unused_by_writer[5]
    uint64_t tail, weight_read, losses, descriptors_read
    uint64_t started[2]  # The highest ids of the blocking and the other calls that have started.
    uint64_t unused_by_reader[2]
    uint32_t reader


cdef class Ring:
    cdef object mapping
    cdef Control* control
    cdef char* data
    cdef uint64_t position  # The writer's head or the reader's tail, which the other cannot touch.
    cdef uint64_t cursor  # How far into a record the writer or the reader has got.
    cdef uint64_t weight
    cdef bint is_bloated

    cdef bint reserve(self, size_t nbytes) noexcept
    cdef void append(self, const void* source, size_t nbytes) noexcept
    cdef void publish(self, uint64_t weight) noexcept
    cdef uint32_t urge(self) noexcept
    cdef bint is_drained(self) noexcept
    cdef void shrink(self) noexcept

    cdef bint has_record(self) noexcept nogil
    cdef bint ask_for(self, uint32_t signal) noexcept nogil
    cdef Py_ssize_t unread(self) except -1
    cdef void consume(self, void* target, size_t nbytes) noexcept
    cdef void release(self, uint64_t weight) noexcept
