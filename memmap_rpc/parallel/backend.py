"""Which RPC a parallel call uses: memmap_rpc's own, or torch's. `spawn` and `init` start both."""

from __future__ import annotations

import functools
import operator
from typing import Any

from memmap_rpc._codec import encode
from memmap_rpc._launch import has_torch_rpc
from memmap_rpc._rpc import services
from memmap_rpc.errors import MemmapRpcError
from memmap_rpc.parallel.functions import Undecorated

Backend = Any  # One of the two modules that are named `services`.
own: Backend = services


@functools.cache
def torchs() -> Backend | None:
    if not has_torch_rpc():
        return None
    from memmap_rpc._torch_rpc import services

    return services


def running() -> Backend | None:
    """Of two that run, it is torch's, unless this thread is in a context of our own."""
    if (theirs := torchs()) is None or not theirs.is_running():
        return own if own.is_running() else None
    return theirs if own.autograd_context() is None else own


def for_call(func: Any, args: Any, kwargs: Any) -> Backend:
    """Outside a context, our own RPC also takes what torch's cannot, such as its own RRefs."""
    backend = chosen()
    if backend is own or not own.is_running() or backend.autograd_context() is not None:
        return backend
    try:
        func = func.portable(True) if type(func) is Undecorated else func
        encode((func, args, kwargs), backend.DIALECT)
    except Exception:
        return own
    return backend


def chosen() -> Backend:
    if (backend := running()) is None:
        raise MemmapRpcError(
            "RPC is not running. Start it with auto_init_rpc, memmap_rpc.spawn or memmap_rpc.init."
        )
    return backend


def of_caller(is_own: bool) -> Backend:
    return own if is_own else torchs()


def rank_in(names: dict[int, str], worker: Any) -> int:
    if type(worker) is int and worker in names:
        return worker
    if isinstance(worker, str):
        rank = next((rank for rank, name in names.items() if name == worker), None)
    else:
        try:
            rank = operator.index(getattr(worker, "id", worker))
        except TypeError:
            raise TypeError(f"A worker is a rank or a name, not {worker!r}.") from None
    if rank is None or rank not in names:
        raise ValueError(f"There is no worker {worker!r}. The workers are {names}.")
    return rank
