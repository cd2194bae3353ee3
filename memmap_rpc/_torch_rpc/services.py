"""What `parallel` may ask of torch's RPC group. `_rpc/services.py` has the same for our own."""

from __future__ import annotations

from torch.distributed.autograd import DistAutogradContext, backward, context, get_gradients
from torch.distributed.rpc import RRef, get_rpc_timeout, get_worker_info, rpc_async

from memmap_rpc._torch_rpc import internals
from memmap_rpc._torch_rpc.group import state
from memmap_rpc._torch_rpc.internals import autograd_context
from memmap_rpc._torch_rpc.rrefs import DIALECT

__all__ = [
    "DIALECT",
    "DistAutogradContext",
    "RRef",
    "autograd_context",
    "backward",
    "context",
    "get_gradients",
    "get_rpc_timeout",
    "get_worker_info",
    "is_far",
    "is_running",
    "rpc_async",
    "worker_names",
]


def is_running() -> bool:
    return bool(internals.has_agent())


def worker_names() -> dict[int, str]:
    """The name of each rank, in order."""
    workers = internals.current_agent().get_worker_infos()
    return dict(sorted([(worker.id, worker.name) for worker in workers]))


def is_far(rank: int) -> bool:
    """Whether this worker is known to be on another host."""
    member = state.group.member(rank) if state.group else None
    return member is not None and member.peer is None
