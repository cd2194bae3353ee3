"""This process's blocks of shared memory: reused while warm, given back when idle.

Copying 64 MiB takes 10 ms into pages that exist and 50 ms into new ones, which is why blocks are
reused. Slots come in powers of two, but only the pages that a block needs are ever committed.
"""

from __future__ import annotations

import itertools
import os
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable

from memmap_rpc._memory import libc, limits, segments
from memmap_rpc._memory.arena import MAX_SLOTS, Arena, lock
from memmap_rpc._memory.limits import describe
from memmap_rpc._memory.segment import Region
from memmap_rpc._util import timer
from memmap_rpc.errors import OutOfMemoryError

_ARENA_SPAN = 1 << 30  # Address space, not memory.
_IDLE_SECONDS = 2.0
# Reading the limits takes 0.4 ms, so one reading covers this much growth.
_GROWTH_PER_CHECK = 16 << 20

_Block = tuple[Arena, int]


class _SizeClass:
    def __init__(self) -> None:
        self.empty_slots: dict[Arena, list[int]] = {}
        # Blocks that this process has let go of, and when. Other processes may still hold them.
        self.released: OrderedDict[_Block, float] = OrderedDict()


class Pool:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self.max_bytes: int | None = None
        self._sweeper = timer.PeriodicTask(1.0, self._sweep)
        self._reset()

    def _reset(self) -> None:
        self.committed = 0  # The sum of `resident` over all of this pool's arenas.
        self._credit = 0
        self._classes: defaultdict[int, _SizeClass] = defaultdict(_SizeClass)
        self._oversized: dict[_Block, int] = {}  # Blocks with more pages than their region needs.

    def empty(self, nbytes: int, *, shift: int = 0) -> Region:
        """A block with arbitrary contents, starting `shift` bytes into a page."""
        return self._allocate(nbytes, shift, _commit)[0]

    def zeros(self, nbytes: int) -> Region:
        region, warm = self._allocate(nbytes, 0, _commit)
        libc.zero(region.address, warm)
        return region

    def copy_of(self, address: int, nbytes: int) -> Region:
        """A block with a copy of the bytes at `address`."""

        def write(region: Region, done: int) -> None:
            # The kernel need not zero pages that a write fills: 38 ms for 64 MiB, against 60.
            while done < nbytes:
                rest = libc.view(address + done, nbytes - done)
                done += os.pwrite(region.segment.fd, rest, region.offset + done)

        region, warm = self._allocate(nbytes, 0, write)
        libc.copy(region.address, address, warm)
        return region

    def trim(self) -> None:
        """Give back every block that no process holds, without waiting for it to grow idle."""
        with lock:
            self._free_idle(released_before=float("inf"))

    def _allocate(
        self, nbytes: int, shift: int, fill_from: Callable[[Region, int], None]
    ) -> tuple[Region, int]:
        """A region, and how many of its bytes had pages. `fill_from` makes those of the rest."""
        need = libc.round_up(max(shift + nbytes, 1))
        slot_size = max(1 << (nbytes - 1).bit_length(), libc.PAGE) + libc.PAGE  # Room for a shift.
        try:
            with lock:
                arena, slot, had = self._take(slot_size, need)
                start = arena.offset_of(slot)
                region = arena.lease(slot, arena.generation[slot], start + shift, nbytes)
            warm = min(max(had - shift, 0), nbytes)
            if had < need:
                try:
                    fill_from(region, warm)
                except BaseException:
                    with lock:
                        self._shrink((arena, slot), had)
                    raise
                libc.prefault(arena.address + start + had, need - had)
        except OSError as error:
            raise OutOfMemoryError(
                f"Cannot allocate {describe(nbytes)} of shared memory: {error}"
            ) from error
        return region, warm

    def _take(self, slot_size: int, need: int) -> tuple[Arena, int, int]:
        size_class = self._classes[slot_size]
        block = self._reuse(size_class, need)
        had = 0
        if block:
            self._oversized.pop(block, None)  # Or making room could shrink this very block.
            had = block[0].resident[block[1]]
        try:
            if had < need:
                self._admit(need - had, need)
        except OutOfMemoryError:
            if block:
                self._release(*block)
            raise
        arena, slot = block or self._empty_slot(size_class, slot_size)
        if had < need:
            arena.resident[slot] = need
            self.committed += need - had
        elif had > need:
            self._oversized[arena, slot] = need
            self._sweeper.arm()
        return arena, slot, had

    def _reuse(self, size_class: _SizeClass, need: int) -> _Block | None:
        released = size_class.released
        # The newest are warmest in the cache, but their readers may not have finished.
        for block in list(itertools.islice(reversed(released), 3)):
            if block[0].recycle(block[1], keep_pages=True):
                del released[block]
                return block
        # A try takes 2 us and a new page 3, so a large block is worth a long search. The rotation
        # keeps blocks that a receiver holds for good from blocking the queue.
        for _ in range(min(len(released) - 3, 4 + need // (4 * libc.PAGE))):
            block, since = released.popitem(last=False)
            if block[0].recycle(block[1], keep_pages=True):
                return block
            released[block] = since
        return None

    def _empty_slot(self, size_class: _SizeClass, slot_size: int) -> _Block:
        for arena, slots in size_class.empty_slots.items():
            if slots:
                return arena, slots.pop()
        arena = Arena.create(slot_size, max(1, min(_ARENA_SPAN // slot_size, MAX_SLOTS)))
        arena.on_release = self._release
        segments.register(arena)
        size_class.empty_slots[arena] = list(range(arena.slots - 1, 0, -1))
        return arena, 0

    def _admit(self, growth: int, need: int) -> None:
        if self._obstacle(growth) is None:
            return
        self._free_idle(released_before=float("inf"))
        if (obstacle := self._obstacle(growth)) is not None:
            raise OutOfMemoryError(
                f"Cannot allocate {describe(need)} of shared memory: {obstacle}, and "
                f"{describe(self.committed)} that this process allocated are still in use."
            )

    def _obstacle(self, growth: int) -> str | None:
        if self.max_bytes is not None and self.committed + growth > self.max_bytes:
            return f"max_bytes is {describe(self.max_bytes)}"
        if growth > self._credit:
            room, limit = limits.headroom()
            if growth > room:
                return f"{limit} has {describe(room)} to spare"
            self._credit = min(room, growth + _GROWTH_PER_CHECK)
        self._credit -= growth
        return None

    def _release(self, arena: Arena, slot: int) -> None:
        self._classes[arena.slot_size].released[arena, slot] = time.monotonic()
        self._sweeper.arm()

    def _shrink(self, block: _Block, nbytes: int) -> None:
        arena, slot = block
        self.committed -= arena.resident[slot] - nbytes
        arena.shrink(slot, nbytes)

    def _free_idle(self, released_before: float) -> None:
        for block, need in self._oversized.items():
            self._shrink(block, need)
        self._oversized.clear()
        for size_class in self._classes.values():
            for (arena, slot), since in list(size_class.released.items()):
                resident = arena.resident[slot]
                if since < released_before and arena.recycle(slot, keep_pages=False):
                    self.committed -= resident
                    del size_class.released[arena, slot]
                    size_class.empty_slots[arena].append(slot)
                    if len(size_class.empty_slots[arena]) == arena.slots:
                        del size_class.empty_slots[arena]

    def _sweep(self) -> bool:
        with lock:
            self._free_idle(released_before=time.monotonic() - _IDLE_SECONDS)
            return any(size_class.released for size_class in self._classes.values())


def _commit(region: Region, done: int) -> None:
    """Make the pages now, where a shortage is an error and not a SIGBUS."""
    if done < region.nbytes:
        libc.reserve(region.segment.fd, region.offset + done, region.nbytes - done)


pool = Pool()
os.register_at_fork(after_in_child=pool._reset)
