from libc.stdint cimport uint32_t, uint64_t

from memmap_rpc._memory.libc cimport Descriptor
from memmap_rpc._memory.waits cimport Spinner
from memmap_rpc._net.channel cimport Channel


cdef class Lane:
    cdef int limit, running
    cdef object waiting


cdef class Task:
    cdef object function
    cdef tuple args
    cdef Lane lane
    cdef double patience  # The seconds for which it may keep other tasks from starting.


cdef class Source:
    cdef Channel connection
    cdef bint is_hot, is_being_read

    cdef Task read(self)
    cdef bint has_news(self) noexcept


cdef class Executor:
    cdef Descriptor poller, bell
    cdef dict watchers
    cdef uint64_t keys
    cdef object ready, deferred
    cdef double deferred_at
    cdef unsigned long newest  # The newest task's thread, or 0 if that has ended or is blocked.
    cdef double slow_at  # When the newest task begins to count as slow.
    cdef uint32_t standby_calls  # The standby wakes early if this changes.
    cdef list hot
    cdef Py_ssize_t turn
    cdef Spinner spinner
    cdef set threads
    cdef int free  # Threads that are not running a task.
    cdef int busy
    cdef uint32_t waking  # Threads that have left the poller and wait for the GIL.
    cdef uint32_t news  # Changes when the thread that spins must look up.
    cdef bint is_spinning, is_summoned, has_standby, will_recruit
    cdef bint is_closed

    cdef Task admit(self, function, tuple args, Lane lane)
    cpdef submit(self, function, tuple args=*, Lane lane=*)
    cdef defer(self, function, Lane lane)
    cpdef void note_blocked(self) noexcept
    cdef void notice(self, Source source) noexcept
    cdef void summon(self) noexcept
    cdef Task next_task(self)
    cdef Task take_task(self)
    cdef stand_by(self)
    cdef Task read_hot(self)
    cdef bint spin(self) except -1
    cdef bint cool(self) except -1
    cdef bint sleep(self) except -1
    cdef void hand_over(self) noexcept
    cdef recruit(self)
    cdef run(self, Task task)
