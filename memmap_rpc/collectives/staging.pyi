from collections.abc import Sequence

from memmap_rpc._memory import Region
from memmap_rpc.collectives.mesh import Mesh

class StagingBuffer:
    rank: int
    size: int
    capacity: int
    labels: tuple[int, ...]
    def __new__(cls, mesh: Mesh, members: Sequence[int], channel: str) -> StagingBuffer: ...

class NearStagingBuffer(StagingBuffer):
    region: Region
    def __init__(self, mesh: Mesh, members: Sequence[int], channel: str) -> None: ...

class FarStagingBuffer(StagingBuffer):
    def __init__(self, mesh: Mesh, members: Sequence[int], channel: str) -> None: ...
