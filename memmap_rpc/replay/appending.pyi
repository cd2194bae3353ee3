from collections.abc import Callable
from typing import Any

from memmap_rpc.replay.fields import Array
from memmap_rpc.replay.slots import Slots

STEP: int
LAST: int
TERMINAL: int
FINAL: int

class Appender:
    def __init__(self, slots: Slots) -> None: ...
    def one(
        self,
        values: list[Any],
        leaf: float | None,
        timeout: float | None,
        previous: int = -1,
        kind: int = ...,
    ) -> int: ...
    def runs(
        self, values: list[Any], leaves_for: Any, timeout: float | None, ends: Array
    ) -> Array: ...
    def many(
        self,
        values: list[Any],
        leaves_for: Callable[[int], Array | None] | None,
        timeout: float | None,
        previous: Array | None = None,
        kinds: Array | None = None,
    ) -> Array: ...
