from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

def move(
    target: int,
    source: int,
    nbytes: int,
    swap: Callable[[_T], object],
    argument: _T,
    patience: float,
) -> bool: ...
