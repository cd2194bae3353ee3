"""A barrier of some workers. Each counts its arrivals, and asks the others for theirs."""

from __future__ import annotations

import collections
import threading
from collections.abc import Hashable, Iterable

import torch

from memmap_rpc._runtime import UNSET_TIMEOUT, async_execution
from memmap_rpc.errors import PeerError
from memmap_rpc.parallel import backend
from memmap_rpc.parallel.waiting import results_of


class _Arrivals:
    """This worker's, at the barriers of one set of workers."""

    def __init__(self) -> None:
        self.count, self.has_failed = 0, False
        self.awaited: dict[int, torch.futures.Future[None]] = {}


_lock = threading.Lock()
_arrivals = collections.defaultdict[Hashable, _Arrivals](_Arrivals)


def barrier(
    worker_names: Iterable[str | int] | None = None, *, timeout: float = UNSET_TIMEOUT
) -> None:
    """Wait until these workers, or all, have called this too. A worker's death raises."""
    rpc = backend.chosen()
    names, own_rank = rpc.worker_names(), rpc.get_worker_info().id
    ranks = tuple(sorted({backend.rank_in(names, each) for each in worker_names or ()} or names))
    if own_rank not in ranks:
        raise ValueError(f"{names[own_rank]} cannot wait at a barrier of the ranks {ranks}.")
    timeout = rpc.get_rpc_timeout() if timeout == UNSET_TIMEOUT else timeout
    # Workers that have both groups may choose differently, and must still meet.
    if backend.own.is_running() and backend.own.worker_names() == names:
        rpc = backend.own
    members = tuple(map(rpc.incarnation, ranks)), rpc is backend.own
    with _lock:
        arrivals = _arrivals_of(*members)
        if arrivals.has_failed:
            raise PeerError(
                f"An earlier barrier of the ranks {ranks} failed, so they are out of step."
            )
        number = arrivals.count = arrivals.count + 1
        awaited = arrivals.awaited.pop(number, None)
    if awaited is not None:
        awaited.set_result(None)
    try:
        calls = [rpc.serve(rank, _until_reached, (members, number), timeout) for rank in ranks]
        results_of(calls, lambda index: f"{names[ranks[index]]} did not reach the barrier")
    except BaseException:
        arrivals.has_failed = True
        raise


def _arrivals_of(incarnations: Hashable, is_own: bool) -> _Arrivals:
    """A later group, or a worker that replaces another, starts afresh."""
    return _arrivals[incarnations, None if is_own else backend.of_caller(False).groups_joined()]


@async_execution
def _until_reached(members: tuple[Hashable, bool], number: int) -> torch.futures.Future[None]:
    future = torch.futures.Future[None]()
    with _lock:
        if (arrivals := _arrivals_of(*members)).count < number:
            return arrivals.awaited.setdefault(number, future)
    future.set_result(None)
    return future
