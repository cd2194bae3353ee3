from collections.abc import Sequence
from typing import Any

import torch

class Entry:
    tensor: torch.Tensor
    storage: torch.UntypedStorage  # Only if dense.
    scope: object
    source: torch.Tensor
    dense: bool
    is_parameter: bool
    needs_grad: bool
    nbytes: int
    refusal: str
    is_array: bool
    def __init__(
        self, tensor: torch.Tensor, scope: object = None, of: torch.Tensor | None = None
    ) -> None: ...

class Encoded:
    payload: bytes
    entries: Sequence[Entry]
    refs: Sequence[Any]
    others: Sequence[torch.Tensor]
    modules: Sequence[torch.nn.Module]
    has_devices: bool
    def __init__(
        self,
        payload: bytes,
        entries: Sequence[Entry] = (),
        refs: Sequence[Any] = (),
        others: Sequence[torch.Tensor] = (),
        modules: Sequence[torch.nn.Module] = (),
    ) -> None: ...
