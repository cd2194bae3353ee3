from memmap_rpc._codec.packing cimport Message
from memmap_rpc._runtime.pool cimport Lane, LeaderFollowers, Source


cdef class Inbox(Source):
    cdef LeaderFollowers pool
    cdef Lane lane
    cdef object server, admit, run, key
    cdef object sender
    cdef readonly bint is_far

    cdef answer(self, Message reply, bint is_last)
