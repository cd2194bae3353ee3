from memmap_rpc._runtime.client cimport Call
from memmap_rpc._runtime.owned cimport Owned


cdef class Ref:
    cdef public object _owner, _id
    # In the owner, `_owned` keeps the value alive. Elsewhere, `_token` does.
    cdef public object _token
    cdef public Owned _owned
    cdef readonly Call _creation  # The call that makes the value, if it was made from here.
    cdef readonly double _timeout  # That call's.


cpdef Ref new_ref(owner, ref_id, token, Owned owned)
