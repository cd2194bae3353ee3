from memmap_rpc._codec.entries cimport Entry


cdef class Policy:
    cdef readonly object threshold
    cdef readonly Py_ssize_t snapshot_from
    cdef readonly bint is_call, is_enabled, by_reference, far, in_autograd, has_carrier


cdef object LEND, SHARE

cdef choose(Entry entry, Policy policy)
cdef share_first(Entry entry, Policy policy)
