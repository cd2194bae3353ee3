from collections.abc import Callable
from typing import Any

from memmap_rpc._runtime.futures import CallFuture

BATCHER: str

class BatchFuture(CallFuture): ...
class Ticket: ...

class Batcher:
    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        max_size: int,
        max_wait: float,
        stacks: bool,
        is_method: bool,
        switches: dict[int | str, tuple[type, ...]],
    ) -> None: ...
    def ticket(self, /, *args: Any, **kwargs: Any) -> Ticket: ...
    def submit(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_urgent: bool
    ) -> BatchFuture: ...

def ticket_maker(func: Any) -> Callable[..., Ticket] | None: ...
