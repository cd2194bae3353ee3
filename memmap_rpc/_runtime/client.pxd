from libc.stdint cimport uint32_t, uint64_t

from memmap_rpc._codec.loans cimport Loans
from memmap_rpc._codec.packing cimport Message
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._memory.waits cimport Spinner
from memmap_rpc._net.channel cimport Channel
from memmap_rpc._net.ring cimport Ring
from memmap_rpc._runtime.executor cimport Executor, Lane

cdef class Client


cdef class Call:
    cdef Client client
    cdef uint64_t id
    cdef readonly double deadline
    cdef uint32_t done
    cdef int waiters, sleepers
    cdef object callback
    cdef Loans loans
    cdef readonly object outcome
    cdef bint observed
    cdef int kind
    cdef str function
    cdef double made_at

    cdef finish(self, outcome)
    cdef leave_to_executor(self)


cdef class Token:
    cdef Client owner
    cdef object ref, number


cdef class Client:
    cdef Executor executor
    cdef set abandoned  # The functions of the calls that were given up during this pause.
    cdef Lane callbacks
    cdef Channel connection
    cdef object key
    cdef dict pending  # By id. None stands for a call that was given up, but not yet answered.
    cdef list unclaimed  # Calls that have ended, and whose callbacks may not have run.
    cdef Call leader
    cdef Ring led  # The ring that the leader waits on, if it is near.
    cdef Spinner spinner
    cdef int senders
    cdef uint32_t quiet_posts
    cdef readonly set held  # Tokens stay here until the owner has been told of their end.
    cdef readonly list dropped
    cdef readonly dict unopened  # The notes of replies, by id, until their refs are registered.
    cdef public bint will_flush, is_used
    cdef double next_check
    cdef bint is_paused  # The callee has asked for no more asynchronous calls for now.
    cdef size_t sent_blindly  # The bytes of such calls since the last look for that notice.

    cpdef post(self, Message message, items, double deadline, bint is_quiet=*)
    cpdef Call start(self, Message message, items, double deadline, callback=*)
    cdef request(self, Message message, items, double deadline, Call after)
    cdef Call new_call(self, Message message, double deadline)
    cdef Channel send(self, Message message, items, double deadline, Call call, bint is_quiet)
    cdef look_for_pause(self, Message message)
    cdef bint must_pause(self, Message message) except -1
    cdef await_resumption(self, Channel connection, double deadline)
    cdef flush_soon(self)
    cdef wait(self, Call call)
    cdef lead(self, Call call, bint spins)
    cpdef drain(self)
    cdef set_aside(self, Call call)
    cdef discard(self, Delivery reply)
    cdef give_up(self, Call call)
    cdef has_started(self, Call call)
    cdef detach(self)
    cdef lose(self, Channel connection, cause)
    cdef abort(self, Call call, cause)
