from collections.abc import Callable
from typing import Any

from memmap_rpc.errors import ClosedError, PeerError

VERSION: int
KEY_CURE: str
NO_SOCKET: str

class CutOffError(ClosedError, PeerError): ...

def other_version(theirs: object) -> str: ...

class Channel:
    label: bytes | None
    refusal: str | None
    has_hung_up: bool
    is_far: bool
    def watch(self, executor: Any, callback: Callable[[], object]) -> object: ...
    def refuse(self, error: BaseException) -> None: ...
    def close(self) -> None: ...
