"""Ending the forks of torch's RRefs that a dead worker kept for later calls.

A living worker ends such a fork once it hears that the owner has dropped the RRef. Torch never ends
a dead worker's fork, but it does end one that its owner receives.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from memmap_rpc._runtime import Lane, Peer
from memmap_rpc._torch_rpc import internals
from memmap_rpc._util import deadlines, timer

# A worker may have passed an RRef on just before it died. Its receiver has this long to report it.
_GRACE_SECONDS = 2.0


class KeptForks:
    """The forks of this worker's RRefs that one other worker keeps."""

    def __init__(self, holder: Peer) -> None:
        self._holder = holder
        self._lane = Lane(1)  # A holder that is stopped ties up one thread, and delays no other.
        self._released: list[tuple[Any, Any]] = []

    def watch(self, rref: Any, alias: Any, fork: Any, release: Callable[[], object]) -> None:
        """`alias` is another handle of `rref`. `release` ends the token that keeps `fork` there."""
        weakref.finalize(rref, self._on_drop, alias, fork, release).atexit = False

    def _on_drop(self, alias: Any, fork: Any, release: Callable[[], object]) -> None:
        release()  # First, so that a holder that answers has also heard of this.
        if not (runtime := self._holder.runtime).is_closed:
            self._released.append((alias, fork))
            timer.call_later(0, lambda: runtime.pool.submit(self._settle, (), self._lane))

    def _settle(self) -> None:
        """One answer covers all that was released so far, so this keeps up with any program."""
        released = [self._released.pop() for _ in range(len(self._released))]
        if not released or self._holder.answers():
            return
        runtime = self._holder.runtime
        if not deadlines.poll_until(lambda: runtime.is_closed, deadlines.after(_GRACE_SECONDS)):
            for alias, fork in released:
                _end(alias, fork)


def _end(rref: Any, fork: Any) -> None:
    """The holder may have ended the fork before it died. If that was the RRef's last one, torch
    would now make an empty RRef in its place, and keep that. A spare fork prevents it.
    """
    forks = [fork]
    with contextlib.suppress(RuntimeError):  # An RRef whose creation timed out cannot be forked.
        forks.append(internals.fork_rref(rref))
    for each in forks:
        internals.join_rref(each)
