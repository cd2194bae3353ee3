"""The lender's side of loans. A loan is one range of a storage, and goes in one of three ways.

- *In place*: the storage has been moved into shared memory, and the callee works on it there.
- As a *mirror*: the callee works on a copy in shared memory, and what it changed is written back
  before the call ends. Calls that are in flight with the same bytes have one mirror.
- *Sent*: the same, but the copy and the changes travel in messages.

The way changes only the speed. A move costs about as much as one mirror of the whole storage, and
a callee that keeps a loan in place pays for about eight. So each storage has a `credit`, in bytes.
It earns it by mirrors that were not kept, and it is moved once the credit covers its size.

The GIL is the only lock here: only the first copy into a mirror lets go of it. The collector is
off while a loan ends or is written back, since a destructor could let another thread in.
"""

cimport cython
from libc.string cimport memcmp

from memmap_rpc._memory import pool, totals
from memmap_rpc._util import private
from memmap_rpc.errors import OutOfMemoryError

from memmap_rpc._memory cimport pages
from memmap_rpc._memory.arena cimport JOINED, PARTED
from memmap_rpc._memory.libc cimport PyGC_Disable, PyGC_Enable, epoch
from memmap_rpc._memory.moves cimport move, obstacle, use
from memmap_rpc._memory.pages cimport CHUNK
from memmap_rpc._memory.pool cimport Pool
from memmap_rpc._memory.storage cimport PRIVATE, new_place, place_of
from memmap_rpc._memory.waits cimport add64, full_fence, load64, replace64


cdef enum:
    COST_OF_KEEPING = 8

cdef str MOVED = "its storage was resized or moved during the call."
cdef dict in_flight = {}  # By id.
cdef dict joinable = {}  # Mirrors, by the bytes that they stand for.
cdef uint64_t loans_made = 0
cdef unsigned long loans_epoch = 0  # A forked child has no part in its parent's loans.


cdef move_if_due(storage, list tensors):
    """`tensors` are all those of the storage that are about to be lent."""
    cdef Place place = place_of(storage)
    if place is None or place.region is not None or place.credit < storage.nbytes():
        return
    try:
        if obstacle(tensors[0], storage) is None and move(storage, tensors, PRIVATE):
            totals.bytes_copied += storage.nbytes()
    except OutOfMemoryError:  # A mirror of the part that is lent may still fit.
        place.credit = 0


@cython.no_gc
cdef class Loan(Merger):
    cdef begin_in_place(self):
        self.way, self.home = IN_PLACE, self.place.region
        self.block = self.home.within(<size_t>self.target - self.home.address, self.nbytes)
        self.writes, self.keeps = self.block.record().writes, self.block.record().keeps
        self.home.loans += 1
        totals.bytes_shared += self.nbytes

    cdef begin_mirror(self):
        cdef const char* source = self.source()
        cdef size_t warm, size = mirror_size(self.nbytes)
        cdef Region block = (<Pool>pool).allocate(size, 0, source, self.nbytes, &warm)
        cdef char* mirror = <char*>block.address
        cdef Digest* digests = <Digest*>(mirror + digests_at(self.nbytes))
        warm = min(warm, self.nbytes)
        pages.copy(mirror, source, warm, digests)
        pages.copy(NULL, mirror + warm, self.nbytes - warm, digests + warm // CHUNK)
        self.way, self.block, self.theirs, self.digests = MIRROR, block, mirror, digests
        joinable[self.key] = self
        totals.bytes_copied += self.nbytes

    cdef bint join(self, Loan other) except -1:
        """Whether this mirror can stand for `other` too, as it does from now on."""
        cdef uint64_t* terms = &self.block.record().terms
        cdef bytearray now = _digests_of(other.source(), self.nbytes)
        if self.is_spoiled or memcmp(<char*>now, self.digests, len(now)):
            return False
        return load64(terms) == JOINED or replace64(terms, 0, JOINED)

    cdef end(self, holder, bint is_answered):
        if not is_answered:
            self.abandon()
        tensors = self.holders.pop(holder)
        if self.way == IN_PLACE:
            self.home.loans -= 1
            if load64(&self.block.record().writes) != self.writes:
                private.increment_version(tensors)
        if self.holders:
            return
        del in_flight[self.id]
        if joinable.get(self.key) is self:
            del joinable[self.key]
        if self.block is not None and load64(&self.block.record().keeps) != self.keeps:
            home = self.place.region
            self.place.credit = 0 if home is None else -COST_OF_KEEPING * <long>home.nbytes
        elif self.way == MIRROR:
            self.place.credit += self.nbytes

    cdef abandon(self):
        """The callee may go on writing, and none of that must reach the lender."""
        cdef Loan other
        cdef uint64_t* terms
        self.is_spoiled = True
        if self.way != IN_PLACE:
            return
        terms = &self.block.record().terms
        if not load64(terms) & PARTED:
            add64(terms, PARTED)
            full_fence()
            self.home.part(False)
        # The storage's other loans in place are mirrors from here on, with the block as the copy.
        for other in in_flight.values():
            if other.home is self.home and other is not self:
                other.is_spoiled |= other.overlaps(self)
                if other.theirs == NULL:
                    other.save_original()
                    other.own_digests = _digests_of(other.source(), other.nbytes)
                    other.digests = <Digest*><char*>other.own_digests
                    other.block.open_window()
                    other.theirs = <char*>other.block.address


cdef bytearray _digests_of(const char* source, size_t nbytes):
    cdef bytearray digests = bytearray(chunks_in(nbytes) * sizeof(Digest))
    pages.copy_in(pages.threads_for(nbytes), NULL, source, nbytes, <Digest*><char*>digests)
    return digests


@cython.no_gc
cdef class Loans:
    """Those of one call. They end with it, or else with this object."""

    def __cinit__(self):
        global loans_epoch
        self.each = []
        if loans_epoch != epoch:
            loans_epoch = epoch
            in_flight.clear()
            joinable.clear()

    def __dealloc__(self):
        self.close(not self.is_out)

    cdef Loan add(self, storage, list tensors, size_t start, size_t stop, compact, bint is_near):
        """Lend a range of a storage, in which `tensors` lie.

        `compact` is None, or the elements of the only tensor without the gaps between them.
        """
        global loans_made
        cdef Loan other, loan = Loan.__new__(Loan)
        loan.aim_at(storage.data_ptr() + start, stop - start, tensors, compact)
        loan.key = <size_t>loan.target, stop - start, loan.geometry
        holder = <size_t><void*>self
        if is_near and (other := joinable.get(loan.key)) is not None and other.join(loan):
            other.holders[holder] = other.holders.get(holder, []) + tensors
            self.each.append(other)
            return other
        loan.id = loans_made = loans_made + 1
        loan.storage, loan.way, loan.holders = storage, SENT, {holder: tensors}
        loan.place = place_of(storage) or new_place(storage, None, PRIVATE)
        loan.use = use(<size_t>loan.target, stop - start)
        if is_near and compact is None and _lends_in_place(loan.place):
            loan.begin_in_place()
        for other in in_flight.values():  # Where two loans may write, a merge needs the old bytes.
            if other.overlaps(loan) and not (other.way == loan.way == IN_PLACE):
                (other if loan.way == IN_PLACE else loan).save_original()
        if loan.has_gaps and loan.way != IN_PLACE:
            loan.save_original()
        in_flight[loan.id] = loan
        self.each.append(loan)
        if is_near and loan.way != IN_PLACE:
            loan.begin_mirror()
        return loan

    def end(self, bint is_answered):
        """If the call was not answered, its callee may still be at work."""
        self.close(is_answered)

    cdef void close(self, bint is_answered) noexcept:
        cdef Loan loan
        cdef bint was_collecting = PyGC_Disable()
        # A tensor that dies lets another thread in, so none may until all the loans have ended.
        each, self.each, tensors = self.each, [], []
        try:
            for loan in each if loans_epoch == epoch and in_flight is not None else ():
                if in_flight.get(loan.id) is loan and <size_t><void*>self in loan.holders:
                    tensors.append(loan.holders[<size_t><void*>self])
                    loan.end(<size_t><void*>self, is_answered)
        finally:
            if was_collecting:
                PyGC_Enable()


cdef bint _lends_in_place(Place place) noexcept:
    if place.region is None or place.role != PRIVATE or place.region.is_parted:
        return False
    return place.credit > 0 or place.region.loans > 0


def write_back(list changes):
    """Take in what a callee has changed. Returns None, or else why that could not be done.

    Each change has a loan's id and a range of its bytes. A sent one also has those bytes, and the
    digests that their chunks had on arrival.
    """
    cdef bint was_collecting = PyGC_Disable()
    try:
        for loan_id, start, stop, data, digests in changes:
            if (loan := in_flight.get(loan_id)) is not None:  # Or else the call has been given up.
                if (problem := _write_back(loan, start, stop, data, digests)) is not None:
                    if joinable.get((<Loan>loan).key) is loan:  # It has what the tensor has not.
                        del joinable[(<Loan>loan).key]
                    shape = tuple(next(iter((<Loan>loan).holders.values()))[0].shape)
                    return f"Cannot write back a lent tensor of shape {shape}: {problem}"
    finally:
        if was_collecting:
            PyGC_Enable()
    return None


cdef bint _has_moved(Loan loan) except -1:
    start, nbytes = loan.storage.data_ptr(), loan.storage.nbytes()
    return not start <= loan.use.address <= start + nbytes - loan.use.nbytes


cdef str _write_back(Loan loan, size_t start, size_t stop, data, bytes digests):
    cdef Loan other
    cdef const char* theirs = loan.theirs + start
    cdef Digest* known = loan.digests + start // CHUNK
    if loan.way == IN_PLACE and _has_moved(loan):
        return MOVED
    if start % CHUNK or not start < stop <= loan.nbytes or (data is None) == (loan.theirs == NULL):
        return "the callee named bytes that it was not lent."
    if data is not None:
        if (data.nbytes, len(digests)) != (stop - start, chunks_in(stop - start) * sizeof(Digest)):
            return "the callee sent other bytes than it named."
        copy_of_digests = bytearray(digests)
        theirs, known = <char*><size_t>data.data_ptr(), <Digest*><char*>copy_of_digests
    elif loan.way == MIRROR:
        add64(&loan.block.record().writes, 1)
        full_fence()
    if not loan.differs(theirs, known, start, stop):
        return None
    if loan.is_spoiled:
        return "a call that timed out or failed had it too, and may still be writing to it."
    if _has_moved(loan):
        return MOVED
    for other in in_flight.values():
        if other is not loan and other.way != IN_PLACE and other.overlaps(loan):
            other.save_original()
    problem = loan.merge(theirs, known, start, stop)
    for tensors in loan.holders.values():
        private.increment_version(tensors)
    return problem
