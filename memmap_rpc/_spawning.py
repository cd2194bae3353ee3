"""`spawn`, up to where it needs torch. The fork server then imports that beside this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from memmap_rpc._util import forking

T = TypeVar("T")


def spawn(
    fn: Callable[..., T],
    world_size: int,
    args: Sequence[Any] = (),
    *,
    names: Sequence[str] | None = None,
    threads: int = 1,
    timeout: float | None = None,
    torch_rpc: bool = True,
    restarts: int = 0,
) -> list[T]:
    """Call `fn(rank, *args)` in `world_size` new workers, and return the results by rank.

    Workers serve calls until all have returned. The first failure, or Ctrl-C, ends them all.
    They use the settings of this process's `enable`, if it was called.

    Args:
        names: The workers' RPC names; "worker0", "worker1" and so on by default.
        threads: Each worker's `torch.set_num_threads`.
        timeout: Seconds after which all are ended and TimeoutError is raised.
        torch_rpc: Also start torch's RPC, if torch has it. `memmap_rpc.rpc` is always started.
        restarts: So many times in all, a worker other than rank 0 that dies or raises is started
            again. This needs `torch_rpc=False`.
    """
    forking.start_server("memmap_rpc._launch")
    from memmap_rpc._launch import run_workers

    return run_workers(fn, world_size, args, names, threads, timeout, torch_rpc, restarts)
