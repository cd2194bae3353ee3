"""`spawn` and `init`: workers that have RPC ready, and that also stop reliably.

They join memmap_rpc's own group and, unless the program declines it or torch has none, torch's too.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from memmap_rpc import _net as net
from memmap_rpc._launch import enabling, environment, processes
from memmap_rpc._memory import libc
from memmap_rpc._rpc import lifetime
from memmap_rpc._rpc.group import state
from memmap_rpc._rpc.options import TensorPipeRpcBackendOptions
from memmap_rpc._rpc.workers import WorkerInfo
from memmap_rpc._runtime import choice
from memmap_rpc._util import checks

T = TypeVar("T")

_STARTING_SECONDS = 1800.0  # The parent ends all workers as soon as one of them fails to start.


def run_workers(
    fn: Callable[..., T],
    world_size: int,
    args: Sequence[Any],
    names: Sequence[str] | None,
    threads: int,
    timeout: float | None,
    torch_rpc: bool,
    restarts: int,
) -> list[T]:
    """The rest of `spawn`."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}.")
    if not isinstance(args, list | tuple):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}.")
    _check_counts(world_size=world_size, threads=threads)
    if checks.whole("restarts", restarts, 0) and torch_rpc and enabling.has_torch_rpc():
        raise ValueError("Torch's RPC cannot take in a restarted worker. Pass torch_rpc=False.")
    if timeout is not None:
        _require_seconds(timeout)
    if names is None:
        names = [f"worker{rank}" for rank in range(world_size)]
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"names must be a list of strings, not {names!r}.")
    if not len(names) == len(set(names)) == world_size:
        raise ValueError(f"names must be {world_size} different strings, not {names!r}.")
    if torch_rpc:
        enabling.check_torch_rpc()
    with rendezvous_file() as rendezvous:
        worker_args = (rendezvous, list(names), threads, _settings(), torch_rpc, fn, args)
        return processes.launch(_worker, names, worker_args, timeout, restarts)


@contextlib.contextmanager
def workers(count: int, *, threads: int = 1, restarts: int = 0) -> Iterator[list[str]]:
    """Start `count` workers that serve this process, and give their names.

    This process joins their group of `memmap_rpc.rpc` as "worker0". They end with the block.

    Args:
        threads: Each worker's `torch.set_num_threads`.
        restarts: So many times in all, a worker that dies is started again. One more death ends
            all the workers, and the block then raises as it ends.
    """
    _check_counts(count=count, threads=threads)
    checks.whole("restarts", restarts, 0)
    lifetime.check_not_joined()
    enabling.ensure_enabled()
    names = [f"worker{rank}" for rank in range(count + 1)]
    with contextlib.ExitStack() as stack:
        rendezvous = stack.enter_context(rendezvous_file())
        args = rendezvous, names, threads, _settings(), False, int, ()
        others = dict(enumerate(names[1:], 1))
        supervisor = processes.Supervisor(_worker, others, args, None, restarts)
        stack.enter_context(supervisor)
        thread = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        outcome = thread.submit(supervisor.keep_serving)
        try:
            try:
                _join(rendezvous.fd, WorkerInfo(names[0], 0), len(names), outcome.done)
            except TimeoutError:
                outcome.result(0)  # A worker has failed to start.
                raise
            yield names[1:]
            supervisor.finish()
            if state.group is not None:
                lifetime.shutdown()
            outcome.result()
        finally:
            supervisor.abort()
            if state.group is not None:
                lifetime.shutdown(graceful=False)


def _check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if isinstance(count, bool):
            raise TypeError(f"{name} must be an integer, not {count!r}.")
        checks.whole(name, count, 1)


def _settings() -> dict[str, Any] | None:
    is_enabled = choice.is_made and choice.settings.mode is not None
    return dataclasses.asdict(choice.settings) if is_enabled else None


def _join(
    rendezvous: int, info: WorkerInfo, size: int, gives_up: Callable[[], bool] = bool
) -> None:
    store, options = (
        dist.FileStore(f"/proc/self/fd/{rendezvous}", -1),
        TensorPipeRpcBackendOptions(),
    )
    lifetime.join(store, None, info, size, options, _STARTING_SECONDS, gives_up)


@contextlib.contextmanager
def rendezvous_file() -> Iterator[processes.Inherited]:
    """A file for a store. It has no name, so needs no port and cannot be left behind."""
    fd = libc.memfd("memmap_rpc rendezvous")
    try:
        yield processes.Inherited(fd)
    finally:
        os.close(fd)


def _worker(
    report: processes.Report,
    rank: int,
    rendezvous: int,
    names: list[str],
    threads: int,
    settings: dict[str, Any] | None,
    torch_rpc: bool,
    fn: Callable[..., Any],
    args: Sequence[Any],
) -> None:
    torch.set_num_threads(threads)
    if settings is not None:
        enabling.enable(**settings)
    enabling.ensure_enabled()
    path, info = f"/proc/self/fd/{rendezvous}", WorkerInfo(names[rank], rank)
    if torch_rpc := torch_rpc and enabling.has_torch_rpc():
        from memmap_rpc._torch_rpc import lifetime as torchs

        torchs.join_locally(info.name, rank, len(names), f"file://{path}", None)
    _join(rendezvous, info, len(names))
    report.started()
    report(fn(rank, *args))
    if state.group is not None:
        lifetime.shutdown()
    if torch_rpc:
        torchs.leave()


@contextlib.contextmanager
def init(
    name: str = "worker{rank}", *, timeout: float = 60, torch_rpc: bool = True
) -> Iterator[Any]:
    """Join the group that torchrun or SLURM started, and give this worker's WorkerInfo.

    At the end of the block, the worker serves calls until every other has finished or died. If
    the block raises, it leaves at once.

    Args:
        name: This worker's RPC name, in which `{rank}` stands for its rank.
        timeout: Seconds to wait for the others to start, and the default timeout of each call.
        torch_rpc: Also start torch's RPC, if torch has it. `memmap_rpc.rpc` is always started.
    """
    _require_seconds(timeout)
    job = environment.read_job(os.environ)
    try:
        name = name.format(rank=job.rank)
    except (LookupError, ValueError, AttributeError):
        raise ValueError(f"name must be a string with no field but {{rank}}: {name!r}.") from None
    with join_job(name, job, timeout, torch_rpc) as info:
        yield info


@contextlib.contextmanager
def join_job(
    name: str,
    job: environment.Job,
    timeout: float,
    torch_rpc: bool,
    backend: Any = None,
    options: Any = None,
) -> Iterator[Any]:
    """`init`, for a job and a name that are known. The last two arguments are `init_rpc`'s."""
    info, host = WorkerInfo(name, job.rank), urllib.parse.urlparse(job.url).hostname
    own_options = TensorPipeRpcBackendOptions(rpc_timeout=timeout) if options is None else options
    torch_rpc = torch_rpc and enabling.has_torch_rpc()
    torch_rpc &= not isinstance(options, TensorPipeRpcBackendOptions)
    enabling.ensure_enabled()
    with contextlib.ExitStack() as stack:
        with _meeting_in_time(job, timeout):
            store = stack.enter_context(environment.store_of(job, timeout))
            if torch_rpc:  # It cannot take in a replacement, so all its workers must be new.
                keys = dist.PrefixStore("memmap_rpc/init", store)
                fresh = net.swap_cards(keys, job.rank, None, range(job.world_size), timeout)[0]
                store = dist.PrefixStore(fresh, store)
            lifetime.join(store, host, info, job.world_size, own_options, timeout)
        # This comes last, and so keeps rank 0's store until the others have left torch's group.
        stack.push(_leave)
        if torch_rpc:
            from memmap_rpc._torch_rpc import lifetime as torchs

            place = store, job.rank, job.world_size
            info = stack.enter_context(torchs.joined(name, place, timeout, backend, options))
        yield info


def _leave(failure: type[BaseException] | None, *_: Any) -> None:
    if state.group is not None:
        lifetime.shutdown(graceful=failure is None)


@contextlib.contextmanager
def _meeting_in_time(job: environment.Job, timeout: float) -> Iterator[None]:
    try:
        yield
    except (dist.DistError, TimeoutError) as error:
        if "EADDRINUSE" in str(error):
            raise
        raise TimeoutError(
            f"The {job.world_size} workers did not meet at {job.url} within {timeout:g} s: {error}"
        ) from None


def _require_seconds(timeout: object) -> None:
    if not 0 < checks.real("timeout", timeout) < 1e6:
        raise ValueError(f"timeout must be above 0 and below a million seconds, not {timeout}.")
