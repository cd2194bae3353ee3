"""Splitting the arguments of a call into parts, one for each remote call."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from tensordict import is_tensor_collection

from memmap_rpc import _memory as memory
from memmap_rpc._codec import ByValue, adopt_ahead
from memmap_rpc._runtime import choice
from memmap_rpc.parallel import backend, world

T = TypeVar("T")
Part = tuple[int, Any, Any]  # A rank, args and kwargs.


class SlicedArgs(tuple[Any, ...]):
    """The args of a part. They know their rows, even after another partitioner has moved them."""

    span: range


class _Whole:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return cast, (None, self.value)


def broadcast(x: T) -> T:
    """Send `x`, an argument, whole to every part. The wrapper is taken off on arrival."""
    return cast(T, _Whole(x))


@dataclasses.dataclass(init=False)
class TensorDimensionPartitioner:
    """Slices every tensor and TensorDict in nested arguments along `dim`, and repeats the rest.

    Args:
        exclusive: Make one part for each row, round robin, and not one for each worker.
        keepdim: If False, exclusive parts lose the dimension.
        workers: Ranks or names; by default all, the caller included.
    """

    dim: int
    exclusive: bool
    keepdim: bool
    workers: Sequence[int | str] | None

    def __init__(
        self,
        dim: int,
        *,
        exclusive: bool = False,
        keepdim: bool = True,
        workers: Sequence[int | str] | None = None,
    ) -> None:
        if isinstance(workers, str | int):
            raise TypeError(f"workers must be a list of ranks or names, not {workers!r}.")
        self.dim, self.exclusive, self.keepdim = operator.index(dim), exclusive, keepdim
        self.workers = None if workers is None else list(workers)
        if self.workers == []:
            raise ValueError("workers is empty.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Part]:
        rpc = backend.chosen()
        names = rpc.worker_names()
        ranks = [world.rank_in(names, worker) for worker in self.workers or ()] or list(names)
        sizes: dict[int, Any] = {}
        _map((args, kwargs), functools.partial(self._prepare, sizes))
        if not sizes:
            return [(world.get_rank(), args, kwargs)]
        rows = _common_size(sizes, self.dim)
        spans, parts = _spans(rows, rows if self.exclusive else min(rows, len(ranks))), []
        for span, rank in zip(spans, itertools.cycle(ranks)):
            cut = functools.partial(self._cut, span, rpc.is_far(rank), {})
            sliced = SlicedArgs(_map(args, cut))
            sliced.span = span
            parts.append((rank, sliced, _map(kwargs, cut)))
        return list(parts)

    def _prepare(self, sizes: dict[int, Any], batch: Any, is_copy: bool) -> Any:
        """Note the size of a tensor or TensorDict, and adopt it before it is cut up."""
        is_tensor = isinstance(batch, torch.Tensor)
        if has_dim := -batch.ndim <= self.dim < batch.ndim:
            sizes.setdefault(batch.shape[self.dim], batch.shape)
        elif is_tensor:
            raise ValueError(
                f"Cannot split a tensor of shape {tuple(batch.shape)} along dimension {self.dim}. "
                "To send it whole to every part, pass parallel.broadcast(tensor)."
            )
        if not is_tensor:
            for leaf in _leaves(batch):
                if not has_dim:
                    self._prepare(sizes, leaf, is_copy)
                elif not is_copy:
                    _adopt(leaf)
        elif not is_copy:
            _adopt(batch)
        return batch

    def _cut(self, span: range, far: bool, seen: dict[int, Any], batch: Any, is_copy: bool) -> Any:
        if id(batch) in seen:  # What was one object stays one.
            return seen[id(batch)]
        if -batch.ndim <= self.dim < batch.ndim:
            drop = self.exclusive and not self.keepdim
            rows = span.start if drop else slice(span.start, span.stop)
            part = batch[(*[slice(None)] * (self.dim % batch.ndim), rows)]
        else:
            part = batch.apply(
                lambda leaf: self._cut(span, False, {}, leaf, is_copy), batch_size=[]
            )
        if far:  # TensorPipe would send the whole storage.
            compact = functools.partial(_compacted, is_copy)
            part = compact(part) if isinstance(part, torch.Tensor) else part.apply(compact)
        seen[id(batch)] = part
        return part


def dim_partitioner(
    dim: int = 0,
    *,
    exclusive: bool = False,
    keepdim: bool = True,
    workers: Sequence[int | str] | None = None,
) -> TensorDimensionPartitioner:
    """A TensorDimensionPartitioner."""
    return TensorDimensionPartitioner(dim, exclusive=exclusive, keepdim=keepdim, workers=workers)


batch_partitioner = dim_partitioner(0)
exclusive_batch_partitioner = dim_partitioner(0, exclusive=True)


def _map(value: Any, func: Callable[[Any, bool], Any], is_copy: bool = False) -> Any:
    """`value` with `func` applied to each tensor and TensorDict that is not broadcast."""
    if isinstance(value, torch.Tensor):
        return func(value, is_copy)
    if isinstance(value, tuple):
        items = [_map(item, func, is_copy) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return getattr(value, "_make", type(value))(items)
    if type(value) is ByValue:
        return ByValue(_map(value.value, func, True))
    if type(value) is not dict and not isinstance(value, type) and is_tensor_collection(value):
        return func(value, is_copy)
    if not isinstance(value, dict | list | collections.deque | Mapping):
        return value
    pairs: Any = value.items() if isinstance(value, Mapping) else enumerate(value)
    changes = {key: new for key, old in pairs if (new := _map(old, func, is_copy)) is not old}
    return _with_changes(value, changes) if changes else value


def _with_changes(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, dict | list | collections.deque | collections.UserDict):
        container = copy.copy(container)
        for key, item in changes.items():
            container[key] = item
        return container
    try:  # A shallow copy of any other mapping might share its contents with the original.
        return type(container)({**container, **changes})
    except TypeError:
        raise TypeError(
            f"Cannot split a {type(container).__name__}, which cannot be made from a dict. "
            "Pass dict(batch), or parallel.broadcast(batch)."
        ) from None


def _leaves(batch: Any) -> list[torch.Tensor]:
    leaves: list[torch.Tensor] = []
    batch.apply(leaves.append, filter_empty=True)  # Unlike values(), this stacks nothing lazy.
    return leaves


def _compacted(is_copy: bool, view: torch.Tensor) -> torch.Tensor:
    """A copy of just these elements, unless they were promised to be the same memory."""
    place = memory.locate(view, view.untyped_storage()) if memory.is_dense(view) else None
    return view if place and place[1] is memory.Role.SHARED and not is_copy else view.clone()


def _adopt(tensor: torch.Tensor) -> None:
    """Adopt `tensor` now if sending it would, so that its views of any size are shared."""
    if choice.is_made or backend.chosen() is backend.own:
        adopt_ahead(tensor, choice.settings.for_arguments)


def _common_size(sizes: dict[int, Any], dim: int) -> int:
    if len(sizes) > 1:
        raise ValueError(
            f"Cannot split the shapes {' and '.join(str(tuple(s)) for s in sizes.values())} along "
            f"dimension {dim}: their sizes differ. To send a tensor whole to every part, pass "
            "parallel.broadcast(tensor)."
        )
    [(rows, shape)] = sizes.items()
    if not rows:
        raise ValueError(f"Cannot split an empty batch, of shape {tuple(shape)}.")
    return rows


def _spans(rows: int, count: int) -> list[range]:
    """Consecutive ranges that differ in length by at most one, the longer ones first."""
    size, extra = divmod(rows, count)
    starts = [index * size + min(index, extra) for index in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(starts)))
