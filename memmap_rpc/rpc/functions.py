"""The API of `torch.distributed.rpc.functions`."""

from memmap_rpc._runtime import async_execution

__all__ = ["async_execution"]
