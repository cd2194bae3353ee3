from collections.abc import Callable
from typing import Any

import zmq

from memmap_rpc._net.channel import Channel

_Callback = Callable[[], object]

MESSAGE: bytes
REFUSAL: bytes
HELLO: bytes
CHALLENGE: bytes
PROOF: bytes

class Socket:
    socket: zmq.Socket[Any]
    is_closed: bool
    def __init__(
        self,
        socket: zmq.Socket[Any],
        pool: Any,
        on_frames: Callable[[list[zmq.Frame]], _Callback | None],
    ) -> None: ...
    def start(self) -> None: ...
    def read(self) -> None: ...
    def close(self, linger: float = 0) -> None: ...
    def leave_to_parent(self) -> None: ...

class FarConnection(Channel):
    is_open: bool
    on_news: _Callback | None
    def __init__(self, socket: Socket, route: list[bytes], on_close: _Callback) -> None: ...
    def open(self, label: bytes | None = None) -> None: ...
    def say(self, text: bytes) -> None: ...
    def receive(self, first: bytes, attached: list[zmq.Frame]) -> _Callback | None: ...
    def hang_up(self, refusal: str | None = None) -> _Callback | None: ...
