"""The work of the `train` case: a model of two stages, of which the second is in another worker."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import nn

from memmap_rpc._bench.timing import Step

_WIDTH = 64
_RATE = 1e-3
SIZES = (32 * _WIDTH * 4, 16 << 20)


class Api(NamedTuple):
    rpc: Any
    autograd: Any
    optimizer: Any


class _Scale(nn.Module):
    """So light that moving a large activation is most of the work."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight


def _same(stage: nn.Module) -> nn.Module:
    return stage


def _weight_of(stage: Any, name: str) -> Any:
    return stage.local_value().get_parameter(name)


def _forward(stage: Any, x: torch.Tensor) -> Any:
    return stage.local_value()(x)


def step(api: Api, size: int) -> Step:
    """Forward, backward and SGD. Each loss must be that of the same model in one process."""
    rpc, batch = api.rpc, torch.rand(max(size // 4 // _WIDTH, 1), _WIDTH)
    first, second = (nn.Linear(_WIDTH, _WIDTH) if size < 1 << 20 else _Scale() for _ in range(2))
    whole = copy.deepcopy(nn.Sequential(first, second))
    reference = torch.optim.SGD(whole.parameters(), _RATE)
    there = rpc.remote(1, _same, (second,))
    weights = [rpc.remote(1, _weight_of, (there, name)) for name, _ in second.named_parameters()]
    weights += [rpc.RRef(weight) for weight in first.parameters()]
    optimizer = api.optimizer(torch.optim.SGD, weights, lr=_RATE)

    def run(*_: Any) -> torch.Tensor:
        with api.autograd.context() as context_id:
            loss: torch.Tensor = rpc.rpc_sync(1, _forward, (there, first(batch))).mean()
            api.autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        return loss

    def agrees(loss: torch.Tensor) -> bool:
        reference.zero_grad()
        (expected := whole(batch).mean()).backward()
        reference.step()
        return math.isclose(loss.item(), expected.item(), rel_tol=1e-4, abs_tol=1e-6)

    return Step(run, lambda _: True, observe=agrees)
