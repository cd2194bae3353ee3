"""Reading what was stored in format 1, which had no stamps and no links.

A `path=` buffer is migrated in place. Its rows and its old bookkeeping stay where they are, and the
new bookkeeping is appended. The version changes last, so a migration that is cut off starts anew.
"""

from __future__ import annotations

import os
import struct
from typing import Any

import numpy as np

from memmap_rpc._memory import libc, map_file
from memmap_rpc._util import deadlines
from memmap_rpc.errors import FormatError, MemmapRpcError
from memmap_rpc.replay import files, layout
from memmap_rpc.replay.appending import LAST, STEP
from memmap_rpc.replay.fields import Array
from memmap_rpc.replay.layout import ALIGNMENT, DESCRIPTION_AT, Description, Layout
from memmap_rpc.replay.slots import Slots

_COUNTERS = struct.Struct("<64x3qd16xq")  # Oldest, next, sampled, highest and dirty.
_HOLDERS, _MIGRATING = 1, 2  # Bytes to lock. The holders of a format 1 buffer share the first.


def stamps_and_links(left: Array, oldest: int, end: int, capacity: int) -> tuple[Array, Array]:
    """`left` counts the rows of a slot's `extend` call that are still to come, itself included."""
    keys = np.arange(oldest, end)
    is_last = left[slots := keys % capacity] <= 1
    stamps, previous = np.zeros(len(left), np.uint64), np.full(len(left), -1)
    stamps[slots] = keys << 3 | np.where(is_last, LAST, STEP)
    previous[slots[1:]] = np.where(is_last, -1, keys)[:-1]
    return stamps, previous


def migrate(fd: int, source: str, deadline: float) -> None:
    """Bring a buffer's file to the current format, if it is not in it."""

    def is_old() -> bool:
        return layout.read_header(os.pread(fd, DESCRIPTION_AT, 0), source)[0] == 1

    if not is_old():
        return
    if not deadlines.poll_until(lambda: libc.try_write_lock(fd, _MIGRATING), deadline + 1):
        raise TimeoutError(f"Another process is migrating {source}, and has not finished.")
    try:
        if is_old():
            if not libc.try_write_lock(fd, _HOLDERS):
                raise MemmapRpcError(
                    f"{source} is open in an older release of memmap_rpc. Close it there first."
                )
            _migrate(fd, source)
    finally:
        libc.unlock(fd, _HOLDERS, 2)


def _migrate(fd: int, source: str) -> None:
    header = os.pread(fd, DESCRIPTION_AT, 0)
    length = min(layout.read_header(header, source)[1], size := libc.file_size(fd))
    description = layout.read_description(text := os.pread(fd, length, DESCRIPTION_AT), source)
    left_at, leaves_at, columns_at = _offsets(description, length)
    new, capacity = Layout(description, text, columns_at), description.capacity
    old_size = new.columns[-1] + capacity * description.schema.fields[-1].nbytes
    if size != new.size:
        layout.check_size(source, size, old_size)
    oldest, end, sampled, highest, is_dirty = _COUNTERS.unpack_from(header)
    end = max(end, oldest) if is_dirty and end >= 0 else end  # Its writer was killed.
    if not 0 <= oldest <= end <= min(oldest + capacity, 2**59):
        raise FormatError(f"{source} is damaged: its counters make no sense.")

    def read(offset: int, dtype: Any) -> Array:
        return np.fromfile(f"/proc/self/fd/{fd}", dtype, min(end, capacity), offset=offset)

    stamps, previous = stamps_and_links(read(left_at, np.uint32), oldest, end, capacity)
    leaves = None if description.alpha is None else read(leaves_at, np.float64)
    totals = {"next": end, "inserted": end, "sampled": sampled, "highest": highest}
    try:
        os.ftruncate(fd, old_size)
        os.ftruncate(fd, new.size)
        files.reserve_bookkeeping(fd, new)
        slots = Slots(map_file(fd, 0, new.size, linger=False), new)
        slots.restore(source, stamps, previous, leaves, totals)
        os.fsync(fd)
    except OSError as error:
        os.ftruncate(fd, old_size)
        raise OSError(error.errno, f"Cannot migrate: {error.strerror}", source) from None
    files.write_at(fd, new.header[: layout.HEADER.size], 0)
    os.fsync(fd)


def _offsets(description: Description, text_length: int) -> tuple[int, int, int]:
    """Where `left`, the leaves and the columns start."""
    sizes = []  # Of a tree of fan-out 32: the leaves, each level of sums, and each of minima.
    if description.alpha is not None:
        sizes.append(libc.round_up(description.capacity, 32))
        while (size := sizes[-1] // 32) > 16_384:
            sizes.append(libc.round_up(size, 32))
        sizes += [size, *sizes[1:], size]
    left = libc.round_up(DESCRIPTION_AT + text_length, ALIGNMENT)
    leaves = left + libc.round_up(4 * description.capacity, ALIGNMENT)
    return left, leaves, leaves + sum(libc.round_up(8 * size, ALIGNMENT) for size in sizes)
