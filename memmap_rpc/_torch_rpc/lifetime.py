"""Starting and ending torch's RPC for `spawn` and `init`, so that it also stops reliably."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import rpc

from memmap_rpc._runtime import async_execution
from memmap_rpc._torch_rpc import internals
from memmap_rpc._torch_rpc.hooks import QUIET_TRANSPORTS

_log = logging.getLogger("memmap_rpc")
_ABORT_SECONDS = 5.0
_SCHEME = "memmap-rpc"

_next_store: list[tuple[dist.Store, int, int]] = []
_finished: torch.futures.Future[None]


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


def leave() -> None:
    if internals.has_agent():  # The program may have shut RPC down itself.
        rpc.shutdown()


@contextlib.contextmanager
def joined(
    name: str, place: tuple[dist.Store, int, int], timeout: float, backend: Any, options: Any
) -> Iterator[Any]:
    """`place` has an empty store, this worker's rank and the group's size."""
    global _finished
    _finished = finished = torch.futures.Future[None]()
    if options is None:
        url = _url_of(place)
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=url, rpc_timeout=timeout, _transports=QUIET_TRANSPORTS
        )
    _init_rpc(name, *place[1:], options, backend)
    try:
        yield rpc.get_worker_info()
        finished.set_result(None)
        # Twice, since a worker that had finished may die serving one that had not.
        lost = _await_everyone(place[2]) or _await_everyone(place[2])
    except BaseException:
        _abort()
        raise
    if lost:
        _log.warning("%s is shutting down without %s, which left early.", name, ", ".join(lost))
        _abort()
    elif internals.has_agent():
        rpc.shutdown(timeout=timeout)


def _url_of(place: tuple[dist.Store, int, int]) -> str:
    """Torch's own URLs would lead to a store that still has the keys from before a restart."""
    with contextlib.suppress(RuntimeError):  # Registered already.
        dist.register_rendezvous_handler(_SCHEME, lambda *_, **__: iter([_next_store.pop()]))
    _next_store.append(place)
    return f"{_SCHEME}://store"


def _init_rpc(name: str, rank: int, world_size: int, options: Any, backend: Any = None) -> None:
    with warnings.catch_warnings():
        # Torch warns about a call that init_rpc itself makes. No user can act on that.
        warnings.filterwarnings("ignore", "You are using a Backend .* as a ProcessGroup")
        rpc.init_rpc(name, backend, rank, world_size, options)


@async_execution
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
