"""`ReplayBuffer`: rows that any number of processes add to and sample from."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from memmap_rpc import _net as net
from memmap_rpc._memory import Region
from memmap_rpc._util import checks
from memmap_rpc.replay import checkpoint, files, holder, opening, sampling
from memmap_rpc.replay.derived import NStep, Stack
from memmap_rpc.replay.example import schema_like
from memmap_rpc.replay.holder import never_traced
from memmap_rpc.replay.layout import Description
from memmap_rpc.replay.sampling import Sample
from memmap_rpc.replay.slots import Slots
from memmap_rpc.replay.table import Table
from memmap_rpc.replay.writer import VectorWriter, Writer

if TYPE_CHECKING:
    from memmap_rpc.replay.torchrl_adapter import SharedTensorDictReplayBuffer


@dataclasses.dataclass(frozen=True)
class Stats:
    """A buffer's totals, over all of its holders."""

    size: int
    capacity: int
    inserted: int
    sampled: int
    stopped: bool


class ReplayBuffer:
    """A circular buffer of rows in shared memory. Every holder reads and writes it directly.

    Send it as an argument of an RPC, of `spawn` or of multiprocessing. Any thread may call any
    method, and a holder that is killed or suspended blocks nobody and corrupts nothing.

    Args:
        example: One row: a nested dict or TensorDict of tensors, arrays or scalars.
        derived: Fields that a sample computes from the steps of an episode, by their names.
        alpha: Sample in proportion to (priority + eps) ** alpha. None samples evenly.
        min_size: `sample` waits for this many rows.
        samples_per_insert: Hold back whichever side is more than `slack` sampled rows ahead of
            this ratio. `slack` is samples_per_insert * min_size by default.
        name: Lets other processes of this user `attach` while any holder lives.
        path: Keep the buffer in this new, sparse file.
    """

    _KIND = "ReplayBuffer"
    __deepcopy__ = holder.refuse_copy

    extra: Any = None
    """What was passed to `save`, in a buffer that `load` returned."""

    def __init__(
        self,
        capacity: int,
        example: Any,
        *,
        derived: Mapping[str, Stack | NStep] | None = None,
        alpha: float | None = None,
        eps: float = 1e-6,
        min_size: int = 1,
        samples_per_insert: float | None = None,
        slack: float | None = None,
        name: str | None = None,
        path: files.FilePath | None = None,
    ) -> None:
        net.checked_name(name)
        description = Description.checked(
            capacity,
            schema_like(example),
            derived={} if derived is None else derived,
            alpha=alpha,
            eps=eps,
            min_size=min_size,
            samples_per_insert=samples_per_insert,
            slack=slack,
        )
        with contextlib.ExitStack() as making:
            slots = opening.new_slots(description, path, making)
        self._hold_new(slots, name, path)

    @classmethod
    def attach(
        cls, name: str | None = None, *, path: files.FilePath | None = None, timeout: float = 30
    ) -> ReplayBuffer:
        """Join the buffer with this name or in this file, waiting up to `timeout` for it."""
        if path is None and name is not None:
            return _arrive(net.find(cls._KIND, name, checks.seconds(timeout)), name)
        if path is None or name is not None:
            raise TypeError("attach() takes either a name or a path.")
        slots = opening.slots_in_file(path, checks.seconds(timeout))
        return cls.__new__(cls)._hold(slots, None, is_new=False)

    @classmethod
    def load(
        cls, path: files.FilePath, *, name: str | None = None, into: files.FilePath | None = None
    ) -> ReplayBuffer:
        """A new buffer with the contents of a checkpoint: in memory, or in the new file `into`."""
        net.checked_name(name)
        with contextlib.ExitStack() as making:
            slots, extra = checkpoint.load(
                path, lambda found: opening.new_slots(found, into, making)
            )
        buffer = cls.__new__(cls)._hold_new(slots, name, into)
        buffer.extra = extra
        return buffer

    @never_traced
    def add(self, item: Any, *, priority: Any = None, timeout: float | None = None) -> int:
        """Add one row, and return its key. Without a priority, it gets the highest so far."""
        return self._table.add(item, priority, timeout)

    @never_traced
    def extend(
        self, items: Any, *, priority: Any = None, timeout: float | None = None
    ) -> torch.Tensor:
        """Add rows that are stacked along the first dimension, and return their keys."""
        return self._table.extend(items, priority, timeout)

    def writer(self, envs: Any = None, *, autoreset: Any = None) -> Writer:
        """A new writer, for the episodes of one environment or of a vector env.

        Args:
            envs: A gymnasium vector env, or the number of environments in each batch.
            autoreset: "NextStep", "SameStep" or "Disabled". By default it is the env's own mode.
                With only a number, it must be given.
        """
        self._table.slots.check_open()
        if envs is not None:
            return VectorWriter(self._table, envs, autoreset)
        if autoreset is not None:
            raise TypeError("autoreset has no meaning without envs.")
        return Writer(self._table)

    @never_traced
    def sample(
        self,
        batch_size: int,
        *,
        slice_len: int | None = None,
        pad: bool = False,
        by_priority: bool = False,
        replace: bool = True,
        beta: float = 0.4,
        generator: torch.Generator | np.random.Generator | None = None,
        out: Any = None,
        timeout: float | None = None,
    ) -> Sample:
        """Draw rows, by priority if the buffer has `alpha`.

        Args:
            slice_len: Draw windows of this many consecutive rows of one episode or one `extend`
                call instead, evenly over all such windows.
            pad: A window may run past the end of its episode. It has zeros and the key -1 there.
            by_priority: Draw each window by the priority of its first row.
            replace: If False, no row or window is drawn twice, and the call waits for enough.
            beta: The exponent of the importance weights.
            out: An earlier Sample or its data, whose tensors are filled instead of new ones.
        """
        seed = sampling.seed_from(generator)
        return self._table.sample(
            batch_size, seed, slice_len, by_priority, replace, beta, out, timeout, pad
        )

    @never_traced
    def batches(
        self,
        batch_size: int,
        *,
        since: int = 0,
        generator: torch.Generator | np.random.Generator | None = None,
        timeout: float | None = None,
    ) -> Iterator[Sample]:
        """One shuffled pass over the rows that can be drawn now. The last batch may be smaller.

        With `since` one above the highest key of the last pass, every row comes in exactly one
        pass, unless it is overwritten too soon. This waits until there is such a row.
        """
        size, seed = checks.whole("batch_size", batch_size, 1), sampling.seed_from(generator)
        sampler = self._table.sampler
        keys = sampler.new_keys(checks.whole("since", since, 0), checks.seconds(timeout))
        return sampler.batches(np.random.default_rng(seed).permutation(keys), size)

    @never_traced
    def update_priority(self, key: Any, priority: Any) -> int:
        """Set priorities, and return how many of the keys had not been overwritten yet."""
        return self._table.update_priority(key, priority)

    @never_traced
    def save(self, path: files.FilePath, *, extra: Any = None) -> None:
        """Write a checkpoint, atomically. Other holders can go on adding meanwhile.

        `extra` may hold tensors, numbers and strings, in dicts, lists and tuples.
        """
        checkpoint.save(self._table.slots, path, extra)

    @never_traced
    def stats(self) -> Stats:
        slots = self._table.slots
        totals = slots.totals()
        return Stats(
            len(slots), slots.capacity, totals["inserted"], totals["sampled"], slots.is_stopped
        )

    @never_traced
    def stop(self) -> None:
        """Make every holder's `add`, `extend` and `sample` raise Stopped, even those that wait."""
        self._table.slots.stop()

    def close(self) -> None:
        """Let go of the buffer. Its memory is freed when its last holder does."""
        self._withdraw_name()
        self._table.close()

    def as_torchrl(
        self,
        *,
        batch_size: int | None = None,
        transform: Any = None,
        priority_key: Any = "td_error",
    ) -> SharedTensorDictReplayBuffer:
        """A TorchRL `TensorDictReplayBuffer` over the same memory. This needs torchrl."""
        from memmap_rpc.replay.torchrl_adapter import SharedTensorDictReplayBuffer

        return SharedTensorDictReplayBuffer(self, batch_size, transform, priority_key)

    def __len__(self) -> int:
        return len(self._table.slots)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (holder.portable(self, self._table.slots.region), self._name)

    def _hold(self, slots: Slots, name: str | None, *, is_new: bool) -> ReplayBuffer:
        self._withdraw_name = holder.announce(self, name, slots.region, is_new=is_new)
        self._table, self._name = Table(slots), name
        return self

    def _hold_new(
        self, slots: Slots, name: str | None, path: files.FilePath | None
    ) -> ReplayBuffer:
        if path is None:
            return self._hold(slots, name, is_new=True)
        slots.region.segment.name = os.path.abspath(path)  # It had none when it was mapped.
        try:
            return self._hold(slots, name, is_new=True)
        except FileExistsError:
            os.unlink(path)
            raise


def _arrive(region: Region, name: str | None) -> ReplayBuffer:
    slots = opening.slots_that_arrived(region)
    return ReplayBuffer.__new__(ReplayBuffer)._hold(slots, name, is_new=False)
