"""The rows of a replay buffer, and the order of writes that makes them survive any kill.

The row with key k lies in slot k % capacity, and the live keys are range(OLDEST, NEXT). A writer,
holding the lock, does this:

1. sets DIRTY, and raises OLDEST past the rows that it will overwrite;
2. writes the rows, their leaves and their `left`;
3. raises NEXT, and clears DIRTY.

Each counter is one aligned store, so the live range never holds a half-written row. Whoever takes
the lock and finds DIRTY set knows that a holder died or was interrupted, and repairs the only thing
that can then be wrong: the sum tree.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from memmap_rpc._memory import Futex, Mutex, Region, libc
from memmap_rpc.errors import ClosedError, FormatError, Stopped
from memmap_rpc.replay.layout import COUNTERS_AT, SIGNAL_AT, Layout
from memmap_rpc.replay.priorities import SumTree
from memmap_rpc.replay.schema import Array

T = TypeVar("T")

# The counters, each an int64 but for HIGHEST.
OLDEST = 0
NEXT = 1
SAMPLED = 2  # Rows handed out so far.
HIGHEST = 3  # The largest leaf so far, a float64.
SUMMED = 4  # The sum tree accounts for the leaves of all keys below this. Samplers catch it up.
RESERVED = 5  # In a sparse file, this many slots have disk space.
DIRTY = 6
STOPPED = 7
WAITING = 8  # Somebody may be asleep on the signal.

_HOLDERS = 1  # A lock that every holder shares, so that the first can tell that it is alone.
_RESERVE_BYTES = 16 << 20
# Even a call that only polls waits this long for the lock, which a busy holder keeps for far less.
_LOCK_SECONDS = 1.0


class _Blocked(NamedTuple):
    reason: str
    seen: int


class BufferClosedError(Stopped, ClosedError):
    """This holder closed the buffer, as opposed to some holder having stopped it."""


class Ring:
    """One holder's view. `look` and `run` take the lock, which most other methods need."""

    def __init__(self, region: Region, layout: Layout, opened: str | None = None) -> None:
        """`opened` is the name of a file that was found on disk."""
        self.region, self.layout, self.description = region, layout, layout.description
        self.capacity = layout.description.capacity
        self.counters = region.view()[COUNTERS_AT : COUNTERS_AT + 128].cast("q")
        self._floats = self.counters.cast("B").cast("d")
        # For each slot, how many rows of its `extend` call are still to come, itself included.
        self.left = layout.left.array_in(region)
        self.columns = [place.array_in(region) for place in layout.columns]
        self.tree: SumTree | None = None
        if levels := [place.array_in(region) for place in layout.tree]:
            top = len(levels) // 2 + 1
            self.tree = SumTree(levels[0], levels[1:top], levels[top:])
        self._mutex = Mutex(region)
        self._signal = Futex(region, SIGNAL_AT)
        self._closed = False
        try:
            if opened is not None and self._mutex.try_exclusive(_HOLDERS):
                self._start_new_run(opened)
        except BaseException:
            self._mutex.release(_HOLDERS)
            raise
        self._mutex.share(_HOLDERS, across_forks=True)

    def __len__(self) -> int:
        return max(0, self.counters[NEXT] - self.counters[OLDEST])

    @property
    def highest(self) -> float:
        return self._floats[HIGHEST]

    @highest.setter
    def highest(self, leaf: float) -> None:
        self._floats[HIGHEST] = leaf

    def check(self, source: str) -> None:
        oldest, newest, reserved = (self.counters[i] for i in (OLDEST, NEXT, RESERVED))
        if self.counters[DIRTY] and newest >= 0:  # See `write_rows`.
            newest = max(newest, oldest)
        if not (0 <= oldest <= newest <= oldest + self.capacity and 0 <= reserved <= self.capacity):
            raise FormatError(f"{source} is damaged: its counters make no sense.")

    def look(self, action: Callable[[], T], timeout: float | None = None) -> T:
        """With the lock held, do what is safe even amid a write: for signal handlers too."""
        deadline = None if timeout is None else time.monotonic() + timeout + _LOCK_SECONDS
        return self._mutex.run(action, deadline, nests=True)

    def run(
        self,
        action: Callable[[], T],
        obstacle: Callable[[], str | None] | None = None,
        timeout: float | None = None,
    ) -> T:
        """Do `action` with the lock held, once `obstacle` no longer gives a reason to wait."""
        counters = self.counters

        def attempt() -> T | _Blocked:
            if counters[DIRTY]:
                self.repair()
            if obstacle is not None:
                seen = self._signal.read()  # First, since `close` and `stop` can come at any time.
                if counters[STOPPED] or self._closed:
                    if self._closed:
                        raise BufferClosedError("The replay buffer was closed.")
                    raise Stopped("The replay buffer was stopped.")
                if (reason := obstacle()) is not None:
                    counters[WAITING] = 1
                    return _Blocked(reason, seen)
            return action()

        deadline = None if timeout is None else time.monotonic() + timeout
        while isinstance(
            outcome := self._mutex.run(attempt, deadline and deadline + _LOCK_SECONDS), _Blocked
        ):
            remaining = deadline and deadline - time.monotonic()
            if remaining is not None and remaining <= 0:
                raise TimeoutError(f"After {timeout:g} s, {outcome.reason}.")
            self._signal.wait(outcome.seen, remaining)
        return outcome

    def wake(self) -> None:
        """Call this before a change: then not even a death in between loses the wake-up."""
        if self.counters[WAITING]:
            self._signal.wake_all()
            self.counters[WAITING] = 0

    def why_not_write(self) -> str | None:
        limits = self.description
        if limits.slack is None or len(self) < limits.min_size or self._lead() <= limits.slack:
            return None
        return "the writers are still too far ahead of samples_per_insert"

    def why_not_sample(self) -> str | None:
        limits = self.description
        if len(self) < limits.min_size:
            return f"the replay buffer has {len(self)} rows, and min_size is {limits.min_size}"
        if limits.slack is not None and self._lead() < -limits.slack:
            return "the samplers are still too far ahead of samples_per_insert"
        return None

    def _lead(self) -> float:
        """How many sampled rows the writers are ahead. Only one sign can hold anybody back."""
        ratio = self.description.samples_per_insert or 0
        return self.counters[NEXT] * ratio - self.counters[SAMPLED]

    def count_sampled(self, rows: int) -> None:
        if self.description.slack is not None:
            self.wake()
        self.counters[SAMPLED] += rows

    def stop(self) -> None:
        self._signal.wake_all()
        self.counters[STOPPED] = 1

    def _start_new_run(self, source: str) -> None:
        """The last run's stop is over. A sparse copy of the file has lost its reserved space."""
        self.check(source)
        libc.reserve(self.region.segment.fd, 0, self.layout.bookkeeping_size)
        self.counters[STOPPED] = self.counters[RESERVED] = 0

    def close(self) -> None:
        """Make this holder's own waiters give up."""
        self._closed = True
        self._signal.wake_all()
        self._mutex.release(_HOLDERS)

    def write_row(self, row: list[Array], leaf: float | None) -> int:
        key = self._begin(1)
        slot = key % self.capacity
        for column, value in zip(self.columns, row, strict=True):
            column[slot] = value
        self.left[slot] = 1
        if self.tree is not None:
            self._note_highest(leaf)
            self.tree.leaves[slot] = self._default if leaf is None else leaf
        self.counters[NEXT], self.counters[DIRTY] = key + 1, 0
        return key

    def write_rows(self, rows: list[Array], leaves: Array | None) -> int:
        """Returns the first key. Of more rows than fit, only the last are written."""
        count = len(rows[0])
        first = self._begin(count)
        self._note_highest(leaves)
        done = max(0, count - self.capacity)
        for start, stop in self.runs(first + done, first + count):
            part = slice(done, done := done + stop - start)
            for column, values in zip(self.columns, rows, strict=True):
                column[start:stop] = values[part]
            self.left[start:stop] = np.arange(count - part.start, count - part.stop, -1)
            if self.tree is not None:
                self.tree.leaves[start:stop] = self._default if leaves is None else leaves[part]
        # Only if there were too many rows. Until NEXT follows, `repair` reads this as empty.
        self.counters[OLDEST] = max(self.counters[OLDEST], first + count - self.capacity)
        self.counters[NEXT], self.counters[DIRTY] = first + count, 0
        return first

    def _begin(self, count: int) -> int:
        counters = self.counters
        first = counters[NEXT]
        self.reserve(first + count)
        self.wake()
        counters[DIRTY] = 1
        counters[OLDEST] = max(counters[OLDEST], min(first, first + count - self.capacity))
        return first

    @property
    def _default(self) -> float:
        """The leaf of a row without a priority. If it is the first, its priority is 1."""
        self.highest = self.highest or 1.0
        return self.highest

    def _note_highest(self, leaves: Array | float | None) -> None:
        if leaves is not None:
            self.highest = np.maximum.reduce(leaves, axis=None, initial=self.highest)

    def reserve(self, slots: int) -> None:
        """Take disk space ahead of the rows, so that a full disk is an error and not a SIGBUS."""
        if (have := self.counters[RESERVED]) >= slots or have == self.capacity:
            return
        fields = self.description.schema.fields
        step = _RESERVE_BYTES // max(self.description.schema.row_bytes, 1)
        for wanted in (min(slots + step, self.capacity), min(slots, self.capacity)):
            try:
                for field, place in zip(fields, self.layout.columns, strict=True):
                    if size := (wanted - have) * field.nbytes:
                        offset = place.offset + have * field.nbytes
                        libc.reserve(self.region.segment.fd, offset, size)
            except OSError as error:
                failure = error
            else:
                self.counters[RESERVED] = wanted
                return
        reason = f"Cannot add to the replay buffer: {failure.strerror}"
        raise OSError(failure.errno, reason, self.region.segment.name)

    def set_leaves(self, keys: Array, leaves: Array) -> int:
        """Returns how many of the keys were live."""
        assert self.tree is not None
        oldest, end = self.counters[OLDEST], self.counters[NEXT]
        if keys.min() < oldest or keys.max() >= end:
            if keys.min() < 0 or keys.max() >= end:
                raise ValueError(f"Keys run from 0 to {end - 1}, not {keys.min()} to {keys.max()}.")
            keys, leaves = keys[keys >= oldest], leaves[keys >= oldest]
        slots = keys % self.capacity
        self.wake()
        self.counters[DIRTY] = 1
        self._note_highest(leaves)
        self.tree.leaves[slots] = leaves
        self.tree.refresh(slots)
        self.counters[DIRTY] = 0
        return len(keys)

    def summed_tree(self) -> SumTree:
        """The tree, with the rows that were added since it was last used."""
        assert self.tree is not None
        summed, end = self.counters[SUMMED], self.counters[NEXT]
        if summed < end:
            for start, stop in self.runs(max(summed, end - self.capacity), end):
                self.tree.refresh_range(start, stop)
            self.counters[SUMMED] = end
        return self.tree

    def repair(self) -> None:
        counters = self.counters
        counters[NEXT] = max(counters[NEXT], counters[OLDEST])
        if self.tree is not None:
            for start, stop in self.runs(counters[NEXT], counters[OLDEST] + self.capacity):
                self.tree.leaves[start:stop] = 0
            self.tree.refresh_range(0, self.capacity)
            counters[SUMMED] = counters[NEXT]
        counters[DIRTY] = 0

    def runs(self, first: int, end: int) -> list[tuple[int, int]]:
        """The one or two ranges of slots that hold the keys in range(first, end), in order."""
        start = first % self.capacity
        if (stop := start + end - first) <= self.capacity:
            return [(start, stop)]
        return [(start, self.capacity), (0, stop - self.capacity)]

    def keys_at(self, slots: Array) -> Array:
        oldest = self.counters[OLDEST]
        keys: Array = (slots - oldest) % self.capacity + oldest
        return keys

    def gather(self, keys: Array, out: list[Array] | None = None) -> list[Array]:
        """Copies of rows. Without the lock, they are whole only if their keys are still live."""
        # Live keys span two laps at most. Wrapping those is cheaper than dividing each key.
        slots = keys - (self.counters[OLDEST] // self.capacity * self.capacity)
        if out is None:
            return [column.take(slots, 0, None, "wrap") for column in self.columns]
        return [c.take(slots, 0, o, "wrap") for c, o in zip(self.columns, out, strict=True)]
