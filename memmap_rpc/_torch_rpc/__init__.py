"""`enable`: the adapter that puts the runtime and the sharing rule under torch.distributed.rpc."""

from memmap_rpc._runtime import UNSET_TIMEOUT, CallFuture, async_target, fail
from memmap_rpc._torch_rpc.hooks import QUIET_TRANSPORTS, disable, enable, ensure_enabled
from memmap_rpc._torch_rpc.internals import autograd_context
from memmap_rpc._torch_rpc.services import (
    adopt_argument,
    is_far,
    is_running,
    tensors_in,
    worker_names,
)

__all__ = [
    "QUIET_TRANSPORTS",
    "UNSET_TIMEOUT",
    "CallFuture",
    "adopt_argument",
    "async_target",
    "autograd_context",
    "disable",
    "enable",
    "ensure_enabled",
    "fail",
    "is_far",
    "is_running",
    "tensors_in",
    "worker_names",
]
