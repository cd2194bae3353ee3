"""Combining the results of the parts of a call."""

from __future__ import annotations

import contextvars
import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch


class Results(list[Any]):
    """The results of a call in the order of its parts, which remember their sizes."""

    rows: Sequence[int] | None = None

    def reduced_by(self, reducer: Callable[[Results], Any]) -> Any:
        token = _being_reduced.set(self)
        try:
            return reducer(self)
        finally:
            _being_reduced.reset(token)


with torch.inference_mode(False):
    _HALVES = {t: torch.tensor(0.5, dtype=t, device="cpu") for t in (torch.float32, torch.float64)}
_being_reduced = contextvars.ContextVar[Results | None]("being_reduced", default=None)


def mean_reducer(
    results: Iterable[Any], weights: Sequence[float] | torch.Tensor | None = None
) -> Any:
    """The mean of tensors or numbers, or of each in tuples or dicts of these.

    By default, each part of a split batch counts as much as it has rows.
    """
    values = list(results)
    if weights is None:
        weights = getattr(results, "rows", None) or _rows_behind(values)
    elif isinstance(weights, torch.Tensor):
        weights = weights.tolist()
    if len(weights) != len(values):
        raise ValueError(f"There are {len(values)} results, and {len(weights)} weights.")
    return _each(values, functools.partial(_mean, weights))


def sum_reducer(results: Iterable[Any]) -> Any:
    """The sum of tensors or numbers, or of each in tuples or dicts of these."""
    return _each(
        list(results), lambda each: sum(each) if _are_numbers(each) else _stack(each).sum(0)
    )


def _rows_behind(values: list[Any]) -> Sequence[int]:
    """A reducer may take one item from each part's result. Those keep their parts' weights."""
    whole = _being_reduced.get()
    is_a_column = whole and len(whole) == len(values) and all(map(_holds, whole, values))
    return whole.rows if whole and whole.rows and is_a_column else [1] * len(values)


def _holds(result: Any, value: Any) -> bool:
    items = result.values() if isinstance(result, dict) else result
    is_nested = isinstance(result, dict | list | tuple)
    return result is value or (is_nested and any(_holds(item, value) for item in items))


def _each(values: list[Any], reduce: Callable[[list[Any]], Any]) -> Any:
    if not values:
        raise ValueError("There are no results to reduce.")
    if isinstance(first := values[0], torch.Tensor):
        return reduce(values)
    if all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
        return {key: _each([value[key] for value in values], reduce) for key in first}
    if all(isinstance(value, tuple) for value in values):
        columns = [_each(list(column), reduce) for column in zip(*values, strict=True)]
        return getattr(first, "_make", tuple)(columns)
    return reduce(values)


def _mean(weights: Sequence[float], values: list[Any]) -> Any:
    total = sum(weights)
    if _are_numbers(values):
        return sum(value * weight for value, weight in zip(values, weights, strict=True)) / total
    if len(values) == 2 and weights[0] == weights[1] and _are_alike_floats(*values):
        # The same bits as below, in a third of the time.
        return (values[0] + values[1]).mul_(_HALVES[values[0].dtype]).contiguous()
    stacked = _stack(values)
    if not (stacked.is_floating_point() or stacked.is_complex()):
        stacked = stacked.double()
    if len(set(weights)) == 1:
        return stacked.mean(0)
    wide = torch.promote_types(stacked.dtype, torch.float32)
    shares = torch.tensor([weight / total for weight in weights], dtype=wide, device=stacked.device)
    return (stacked.movedim(0, -1) * shares).sum(-1).to(stacked.dtype)


def _are_alike_floats(first: Any, second: Any) -> bool:
    is_plain = type(first) is type(second) is torch.Tensor and first.shape == second.shape
    is_plain = is_plain and first.layout is second.layout is torch.strided
    return is_plain and first.dtype is second.dtype and first.dtype in _HALVES


def _are_numbers(values: list[Any]) -> bool:
    return not isinstance(values[0], torch.Tensor) and all(
        isinstance(value, numbers.Number) for value in values
    )


def _stack(values: list[Any]) -> torch.Tensor:
    for value in values:
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"This reducer takes tensors or numbers, and a part returned {value!r:.60}. "
                "For a list of the results, give a partitioner and no reducer."
            )
        if value.shape != values[0].shape:
            raise ValueError(
                f"The parts returned the shapes {tuple(values[0].shape)} and {tuple(value.shape)}. "
                "To join results that have a row for each input, use reducer=torch.cat."
            )
    return torch.stack(values)
