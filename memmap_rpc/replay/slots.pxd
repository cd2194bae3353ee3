from libc.stdint cimport int64_t, uint32_t, uint64_t

from memmap_rpc.replay.tree cimport Tree


cdef struct Counters:  # This is a stored format. Writers and samplers each have a cache line.
    uint64_t next_key
    uint64_t admitted  # Rows that the rate limit has let in.
    uint64_t inserted  # Rows whose call has finished.
    uint64_t highest  # The largest leaf so far, as the bits of a float64.
    uint64_t reserved  # In a sparse file, this many slots have disk space.
    uint64_t writers  # How many numbers have been given to writers.
    uint64_t horizon  # No further row may appear under a key below this: see `Slots.seal`.
    uint64_t unused
    uint64_t sampled
    uint64_t unused_too[7]
    uint64_t stopped
    uint64_t waiting  # Not 0 if somebody may be asleep on the signal.
    uint64_t pausing  # Not 0 if a reader asks the writers for a short pause.
    uint32_t signal


cdef struct Links:  # The keys of the rows around this one, in its episode or its `extend` call.
    int64_t previous  # -1 for the first row.
    uint64_t next  # Until there is one, the complement of this row's own key.


cdef struct Column:
    char* data
    size_t nbytes  # Of one row.


cdef class Slots:
    cdef readonly object region, layout, description
    cdef readonly uint64_t capacity
    cdef object locks
    cdef bint is_closed, has_priorities, has_limit
    cdef uint64_t min_size
    cdef double ratio, slack
    cdef Counters* counters
    cdef uint64_t* stamps
    cdef uint64_t* leaves
    cdef Links* links
    cdef Column* columns
    cdef Tree counts, sums, minima
    # This process writes under a number, and holds the lock of that number for as long as it lives.
    cdef uint64_t writer, writer_epoch
    cdef int lock_fd
    cdef int64_t first_lock

    cdef uint64_t filled(self) noexcept nogil
    cdef bint is_alive(self, uint64_t writer) noexcept nogil
    cdef int admit(self, uint64_t rows, timeout) except -1
    cdef bint holds_back_writers(self, uint64_t admitted) noexcept
    cdef bint holds_back_samplers(self, uint64_t sampled) noexcept
    cdef void wake(self) noexcept nogil
    cdef void raise_highest(self, double leaf) noexcept nogil
    cdef uint64_t leaf_bits(self, uint64_t key, double leaf) noexcept nogil
    cdef void refresh_trees(self, uint64_t first, uint64_t last) noexcept nogil
    cpdef reserve(self, uint64_t count)
    cpdef check_open(self)
