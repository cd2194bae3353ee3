"""Checks of the numbers that users pass."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any


def whole(name: str, value: Any, low: int, high: float = math.inf) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if not low <= number <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {number}.")
    return number


def real(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= (number := float(value)) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}.")
    return number


def seconds(timeout: Any) -> float | None:
    return None if timeout is None or timeout == math.inf else real("timeout", timeout)
