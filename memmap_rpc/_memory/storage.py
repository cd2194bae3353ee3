"""Which storages are shared, and in what role.

Identity lives on the storage, because `.view()` and its kin return plain tensors.
"""

from __future__ import annotations

import enum
import functools
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_storage

from memmap_rpc._memory import arena, files, handle, libc
from memmap_rpc._memory.segment import Region, segment_at

PLACE = "_memmap_rpc_place"  # The attribute of a storage that has its Place.


class Role(enum.IntEnum):
    SHARED = 0  # Shared on request: the same memory wherever it goes.
    ADOPTED = 1  # Plain, but moved here by being sent: the same memory only as an argument.
    BORROWED = 2  # Another process's adopted storage: shared, except that it may go far as bytes.
    SNAPSHOT = 3  # A private copy that happens to lie in shared memory.


class Place:
    """Where a storage lies in shared memory, and in what role."""

    __slots__ = ("__weakref__", "region", "role")

    def __init__(self, region: Region, role: Role) -> None:
        self.region = region
        self.role = role

    def is_shared(self) -> bool:
        return self.role in (Role.SHARED, Role.BORROWED)

    def share(self) -> None:
        self.role = Role.SHARED


def place_of(storage: torch.UntypedStorage) -> Place | None:
    """The place of a storage that has been marked."""
    return getattr(storage, PLACE, None)


class _Anchor(np.ndarray[Any, Any]):
    owner: object


def array_over(address: int, nbytes: int, owner: object) -> np.ndarray[Any, Any]:
    """A buffer that keeps the owner of its bytes alive."""
    anchor = _Anchor(nbytes, np.uint8, libc.view(address, nbytes))
    anchor.owner = owner
    return anchor


def buffer_over(region: Region) -> torch.UntypedStorage:
    """An ordinary storage that keeps `region` alive until its last view dies."""
    anchor = array_over(region.address, region.nbytes or 1, region)
    storage = torch.frombuffer(anchor, dtype=torch.uint8).untyped_storage()
    return storage if region.nbytes else storage[0:0]


def mark(storage: torch.UntypedStorage, region: Region, role: Role) -> torch.UntypedStorage:
    """Record that `storage` lies in `region`, and stop `share_memory_()` from moving it out.

    These are attributes and not a subclass, because torch.save knows storages by their exact type.
    """
    _teach_multiprocessing()
    attributes, place = vars(storage), Place(region, role)
    attributes["is_shared"] = place.is_shared
    attributes["_share_fd_cpu_"] = attributes["_share_filename_cpu_"] = place.share
    attributes[PLACE], region.place = place, weakref.ref(place)
    return storage


def storage_over(region: Region, role: Role) -> torch.UntypedStorage:
    """A storage for `region`. A file that started out in this process gets its own one back."""
    if reference := region.segment.origins.get((region.offset, region.nbytes)):
        origin: torch.UntypedStorage | None = reference()
        if origin is not None and _has_not_moved(origin):
            return origin
    return mark(buffer_over(region), region, role)


def mark_if_within_shared(storage: torch.UntypedStorage) -> Place | None:
    """Place a storage that wraps a part of a shared one, as `torch.from_numpy` makes them."""
    address, nbytes = storage.data_ptr(), storage.nbytes()
    if not nbytes or (segment := segment_at(address)) is None:
        return None
    offset = address - segment.address
    if not isinstance(segment, arena.Arena):
        return place_of(mark(storage, Region(segment, offset, nbytes), Role.SHARED))
    for whole in arena.held_regions():
        if whole.segment is segment and 0 <= offset - whole.offset <= whole.nbytes - nbytes:
            place = whole.place() if hasattr(whole, "place") else None
            if place is not None and place.role is not Role.SNAPSHOT:
                with arena.lock:
                    part = segment.lease(whole.slot, whole.generation, offset, nbytes)
                return place_of(mark(storage, part, place.role))
    return None


class _Found(NamedTuple):
    """The result of looking for the file behind a storage, valid until the storage moves."""

    address: int
    nbytes: int
    region: Region | None


def mapped_region(storage: torch.UntypedStorage, *, expected: bool = False) -> Region | None:
    """The region of a storage that torch or tensordict put in a shared file; else None.

    `expected` says that the storage belongs to a MemoryMappedTensor, so that any file counts,
    and one that cannot be shared is an error.
    """
    address = storage.data_ptr()
    if address % libc.PAGE and not (expected or storage.is_shared()):  # No mapping starts there.
        return None
    found: _Found | None = getattr(storage, "_memmap_rpc_found", None)
    if found and found[:2] == (address, storage.nbytes()) and (found.region or not expected):
        return found.region
    region = None
    mapping = files.mapping_at(address) if storage.nbytes() else None
    if mapping and (
        expected or mapping.is_nameless_tensor or (mapping.is_shared and storage.is_shared())
    ):
        region = files.region_behind(mapping, storage.nbytes())
        region.segment.origins[region.offset, region.nbytes] = weakref.ref(storage)
        if not storage.is_shared():  # Torch does not know it for a mapping, and would move it.
            mark(storage, region, Role.SHARED)
    vars(storage)["_memmap_rpc_found"] = _Found(address, storage.nbytes(), region)
    return region


def _has_not_moved(storage: torch.UntypedStorage) -> bool:
    found: _Found = vars(storage)["_memmap_rpc_found"]
    return found[:2] == (storage.data_ptr(), storage.nbytes())


@functools.cache
def _teach_multiprocessing() -> None:
    ForkingPickler.register(torch.UntypedStorage, _reduce_for_multiprocessing)


def _reduce_for_multiprocessing(storage: torch.UntypedStorage) -> Any:
    if (place := place_of(storage)) is None:
        return reduce_storage(storage)
    place.share()  # As it does with every tensor, multiprocessing shares what it is given.
    return storage_over, (handle.Portable(place.region), Role.SHARED)
