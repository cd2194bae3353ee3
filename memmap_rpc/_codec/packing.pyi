from collections.abc import Sequence

import torch

from memmap_rpc._codec.devices import DeviceMap
from memmap_rpc._codec.entries import Encoded
from memmap_rpc._codec.loans import Loans
from memmap_rpc._codec.rule import Policy
from memmap_rpc._memory import Region
from memmap_rpc.errors import SharingError

NO_MEMORY: str

class CarrierNeededError(SharingError): ...

class Message:
    body: bytes
    regions: Sequence[Region]
    carried: Sequence[torch.Tensor]
    loans: Loans | None
    is_spilled: bool
    weight: int
    kind: int
    id: int
    note: bytes
    function: str | None
    is_sent: bool

def pack(encoded: Encoded, policy: Policy, device_map: DeviceMap | None = None) -> Message: ...
