# cython: cdivision=True
"""Writing the changes that were made to a copy into the tensors that it was taken from.

Only chunks whose digest has changed are looked at. If nothing else can have written to the target,
such a chunk is copied whole. Otherwise the original bytes have been saved, and each element that
differs from those is written, unless the target's differs too. All this holds the GIL, so no two
merges interleave.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from libc.stdint cimport uint32_t
from libc.string cimport memcmp, memcpy

from memmap_rpc._memory cimport pages
from memmap_rpc._memory.pages cimport CHUNK, differ, digest


cdef extern from * nogil:
    """
    #include <errno.h>
    #include <linux/futex.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    /* The kernel adds 0 to the word, and so reports what would be a SIGSEGV for us. */
    static int is_read_only(uint32_t *word) {
        int add_nothing = FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0);
        uint32_t unused = 0;
        return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word, add_nothing) < 0
            && errno == EFAULT;
    }
    """
    bint is_read_only(uint32_t* word)


cdef enum:
    MAX_DIMS = 64  # Of a length above 1. With more, the number of elements would overflow.

cdef str CONFLICT = (
    "the caller changed it during the call, or another call changed the same elements. Wait for "
    "a call before you change its argument, or send share(tensor)."
)


@cython.no_gc
cdef class Merger:
    cdef aim_at(self, size_t target, size_t reach, list tensors, compact):
        self.target, self.reach, self.nbytes, self.has_gaps = <char*>target, reach, reach, True
        for tensor in tensors:
            self.itemsize = max(self.itemsize, <size_t>tensor.itemsize)
            if self.has_gaps and tensor.nbytes == reach:
                self.has_gaps = not (tensor.is_contiguous() or _is_permuted(tensor))
        if compact is not None:
            steps = [stride * self.itemsize for stride in tensor.stride()]
            self.geometry = tuple([each for each in zip(tensor.shape, steps) if each[0] > 1])[::-1]
            self.nbytes, self.original = compact.nbytes, compact
            self.saved = <char*><size_t>compact.data_ptr()

    cdef bint overlaps(self, Merger other) noexcept:
        return self.target < other.target + other.reach and other.target < self.target + self.reach

    cdef save_original(self):
        if self.original is None:
            self.original = PyByteArray_FromStringAndSize(NULL, self.nbytes)
            self.saved = <char*><bytearray>self.original
            threads = pages.threads_for(self.nbytes)
            pages.copy_in(threads, self.saved, self.target, self.nbytes, NULL)

    cdef const char* source(self) noexcept:
        """Where the copy is to be taken from."""
        return self.target if self.saved == NULL else self.saved

    cdef bint differs(self, const char* theirs, Digest* known, size_t start, size_t stop) noexcept:
        """`theirs` and `known` are the copy and its digests, from the byte `start` on."""
        cdef size_t at, nbytes = stop - start
        for at in range(0, nbytes, CHUNK):
            if differ(digest(theirs + at, min(<size_t>CHUNK, nbytes - at)), known[at // CHUNK]):
                return True
        return False

    cdef str merge(self, const char* theirs, Digest* known, size_t start, size_t stop):
        """Returns None, or why it had to stop. It brings `known` up to date."""
        cdef char chunk[CHUNK]  # Another call may be writing to the copy.
        cdef char* target
        cdef size_t at, nbytes
        cdef Digest now
        if is_read_only(<uint32_t*>(<size_t>self.target // 4 * 4)):
            return "its memory is read-only. Send by_value(tensor) if the callee may change a copy."
        for at in range(start, stop, CHUNK):
            nbytes, target = min(<size_t>CHUNK, stop - at), self.target + at
            memcpy(chunk, theirs + at - start, nbytes)
            now = digest(chunk, nbytes)
            if not differ(now, known[(at - start) // CHUNK]):
                continue
            if differ(digest(self.source() + at, nbytes), known[(at - start) // CHUNK]):
                return CONFLICT
            if self.saved == NULL:
                memcpy(target, chunk, nbytes)
            elif self.merge_elements(chunk, at, nbytes):
                memcpy(self.saved + at, chunk, nbytes)
            else:
                return CONFLICT
            known[(at - start) // CHUNK] = now
        return None

    cdef bint merge_elements(self, const char* chunk, size_t start, size_t nbytes) except -1:
        """Returns False if an element was changed on both sides."""
        cdef size_t at = 0, width, index, dim, ndim = len(self.geometry or ())
        cdef size_t sizes[MAX_DIMS]
        cdef size_t strides[MAX_DIMS]
        cdef const char* original = self.saved + start
        cdef char* target
        for dim in range(ndim):
            sizes[dim], strides[dim] = self.geometry[dim]
        while at < nbytes:
            width = min(self.itemsize, nbytes - at)
            if memcmp(chunk + at, original + at, width):
                target, index = self.target + start + at, (start + at) // self.itemsize
                if self.geometry is not None:
                    target = self.target
                    for dim in range(ndim):
                        target += index % sizes[dim] * strides[dim]
                        index //= sizes[dim]
                if memcmp(target, original + at, width):
                    return False
                memcpy(target, chunk + at, width)
            at += width
        return True


cdef bint _is_permuted(tensor) except -1:
    """Whether it would be contiguous with its dimensions in another order."""
    cdef Py_ssize_t size, stride, count = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size != 1 and stride != count:
            return False
        count *= size
    return True
