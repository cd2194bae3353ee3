cdef class Owned:
    cdef readonly object id
    cdef public object value
    cdef readonly bint is_ready
    # The holder and the giver of each token. The creator's is None until its call is read.
    cdef dict tokens
    cdef readonly set early  # None until there is one.
    cdef list waiters

    cpdef set(self, value)
    cdef notify(self)


cdef class Table:
    cdef object acquire, release
    cdef readonly dict owned

    cpdef Owned find(self, ref_id)
    cpdef Owned get(self, ref_id)
    cpdef grant(self, Owned owned, token, holder, giver)
    cpdef list drop(self, tokens, bint if_known=*)
