import torch

from memmap_rpc._codec.entries import Entry

DEFAULT_THRESHOLD: int

class Policy:
    def __init__(
        self,
        *,
        threshold: int | None = None,
        snapshot_from: int = ...,
        is_call: bool = False,
        is_enabled: bool = True,
        by_reference: bool = False,
        far: bool = False,
        in_autograd: bool = False,
        has_carrier: bool = False,
    ) -> None: ...
    @property
    def threshold(self) -> int | None: ...
    def on_route(
        self, *, far: bool = False, in_autograd: bool = False, has_carrier: bool = False
    ) -> Policy: ...

def is_promised(entry: Entry, policy: Policy) -> bool: ...
def is_same_memory(entry: Entry, policy: Policy) -> bool: ...
def prepare_parts(tensor: torch.Tensor, policy: Policy) -> bool: ...
def as_lent_part(view: torch.Tensor) -> torch.Tensor: ...
