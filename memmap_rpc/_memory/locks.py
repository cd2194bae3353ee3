"""Locks between the processes that hold one region. No death can leave them stuck."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from memmap_rpc._memory import libc
from memmap_rpc._memory.segment import Region, reopen
from memmap_rpc.errors import MemmapRpcError

T = TypeVar("T")

_STUCK = "Another holder has the lock, and does not let go. It may be suspended."
_LONGEST_WAIT = 86_400.0


class Locks:
    """This holder's side of a few numbered locks that belong to a region.

    They are open-file locks on the region's first bytes, which the kernel frees when a process
    dies. Unlike a robust mutex, they work across pid namespaces and leave no state in a file.
    Threads that use one instance share its locks.
    """

    def __init__(self, region: Region) -> None:
        self._region = region
        self._first = region.offset
        self._fd = reopen(region.segment.fd)
        self._close = weakref.finalize(self, os.close, self._fd)
        self._close.atexit = False
        self._kept: list[int] = []
        _all_locks.add(self)

    def try_exclusive(self, number: int) -> bool:
        return libc.try_write_lock(self._fd, self._first + number)

    def share(self, number: int, *, across_forks: bool = False) -> None:
        """Take a lock that others may hold too, waiting only for an exclusive holder."""
        libc.wait_for_read_lock(self._fd, self._first + number)
        if across_forks:
            self._kept.append(number)

    def release(self, number: int) -> None:
        self._kept = [kept for kept in self._kept if kept != number]
        libc.unlock(self._fd, self._first + number)

    def is_held_by_another(self, number: int) -> bool:
        return libc.is_locked_by_another(self._fd, self._first + number)

    def _after_fork(self) -> None:
        """Sharing its parent's description, a child would hold its parent's locks."""
        fresh = reopen(self._fd)
        os.dup2(fresh, self._fd, inheritable=False)
        os.close(fresh)
        for number in self._kept:
            self.share(number)


class Mutex(Locks):
    """Lock 0 of a region, which also excludes the other threads of this process."""

    def __init__(self, region: Region) -> None:
        self._threads = threading.RLock()  # Only its owner can release it.
        super().__init__(region)
        self._in_use = False  # From before the lock is taken until just before it is given back.

    def run(self, action: Callable[[], T], deadline: float | None = None, nests: bool = False) -> T:
        """Do `action` with the lock held. Raises TimeoutError if another has it at `deadline`.

        A signal handler may interrupt an action, and then run only one that `nests`. Letting go
        calls no Python function, so Ctrl-C has nowhere to land that would strand the lock.
        """
        is_outermost = False
        try:
            wait = (
                -1 if deadline is None else min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT)
            )
            if not self._threads.acquire(True, wait):
                raise TimeoutError(_STUCK)
            if not (is_outermost := not self._in_use) and not nests:
                raise MemmapRpcError(
                    "This call interrupted another on the same object, as from a signal handler. "
                    "Set a flag there, and make the call afterwards."
                )
            self._in_use = True
            if deadline is None:
                libc.wait_for_write_lock(self._fd, self._first)
            else:
                self._take_by(deadline)
            return action()
        finally:
            try:
                if is_outermost:
                    self._in_use = False
                    libc.unlock(self._fd, self._first)
            finally:
                try:  # noqa: SIM105  (contextlib.suppress is Python code.)
                    self._threads.release()
                except RuntimeError:
                    pass

    def _take_by(self, deadline: float) -> None:
        pause = 20e-6
        while not self.try_exclusive(0):  # The kernel offers no wait with a time limit.
            if time.monotonic() > deadline:
                raise TimeoutError(_STUCK)
            time.sleep(pause := min(1.5 * pause, 0.01))

    def _after_fork(self) -> None:
        self._threads, self._in_use = threading.RLock(), False
        super()._after_fork()


_all_locks: weakref.WeakSet[Locks] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    for locks in list(_all_locks):
        try:
            locks._after_fork()
        except OSError:  # Out of descriptors. An error at first use beats a lock that is no lock.
            with contextlib.suppress(OSError):
                locks._close()
            locks._fd = -1


os.register_at_fork(after_in_child=_after_fork_in_child)
