# The two sides of a loan within a host meet in three words of its block's slot:
#
# - `terms` has the flags JOINED, CLAIMED and PARTED.
# - `writes` counts, for a loan in place, the calls whose function changed the tensor's version. For
#   a mirror, it counts the write-backs that have begun.
# - `keeps` counts the calls whose callee kept the tensor.
#
# A mirror has the digests of its chunks behind its data.

from libc.stdint cimport uint64_t

from memmap_rpc._codec.merging cimport Merger
from memmap_rpc._memory.moves cimport Use
from memmap_rpc._memory.pages cimport Digest, chunks_in
from memmap_rpc._memory.region cimport Region
from memmap_rpc._memory.storage cimport Place


cdef enum Way:
    IN_PLACE
    MIRROR
    SENT


cdef inline size_t digests_at(size_t nbytes) noexcept:
    return (nbytes + 63) // 64 * 64


cdef inline size_t mirror_size(size_t nbytes) noexcept:
    return digests_at(nbytes) + chunks_in(nbytes) * sizeof(Digest)


cdef class Loan(Merger):
    cdef uint64_t id
    cdef Way way
    cdef object storage, key
    cdef Place place
    cdef Use use
    cdef Region block  # What the callee is sent, unless the copy is in the message.
    cdef Region home  # The storage's own region, if the loan is in place.
    cdef char* theirs  # The callee's bytes, if they are here and are not the lender's too.
    cdef Digest* digests  # Of the chunks, as both sides last had them.
    cdef bytearray own_digests
    cdef uint64_t writes, keeps  # As they were when the loan began.
    cdef dict holders  # For each call that has this loan, its tensors.
    cdef bint is_spoiled  # A call that was given up may still write to these bytes.

    cdef begin_in_place(self)
    cdef begin_mirror(self)
    cdef bint join(self, Loan other) except -1
    cdef end(self, holder, bint is_answered)
    cdef abandon(self)


cdef class Loans:
    cdef list each
    cdef public bint is_out  # The callee may have the message.

    cdef Loan add(self, storage, list tensors, size_t start, size_t stop, compact, bint is_near)
    cdef void close(self, bint is_answered) noexcept


cdef move_if_due(storage, list tensors)
