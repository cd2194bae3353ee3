"""The API of `torch.distributed.autograd`."""

from memmap_rpc._rpc.autograd import backward, context, get_gradients
from memmap_rpc._rpc.lifetime import is_available

__all__ = ["backward", "context", "get_gradients", "is_available"]
