from collections.abc import Sequence
from typing import Any

import torch

from memmap_rpc._codec.entries import Encoded
from memmap_rpc._codec.pickler import Dialect

def encode(value: Any, dialect: Dialect | None = None) -> Encoded: ...
def decode(
    payload: bytes, tensors: Sequence[torch.Tensor] = (), refs: Sequence[Any] = ()
) -> Any: ...
