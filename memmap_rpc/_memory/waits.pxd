from libc.stdint cimport uint32_t, uint64_t


cdef extern from * nogil:
    """
    #include <stdatomic.h>
    #include <stdint.h>
    #define mm_load(bits, p) \
        atomic_load_explicit((_Atomic uint##bits##_t *)(p), memory_order_acquire)
    #define mm_store(bits, p, v) \
        atomic_store_explicit((_Atomic uint##bits##_t *)(p), v, memory_order_release)
    #define mm_load32(p) mm_load(32, p)
    #define mm_load64(p) mm_load(64, p)
    #define mm_store32(p, v) mm_store(32, p, v)
    #define mm_store64(p, v) mm_store(64, p, v)
    #define mm_exchange32(p, v) atomic_exchange((_Atomic uint32_t *)(p), v)
    #define mm_add32(p, v) atomic_fetch_add((_Atomic uint32_t *)(p), v)
    #define mm_add64(p, v) atomic_fetch_add((_Atomic uint64_t *)(p), v)
    #define mm_fence() atomic_thread_fence(memory_order_seq_cst)
    #define mm_read_fence() atomic_thread_fence(memory_order_acquire)
    #define mm_write_fence() atomic_thread_fence(memory_order_release)
    static inline int mm_replace64(uint64_t *p, uint64_t old, uint64_t new) {
        return atomic_compare_exchange_strong((_Atomic uint64_t *)p, &old, new);
    }
    """
    uint32_t load32 "mm_load32"(uint32_t* word)
    uint64_t load64 "mm_load64"(uint64_t* word)
    void store32 "mm_store32"(uint32_t* word, uint32_t value)
    void store64 "mm_store64"(uint64_t* word, uint64_t value)
    uint32_t exchange32 "mm_exchange32"(uint32_t* word, uint32_t value)
    uint32_t add32 "mm_add32"(uint32_t* word, int amount)
    uint64_t add64 "mm_add64"(uint64_t* word, uint64_t amount)
    bint replace64 "mm_replace64"(uint64_t* word, uint64_t old, uint64_t new)
    void full_fence "mm_fence"()
    void read_fence "mm_read_fence"()
    void write_fence "mm_write_fence"()
    void prefetch "__builtin_prefetch"(const void* address)


cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events, revents
    enum: POLLIN, POLLRDHUP
    int poll(pollfd* fds, int count, int milliseconds)


ctypedef bint (*Condition)(void* context) noexcept nogil

cdef bint is_readable(int fd) noexcept nogil
cdef double now() noexcept nogil
cdef void futex_wait(uint32_t* word, uint32_t seen, double deadline) noexcept nogil
cdef void futex_wake(uint32_t* word) noexcept nogil


cdef class Spinner:
    cdef double seconds
    cdef int rest, penalty
    cdef bint is_crowded

    cdef bint is_resting(self) noexcept nogil
    cdef bint spin_until(self, Condition is_ready, void* context) noexcept nogil
    cdef bint learn(self, bint came) noexcept nogil
