"""Moving a storage into shared memory in place, with all its views."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref

import torch

from memmap_rpc._memory import libc, quiescence
from memmap_rpc._memory.pool import pool
from memmap_rpc._memory.segment import Region
from memmap_rpc._memory.storage import Role, buffer_over, mark, place_of
from memmap_rpc._util import timer

CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

OLD_TORCH = "this release of torch cannot move a storage"
FOREIGN = "its memory belongs to NumPy, a file or another owner"
PINNED = "its memory is pinned"
BUSY = "another thread was computing, and might have been writing to its storage"

# How long a move waits for the operations that other threads are in the middle of.
_PATIENCE_SECONDS = 1.0

# A smaller buffer is not worth two entries in the process's table of mappings, which holds 65,530.
_MIN_VACATED_BYTES = 128 << 10
_MAX_VACATED_BUFFERS = 8192


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why the storage of a dense CPU tensor cannot be adopted, or None if it can."""
    storage = tensor.untyped_storage()
    if place_of(storage):
        return None
    if not CAN_MOVE:
        return OLD_TORCH
    if not storage.resizable():
        # Another thread may have adopted it since the first check.
        with _lock_of(storage):
            if not place_of(storage):
                return FOREIGN
    return PINNED if tensor.is_pinned() else None


def adopt(tensor: torch.Tensor, role: Role) -> int | None:
    """Give the storage of `tensor`, which has no obstacle, at least `role`.

    Returns the bytes copied, or None if the storage had to stay because it is BUSY.
    """
    storage = tensor.untyped_storage()
    with _lock_of(storage):
        if place := place_of(storage):
            if role is Role.SHARED or place.role is Role.SNAPSHOT:
                place.role = role
            return 0
        address, nbytes = storage.data_ptr(), storage.nbytes()
        vacate = nbytes >= _MIN_VACATED_BYTES
        shift = address % libc.PAGE if vacate else 0
        other = buffer_over(region := pool.empty(nbytes, shift=shift))
        if not quiescence.move(tensor, storage, other, _PATIENCE_SECONDS):
            return None
        mark(storage, region, role)
        old = _OldBuffer(other, region)
        weakref.finalize(region, old.free).atexit = False
        if vacate:
            _waiting.append(weakref.ref(old))
            _vacator.arm()
        return nbytes


def _lock_of(storage: torch.UntypedStorage) -> threading.Lock:
    lock: threading.Lock = vars(storage).setdefault("_memmap_rpc_lock", threading.Lock())
    return lock


class _OldBuffer:
    """Where a storage used to be. Another thread may still be reading there, for any time.

    Freeing the buffer would crash that reader, and dropping its pages would feed it zeros. So the
    new block is mapped over the old addresses: the pages are saved, and the reader never knows.
    """

    vacated: set[_OldBuffer] = set()  # noqa: RUF012

    def __init__(self, storage: torch.UntypedStorage, region: Region) -> None:
        self._storage = storage
        self._region = weakref.ref(region)
        # Only whole pages: malloc's own records lie on the first and the last.
        self._start = libc.round_up(storage.data_ptr())
        self._nbytes = (storage.data_ptr() + storage.nbytes() - self._start) & -libc.PAGE

    def vacate(self) -> None:
        region = self._region()  # Holding it keeps `free` from running meanwhile.
        if region is not None and len(self.vacated) < _MAX_VACATED_BUFFERS:
            self.vacated.add(self)
            offset = region.offset + self._start - self._storage.data_ptr()
            with contextlib.suppress(OSError):  # Out of mappings: the old pages stay.
                libc.map_over(self._start, self._nbytes, region.segment.fd, offset)

    def free(self) -> None:
        if self in self.vacated:
            libc.map_over(self._start, self._nbytes)
            self.vacated.remove(self)
        del self._storage


def _vacate_waiting() -> bool:
    while _waiting:
        if (old := _waiting.popleft()()) is not None:
            old.vacate()
    return False


# The short wait spares the work for tensors that are sent and dropped at once.
_waiting: collections.deque[weakref.ref[_OldBuffer]] = collections.deque()
_vacator = timer.PeriodicTask(0.1, _vacate_waiting)
