from libc.stdint cimport uint64_t

from memmap_rpc._codec.packing cimport Message
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._runtime.executor cimport Executor, Lane, Source


cdef class Inbox(Source):
    cdef Executor executor
    cdef Lane lane
    cdef Message quiet_reply  # Whoever is sending it will wake the caller later.
    cdef object server, admit, run, key
    cdef object sender
    cdef readonly bint is_far
    cdef readonly set requests  # The calls that have been read, and not yet answered.
    cdef Lane outbox  # Sends the replies that had no room, in order.
    cdef uint64_t queued_bytes, queued_weight
    cdef bint is_paused

    cdef enqueue(self, Delivery request)
    cdef dequeue(self, Delivery request)
    cdef set_paused(self, bint is_paused)
    cdef uint64_t begin(self, Delivery request) except? 0
    cdef put_off(self, Delivery request, uint64_t before)
    cdef uint64_t* latest_started(self, Delivery request) noexcept
    cdef answer(self, Message reply, bint is_last)
    cdef bint try_answer(self, Message reply, bint is_last) except -1
    cdef announce(self, Message reply, bint is_last)
