"""What `parallel` may ask of torch's RPC group. `_rpc/services.py` has the same for our own."""

from __future__ import annotations

from typing import Any

from torch.distributed import rpc
from torch.distributed.autograd import DistAutogradContext, backward, context, get_gradients
from torch.distributed.rpc import RRef, get_rpc_timeout, get_worker_info

from memmap_rpc._runtime import UNSET_TIMEOUT, kinds
from memmap_rpc._torch_rpc import internals, routing
from memmap_rpc._torch_rpc.group import state
from memmap_rpc._torch_rpc.internals import autograd_context, groups_joined
from memmap_rpc._torch_rpc.rrefs import DIALECT


def is_running() -> bool:
    return bool(internals.has_agent())


def worker_names() -> dict[int, str]:
    """The name of each rank, in order."""
    group = state.group
    if group is not None and group.names:
        return group.names
    workers = internals.current_agent().get_worker_infos()
    names = dict(sorted([(worker.id, worker.name) for worker in workers]))
    if group is not None and group.is_static:
        group.names = names
    return names


def rpc_async(
    rank: int, func: Any, args: Any, kwargs: Any = None, timeout: float = UNSET_TIMEOUT
) -> Any:
    """For a plain function of ours, which torch's wrappers would check for several microseconds."""
    if state.is_hooked:
        call = func, args, kwargs or {}
        future = routing.directly(kinds.ASYNC_CALL, rank, call, timeout)
        if future is not routing.NOT_SENT:
            return future
    return rpc.rpc_async(rank, func, args, kwargs, timeout)


def serve(rank: int, func: Any, args: Any, timeout: float) -> Any:
    """Start one of the library's own functions, which must not queue behind the program's."""
    group = state.group
    if group is None or group.closing or (member := group.member(rank)) is None or not member.peer:
        return rpc.rpc_async(rank, func, args, None, timeout)
    return member.peer.serve(func, args, timeout)


def incarnation(rank: int) -> int:
    """Torch's RPC replaces no worker."""
    return rank


def is_far(rank: int) -> bool:
    """Whether this worker is known to be on another host."""
    member = state.group.member(rank) if state.group else None
    return member is not None and member.peer is None
