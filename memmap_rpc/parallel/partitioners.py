"""Splitting the arguments of a call into parts, one for each remote call."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from memmap_rpc._runtime import choice
from memmap_rpc.parallel import backend, world
from memmap_rpc.parallel.slicing import Slicer

T = TypeVar("T")
Part = tuple[int, Any, Any]  # A rank, args and kwargs.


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
        dim: int = 0,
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
        return split(self, backend.chosen(), args, kwargs)


def split(
    how: TensorDimensionPartitioner,
    rpc: backend.Backend,
    args: tuple[Any, ...],
    kwargs: Any,
    names: dict[int, str] | None = None,
) -> list[Part]:
    names = names or rpc.worker_names()
    ranks = [backend.rank_in(names, worker) for worker in how.workers] if how.workers else [*names]
    slicer = Slicer(how.dim, how.exclusive, how.keepdim, choice.settings.for_arguments)
    return slicer.parts(args, kwargs, ranks, rpc.is_far) or [(world.get_rank(), args, kwargs)]


dim_partitioner = TensorDimensionPartitioner
batch_partitioner = dim_partitioner(0)
exclusive_batch_partitioner = dim_partitioner(0, exclusive=True)
