"""What ReplayBuffer and Weights have in common: a region, perhaps a name, and travelling."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch

from memmap_rpc._memory import Portable, Region
from memmap_rpc._net import Announcement

F = TypeVar("F", bound=Callable[..., Any])

_THROUGH_AN_RREF = {
    "ReplayBuffer": "rref.rpc_sync().add(row)",
    "Weights": "rref.rpc_sync().publish(state_dict). To read, call a function on its owner that "
    "pulls into a state_dict and returns that",
}


def never_traced(method: F) -> F:
    """As `torch.compiler.disable`, which would cost every program a second of imports."""
    is_compiling = torch.compiler.is_compiling

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(method) if is_compiling() else method)(*args, **kwargs)

    return cast(F, call)


def announce(holder: object, name: str | None, region: Region, *, is_new: bool) -> Any:
    """Offer `region` under `name` for as long as `holder` lives. Returns a function to stop."""
    if name is None:
        return lambda: None
    announcement = Announcement(_kind(holder), name, Portable(region), is_new=is_new)
    return weakref.finalize(holder, announcement.close)


def portable(holder: object, region: Region) -> Portable:
    kind = _kind(holder)
    return Portable(
        region,
        refusal=f"A {kind} is shared memory, and cannot be sent to another host. Keep it here, "
        f"send rref = rpc.RRef(it), and call through that: {_THROUGH_AN_RREF[kind]}.",
    )


def refuse_copy(holder: object, *_: Any) -> NoReturn:
    raise TypeError(f"A {_kind(holder)} is shared memory, and cannot be deep-copied.")


def _kind(holder: Any) -> str:
    kind: str = holder._KIND
    return kind
