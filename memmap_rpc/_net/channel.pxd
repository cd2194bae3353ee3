from libc.stdint cimport uint64_t

from memmap_rpc._codec.packing cimport Message
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._net.ring cimport Ring


cdef class Channel:
    cdef Ring incoming  # What a waiter can spin on. None between hosts, and until it is opened.
    cdef int news_fd  # Between hosts, it spins on this instead, and then calls `look`.
    cdef readonly bytes label  # What the end that connected calls itself.
    cdef readonly str refusal  # Why the other end hung up, if it said.
    cdef readonly bint has_hung_up, is_far

    cdef put(self, Message message, double deadline)
    cdef bint try_put(self, Message message) except -1
    cdef void wake(self) noexcept
    cdef bint is_drained(self) noexcept
    cdef object has_started(self, uint64_t id, bint is_async)
    cdef pump(self)
    cdef bint may_have_news(self) noexcept nogil
    cdef look(self)
    cdef bint has_record(self) noexcept
    cdef bint arm(self) noexcept
    cdef void disarm(self) noexcept
    cdef Delivery take(self)
    cdef bint is_closed(self) noexcept
    cdef object ending(self)
    cpdef close(self)
