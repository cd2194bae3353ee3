import torch

OPERATIONS: dict[str, str]

class Reduction:
    name: str
    dtype: torch.dtype
    real_dtype: torch.dtype
    wide_dtype: torch.dtype
    def __init__(self, name: str, dtype: torch.dtype) -> None: ...

def reduction(name: str, dtype: torch.dtype) -> Reduction: ...
