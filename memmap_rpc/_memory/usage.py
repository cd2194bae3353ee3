"""What this process has shared, copied and kept."""

from __future__ import annotations

import collections
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping

from memmap_rpc._memory import arena, segments
from memmap_rpc._memory.pool import pool


@dataclasses.dataclass(frozen=True)
class Call:
    """A direct call that has not ended."""

    state: str
    """As its callee, this process has it "queued" or "running". As its caller, it is "waiting"."""
    function: str
    worker: str
    """The one at the other end."""
    age: float
    """Seconds since it was made or, in its callee, read."""


# Each lists calls as their state, function, worker and start. The layer that makes calls adds one.
call_listers: list[Callable[[], Iterable[tuple[str, str, str, float]]]] = []


@dataclasses.dataclass(frozen=True)
class Stats:
    """One process's totals since it started, and its shared memory now."""

    bytes_shared: int
    """Bytes of tensors sent as the same memory."""
    bytes_copied: int
    """Bytes that memmap_rpc copied in order to send them: moves, mirrors, snapshots, small ones."""
    bytes_pooled: int
    """Shared memory that this process allocated and has not given back, whether idle or in use."""
    bytes_live: int
    """Pooled memory, of this process or another, that this process's tensors hold."""
    direct_calls: int
    """Calls that this process made over memmap_rpc's own links."""
    tensorpipe_calls: int
    """Calls that it made over TensorPipe while memmap_rpc was enabled."""
    fallbacks: Mapping[str, int]
    """For each reason, how often a large or shared tensor missed the path that it usually takes."""
    calls: tuple[Call, ...]
    """The calls that have not ended, oldest first."""


class _Totals:
    # `+=` on these needs no lock: CPython switches threads only at calls and backward jumps.
    def __init__(self) -> None:
        self.bytes_shared = 0
        self.bytes_copied = 0
        self.direct_calls = 0
        self.tensorpipe_calls = 0
        self.fallbacks: dict[str, int] = collections.defaultdict(int)


totals = _Totals()
os.register_at_fork(after_in_child=lambda: _Totals.__init__(totals))


def stats() -> Stats:
    """A frozen record of what this process has shared, copied and kept, and of its calls."""
    calls = sorted((call for lister in call_listers for call in lister()), key=lambda c: c[3])
    return Stats(
        bytes_shared=totals.bytes_shared,
        bytes_copied=totals.bytes_copied,
        bytes_pooled=pool.committed,
        bytes_live=arena.bytes_held(),
        direct_calls=totals.direct_calls,
        tensorpipe_calls=totals.tensorpipe_calls,
        fallbacks=dict(totals.fallbacks),
        calls=tuple(Call(*call[:3], time.monotonic() - call[3]) for call in calls),
    )


def settle() -> None:
    """Free at once all that is kept only in case it is needed again."""
    pool.trim()
    segments.drop_unused()
