"""Mapping the ordinary files that back tensors, and keeping them mapped between calls."""

from __future__ import annotations

import os
import time

from memmap_rpc._memory import libc
from memmap_rpc._memory.region import Region, in_file
from memmap_rpc._memory.segment import Segment, find, path_of
from memmap_rpc._util import timer
from memmap_rpc.errors import SharingError

# A peer's files and when each was last used, with the oldest first. Faulting 64 MiB in again takes
# 4 ms. Any thread may change this at any time, and then at worst a file is mapped once more.
_recent: dict[Segment, float] = {}
# Each takes a descriptor, and a DataLoader makes thousands of files a second that never come again.
_MAX_RECENT = 32
_IDLE_SECONDS = 1.0


def map_file(fd: int, offset: int, nbytes: int, *, linger: bool = True) -> Region:
    """Hold a range of the ordinary file that `fd` opens. The descriptor stays the caller's."""
    check_length(fd, offset + nbytes)
    status = os.fstat(fd)
    segment = find(key := (status.st_dev, status.st_ino))
    if segment is None or segment.size < offset + nbytes:
        try:
            segment = Segment(fd, max(status.st_size, 1), key)
        except OSError as error:
            raise SharingError(f"Cannot map {path_of(fd)} for writing: {error}") from error
    if linger:
        _recent.pop(segment, None)
        _recent[segment] = time.monotonic()
        for oldest in list(_recent)[:-_MAX_RECENT]:
            _recent.pop(oldest, None)
        _sweeper.arm()
    return in_file(segment, offset, nbytes)


def check_length(fd: int, nbytes: int) -> None:
    """Refuse a file that has lost its tail, where any access would be a SIGBUS."""
    if (size := libc.file_size(fd)) < nbytes:
        raise SharingError(
            f"Cannot share a tensor backed by {path_of(fd)}: "
            f"the file has {size} bytes, and the tensor needs {nbytes}."
        )


def drop_unused() -> None:
    """Unmap now what would otherwise stay mapped for a second or two."""
    _recent.clear()


def _sweep() -> bool:
    for segment, used in _recent.copy().items():
        if used < time.monotonic() - _IDLE_SECONDS:
            _recent.pop(segment, None)
    return bool(_recent)


_sweeper = timer.PeriodicCallback(_IDLE_SECONDS, _sweep)
os.register_at_fork(after_in_child=_recent.clear)
