# cython: cdivision=True
# distutils: include_dirs = memmap_rpc/_memory
# distutils: depends = memmap_rpc/_memory/pages.h
"""Large copies, and the digests by which a write to a copy is found afterwards."""

import torch


cdef extern from "pages.h" nogil:
    ctypedef struct Sums "Digest":
        uint64_t first, second

    ctypedef struct Pass:
        char* target
        const char* source
        size_t nbytes
        Sums* digests

    void make_key()
    Sums digest_chunk(char* target, const char* chunk, size_t nbytes)
    void run_in_threads(Pass whole, size_t threads)


cdef enum:
    WITH_GIL = 1 << 16  # Such a copy takes 2 us, less than getting the GIL back may.
    FOR_EACH_THREAD = 4 << 20  # Starting a thread takes a tenth of the time of such a copy.

make_key()


cdef Digest digest(const char* chunk, size_t nbytes) noexcept nogil:
    cdef Sums sums = digest_chunk(NULL, chunk, nbytes)
    return Digest(sums.first, sums.second)


cdef size_t threads_for(size_t nbytes) except 0:
    """As many as torch may use, if each has enough to do."""
    if nbytes < 2 * FOR_EACH_THREAD:
        return 1
    return min(nbytes // FOR_EACH_THREAD, <size_t>torch.get_num_threads())


cdef void copy_in(
    size_t threads, char* target, const char* source, size_t nbytes, Digest* digests
) noexcept nogil:
    if nbytes:
        run_in_threads(Pass(target, source, nbytes, <Sums*>digests), threads)


cdef int copy(char* target, const char* source, size_t nbytes, Digest* digests) except -1:
    """Copy unless `target` is NULL, and take each chunk's digest unless `digests` is."""
    cdef size_t threads = threads_for(nbytes)
    if nbytes < WITH_GIL:
        copy_in(1, target, source, nbytes, digests)
        return 0
    with nogil:
        copy_in(threads, target, source, nbytes, digests)
    return 0
