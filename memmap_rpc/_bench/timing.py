"""Timing one step again and again, and checking each result."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from memmap_rpc._bench.plan import Row
from memmap_rpc.errors import MemmapRpcError

T = TypeVar("T")

MIN_CALLS = 3
TURNS = 3  # Contenders take turns, so that a slow spell of the machine does not fall on one.


class WrongResultError(MemmapRpcError):
    """A fast wrong answer is no result."""


class Step(NamedTuple):
    """Of the three functions, only `run` is timed. Steps are numbered from 1."""

    run: Callable[[int, Any], Any]  # Gets the number and the input.
    expected: Callable[[int], Any]
    prepare: Callable[[int], Any] = lambda _: None  # Makes the input.
    observe: Callable[[Any], Any] = lambda result: result  # What is compared with `expected`.
    calls: int = 1  # How many calls one step makes.


class Times(NamedTuple):
    first: float
    median: float
    p99: float
    calls: int


def measure(step: Step, seconds: float, *, warm_up: int = 1) -> Times:
    """Time the first step apart. Skip `warm_up` more, and then go on for `seconds`."""

    def once(number: int) -> float:
        given = step.prepare(number)
        start = time.perf_counter()
        result = step.run(number, given)
        elapsed = time.perf_counter() - start
        if (found := step.observe(result)) != (expected := step.expected(number)):
            raise WrongResultError(f"Step {number} gave {found!r}, not {expected!r}.")
        return elapsed / step.calls

    first = once(1)
    if first > 2 * seconds:  # So slow that the median of the rest will do without one.
        warm_up = 0
    for number in range(2, 2 + warm_up):
        once(number)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < MIN_CALLS or time.perf_counter() < deadline:
        times.append(once(2 + warm_up + len(times)))
    return summary(first, times)._replace(calls=len(times) * step.calls)


def summary(first: float, times: list[float]) -> Times:
    p99 = sorted(times)[math.ceil(0.99 * len(times)) - 1]
    return Times(first, statistics.median(times), p99, len(times))


def repeat(call: Callable[[], T], seconds: float) -> list[T]:
    """The results of as many calls as start within `seconds`, for `rate` to count."""
    results, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        results.append(call())
    return results


def rate(case: str, work: str, contender: str, calls: int, seconds: float, detail: str = "") -> Row:
    """A row for calls that were counted, and not timed one by one."""
    each = seconds / max(calls, 1)
    return Row(case, work, 0, contender, each, each, each, calls, detail=detail)


def in_turns(
    case: str,
    work: str,
    size: int,
    builders: Mapping[str, Callable[[], Step]],
    seconds: float,
    warm_up: int = 3,
) -> Iterator[Row]:
    """Several rows for each contender, of which `ranked` keeps the fastest."""
    for _ in range(TURNS):
        for contender, build in builders.items():
            times = measure(build(), seconds / TURNS, warm_up=warm_up)
            yield Row(case, work, size, contender, *times)
