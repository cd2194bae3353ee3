from collections.abc import Callable
from typing import Any

import zmq

from memmap_rpc._net.channel import Channel

MESSAGE: bytes
REFUSAL: bytes
HELLO: bytes
CHALLENGE: bytes
PROOF: bytes
WELCOME: bytes

class Socket:
    is_closed: bool
    def __init__(
        self,
        socket: zmq.Socket[Any],
        executor: Any,
        on_other: Callable[[bytes, bytes], object],
        is_router: bool = False,
    ) -> None: ...
    def start(self) -> None: ...
    def read(self) -> None: ...
    def handle_others(self) -> None: ...
    def close(self, linger: float = 0.0) -> None: ...
    def leave_to_parent(self) -> None: ...

class FarConnection(Channel):
    is_open: bool
    def __init__(self, socket: Socket, route: bytes, on_close: Callable[[], object]) -> None: ...
    def open(self, label: bytes | None = None) -> None: ...
    def say(self, text: bytes) -> None: ...
    def hang_up(self, refusal: str | None = None) -> None: ...
