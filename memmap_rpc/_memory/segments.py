"""The segments that this process has mapped: found again by id, dropped when idle, safe to fork."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Hashable
from typing import cast

from memmap_rpc._memory import libc
from memmap_rpc._memory.arena import Arena, lock
from memmap_rpc._memory.segment import Region, Segment, path_of
from memmap_rpc._util import timer
from memmap_rpc.errors import SharingError

_log = logging.getLogger("memmap_rpc")

# Arenas by id, files by device and inode.
_mapped: weakref.WeakValueDictionary[Hashable, Segment] = weakref.WeakValueDictionary()
# Keeps a peer's segments mapped between calls: faulting 64 MiB in again takes 4 ms.
_recent: dict[Hashable, Segment] = {}
# Each takes a descriptor, and a DataLoader makes thousands of files a second that never come again.
_MAX_RECENT_FILES = 32


def register(arena: Arena) -> None:
    """Make this process's own arena known, for handles that come back."""
    _mapped[arena.id] = arena


def arenas() -> list[Arena]:
    return [segment for segment in list(_mapped.values()) if isinstance(segment, Arena)]


def lease(fd: int, arena_id: int, slot: int, generation: int, offset: int, nbytes: int) -> Region:
    """Hold a block of the arena that `fd` opens. The descriptor stays the caller's."""
    with lock:
        arena = cast("Arena | None", _recent.get(arena_id) or _mapped.get(arena_id))
        if arena is None:
            arena = _mapped[arena_id] = Arena.open(fd, arena_id, slot, offset, nbytes)
        _touch(arena_id, arena)
        return arena.lease(slot, generation, offset, nbytes)


def map_file(fd: int, offset: int, nbytes: int, *, linger: bool = True) -> Region:
    """Hold a range of the ordinary file that `fd` opens. The descriptor stays the caller's."""
    check_length(fd, offset + nbytes)
    status = os.fstat(fd)
    key = (status.st_dev, status.st_ino)
    with lock:
        segment = _mapped.get(key)
        if segment is None or segment.size < offset + nbytes:
            try:
                segment = _mapped[key] = Segment(fd, max(status.st_size, 1))
            except OSError as error:
                raise SharingError(f"Cannot map {path_of(fd)} for writing: {error}") from error
        if linger:
            if _recent.pop(key, None) is None:  # Put back below, as the newest.
                files = [known for known in _recent if isinstance(known, tuple)]
                if len(files) >= _MAX_RECENT_FILES:
                    del _recent[files[0]]
            _touch(key, segment)
    return Region(segment, offset, nbytes)


def check_length(fd: int, nbytes: int) -> None:
    """Refuse a file that has lost its tail, where any access would be a SIGBUS."""
    if (size := libc.file_size(fd)) < nbytes:
        raise SharingError(
            f"Cannot share a tensor backed by {path_of(fd)}: "
            f"the file has {size} bytes, and the tensor needs {nbytes}."
        )


def drop_unused() -> None:
    """Unmap now what would otherwise stay mapped for a second or two."""
    _sweep()
    _sweep()


def _touch(key: Hashable, segment: Segment) -> None:
    segment.in_use = True
    _recent[key] = segment
    _sweeper.arm()


def _sweep() -> bool:
    with lock:
        seen = list(_recent.items())
    for key, segment in seen:
        with lock:
            if isinstance(segment, Arena) and segment.holds and segment.on_release is None:
                _clear_if_orphan(segment)
            elif not segment.in_use:
                _recent.pop(key, None)
            segment.in_use = False
    return bool(_recent)


def _clear_if_orphan(arena: Arena) -> None:
    """One kept tensor must not pin all that its dead owner had pooled."""
    if arena.is_orphan():
        for slot, resident in enumerate(arena.resident):
            if resident:
                arena.recycle(slot, keep_pages=False)


_sweeper = timer.PeriodicTask(1.0, _sweep)


# A forked child shares its parent's descriptions, and so its locks. It gets descriptions of its
# own, locked before the fork, so that there is no moment at which its tensors have no lease.
_for_child: list[tuple[Arena, int | None]] = []


def _before_fork() -> None:
    lock.acquire()
    for arena in arenas():
        try:
            _for_child.append((arena, arena.secure(list(arena.holds))))
        except OSError:
            _for_child.append((arena, None))


def _after_fork_in_parent() -> None:
    for _, fd in _for_child:
        if fd is not None:
            os.close(fd)
    _for_child.clear()
    lock.release()


def _after_fork_in_child() -> None:
    _recent.clear()
    for arena, fd in _for_child:
        arena.on_release = None
        if fd is None:
            # A fork cannot be refused. Without leases, this child would read recycled memory.
            _log.critical("A forked child cannot lease its shared tensors: too many open files.")
            os.abort()
        os.dup2(fd, arena.fd, inheritable=False)
    _after_fork_in_parent()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
