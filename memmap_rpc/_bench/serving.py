"""The `serve` case: one callee that runs a small network for many callers."""

from __future__ import annotations

import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import memmap_rpc
from memmap_rpc import rpc
from memmap_rpc._bench import progress, timing
from memmap_rpc._bench.plan import Plan, Row
from memmap_rpc._bench.timing import Step

_CALLERS, _IN_FLIGHT, _FULL_BATCH, _MANY_CALLERS = 4, 16, 64, 64
_WIDTHS = 64, 512, 512, 8
_ALONE, _OWN = "the model alone", "memmap_rpc.rpc"

kept: dict[str, Any] = {}
row = functools.partial(timing.rate, "serve")


def run(plan: Plan) -> list[Row]:
    rows = []
    for work, callers in progress.shown([(_serve, _CALLERS), (_crowd, _MANY_CALLERS)], _label):
        rows += memmap_rpc.spawn(work, 1 + callers, (plan.seconds,), torch_rpc=False)[0]
    return rows


def _label(_: object) -> str:
    return "serve"


def model() -> nn.Module:
    """The same in every process, though calls may draw from torch's own generator meanwhile."""
    if "model" not in kept:
        first, second, third = map(nn.Linear, _WIDTHS, _WIDTHS[1:])
        network = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third).requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for parameter in network.parameters():
            parameter.uniform_(-0.05, 0.05, generator=generator)
        kept["model"] = network
    return kept["model"]  # type: ignore[no-any-return]


def act(obs: torch.Tensor) -> Any:
    return kept["model"](obs)


@memmap_rpc.batched(max_size=_FULL_BATCH)
def act_in_batches(obs: torch.Tensor) -> Any:
    return kept["model"](obs)


def _request(func: Callable[..., Any], seconds: float, in_flight: int) -> int:
    """Keep calls in flight, and count them. Their results are checked afterwards."""
    inputs = torch.rand(in_flight, _WIDTHS[0]).unbind()
    calls = collections.deque(rpc.rpc_async(0, func, (obs,)) for obs in inputs)

    def replace(obs: torch.Tensor) -> Any:
        result = calls.popleft().wait()
        calls.append(rpc.rpc_async(0, func, (obs,)))
        return result

    rounds = timing.repeat(lambda: torch.stack([*map(replace, inputs)]), seconds)
    torch.futures.wait_all(list(calls))
    if not torch.allclose(torch.stack(rounds), model()(torch.stack(inputs)), atol=1e-4):
        raise timing.WrongResultError("A caller got another's row.")
    return len(rounds) * in_flight


def _call_emptily(start: float, seconds: float) -> int:
    rpc.rpc_sync(0, abs, (0,))
    time.sleep(max(start - time.monotonic(), 0))
    numbers, left = itertools.count(), start + seconds - time.monotonic()
    results = timing.repeat(lambda: rpc.rpc_sync(0, abs, (-next(numbers),)), left)
    if results != list(range(len(results))):
        raise timing.WrongResultError("A call gave another's result.")
    return len(results)


def _on_callers(count: int, func: Callable[..., Any], *args: Any) -> list[Any]:
    calls = [rpc.rpc_async(rank, func, args) for rank in range(1, count + 1)]
    return list(torch.futures.wait_all(calls))  # type: ignore[arg-type]


def _serve(rank: int, seconds: float) -> list[Row]:
    model()
    return [] if rank else [each for _ in range(timing.TURNS) for each in _turn(max(seconds, 0.1))]


def _turn(seconds: float) -> Iterator[Row]:
    for name, func, size in (("batched", act_in_batches, _FULL_BATCH), ("unbatched", act, 1)):
        work, batch = f"{_CALLERS * _IN_FLIGHT} in flight, {name}", torch.rand(size, _WIDTHS[0])
        alone = Step(lambda _, obs: len(act(obs)), lambda _: size, lambda _: batch, calls=size)  # noqa: B023
        yield Row("serve", work, 0, _ALONE, *timing.measure(alone, seconds))
        yield row(
            work, _OWN, sum(_on_callers(_CALLERS, _request, func, seconds, _IN_FLIGHT)), seconds
        )
    for name, func in (("unbatched", act), ("batched", act_in_batches)):
        yield Row("serve", "a lone request", 0, name, *rpc.rpc_sync(1, _time_one, (func, seconds)))


def _time_one(func: Callable[..., Any], seconds: float) -> timing.Times:
    expected = model()(obs := torch.rand(_WIDTHS[0]))
    step = Step(
        run=lambda *_: rpc.rpc_sync(0, func, (obs,)),
        expected=lambda _: True,
        observe=lambda result: torch.allclose(result, expected, atol=1e-4),
    )
    return timing.measure(step, seconds)


def _crowd(rank: int, seconds: float) -> list[Row]:
    rows, seconds, work = [], max(seconds, 0.2), "empty calls"
    for callers in () if rank else (_CALLERS, _MANY_CALLERS):
        counts = _on_callers(callers, _call_emptily, time.monotonic() + callers / 100, seconds)
        rows.append(row(work, f"{callers} callers", sum(counts), seconds))
        if callers == _MANY_CALLERS:
            rows.append(row(work, "at the slowest one's rate", callers * min(counts), seconds))
    return rows
