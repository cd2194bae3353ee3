from collections.abc import Callable
from typing import Any

from memmap_rpc.collectives.agreement import Kind
from memmap_rpc.collectives.arithmetic import Reduction
from memmap_rpc.collectives.flat import Flat
from memmap_rpc.collectives.staging import StagingBuffer

class Operation:
    def run(self) -> None: ...

class Procedure(Operation):
    def __init__(self, func: Callable[..., None], *args: Any) -> None: ...

def agree(
    staging: StagingBuffer,
    kind: Kind,
    how: Reduction | None = None,
    nbytes: int = -1,
    root: int = -1,
) -> Operation: ...
def exchange(
    staging: StagingBuffer, kind: Kind, sources: list[Flat], targets: list[Flat], root: int = -1
) -> Operation: ...
def broadcast(staging: StagingBuffer, flat: Flat, root: int) -> Operation: ...
def reduce_scatter(
    staging: StagingBuffer, how: Reduction, sources: list[Flat], target: Flat
) -> Operation: ...
def all_reduce(staging: StagingBuffer, how: Reduction, flat: Flat, root: int = -1) -> Operation: ...
