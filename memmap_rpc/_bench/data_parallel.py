"""The `ddp` case: training steps of a small transformer, on the memmap backend and on gloo."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist
from torch import nn

from memmap_rpc._bench import ranks, timing
from memmap_rpc._bench.plan import Plan, Row

_VOCABULARY, _WIDTH, _HEADS, _LAYERS = 2048, 256, 4, 4
_BATCH = 2, 32  # Sequences for each rank, and their length.
_STEPS_A_SECOND = 20  # How many steps each second of `--seconds` stands for.


def run(plan: Plan) -> list[Row]:
    return ranks.run(_in_each_rank, plan)


def _in_each_rank(plan: Plan) -> list[Row]:
    trainers = {"gloo": _Trainer(dist.new_group(backend="gloo")), "memmap": _Trainer(None)}
    # They take turns at every step, so that a slow spell of the machine falls on both.
    for _ in range(2 + max(timing.MIN_CALLS, int(plan.seconds * _STEPS_A_SECOND * timing.TURNS))):
        theirs, ours = (trainer.step() for trainer in trainers.values())
        # More than two ranks' gradients are added in another order.
        if abs(ours - theirs) > (0 if plan.world_size == 2 else 1e-3):
            raise timing.WrongResultError(f"The loss is {ours} on memmap, and {theirs} on gloo.")
    return [Row("ddp", "transformer step", 0, name, *t.slowest()) for name, t in trainers.items()]


class _Trainer:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        torch.manual_seed(0)
        layers = (
            nn.TransformerEncoderLayer(_WIDTH, _HEADS, 4 * _WIDTH, dropout=0, batch_first=True)
            for _ in range(_LAYERS)
        )
        model = nn.Sequential(
            nn.Embedding(_VOCABULARY, _WIDTH), *layers, nn.Linear(_WIDTH, _VOCABULARY)
        )
        self._model = nn.parallel.DistributedDataParallel(model, process_group=group)
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        self._data = torch.Generator().manual_seed(dist.get_rank())
        self._times: list[float] = []

    def step(self) -> float:
        """Learn to repeat random tokens. Returns the loss."""
        tokens = torch.randint(_VOCABULARY, _BATCH, generator=self._data)
        dist.barrier()
        start = time.perf_counter()
        self._optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self._model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        self._optimizer.step()
        self._times.append(time.perf_counter() - start)
        return loss.item()

    def slowest(self) -> timing.Times:
        # DDP rearranges its buckets in the second step.
        first, _, *rest = ranks.slowest(self._times)
        return timing.summary(first, rest)
