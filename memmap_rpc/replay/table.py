"""One holder's access to the slots, for a buffer, its writers and its TorchRL adapter."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from memmap_rpc._util import checks
from memmap_rpc.replay import priorities, sampling
from memmap_rpc.replay.appending import Appender
from memmap_rpc.replay.sampling import Sample
from memmap_rpc.replay.slots import BufferClosedError, Slots


class Table:
    """Once it is closed, it has let go of the memory, and every use of it raises."""

    def __init__(self, slots: Slots) -> None:
        self.slots, self.description = slots, slots.description
        self.appender, self.sampler = Appender(slots), sampling.Sampler(slots)

    def close(self) -> None:
        slots = vars(self).get("slots")
        vars(self).clear()
        if slots is not None:
            slots.close()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("slots", "description", "appender", "sampler"):
                raise BufferClosedError("The replay buffer was closed.")
            raise AttributeError(name)

    def add(self, item: Any, priority: Any, timeout: float | None) -> int:
        description = self.description
        if description.derived:
            raise _needs_writer("add")
        leaf = None if priority is None else priorities.leaf(description, priority)
        return self.appender.one(description.schema.values(item, "The row"), leaf, timeout)

    def extend(
        self, items: Any, priority: Any, timeout: float | None, ends: Any = None
    ) -> torch.Tensor:
        """`ends` says of each row whether a window must end with it."""
        description = self.description
        if description.derived:
            raise _needs_writer("extend")
        values = description.schema.values(items, "The batch")
        leaves = None
        if priority is not None:
            leaves = functools.partial(priorities.leaves, description, priority)
        if ends is not None and len(ends):
            return torch.from_numpy(self.appender.runs(values, leaves, timeout, ends))
        return torch.from_numpy(self.appender.many(values, leaves, timeout))

    def sample(
        self,
        batch_size: int,
        seed: int,
        slice_len: int | None = None,
        by_priority: bool = False,
        replace: bool = True,
        beta: float = 0.4,
        out: Any = None,
        timeout: float | None = None,
        pad: bool = False,
    ) -> Sample:
        description = self.description
        size = checks.whole("batch_size", batch_size, 1)
        length = 0
        if slice_len is not None:
            length = checks.whole("slice_len", slice_len, 1, description.capacity)
        elif pad:
            raise TypeError("pad has no meaning without slice_len.")
        if not replace and size > (most := description.capacity - max(length - 1, 0) * (not pad)):
            raise ValueError(f"With replace=False, batch_size can be {most} at most, not {size}.")
        if by_priority:
            priorities.alpha_of(description)
        beta = checks.real("beta", beta)
        if description.alpha is None or (length and not by_priority):
            beta = sampling.EVENLY
        request = sampling.Request(size, length, None, beta, not replace, bool(pad))
        return self.sampler.sample(request, seed, out, checks.seconds(timeout))

    def update_priority(self, key: Any, priority: Any) -> int:
        return self.slots.set_leaves(*priorities.keys_and_leaves(self.description, key, priority))


def _needs_writer(method: str) -> TypeError:
    return TypeError(
        f"{method}() does not say where episodes end, which derived fields must know. "
        "Add steps through buffer.writer()."
    )
