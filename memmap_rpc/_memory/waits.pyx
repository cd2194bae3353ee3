"""Waiting for another process: a brief spin while that pays, and then sleep on a futex."""

from libc.limits cimport INT_MAX
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from * nogil:
    """
    #include <sched.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    enum { WAIT_UNTIL_CHANGED = 0, WAKE_WAITERS = 1 };
    #if defined(__x86_64__)
    #define mm_relax() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define mm_relax() __asm__ volatile("yield")
    #else
    #define mm_relax()
    #endif
    """
    enum: SYS_futex, WAIT_UNTIL_CHANGED, WAKE_WAITERS
    long syscall(long number, ...)
    int sched_yield()
    void relax "mm_relax"()


# The spin must outlast a call that runs on cold caches. Otherwise one sleep makes every later call
# sleep too.
cdef double SPIN_SECONDS = 1e-3
# A spin keeps its core for this long between two yields, unless another thread wants the core.
cdef double TURN_SECONDS = 5e-6
# A yield that nobody takes up returns within 1 us.
cdef double LONE_YIELD_SECONDS = 2e-6
# Reading the clock, unlike a pause, slows the other thread of the same physical core.
cdef int LOOKS_PER_CLOCK = 32
cdef int MAX_REST = 256
cdef double LONGEST_SLEEP = 86_400


cdef bint is_readable(int fd) noexcept nogil:
    cdef pollfd watched = pollfd(fd, POLLIN, 0)
    return poll(&watched, 1, 0) != 0


cdef double now() noexcept nogil:
    """The clock of `time.monotonic`."""
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef void futex_wait(uint32_t* word, uint32_t seen, double deadline) noexcept nogil:
    """Sleep unless `word` has moved on from `seen`. This may return early, as on a signal."""
    cdef double seconds = min(max(deadline - now(), 0), LONGEST_SLEEP)
    cdef timespec limit
    limit.tv_sec = <long>seconds
    limit.tv_nsec = <long>(1e9 * (seconds - limit.tv_sec))
    syscall(SYS_futex, word, WAIT_UNTIL_CHANGED, seen, &limit)


cdef void futex_wake(uint32_t* word) noexcept nogil:
    syscall(SYS_futex, word, WAKE_WAITERS, INT_MAX)


def fence():
    """Keep this thread's memory accesses from passing this point."""
    full_fence()


def compare_exchange(size_t address, uint64_t old, uint64_t new):
    """If the 64-bit word at `address` is `old`, make it `new` and return True, all at once."""
    return replace64(<uint64_t*>address, old, new)


cdef class Futex:
    """A 32-bit word in shared memory, on which processes sleep until it changes."""

    cdef object region
    cdef uint32_t* word

    def __cinit__(self, region, size_t offset):
        self.region = region
        self.word = <uint32_t*>(<size_t>region.address + offset)

    def read(self):
        """Read this before checking the condition, and pass it to `wait`."""
        return load32(self.word)

    def wait(self, uint32_t seen, seconds):
        """Sleep unless the word has moved on from `seen`. This may return early."""
        cdef double deadline = now() + (LONGEST_SLEEP if seconds is None else seconds)
        with nogil:
            futex_wait(self.word, seen, deadline)

    def wake_all(self):
        add32(self.word, 1)
        futex_wake(self.word)


cdef class Spinner:
    """Spins for one kind of event, and learns whether it comes soon enough for that to pay.

    Waking a sleeping process takes longer than a whole call between two that are awake. The spin
    yields its core, so it does little harm when the other process needs that core.
    """

    def __cinit__(self, double seconds=SPIN_SECONDS):
        self.seconds = seconds

    cdef bint is_resting(self) noexcept nogil:
        """Ask before each spin. After spins that failed, a growing number of waits do without."""
        if not self.rest:
            return False
        self.rest -= 1
        return True

    cdef bint spin_until(self, Condition is_ready, void* context) noexcept nogil:
        """Whether the event came. If it did not, the caller goes to sleep."""
        cdef double time = now()
        cdef double deadline = time + self.seconds, turn_ends = time + TURN_SECONDS, before
        cdef int _
        while not is_ready(context):
            if self.is_crowded or time > turn_ends:
                before = time
                sched_yield()
                time = now()
                self.is_crowded = time - before > LONE_YIELD_SECONDS
                turn_ends = time + TURN_SECONDS
                if time > deadline:  # A yield that lost the core for long is a failure too.
                    return self.learn(False)
            else:
                for _ in range(LOOKS_PER_CLOCK):
                    relax()
                    if is_ready(context):
                        return self.learn(True)
                time = now()
        return self.learn(True)

    cdef bint learn(self, bint came) noexcept nogil:
        if came:
            self.penalty = 0
        else:
            self.rest, self.penalty = self.penalty, min(2 * self.penalty + 1, MAX_REST)
        return came
