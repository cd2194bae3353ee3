"""A ReplayBuffer as TorchRL's `TensorDictReplayBuffer`.

TorchRL keeps its cursor in a writer and its priorities in a sampler, each private to a process. So
this subclass bypasses both, and its `index` is the shared buffer's key.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.utils import expand_as_right

from memmap_rpc._util import checks, deadlines
from memmap_rpc.replay.holder import never_traced
from memmap_rpc.replay.sampling import seed_from
from memmap_rpc.replay.schema import as_tensordict
from memmap_rpc.replay.table import Table

try:
    from torchrl.data import Storage, TensorDictReplayBuffer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("as_torchrl() needs TorchRL: pip install torchrl") from error


T = TypeVar("T")

_LOOK_SECONDS = 0.1  # For `shutdown` and `cancel_event`, which cannot wake another process's wait.
_BUSY_SECONDS = 1.0  # Indexing waits this long for a row that is being written.


def _unsupported(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "A shared replay buffer changes only by add, extend and update_priority, since other "
        "processes read its rows at any moment. The ReplayBuffer that it was made from can save it."
    )


def _as_tensordict(data: Any, batch: Any) -> Any:
    return data if isinstance(data, TensorDict) else as_tensordict(data, tuple(batch))


class _Cancelled(RuntimeError):
    pass


class _Rows(Storage):
    """Serves `len` and indexing. As in TorchRL, an index is a slot; a key stands for its slot."""

    set = state_dict = load_state_dict = _empty = contains = dumps = loads = _unsupported

    def __init__(self, buffer: Any, takes_keys: bool = True) -> None:
        super().__init__(buffer.stats().capacity)
        self._buffer, self._takes_keys = buffer, takes_keys

    def flatten(self) -> _Rows:
        """TorchRL makes datasets of this, and a loop over one must end at the last slot."""
        return _Rows(self._buffer, takes_keys=False)

    def as_dataset(self) -> Any:
        return Storage.as_dataset(self.flatten())

    def __len__(self) -> int:
        return len(self._buffer)

    @property
    def _last_cursor_index(self) -> int:
        return int((self._buffer._table.slots.totals()["next"] - 1) % self.max_size)

    @never_traced
    def get(self, index: Any) -> Any:
        """A slice or a mask leaves out the slots that have no whole row."""
        table: Table = self._buffer._table
        slots, end = table.slots, table.slots.totals()["next"]
        filled = min(end, slots.capacity)
        end = end if self._takes_keys else filled
        if is_lenient := isinstance(index, slice) or np.asarray(index).dtype == bool:
            indices = np.arange(filled)[index]
        elif (((given := np.asarray(index)) < -filled) | (given >= end)).any():
            raise IndexError(f"There is no row at {index}.")
        else:
            indices = np.where(given < 0, given + filled, given) % slots.capacity
        stamps = slots.layout.views(slots.region).stamps
        deadline = deadlines.after(_BUSY_SECONDS)
        while True:
            keys = (stamps.take(indices.reshape(-1).astype(np.int64)) >> np.uint64(3)).astype(
                np.int64
            )
            data, key, _ = table.sampler.rows(keys[keys % slots.capacity == indices.reshape(-1)])
            if is_lenient or len(key) == indices.size:
                break
            if deadlines.has_passed(deadline):
                raise IndexError(f"There is no whole row at {index}.")
            time.sleep(0.001)
        rows = _as_tensordict(data, key.shape)
        rows.set("index", expand_as_right(key, rows))
        if indices.ndim > 1:
            return rows.reshape(*indices.shape, *rows.shape[1:])
        return rows if indices.ndim else rows[0]


class SharedTensorDictReplayBuffer(TensorDictReplayBuffer):
    """Made by `ReplayBuffer.as_torchrl`. It travels between processes as its buffer does."""

    beta = 0.4
    """The exponent of `priority_weight`."""

    empty = dumps = loads = state_dict = load_state_dict = _unsupported
    __setitem__ = set_ = set_at_ = update_ = write_all = _unsupported
    update_if_present = submit_update_if_present = as_remote = _unsupported
    set_sampler = set_storage = set_writer = register_save_hook = register_load_hook = _unsupported

    def __init__(
        self, buffer: Any, batch_size: int | None, transform: Any, priority_key: Any
    ) -> None:
        self._buffer = buffer
        self._table: Table = buffer._table
        description = self._table.description
        self._paths, self._has_priorities = description.schema.paths, description.alpha is not None
        self._call = threading.local()  # TorchRL does not pass a call's limits on to `_sample`.
        super().__init__(
            storage=_Rows(buffer),
            collate_fn=_same,
            batch_size=batch_size,
            transform=transform,
            priority_key=priority_key,
        )

    def __getstate__(self) -> dict[str, Any]:
        transform = self._transform if len(self._transform) else None
        arguments = self._buffer, self._batch_size, transform, self.priority_key
        return {"arguments": arguments, "beta": self.beta, "generator": self._rng}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SharedTensorDictReplayBuffer.__init__(self, *state["arguments"])
        self.beta = state["beta"]
        self.set_rng(state["generator"])

    @property
    def write_count(self) -> int:
        return int(self._buffer.stats().inserted)

    def stats(self) -> dict[str, Any]:
        return {**super().stats(), "write_count": self.write_count}

    def can_sample(self, batch_size: int | None = None) -> bool:
        return self._table.sampler.why_not_draw() is None

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """As with TorchRL's own sampler, which replaces, one row is enough for any `min_items`."""
        slots, obstacle = self._table.slots, self._table.sampler.why_not_draw
        try:
            self._patiently(lambda seconds: slots.wait(obstacle, seconds), timeout, cancel_event)
        except (TimeoutError, _Cancelled):
            return False
        return True

    @never_traced
    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """It waits for `min_size` rows even without `wait`, as its buffer does."""
        self._call.limits = timeout, cancel_event
        return super().sample(batch_size, return_info, include_info)

    def add(self, data: Any) -> int:
        if (data := self._transform.inv(data)) is None:
            return -1
        priority = self._priorities(data.unsqueeze(0))
        key: int = self._buffer.add(self._fields(data), priority=priority)
        data.set("index", expand_as_right(torch.tensor(key), data))
        return key

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        if (data := self._transform.inv(tensordicts)) is None:
            return torch.zeros(0, dtype=torch.long)
        priority = None if update_priority is False else self._priorities(data)
        keys = self._extend_rows(self._fields(data), priority, _trajectory_ends(data))
        data.set("index", expand_as_right(keys, data))
        return keys

    def update_priority(self, index: Any, priority: Any) -> None:
        if self._has_priorities:  # As in TorchRL, where a uniform sampler ignores priorities.
            self._buffer.update_priority(index, priority)

    def update_tensordict_priority(self, data: Any) -> None:
        if self._has_priorities:
            data = data if data.ndim else data.unsqueeze(0)
            if (priority := self._priorities(data)) is None:
                raise KeyError(f"The batch has no priority under {self.priority_key!r}.")
            self.update_priority(data.get("index").reshape(len(data), -1)[:, 0], priority)

    @never_traced
    def mark_update(self, index: Any) -> None:
        """Give rows the highest priority so far."""
        if self._has_priorities:
            keys, slots = (
                np.array(torch.as_tensor(index).tolist(), np.int64).ravel(),
                self._table.slots,
            )
            slots.set_leaves(keys, np.full(len(keys), slots.totals()["highest"]))

    @never_traced
    def _extend_rows(self, rows: Any, priority: Any, ends: Any) -> torch.Tensor:
        return self._table.extend(rows, priority, None, ends)

    def _patiently(self, attempt: Callable[[float], T], timeout: Any, cancel_event: Any) -> T:
        deadline = deadlines.after(checks.seconds(timeout))
        while True:
            if not self.is_alive:
                raise RuntimeError("This replay buffer was shut down.")
            if cancel_event is not None and cancel_event.is_set():
                raise _Cancelled("The wait for a sample was cancelled.")
            try:
                return attempt(min(max(deadline - time.monotonic(), 0), _LOOK_SECONDS))
            except TimeoutError as error:
                if deadlines.has_passed(deadline):
                    reason = str(error).partition(", ")[2]
                    raise TimeoutError(f"After {timeout:g} s, {reason}") from None

    def _sample(self, batch_size: int) -> tuple[Any, dict[str, torch.Tensor]]:
        generator = torch.default_generator if self._rng is None else self._rng
        seed = seed_from(generator)  # Once, so that waiting does not change what is drawn.
        sample = self._patiently(
            lambda seconds: self._table.sample(
                batch_size, beta=self.beta, seed=seed, timeout=seconds
            ),
            *self._call.limits,
        )
        data = _as_tensordict(sample.data, [batch_size])
        if len(self._transform):
            data = self._transform(data)
        return data, {"index": sample.key, "priority_weight": sample.weight}

    def _fields(self, data: Any) -> Any:
        """`data` without the keys that TorchRL adds to a batch, unless they are stored too."""
        added = ("index", "priority_weight", self.priority_key)
        return data.exclude(*(key for key in added if _path(key) not in self._paths))

    def _priorities(self, data: Any) -> Any:
        priority = data.get(self.priority_key, None) if self._has_priorities else None
        if priority is None or not len(data):
            return None
        return priority.reshape(len(data), -1).amax(1)


def _trajectory_ends(data: Any) -> Any:
    """Which rows of a collector's batch end a trajectory, if it says. A row may have many steps."""
    if not len(data):
        return None
    ends = torch.zeros(len(data), dtype=torch.bool, device="cpu")
    for name in ("done", "terminated", "truncated"):
        if (flags := data.get(("next", name), None)) is not None:
            ends |= flags.reshape(len(data), -1).any(1).cpu()
    for key in (("collector", "traj_ids"), "traj_ids", "episode"):
        if isinstance(ids := data.get(key, None), torch.Tensor):
            ids = ids.reshape(len(data), -1).cpu()
            ends[:-1] |= ids[:-1, -1] != ids[1:, 0]
    return ends.numpy() if ends[:-1].any() else None


def _path(key: Any) -> Any:
    return (key,) if isinstance(key, str) else key


def _same(batch: Any) -> Any:
    return batch
