from memmap_rpc.replay.fields import Array
from memmap_rpc.replay.slots import Slots

class Gatherer:
    def __init__(
        self,
        slots: Slots,
        spans: list[tuple[int, int]],
        outputs: list[tuple[int | None, int | None]],
    ) -> None: ...
    def starts(self, length: int, pads: bool = False) -> Array: ...

class Batch:
    arrays: list[Array]
    keys: Array
    weights: Array
    filled: int
    def __new__(
        cls,
        gatherer: Gatherer,
        count: int,
        length: int,
        targets: list[Array | None] | None,
        beta: float,
        is_distinct: bool,
        pads: bool = False,
    ) -> Batch: ...
    def guess(self, seed: int) -> bool: ...
    def take(self, keys: Array) -> None: ...
