from collections.abc import Callable
from typing import Any

from memmap_rpc._codec import Policy

class SlicedArgs(tuple[Any, ...]):
    span: range

class Slicer:
    def __init__(self, dim: int, is_exclusive: bool, keepdim: bool, policy: Policy) -> None: ...
    def parts(
        self, args: Any, kwargs: Any, ranks: list[int], is_far: Callable[[int], bool]
    ) -> list[tuple[int, Any, Any]]: ...
