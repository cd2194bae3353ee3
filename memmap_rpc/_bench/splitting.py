"""The work of the `parallel` case, for any module that has TorchOpt's API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from memmap_rpc._bench.timing import Step

_WIDTH = 256


class Split(NamedTuple):
    name: str
    size: int
    func: Callable[[torch.Tensor], torch.Tensor]


def _mean(batch: torch.Tensor) -> torch.Tensor:
    return batch.mean()


def _compute(batch: torch.Tensor) -> torch.Tensor:
    identity = torch.eye(_WIDTH)
    for _ in range(100):
        batch = batch @ identity
    return batch.mean()


def splits(sizes: tuple[int, ...] | None) -> list[Split]:
    means = [Split("mean", size, _mean) for size in sizes or (4 << 10, 64 << 20)]
    return [*means, Split("compute", 1 << 20, _compute)]


def step(split: Split, api: Any) -> Step:
    """Reduces one reused batch to its mean. With no `api`, this process does it all."""
    batch = torch.zeros(max(split.size // 4 // _WIDTH, 1), _WIDTH)

    def prepare(number: int) -> None:
        batch[-1, -1] = number % 100 * batch.numel()

    def run(*_: Any) -> Any:
        if api is None:
            return split.func(batch)
        return api.remote_sync_call(split.func, args=(batch,), reducer=api.mean_reducer)

    return Step(run, lambda number: number % 100, prepare, lambda mean: round(float(mean), 3))
