"""Drawing samples: waiting for rows, and scanning for them when they are too rare to guess."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from memmap_rpc._util import deadlines
from memmap_rpc.errors import MemmapRpcError
from memmap_rpc.replay.fields import Array
from memmap_rpc.replay.gathering import Batch, Gatherer
from memmap_rpc.replay.slots import Slots

EVENLY = -1.0  # In place of beta.
_SETTLE_SECONDS = 0.5  # For writes that are under way, before a deadlock is declared.
_OVERTAKEN_SECONDS = 1.0  # Even a call that only polls tries this long while writers overtake it.

_seeds = random.Random()
os.register_at_fork(after_in_child=_seeds.seed)


class Sample(NamedTuple):
    """What `ReplayBuffer.sample` returns."""

    data: Any
    """Private copies of the rows, in the example's structure."""
    key: torch.Tensor
    """Each row's key, for `update_priority`."""
    weight: torch.Tensor
    """One importance weight for each row or window; all 1 without priorities."""


class Request(NamedTuple):
    size: int
    length: int  # Of a window, or 0 for single rows.
    targets: list[Array | None] | None
    beta: float
    is_distinct: bool
    pads: bool = False


def seed_from(generator: Any) -> int:
    if generator is None:
        return _seeds.getrandbits(64)
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(2**63))
    if isinstance(generator, torch.Generator):
        return int(torch.randint(2**63 - 1, (), generator=generator, device=generator.device))
    raise TypeError(f"generator must be a torch or NumPy Generator, not {generator!r}.")


class Sampler:
    def __init__(self, slots: Slots) -> None:
        self._slots, self._plan = slots, slots.description.plan
        self._gatherer = Gatherer(slots, self._plan.spans, self._plan.outputs)
        # Under the `since` that follows a pass: its keys that still lacked the steps after them.
        self._put_off: dict[int, Array] = {}

    def sample(self, request: Request, seed: int, out: Any, timeout: float | None) -> Sample:
        shape = (request.size, request.length) if request.length else (request.size,)
        if out is None:
            return self._sample_of(self._draw(request, seed, timeout), shape)
        targets = self._plan.schema.targets(out.data if isinstance(out, Sample) else out, shape)
        batch = self._draw(request._replace(targets=self._plan.direct(targets)), seed, timeout)
        self._plan.finish(batch.arrays, targets)
        key, weight = torch.from_numpy(batch.keys), torch.from_numpy(batch.weights)
        if isinstance(out, Sample):
            return Sample(out.data, out.key.copy_(key), out.weight.copy_(weight))
        return Sample(out, key, weight)

    def keys(self) -> Array:
        """Of all the rows that can be drawn, in the order of their slots."""
        return self._gatherer.starts(1)

    def why_not_draw(self) -> str | None:
        if reason := self._slots.why_not_sample():
            return reason
        if Batch(self._gatherer, 1, 0, None, EVENLY, False).guess(0) or len(self.keys()):
            return None
        return "no row can be drawn"

    def new_keys(self, since: int, timeout: float | None) -> Array:
        """Those of the next pass. A later one finds every other row from one past their highest."""
        slots, found = self._slots, np.empty(0, np.int64)

        def obstacle() -> str | None:
            nonlocal found
            if reason := slots.why_not_sample():
                return reason
            if slots.totals()["next"] > since and (found := self.keys()).max(initial=-1) >= since:
                return None
            return f"no row with a key of {since} or more can be drawn"

        slots.wait(obstacle, timeout)
        end = int(found.max()) + 1
        start = max(since, end - slots.capacity)
        slots.seal(start, end)
        if np.count_nonzero(found >= start) < end - start:  # More may have appeared meanwhile.
            found = self.keys()
        is_due = (since <= found) & (found < end)
        if self._plan.spans:
            put_off = self._put_off.get(since, found[:0])
            is_due |= np.isin(found, put_off)
            wanted = np.append(put_off[put_off >= end - slots.capacity], np.arange(start, end))
            self._put_off = {since: put_off, end: np.setdiff1d(wanted, found, assume_unique=True)}
        return found[is_due]

    def batches(self, keys: Array, size: int) -> Iterator[Sample]:
        """These rows in their order, but for any that have been overwritten."""
        while len(keys):
            self._slots.check_open()
            batch = Batch(self._gatherer, min(size, len(keys)), 0, None, EVENLY, False)
            while len(keys) and (room := len(batch.keys) - batch.filled):
                batch.take(keys[:room])
                keys = keys[room:]
            if count := batch.filled:
                self._slots.count_sampled(count, is_limited=False)
                yield self._first_of(batch, count)

    def rows(self, keys: Array) -> Sample:
        """As `batches` in one piece, but not counted as sampled."""
        batch = Batch(self._gatherer, len(keys), 0, None, EVENLY, False)
        batch.take(keys)
        return self._first_of(batch, batch.filled)

    def _sample_of(self, batch: Batch, shape: tuple[int, ...]) -> Sample:
        data = self._plan.schema.build(self._plan.finish(batch.arrays), shape)
        return Sample(data, torch.from_numpy(batch.keys), torch.from_numpy(batch.weights))

    def _first_of(self, batch: Batch, count: int) -> Sample:
        arrays = self._plan.finish([array[:count] for array in batch.arrays])
        key, weight = torch.from_numpy(batch.keys[:count]), torch.ones(count, device="cpu")
        return Sample(self._plan.schema.build(arrays, (count,)), key, weight)

    def _draw(self, request: Request, seed: int, timeout: float | None) -> Batch:
        slots, batch = self._slots, None

        def obstacle() -> str | None:
            nonlocal batch
            while (reason := slots.why_not_sample()) is None:
                batch = Batch(self._gatherer, *request)
                if not batch.guess(seed) and (reason := self._scan(batch, request, seed, timeout)):
                    break
                if slots.count_sampled(batch.keys.size):
                    break
            return reason

        slots.wait(obstacle, timeout)
        assert batch is not None
        return batch

    def _scan(self, batch: Batch, request: Request, seed: int, timeout: float | None) -> str | None:
        """Fill the rest of a batch from a list of all that can be drawn, or say what is missing."""
        slots, chance = self._slots, np.random.default_rng(seed)
        deadline, is_overtaken = deadlines.after(timeout) + _OVERTAKEN_SECONDS, False
        try:
            while not deadlines.has_passed(deadline):
                totals = slots.totals()
                starts = self._gatherer.starts(request.length or 1, request.pads)
                starts, odds = self._odds(starts, request.beta)
                if len(starts) < (request.size if request.is_distinct else 1):
                    return self._shortage(request, len(starts), totals)
                if request.is_distinct:  # Whichever of these waiting times end first.
                    batch.take(starts[(chance.exponential(size=len(odds)) / odds).argsort()])
                else:
                    rest = request.size - batch.filled
                    batch.take(chance.choice(starts, rest, p=odds / odds.sum()))
                if batch.filled == request.size:
                    return None
                slots.check_open()
                slots.ask_for_pause(is_overtaken := True)
            return "the writers still overwrite rows faster than they can be copied"
        finally:
            if is_overtaken:
                slots.ask_for_pause(False)

    def _odds(self, starts: Array, beta: float) -> tuple[Array, Array]:
        if beta == EVENLY:
            return starts, np.ones(len(starts))
        leaves = self._slots.leaves_of(starts)  # NaN for a row that has gone.
        if len(starts) and not leaves.any():
            raise ValueError("Cannot sample: every row has priority 0, and eps is 0.")
        if np.isnan(leaves).all():  # The caller will find that it was overtaken.
            return starts, np.ones(len(starts))
        return starts[leaves > 0], leaves[leaves > 0]

    def _shortage(self, request: Request, found: int, totals: dict[str, Any]) -> str:
        slots, length = self._slots, request.length
        if request.is_distinct:
            reason = f"only {found} {'windows' if length else 'rows'} can be drawn"
        elif length:
            reason = f"no episode and no extend() call has a window of {length} rows to draw"
        else:
            reason = "no row has all the steps around it that its derived fields need"
            reason = reason if len(slots) else "the replay buffer is empty"
        if slots.why_not_write() and not deadlines.poll_until(
            lambda: slots.totals() != totals, deadlines.after(_SETTLE_SECONDS)
        ):
            raise MemmapRpcError(
                f"Cannot sample: {reason}, and samples_per_insert holds the writers back. "
                "Raise min_size or slack, or ask for less."
            )
        return reason
