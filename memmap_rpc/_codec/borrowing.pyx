"""The callee's side of loans: finding what it changed, and making what it keeps its own."""

import torch

from memmap_rpc import _memory as memory
from memmap_rpc.errors import SharingError

from memmap_rpc._codec.buffers cimport malformed
from memmap_rpc._codec.loans cimport SENT, IN_PLACE, MIRROR, digests_at, mirror_size
from memmap_rpc._memory cimport pages
from memmap_rpc._memory.arena cimport CLAIMED, PARTED, Arena
from memmap_rpc._memory.pages cimport CHUNK, chunks_in, differ
from memmap_rpc._memory.storage cimport LENT, PRIVATE, new_place, place_of, storage_in
from memmap_rpc._memory.waits cimport add64, full_fence, load64, replace64

cdef object as_lent = memory.as_lent, end_loan = memory.end_loan


cdef Borrowed borrow_region(uint64_t id, Way way, Region region, size_t nbytes):
    cdef size_t size = mirror_size(nbytes) if way == MIRROR else nbytes
    if not (region.segment.id and 0 < nbytes <= size == region.nbytes) or region.loans:
        malformed("its pieces do not match its handles")
    cdef Arena arena = <Arena>region.segment
    # Keeping it makes its addresses private, so they must be those of no other region.
    if way == IN_PLACE or arena.marks(arena.seat)[region.slot] > 1:
        region.open_window()
    region.nbytes, region.loans = nbytes, 1
    cdef Borrowed borrowed = _new(id, way, storage_in(region, LENT), region.address, nbytes)
    borrowed.region, borrowed.digests = region, <Digest*>(region.address + digests_at(nbytes))
    return borrowed


cdef Borrowed borrow_value(uint64_t id, storage):
    new_place(storage, None, LENT)
    cdef Borrowed borrowed = _new(id, SENT, storage, storage.data_ptr(), storage.nbytes())
    borrowed.own_digests = _digests_of(borrowed.address, borrowed.nbytes)
    borrowed.digests = <Digest*><char*>borrowed.own_digests
    return borrowed


cdef Borrowed _new(uint64_t id, Way way, storage, size_t address, size_t nbytes):
    cdef Borrowed borrowed = Borrowed.__new__(Borrowed)
    borrowed.id, borrowed.way, borrowed.storage = id, way, storage
    borrowed.place, borrowed.address, borrowed.nbytes = place_of(storage), address, nbytes
    borrowed.tensors, borrowed.on_loan = [], []
    return borrowed


cdef bytearray _digests_of(size_t address, size_t nbytes):
    cdef bytearray digests = bytearray(chunks_in(nbytes) * sizeof(Digest))
    pages.copy(NULL, <char*>address, nbytes, <Digest*><char*>digests)
    return digests


cdef class Borrowed:
    """One loan, from the arrival of its call to that call's end."""

    cdef add(self, tensor, bint stays_plain):
        self.tensors.append((tensor, tensor._version))
        if not stays_plain:
            as_lent(tensor, self.on_loan)

    cdef tuple end(self):
        """Returns a change for `write_back`, or None. Call it once the arguments are dropped."""
        cdef bint is_written = any([tensor._version != then for tensor, then in self.tensors])
        cdef bint has_moved = self.storage.data_ptr() != self.address
        cdef tuple change = None
        if has_moved:
            is_written = is_written or self.differs_where_it_is_now()
        elif self.way == SENT:
            change = self.changes()
        self.tensors = self.storage = None
        self.place.role = PRIVATE
        end_loan(self.on_loan)
        if self.region is not None:
            record = self.region.record()
            if self.way == MIRROR:
                change = self.changes()
            else:
                add64(&record.writes, is_written)
                full_fence()
                if load64(&record.terms) & PARTED:
                    change = self.id, 0, self.nbytes, None, None
            if self.place.region is not None:  # Its storage lives on.
                add64(&record.keeps, 1)
                # By the lender, as it is now.
                is_needed = change is not None or self.way == IN_PLACE
                if is_needed or not replace64(&record.terms, 0, CLAIMED):
                    self.region.part(True)
            self.region.loans, self.region = 0, None
        if has_moved and is_written:
            raise SharingError(
                "Cannot write back a lent tensor whose storage the callee has grown or moved, as "
                "resize_(), out= and share_memory_() do. Do that to a clone(), or send by_value()."
            )
        return change

    cdef bint differs_where_it_is_now(self) except -1:
        if self.storage.nbytes() != self.nbytes:
            return True
        now = _digests_of(self.storage.data_ptr(), self.nbytes)
        if self.way == SENT:
            return now != self.own_digests
        return now != _digests_of(self.address, self.nbytes)

    cdef tuple changes(self):
        """The bytes of a copy from its first changed chunk to its last."""
        cdef bytearray digests = _digests_of(self.address, self.nbytes)
        cdef Digest* now = <Digest*><char*>digests
        cdef size_t first = 0, end = chunks_in(self.nbytes)
        while first < end and not differ(now[first], self.digests[first]):
            first += 1
        while first < end and not differ(now[end - 1], self.digests[end - 1]):
            end -= 1
        full_fence()
        if self.way == MIRROR and load64(&self.region.record().writes):
            return self.id, 0, self.nbytes, None, None  # Another call's write-back alters digests.
        if first == end:
            return None
        start, stop = first * CHUNK, min(end * CHUNK, self.nbytes)
        if self.way == MIRROR:
            return self.id, start, stop, None, None
        data = memory.view_of(self.storage, torch.uint8, start, (stop - start,), (1,))
        data = data.clone()  # The callee may keep the tensor, and write on while this travels.
        known = bytes(self.own_digests[first * sizeof(Digest) : end * sizeof(Digest)])
        return self.id, start, stop, data, known
