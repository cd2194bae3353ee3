"""Three slots for the versions of something, which nobody who is suspended can block.

    0        8        16       24         48        72
    | length | signal | latest | stamp[3] | beat[3] |

`latest` is 4 * version + slot, and `stamp[i]` is the version in slot i, or 0 while it is written. A
publisher locks a slot other than the latest, so its death leaves that readable. It clears the
stamp, copies, sets the stamp and then `latest`. A reader's copy is whole if the stamp outlasts it.

A reader also pins its version with a shared lock, and notes the time in the slot's `beat` as it
makes progress. If both spare slots are being read, the newer is overwritten, so the reader that
has waited longest finishes. A reader that makes no progress loses that right.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

from memmap_rpc._memory import LOCKS_PER_REGION, Futex, Locks, Region, compare_exchange, fence
from memmap_rpc._util import deadlines
from memmap_rpc.errors import ClosedError

COUNT = 3
HEADER_BYTES = 72

_LATEST, _STAMPS, _BEATS = 2, 3, 6  # In words of 8 bytes.
_SIGNAL_AT = 8
_STALLED_NS = 100_000_000
# A publisher that is killed after its last store wakes nobody, so sleepers look this often.
_LOOK_SECONDS = 5.0


class Versions:
    def __init__(self, region: Region) -> None:
        self.region, self._signal = region, Futex(region, _SIGNAL_AT)
        self._words = region.view()[:HEADER_BYTES].cast("q")
        self._is_closed = False

    @property
    def version(self) -> int:
        return self._words[_LATEST] // 4

    def write(self, fill: Callable[[int], None]) -> int:
        """Call `fill` with a slot, and make that the next version."""
        words = self._words
        with contextlib.closing(Locks(self.region)) as locks:
            while (slot := self._lock_spare(locks)) is None:
                if self._is_closed:
                    raise ClosedError("These weights were closed.")
                time.sleep(100e-6)
            words[_STAMPS + slot] = 0
            fence()
            fill(slot)
            fence()
            while True:
                latest = words[_LATEST]
                version = words[_STAMPS + slot] = latest // 4 + 1
                if compare_exchange(self.region.address + 8 * _LATEST, latest, 4 * version + slot):
                    break
        self._signal.wake_all()
        return version

    def _lock_spare(self, locks: Locks) -> int | None:
        """None if other publishers leave only a slot that somebody is reading, or none at all."""
        words = self._words

        def is_being_read(slot: int) -> bool:
            is_recent = abs(time.monotonic_ns() - words[_BEATS + slot]) < _STALLED_NS
            return is_recent and locks.is_held_by_another(_pin(words[_STAMPS + slot]))

        latest = words[_LATEST] % 4
        spare = [slot for slot in range(COUNT) if slot != latest]
        free = [slot for slot in spare if not is_being_read(slot)]
        for slot in free or [max(spare, key=lambda slot: words[_STAMPS + slot])]:
            if locks.try_exclusive(slot):
                if words[_LATEST] % 4 != slot:
                    return slot
                locks.release(slot)
        return None

    def read(self, copy: Callable[[int, Callable[[], bool]], None]) -> int:
        """Call `copy` with the latest slot until it was whole, and return its version.

        `copy` must often call its second argument, and may give up once that returns False.
        """
        with contextlib.closing(Locks(self.region)) as locks:
            while True:
                version, slot = divmod(self._words[_LATEST], 4)
                locks.try_share(_pin(version))
                if (is_whole := functools.partial(self._beat, slot, version))():
                    copy(slot, is_whole)
                    if is_whole():
                        return version
                locks.release(_pin(version))

    def _beat(self, slot: int, version: int) -> bool:
        self._words[_BEATS + slot] = time.monotonic_ns()
        fence()
        return self._words[_STAMPS + slot] == version

    def wait(self, newer_than: int, timeout: float | None) -> bool:
        """Returns whether there is a version above this one."""
        deadline = deadlines.after(timeout)
        while True:
            seen = self._signal.read()
            fence()
            if self.version > newer_than:
                return True
            if (remaining := deadline - time.monotonic()) <= 0 or self._is_closed:
                return False
            self._signal.wait(seen, min(remaining, _LOOK_SECONDS))

    def close(self) -> None:
        """Make this holder's own waiters give up."""
        self._is_closed = True
        self._signal.wake_all()


def _pin(version: int) -> int:
    return COUNT + version % (LOCKS_PER_REGION - COUNT)
