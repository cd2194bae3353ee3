from memmap_rpc._codec.entries cimport Encoded

cpdef Encoded encode(value, dialect=*)
cdef object decode_at(const char* data, size_t nbytes, tensors, refs)
cdef str first_name(const char* data, size_t nbytes)
