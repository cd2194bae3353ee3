cdef class Entry:
    cdef readonly object tensor, storage, scope, source
    cdef readonly bint dense, is_parameter, needs_grad
    cdef readonly Py_ssize_t nbytes
    cdef public str refusal

    cdef fill(self, tensor, scope, of)


cdef class Encoded:
    cdef readonly bytes payload
    cdef readonly object entries, refs
