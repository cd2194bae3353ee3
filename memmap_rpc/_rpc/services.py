"""What `parallel` may ask of this group. `_torch_rpc/services.py` has the same for torch's."""

from __future__ import annotations

from typing import Any

from memmap_rpc._rpc.autograd import backward, context, get_gradients
from memmap_rpc._rpc.calls import get_rpc_timeout, get_worker_info, rpc_async, seconds
from memmap_rpc._rpc.frontend import DIALECT
from memmap_rpc._rpc.group import state
from memmap_rpc._rpc.rrefs import RRef
from memmap_rpc._runtime import autograd


def is_running() -> bool:
    return state.group is not None


def worker_names() -> dict[int, str]:
    """The name of each rank, in order."""
    group = state.joined_group()
    return {rank: group.infos[rank].name for rank in group.ranks()}


def serve(rank: int, func: Any, args: Any, timeout: float) -> Any:
    """Start one of the library's own functions, which must not queue behind the program's."""
    return state.joined_group().peers[rank].serve(func, args, seconds(timeout))


def incarnation(rank: int) -> str:
    """What tells the worker that has this rank from any that had it before."""
    return state.joined_group().peers[rank].address


def is_far(rank: int) -> bool:
    return state.joined_group().peers[rank].is_far


def autograd_context() -> int | None:
    known = autograd.current.get()
    return None if known is None else known.id
