"""`spawn` and `init`: workers with RPC and the transport ready, that also stop reliably."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.distributed.rpc.functions import async_execution

from memmap_rpc._launch import environment, processes
from memmap_rpc._memory import libc
from memmap_rpc._torch_rpc import QUIET_TRANSPORTS, hooks, internals
from memmap_rpc._torch_rpc.group import state
from memmap_rpc._torch_rpc.settings import Settings
from memmap_rpc._util import checks

T = TypeVar("T")

_log = logging.getLogger("memmap_rpc")
_ABORT_SECONDS = 5.0


def spawn(
    fn: Callable[..., T],
    world_size: int,
    args: Sequence[Any] = (),
    *,
    names: Sequence[str] | None = None,
    threads: int = 1,
    timeout: float | None = None,
) -> list[T]:
    """Call `fn(rank, *args)` in `world_size` new workers, and return the results by rank.

    Workers serve calls until all have returned. The first failure, or Ctrl-C, ends them all.
    They use the settings of this process's `enable`, if it was called.

    Args:
        names: The workers' RPC names; "worker0", "worker1" and so on by default.
        threads: Each worker's `torch.set_num_threads`.
        timeout: Seconds after which all are ended and TimeoutError is raised.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}.")
    if not isinstance(args, list | tuple):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}.")
    checks.whole("world_size", world_size, 1)
    checks.whole("threads", threads, 1)
    if timeout is not None:
        _require_seconds(timeout)
    if names is None:
        names = [f"worker{rank}" for rank in range(world_size)]
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"names must be a list of strings, not {names!r}.")
    if not len(names) == len(set(names)) == world_size:
        raise ValueError(f"names must be {world_size} different strings, not {names!r}.")
    internals.check()
    settings = state.settings if state.enabled else None
    with rendezvous_file() as meeting:
        worker_args = (meeting, list(names), threads, settings, fn, args)
        return processes.launch(_worker, names, worker_args, timeout)


@contextlib.contextmanager
def rendezvous_file() -> Iterator[processes.Inherited]:
    """A file for `join_locally` that has no name, so needs no port and cannot be left behind."""
    fd = libc.memfd("memmap_rpc rendezvous")
    try:
        yield processes.Inherited(fd)
    finally:
        os.close(fd)


def join_locally(
    name: str, rank: int, world_size: int, init_method: str, transports: list[str] | None
) -> None:
    """`init_rpc` for a group on this host, listening on loopback alone."""
    interfaces = dict.fromkeys(("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), "lo")
    before = {key: os.environ[key] for key in interfaces if key in os.environ}
    os.environ.update(interfaces)
    try:
        options = rpc.TensorPipeRpcBackendOptions(init_method=init_method, _transports=transports)
        _init_rpc(name, rank, world_size, options)
    finally:
        for key in interfaces:
            del os.environ[key]
        os.environ.update(before)


def _init_rpc(name: str, rank: int, world_size: int, options: Any, backend: Any = None) -> None:
    with warnings.catch_warnings():
        # Torch warns about a call that init_rpc itself makes. No user can act on that.
        warnings.filterwarnings("ignore", "You are using a Backend .* as a ProcessGroup")
        rpc.init_rpc(name, backend, rank, world_size, options)


def _worker(
    report: processes.Report,
    rank: int,
    meeting: int,
    names: list[str],
    threads: int,
    settings: Settings | None,
    fn: Callable[..., Any],
    args: Sequence[Any],
) -> None:
    torch.set_num_threads(threads)
    if settings is not None:
        hooks.enable(**dataclasses.asdict(settings))
    hooks.ensure_enabled()
    join_locally(names[rank], rank, len(names), f"file:///proc/self/fd/{meeting}", QUIET_TRANSPORTS)
    report(fn(rank, *args))
    if internals.has_agent():
        rpc.shutdown()


@contextlib.contextmanager
def init(name: str = "worker{rank}", *, timeout: float = 60) -> Iterator[rpc.WorkerInfo]:
    """Join the group that torchrun or SLURM started, with the transport on.

    At the end of the block, the worker serves calls until every other has finished or died. If
    the block raises, it leaves at once.

    Args:
        name: This worker's RPC name, in which `{rank}` stands for its rank.
        timeout: Seconds to wait for the others to start, and the default timeout of each call.
    """
    _require_seconds(timeout)
    job = environment.read_job(os.environ)
    try:
        name = name.format(rank=job.rank)
    except (LookupError, ValueError, AttributeError):
        raise ValueError(f"name must be a string with no field but {{rank}}: {name!r}.") from None
    with join_job(name, job, timeout):
        yield rpc.get_worker_info()


@contextlib.contextmanager
def join_job(
    name: str, job: environment.Job, timeout: float, backend: Any = None, options: Any = None
) -> Iterator[None]:
    """`init`, for a job and a name that are known. The last two arguments are `init_rpc`'s."""
    global _finished
    hooks.ensure_enabled()
    store = _wait_for_everyone(job, timeout)
    _finished = finished = torch.futures.Future[None]()
    options = options or rpc.TensorPipeRpcBackendOptions(
        init_method=job.url, rpc_timeout=timeout, _transports=QUIET_TRANSPORTS
    )
    _init_rpc(name, job.rank, job.world_size, options, backend)
    try:
        yield
        finished.set_result(None)
        # Twice, since a worker that had finished may die serving one that had not.
        lost = _await_everyone(job.world_size) or _await_everyone(job.world_size)
    except BaseException:
        _abort()
        raise
    if lost:
        _log.warning("%s is shutting down without %s, which left early.", name, ", ".join(lost))
        _abort()
    elif internals.has_agent():
        rpc.shutdown(timeout=timeout)
        leave_store(store, job.rank, job.world_size)


def leave_store(store: dist.Store, rank: int, world_size: int) -> None:
    """Rank 0 may host the store, which the others still read as its own shutdown returns."""
    with contextlib.suppress(dist.DistError):
        store.set(f"left/{rank}", "")
        if rank == 0:
            everyone = [f"left/{other}" for other in range(world_size)]
            store.wait(everyone, datetime.timedelta(seconds=_ABORT_SECONDS))


_finished: torch.futures.Future[None]
_rounds = 0


def _wait_for_everyone(job: environment.Job, timeout: float) -> dist.Store:
    """Meet within `timeout`, where `init_rpc` alone would wait for half an hour."""
    global _rounds
    _rounds += 1
    prefix = f"memmap_rpc/init/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{_rounds}"
    limit = datetime.timedelta(seconds=timeout)
    try:
        meetings = dist.rendezvous(job.url, job.rank, job.world_size, timeout=limit)
        store = dist.PrefixStore(prefix, next(meetings)[0])
        store.set(str(job.rank), "")
        store.wait([str(rank) for rank in range(job.world_size)], limit)
    except dist.DistError as error:
        if "EADDRINUSE" in str(error):
            raise
        raise TimeoutError(
            f"The {job.world_size} workers did not meet at {job.url} within {timeout:g} s: {error}"
        ) from None
    return store


@async_execution  # type: ignore[untyped-decorator]
def _until_finished() -> torch.futures.Future[None]:
    return _finished


def _await_everyone(world_size: int) -> list[str]:
    """Wait until each worker has finished or is gone, and return the names of the latter."""
    if not internals.has_agent():  # The program has shut RPC down itself.
        return []
    calls = [rpc.rpc_async(rank, _until_finished, timeout=0) for rank in range(world_size)]
    lost = []
    for rank, call in enumerate(calls):
        done = threading.Event()  # Unlike a future's own wait, this one yields to Ctrl-C.
        call.add_done_callback(lambda _, done=done: done.set())
        done.wait()
        try:
            call.wait()
        except RuntimeError:
            lost.append(rpc.get_worker_info(rank).name)
    return lost


def _abort() -> None:
    # Even this kind of shutdown waits for the calls that are running, and one may never end.
    if internals.has_agent():
        stopping = threading.Thread(target=rpc.shutdown, args=(False,), daemon=True)
        stopping.start()
        stopping.join(_ABORT_SECONDS)


def _require_seconds(timeout: object) -> None:
    if not 0 < checks.real("timeout", timeout) < 1e6:
        raise ValueError(f"timeout must be above 0 and below a million seconds, not {timeout}.")
