import torch

OPERATIONS: dict[str, str]

class Reduction:
    name: str
    dtype: torch.dtype
    real_dtype: torch.dtype
    wide_dtype: torch.dtype

def reduction(name: str, dtype: torch.dtype) -> Reduction: ...
