from memmap_rpc._runtime.executor cimport Executor, Lane

cdef class Batcher


cdef class Ticket:
    cdef Batcher batcher
    cdef object owner  # The object, if the function is a method.
    cdef tuple kind  # The same for all calls that can be in one batch.
    cdef list leaves
    cdef Py_ssize_t rows
    cdef double made_at
    cdef Executor executor
    # Its result goes either to a request of a server's, or to a future.
    cdef object server, inbox, request, future

    cdef hand_in(self, Executor executor, Lane lane)
    cdef bint refuse(self) except -1
    cdef answer(self, result)


cdef class Batcher:
    cdef readonly object func, name
    cdef readonly Py_ssize_t max_size
    cdef readonly double max_wait
    cdef readonly bint stacks, is_method
    cdef dict switches  # By a parameter's position and name: the types that are not gathered.


cpdef ticket_maker(func)
