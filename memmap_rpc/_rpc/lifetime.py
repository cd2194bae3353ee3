"""`init_rpc` and `shutdown`."""

from __future__ import annotations

import datetime
import os
import threading
import urllib.parse
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from memmap_rpc._rpc import leaving, options
from memmap_rpc._rpc.group import state
from memmap_rpc._rpc.joining import Joiner
from memmap_rpc._rpc.workers import WorkerInfo
from memmap_rpc._runtime import ABRUPT_SECONDS, choose_as_run_says
from memmap_rpc._util import checks, deadlines
from memmap_rpc.errors import MemmapRpcError

_STORE_SECONDS = 1800  # Torch's own wait for the store's host, and that host's for the others.
_MIN_JOIN_SECONDS = 10.0
_MAX_RANK = 32_767

_lock = threading.Lock()
# Rank 0 may be serving it to replacements, or to workers that are already forming the next group.
_latest_store: dist.Store | None = None


def is_available() -> bool:
    """True, with or without torch's RPC."""
    return True


def init_rpc(
    name: str,
    backend: Any = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Any = None,
) -> None:
    """Join a group, or take the place of a dead worker in one.

    Args:
        name: This worker's name, which no living member may have.
        rank: Its rank. By default, that is in the variable RANK.
        world_size: The number of workers, all of which this waits for. With None, the group is
            dynamic: workers join and leave at any time.
        rpc_backend_options: A TensorPipeRpcBackendOptions. By default, the workers meet at
            MASTER_ADDR and MASTER_PORT.
    """
    global _latest_store
    given = options.checked(backend, rpc_backend_options)
    rank = checks.whole("rank", rank, -1, _MAX_RANK)
    size = checks.whole("world_size", world_size, -1, _MAX_RANK + 1) if world_size else None
    WorkerInfo(name, rank)
    if size is not None and rank >= size > 0:
        raise ValueError(f"rank must be below world_size, and {rank} is not below {size}.")
    check_not_joined()
    url = urllib.parse.urlparse(given.init_method)
    # Torch's handlers read a size of -1 as a store that waits for nobody.
    query = [url.query, f"rank={rank}" * (rank != -1), f"world_size={size or -1}" * (size != -1)]
    address = f"{url.scheme}://{url.netloc}{url.path}?{'&'.join(query)}"
    limit = datetime.timedelta(seconds=_STORE_SECONDS)
    _latest_store, rank, found_size = next(dist.rendezvous(address, timeout=limit))
    host = os.environ["MASTER_ADDR"] if url.scheme == "env" else url.hostname
    timeout = max(given.rpc_timeout or _STORE_SECONDS, _MIN_JOIN_SECONDS)
    join(_latest_store, host, WorkerInfo(name, rank), size and found_size, given, timeout)


def join(
    store: dist.Store,
    store_host: str | None,
    info: WorkerInfo,
    size: int | None,
    given: options.TensorPipeRpcBackendOptions,
    timeout: float,
    gives_up: Callable[[], bool] = bool,
) -> None:
    with _lock:
        check_not_joined()
        choose_as_run_says()
        Joiner(store, store_host, info, size, given, timeout, gives_up).join()


def check_not_joined() -> None:
    if state.group is not None:
        raise MemmapRpcError("RPC is already initialized. Call shutdown() first.")


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leave the group.

    Args:
        graceful: First serve calls until every living worker has called this, and no call is in
            flight. In a dynamic group, wait only for this worker's own calls and callers.
        timeout: Seconds after which a graceful shutdown raises, and leaves anyway; 0 is no limit.
    """
    group, deadline = state.joined_group(), deadlines.after(checks.seconds(timeout) or None)
    try:
        if graceful:
            (leaving.await_everyone if group.size else leaving.say_goodbye)(group, deadline)
    except BaseException:
        graceful = False
        raise
    finally:
        leaving.close(group, deadline if graceful else deadlines.after(ABRUPT_SECONDS))
