"""Which storages lie in shared memory, and in what role.

Identity lives on the storage, because `.view()` and its kin return plain tensors.
"""

from multiprocessing.reduction import ForkingPickler

import torch
from tensordict import MemoryMappedTensor
from torch.multiprocessing.reductions import reduce_storage

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport uint64_t

from memmap_rpc._memory import files
from memmap_rpc._memory.handle import Portable
from memmap_rpc._memory.region import shared_at
from memmap_rpc.errors import SharingError

from memmap_rpc._memory.arena cimport PARTED, Arena
from memmap_rpc._memory.waits cimport add64, load64

GROWN = (
    "A shared tensor has left its shared memory, because resize_() or out= made its storage grow. "
    "Create it with its final size, or send a clone()."
)

cdef str PLACE = "_memmap_rpc_place"  # The attribute of a storage that has its Place.
cdef object Tensor = torch.Tensor, frombuffer = torch.frombuffer, uint8 = torch.uint8
cdef bint has_taught_multiprocessing = False


@cython.no_gc
cdef class Place:
    """What is known of one storage. The two methods stand in for torch's own on a shared one."""

    def is_shared(self):
        return self.region is not None

    def stay(self):
        if self.region is None:
            raise SharingError(GROWN)


@cython.no_gc
cdef class _Anchor:
    """The owner of a storage's bytes. Torch drops it when the storage dies or moves elsewhere."""

    cdef Place place

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        region = self.place.region
        PyBuffer_FillInfo(buffer, self, <void*>region.address, region.nbytes or 1, False, flags)

    def __dealloc__(self):
        region = self.place.region  # The old buffer shows its block, and so must go first.
        if region is not None and region.loans and self.place.role == PRIVATE:
            if not load64(&region.record().terms) & PARTED:  # Its callees must know of the move.
                add64(&region.record().terms, PARTED)
        self.place.region = self.place.old_buffer = None


cdef Place place_of(storage):
    return getattr(storage, PLACE, None)


cdef Place new_place(storage, Region region, Role role):
    cdef Place place = Place.__new__(Place)
    place.region = region
    set_role(storage, place, role)
    return place


cdef set_role(storage, Place place, Role role):
    """These are attributes and not a subclass, because torch.save knows storages by exact type."""
    cdef dict attributes = storage.__dict__
    cdef Region region = place.region
    attributes[PLACE], place.role = place, role
    if region is not None and region.is_plain != (role != SHARED):
        region.set_plain(role != SHARED)
    if role == SHARED:
        attributes["is_shared"] = place.is_shared
        attributes["_share_fd_cpu_"] = attributes["_share_filename_cpu_"] = place.stay
        if region.segment.id:
            (<Arena>region.segment).is_shared[region.slot] = True
        if not has_taught_multiprocessing:
            _teach_multiprocessing()


cdef anchored(Place place, dtype):
    """A flat tensor that keeps the region of `place` alive until its last view dies."""
    cdef _Anchor anchor = _Anchor.__new__(_Anchor)
    anchor.place = place
    return frombuffer(anchor, dtype=dtype)


cdef storage_in(Region region, Role role):
    """A storage for `region`. A file that started out in this process gets its own one back."""
    if region.segment.origins and (origin := files.origin_of(region)) is not None:
        return origin
    cdef Place place = Place.__new__(Place)
    place.region = region
    storage = anchored(place, uint8).untyped_storage()
    if not region.nbytes:
        storage = storage[0:0]
    make_resizable(storage)
    set_role(storage, place, role)
    return storage


def shared_storage(Region region not None):
    return storage_in(region, SHARED)


def is_lent(storage):
    place = place_of(storage)
    return place is not None and place.role == LENT


cpdef Region locate(tensor, storage, bint with_torchs=True):
    """The region of a dense tensor that is shared, or None for a plain one.

    `with_torchs` says whether `share_memory_()` alone makes a tensor a shared one.
    """
    cdef Place place = place_of(storage)
    if place is not None:
        if place.role == SHARED:
            place.stay()
            return place.region
        if place.region is not None or place.role == LENT:
            return None
    cdef bint expected = type(tensor) is not Tensor and isinstance(tensor, MemoryMappedTensor)
    if not expected and storage.resizable() and not storage.is_shared():  # Nearly all leave here.
        return None
    if not (expected or with_torchs) and files.is_torchs_alone(storage):
        return None
    # `torch.from_numpy` makes such storages within a shared one.
    region = shared_at(storage.data_ptr(), storage.nbytes()) if storage.nbytes() else None
    if region is None:
        region = files.region_of(storage, expected=expected)
        if region is None or storage.is_shared():
            return region
    new_place(storage, region, SHARED)  # Torch does not know it for shared, and would move it.
    return region


# A storage over foreign bytes cannot grow, and a `resize_` that fails for that reason leaves its
# tensor reaching past its end. Torch has no call that changes this, so we set the two fields of its
# C++ object ourselves. They follow the size, and are found by comparing two storages.
cdef Py_ssize_t flags_at = 0, allocator_at = 0  # In words. 0 if they were not found.
cdef uint64_t allocator = 0


cdef bint _find_fields() except -1:
    global flags_at, allocator_at, allocator
    cdef Py_ssize_t word, size = 4321
    own = torch.UntypedStorage(size, device="cpu")
    foreign = frombuffer(bytearray(size), dtype=uint8).untyped_storage().fill_(7)
    cdef uint64_t* ours = <uint64_t*><size_t>own._cdata
    cdef uint64_t* theirs = <uint64_t*><size_t>foreign._cdata
    for word in range(3, 11):
        if ours[word - 1] == theirs[word - 1] == <uint64_t>size:
            if (<char*>&ours[word])[1] == 1 and not (<char*>&theirs[word])[1]:
                flags_at = word
        elif flags_at and ours[word] and not theirs[word]:
            allocator_at, allocator = word, ours[word]
            break
    make_resizable(foreign)
    if not (foreign.resizable() and foreign.resize_(2 * size)[size - 1] == 7):
        allocator_at = 0
    return allocator_at != 0


cpdef make_resizable(storage):
    """Let a storage from `torch.frombuffer` grow as any other does, by moving to new memory."""
    cdef uint64_t* fields = <uint64_t*><size_t>storage._cdata
    if allocator_at:
        (<char*>&fields[flags_at])[1], fields[allocator_at] = True, allocator


CAN_GROW = _find_fields()


cdef _teach_multiprocessing():
    global has_taught_multiprocessing
    has_taught_multiprocessing = True
    ForkingPickler.register(torch.UntypedStorage, _reduce_for_multiprocessing)


def _reduce_for_multiprocessing(storage):
    cdef Place place = place_of(storage)
    if place is None or place.role != SHARED:
        return reduce_storage(storage)
    place.stay()
    return shared_storage, (Portable(place.region),)
