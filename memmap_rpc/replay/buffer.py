"""`ReplayBuffer`: a ring of rows that any number of processes add to and sample from."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from memmap_rpc import _net as net
from memmap_rpc._memory import Region, pool
from memmap_rpc._util import checks
from memmap_rpc.replay import checkpoint, files, holder, sampling, updates
from memmap_rpc.replay.layout import Description, Layout
from memmap_rpc.replay.ring import NEXT, OLDEST, RESERVED, SAMPLED, STOPPED, BufferClosedError, Ring
from memmap_rpc.replay.schema import Schema

if TYPE_CHECKING:
    from memmap_rpc.replay.torchrl_adapter import SharedTensorDictReplayBuffer


class Sample(NamedTuple):
    data: Any
    """Private copies of the rows, in the example's structure."""
    key: torch.Tensor
    """Each row's insertion number, for `update_priority`."""
    weight: torch.Tensor
    """One importance weight for each row or window; all 1 without priorities."""


@dataclasses.dataclass(frozen=True)
class ReplayStats:
    """A buffer's totals, over all of its holders."""

    size: int
    capacity: int
    inserted: int
    sampled: int
    stopped: bool


class ReplayBuffer:
    """A ring of rows in shared memory. Every holder reads and writes it directly.

    Send it as an argument of an RPC, of `spawn` or of multiprocessing. Any thread may call any
    method, and a holder that is killed at any moment blocks nobody and corrupts nothing.

    Args:
        example: One row: a nested dict or TensorDict of tensors, arrays or scalars.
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
            Schema.like(example),
            alpha=alpha,
            eps=eps,
            min_size=min_size,
            samples_per_insert=samples_per_insert,
            slack=slack,
        )
        with contextlib.ExitStack() as making:
            ring = _new_ring(description, path, making)
        self._hold_new(ring, name, path)

    @classmethod
    def attach(
        cls, name: str | None = None, *, path: files.FilePath | None = None, timeout: float = 30
    ) -> ReplayBuffer:
        """Join the buffer with this name or in this file, waiting up to `timeout` for it."""
        if path is None and name is not None:
            return _arrive(net.find(cls._KIND, name, checks.seconds(timeout)), name)
        if path is None or name is not None:
            raise TypeError("attach() takes either a name or a path.")
        return cls.__new__(cls)._hold(_ring_in(path, checks.seconds(timeout)), None, is_new=False)

    @classmethod
    def load(
        cls, path: files.FilePath, *, name: str | None = None, into: files.FilePath | None = None
    ) -> ReplayBuffer:
        """A new buffer with the contents of a checkpoint: in memory, or in the new file `into`."""
        net.checked_name(name)
        with contextlib.ExitStack() as making:
            ring, extra = checkpoint.load(path, lambda found: _new_ring(found, into, making))
        buffer = cls.__new__(cls)._hold_new(ring, name, into)
        buffer.extra = extra
        return buffer

    def add(self, item: Any, *, priority: Any = None, timeout: float | None = None) -> int:
        """Add one row, and return its key. Without a priority, it gets the highest so far."""
        ring = self._ring
        schema = ring.description.schema
        row = schema.row(values := schema.values(item, "The row"))
        leaf = None if priority is None else updates.leaves(ring.description, priority, 1)[0]
        key = ring.run(
            lambda: ring.write_row(row, leaf), ring.why_not_write, checks.seconds(timeout)
        )
        del values  # Not earlier: `row` may point into them.
        return key

    def extend(
        self, items: Any, *, priority: Any = None, timeout: float | None = None
    ) -> torch.Tensor:
        """Add rows that are stacked along the first dimension, and return their keys."""
        ring = self._ring
        schema = ring.description.schema
        rows = schema.rows(values := schema.values(items, "The batch"))
        leaves = (
            None if priority is None else updates.leaves(ring.description, priority, len(rows[0]))
        )
        first = ring.run(
            lambda: ring.write_rows(rows, leaves), ring.why_not_write, checks.seconds(timeout)
        )
        del values
        return torch.from_numpy(np.arange(first, first + len(rows[0])))

    def sample(
        self,
        batch_size: int,
        *,
        slice_len: int | None = None,
        beta: float = 0.4,
        generator: torch.Generator | np.random.Generator | None = None,
        out: Any = None,
        timeout: float | None = None,
    ) -> Sample:
        """Draw rows, with replacement.

        Args:
            slice_len: Draw windows of this many consecutive rows of one `extend` call instead,
                evenly over all such windows.
            beta: The exponent of the importance weights.
            out: An earlier Sample or its data, whose tensors are filled instead of new ones.
        """
        ring, batch = self._ring, [checks.whole("batch_size", batch_size, 1)]
        if slice_len is not None:
            batch.append(checks.whole("slice_len", slice_len, 1, ring.capacity))
        schema, data = ring.description.schema, out.data if isinstance(out, Sample) else out
        targets = None if out is None else schema.targets(data, tuple(batch))
        draw = sampling.Draw(
            ring, batch, checks.real("beta", beta), sampling.uniform_from(generator)
        )
        arrays = draw.rows(targets, checks.seconds(timeout))
        weights = np.ones(batch_size, np.float32) if draw.weights is None else draw.weights
        key, weight = torch.from_numpy(draw.keys), torch.from_numpy(weights)
        if isinstance(out, Sample):
            key, weight = out.key.copy_(key), out.weight.copy_(weight)
        return Sample(schema.build(arrays, tuple(batch)) if out is None else data, key, weight)

    def update_priority(self, key: Any, priority: Any) -> int:
        """Set priorities, and return how many of the keys had not been overwritten yet."""
        ring = self._ring
        keys, leaves = updates.keys_and_leaves(ring.description, key, priority)
        return ring.run(lambda: ring.set_leaves(keys, leaves)) if len(keys) else 0

    def save(self, path: files.FilePath, *, extra: Any = None) -> None:
        """Write a checkpoint, atomically. Other holders can go on adding meanwhile.

        `extra` may hold tensors, numbers and strings, in dicts, lists and tuples.
        """
        checkpoint.save(self._ring, path, extra)

    def stats(self) -> ReplayStats:
        ring = self._ring
        counters = ring.look(ring.counters.tolist)
        size, stopped = max(0, counters[NEXT] - counters[OLDEST]), bool(counters[STOPPED])
        return ReplayStats(size, ring.capacity, counters[NEXT], counters[SAMPLED], stopped)

    def stop(self) -> None:
        """Make every holder's `add`, `extend` and `sample` raise Stopped, even those that wait."""
        self._ring.look(self._ring.stop)

    def close(self) -> None:
        """Let go of the buffer. Its memory is freed when its last holder does."""
        if (ring := vars(self).pop("_ring", None)) is not None:
            self._withdraw_name()
            ring.close()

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
        return self._ring.look(self._ring.__len__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (holder.portable(self, self._ring.region), self._name)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "_ring":
                raise BufferClosedError("The replay buffer was closed.")
            raise AttributeError(f"'ReplayBuffer' object has no attribute {name!r}")

    def _hold(self, ring: Ring, name: str | None, *, is_new: bool) -> ReplayBuffer:
        self._withdraw_name = holder.announce(self, name, ring.region, is_new=is_new)
        self._ring, self._name = ring, name
        return self

    def _hold_new(self, ring: Ring, name: str | None, path: files.FilePath | None) -> ReplayBuffer:
        if path is None:
            return self._hold(ring, name, is_new=True)
        ring.region.segment.name = os.path.abspath(path)  # It had none when it was mapped.
        try:
            return self._hold(ring, name, is_new=True)
        except FileExistsError:
            os.unlink(path)
            raise


def _new_ring(
    description: Description, path: files.FilePath | None, making: contextlib.ExitStack
) -> Ring:
    layout = Layout(description)
    if path is not None:
        return Ring(making.enter_context(files.new_buffer(path, layout)), layout)
    region = pool.zeros(layout.size)
    region.view()[: len(layout.header)] = layout.header
    ring = Ring(region, layout)
    ring.counters[RESERVED] = description.capacity
    return ring


def _ring_in(path: files.FilePath, timeout: float | None) -> Ring:
    region, source = files.open_buffer(path, timeout), os.fspath(path)
    return Ring(region, Layout.read(region, source), opened=source)


def _arrive(region: Region, name: str | None) -> ReplayBuffer:
    ring = Ring(region, Layout.read(region, "What arrived"))
    return ReplayBuffer.__new__(ReplayBuffer)._hold(ring, name, is_new=False)
