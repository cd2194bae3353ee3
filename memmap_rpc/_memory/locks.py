"""Locks between the processes that hold one region. No death can leave them stuck."""

from __future__ import annotations

import contextlib
import os
import weakref

from memmap_rpc._memory import libc
from memmap_rpc._memory.region import Region
from memmap_rpc._memory.segment import reopen

LOCKS_PER_REGION = 1 << 32
_FIRST_POSITION = 1 << 62  # Beyond every seat.


class Locks:
    """This holder's side of the numbered locks that belong to a region. None is ever waited for.

    They are open-file locks, which the kernel frees when a process dies. Unlike a robust mutex,
    they work across pid namespaces and leave no state in a file. Threads that use one instance
    share its locks. A forked child has none of them, except those shared `across_forks`.
    """

    def __init__(self, region: Region) -> None:
        self._region = region
        self.first = _FIRST_POSITION + region.offset // libc.PAGE * LOCKS_PER_REGION
        self.fd = reopen(region.segment.fd)
        self._close = weakref.finalize(self, os.close, self.fd)
        self._close.atexit = False
        self._kept: list[int] = []
        _all_locks.add(self)

    def try_exclusive(self, number: int) -> bool:
        return libc.try_write_lock(self.fd, self.first + number)

    def try_share(self, number: int, *, across_forks: bool = False) -> bool:
        is_taken = libc.try_read_lock(self.fd, self.first + number)
        if is_taken and across_forks:
            self._kept.append(number)
        return is_taken

    def release(self, number: int) -> None:
        self._kept = [kept for kept in self._kept if kept != number]
        libc.unlock(self.fd, self.first + number)

    def is_held_by_another(self, number: int) -> bool:
        return libc.is_locked_by_another(self.fd, self.first + number)

    def close(self) -> None:
        """Give up every lock."""
        _all_locks.discard(self)
        self.fd = -1
        self._close()

    def _after_fork(self) -> None:
        """Sharing its parent's description, a child would hold its parent's locks."""
        fresh = reopen(self.fd)
        os.dup2(fresh, self.fd, inheritable=False)
        os.close(fresh)
        for number in self._kept:
            self.try_share(number)


_all_locks: weakref.WeakSet[Locks] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    for locks in list(_all_locks):
        try:
            locks._after_fork()
        except OSError:  # Out of descriptors. An error at first use beats a lock that is no lock.
            with contextlib.suppress(OSError):
                locks.close()


os.register_at_fork(after_in_child=_after_fork_in_child)
