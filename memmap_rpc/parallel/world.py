"""This worker's place in the RPC group, and the helpers that programs start with."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from memmap_rpc._launch import join_job, read_job
from memmap_rpc.parallel import backend as rpc
from memmap_rpc.parallel import barriers

F = TypeVar("F", bound=Callable[..., Any])


class WorldInfo(NamedTuple):
    world_rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @property
    def rank(self) -> int:
        return self.world_rank

    @property
    def worker_name(self) -> str:
        if rpc.running():
            return str(rpc.chosen().worker_names()[self.world_rank])
        return _numbered_name(**self._asdict())


def is_available() -> bool:
    """True, with or without torch's RPC."""
    return True


def get_world_info() -> WorldInfo:
    """The ranks and sizes of the RPC group or, until there is one, of torchrun's variables."""
    rank = get_rank()
    if not rpc.running():
        local = _variable("LOCAL_RANK", 0), _variable("LOCAL_WORLD_SIZE", 1)
        return WorldInfo(rank, get_world_size(), *local)
    near = [other for other in rpc.chosen().worker_names() if not rpc.chosen().is_far(other)]
    return WorldInfo(rank, get_world_size(), near.index(rank), len(near))


def get_rank() -> int:
    """This worker's rank."""
    return int(rpc.chosen().get_worker_info().id) if rpc.running() else _variable("RANK", 0)


get_world_rank = get_rank


def get_world_size() -> int:
    """The number of workers."""
    return len(rpc.chosen().worker_names()) if rpc.running() else _variable("WORLD_SIZE", 1)


def get_local_rank() -> int:
    """This worker's rank among those of its host."""
    return get_world_info().local_rank


def get_local_world_size() -> int:
    """The number of workers on this host."""
    return get_world_info().local_world_size


def get_worker_id(id: str | int | None = None) -> int:
    """The rank of the worker with this name or rank; by default, of this one."""
    return get_rank() if id is None else rpc.rank_in(rpc.chosen().worker_names(), id)


def _variable(name: str, default: int) -> int:
    return int(os.environ.get(name, default))


def _numbered_name(world_rank: int, world_size: int, **_: int) -> str:
    return f"worker{world_rank:0{len(str(world_size))}d}"


def auto_init_rpc(
    worker_init_fn: Callable[[], None] | None = None,
    worker_name_format: Callable[..., str] = _numbered_name,
    *,
    backend: Any = None,
    rpc_backend_options: Any = None,
) -> Callable[[F], F]:
    """Decorate a program's main function, to run it within the group that torchrun started.

    The function returns once every worker's has. `worker_init_fn` runs everywhere before it.
    `worker_name_format` gets the fields of a WorldInfo as keywords.
    """

    def decorate(func: F) -> F:
        @functools.wraps(func)
        def main(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                if not rpc.running():
                    job = read_job(os.environ)
                    info = get_world_info()._replace(world_rank=job.rank, world_size=job.world_size)
                    name = worker_name_format(**info._asdict())
                    stack.enter_context(join_job(name, job, 60, True, backend, rpc_backend_options))
                if worker_init_fn is not None:
                    worker_init_fn()
                barriers.barrier(timeout=0)
                return func(*args, **kwargs)

        return cast(F, main)

    return decorate


def on_rank(*ranks: int) -> Callable[[F], F]:
    """Decorate a function that runs on these ranks, and returns None on the others."""
    return functools.partial(_only_if, lambda: get_rank() in ranks)


def not_on_rank(*ranks: int) -> Callable[[F], F]:
    """Decorate a function that returns None on these ranks, and runs on the others."""
    return functools.partial(_only_if, lambda: get_rank() not in ranks)


def rank_zero_only(func: F) -> F:
    """The same as `on_rank(0)`."""
    return on_rank(0)(func)


def rank_non_zero_only(func: F) -> F:
    """The same as `not_on_rank(0)`."""
    return not_on_rank(0)(func)


def _only_if(condition: Callable[[], bool], func: F) -> F:
    @functools.wraps(func)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return func(*args, **kwargs) if condition() else None

    return cast(F, guarded)
