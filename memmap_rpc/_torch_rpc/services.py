"""What the layer above may ask about the RPC group, and about a call that it is preparing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from memmap_rpc import _codec as codec
from memmap_rpc._torch_rpc import internals, rrefs
from memmap_rpc._torch_rpc.group import state
from memmap_rpc.errors import MemmapRpcError

_SEARCH = rrefs.DIALECT._replace(ref_types=rrefs.DIALECT.ref_types | internals.SCRIPT_MODULE_TYPES)


def is_running() -> bool:
    return bool(internals.has_agent())


def worker_names() -> dict[int, str]:
    """The name of each rank, in order."""
    if not internals.has_agent():
        raise MemmapRpcError(
            "RPC is not running. Start it with auto_init_rpc, memmap_rpc.spawn or memmap_rpc.init."
        )
    workers = internals.current_agent().get_worker_infos()
    return dict(sorted([(worker.id, worker.name) for worker in workers]))


def is_far(rank: int) -> bool:
    """Whether this worker is known to be on another host."""
    member = state.group.member(rank) if state.group else None
    return member is not None and member.peer is None


def adopt_argument(tensor: torch.Tensor) -> None:
    """Adopt `tensor` now if sending it would, so that its views of any size are shared."""
    if state.enabled:
        codec.adopt_ahead(tensor, state.settings.for_arguments)


def tensors_in(value: Any, on_script: Callable[[Any], object] = id) -> Sequence[codec.Entry]:
    """Every tensor that a call would send for `value`, but for those inside a ScriptModule."""
    encoded = codec.encode(value, _SEARCH)
    for ref in encoded.refs:
        if isinstance(ref, torch.nn.Module):
            on_script(ref)
    return encoded.entries
