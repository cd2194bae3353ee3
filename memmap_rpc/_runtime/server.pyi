from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from memmap_rpc._codec import Delivery
from memmap_rpc._runtime.inbox import Inbox
from memmap_rpc._runtime.runtime import Runtime

class Server:
    inboxes: set[Inbox]
    def __init__(self, runtime: Runtime) -> None: ...
    def activity(self) -> Iterator[tuple[str, str, str, float]]: ...

def write_back_error(done: Any) -> Exception | None: ...
def execute(
    request: Delivery,
    carried: Sequence[torch.Tensor] = (),
    relay: Callable[..., Any] | None = None,
    takes_tickets: bool = False,
) -> Any: ...
