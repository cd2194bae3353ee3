import torch

def move(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    other: torch.UntypedStorage,
    patience: float,
) -> bool: ...
