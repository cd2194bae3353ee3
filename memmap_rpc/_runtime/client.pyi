from collections.abc import Callable, Sequence
from typing import Any

from memmap_rpc._codec import Delivery, Message
from memmap_rpc._net import Channel
from memmap_rpc._runtime.pool import Lane, LeaderFollowers

class Call:
    deadline: float
    outcome: Delivery | Exception | None
    observed: bool
    @property
    def is_done(self) -> bool: ...
    def wait(self) -> None: ...

class Token:
    def __init__(self, owner: Client, ref: int, number: int) -> None: ...

class Client:
    held: set[int]
    dropped: list[tuple[int, int]]
    unopened: dict[int, bytes]
    will_flush: bool
    is_used: bool
    next_check: float
    def __init__(self, pool: LeaderFollowers, callbacks: Lane) -> None: ...
    @property
    def is_connected(self) -> bool: ...
    def attach(self, connection: Channel) -> None: ...
    def post(
        self, message: Message, items: Sequence[Any], deadline: float, is_quiet: bool = False
    ) -> None: ...
    def start(
        self,
        message: Message,
        items: Sequence[Any],
        deadline: float,
        callback: Callable[[Delivery | Exception], None] | None = None,
    ) -> Call: ...
    def drain(self) -> None: ...
    def expire(self) -> float: ...
    def is_waiting(self) -> bool: ...
    def close_if_idle(self) -> None: ...
    def disconnect(self) -> None: ...
