from collections.abc import Sequence
from typing import Any, Protocol

import torch

from memmap_rpc._codec.borrowing import Borrowed, Change
from memmap_rpc._codec.kinds import Reason
from memmap_rpc._memory import Region

class _Handle(Protocol):
    def claim(self) -> Region: ...

class Delivery:
    kind: int
    id: int
    note: bytes
    target: Any
    scope: Any
    function: str | None
    arrived_at: float
    is_queued: bool
    refs: Any
    device_map: Any
    copies: Sequence[tuple[torch.Tensor, int, Reason]]
    shared: Sequence[torch.UntypedStorage]
    borrowed: Sequence[Borrowed]
    def __init__(self, body: bytes, handles: Sequence[_Handle] = ()) -> None: ...
    def function_name(self) -> str | None: ...
    def hold(self) -> None: ...
    def written_copy(self) -> Reason | None: ...
    def check_shared(self) -> None: ...
    def end_loans(self) -> list[Change]: ...
    def load(self, carried: Sequence[torch.Tensor] = ()) -> Any: ...

def expect_writes(tensor: torch.Tensor) -> None: ...
