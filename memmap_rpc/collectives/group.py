"""A group of ranks: its boards, the order of its collectives, and its end."""

from __future__ import annotations

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing import util
from typing import Any

import torch.distributed as dist

from memmap_rpc._util.threads import start_thread
from memmap_rpc.collectives import operations, rendezvous
from memmap_rpc.collectives.agreement import Call
from memmap_rpc.collectives.arithmetic import Reduction
from memmap_rpc.collectives.boards import Board, MemoryBoard, WireBoard
from memmap_rpc.collectives.flat import Flat
from memmap_rpc.collectives.mesh import Mesh
from memmap_rpc.collectives.pairs import Pairs
from memmap_rpc.errors import MismatchError

BARRIER = Call("barrier")
# How long a rank that leaves waits for a peer to confirm that it has all that was sent.
_GOODBYE_SECONDS = 5.0
_BROKEN_GOODBYE_SECONDS = 0.1

Job = Callable[..., None]  # Takes the board first.


class Group:
    """Any thread may start a collective. They run one at a time, in the order of their starts."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        labels: Sequence[int],
        timeout: float,
        make_gloo: rendezvous.GlooMaker,
        *,
        share_memory: bool = True,
        give_up: threading.Event | None = None,
    ) -> None:
        wires, hosts = rendezvous.meet(
            store, rank, labels, timeout, make_gloo, share_memory, give_up or threading.Event()
        )
        self.mesh = mesh = Mesh(rank, wires, labels, timeout)
        self.pairs = Pairs(mesh)
        self._turn = threading.Lock()  # Held while a collective runs.
        self._queued: collections.deque[Future[None]] = collections.deque()
        self._jobs: queue.SimpleQueue[tuple[Job, Any] | None] = queue.SimpleQueue()
        self._starting = threading.Lock()
        self._worker: threading.Thread | None = None
        self._board: Board | None = None
        self._tiers: tuple[Board, Board | None] | None = None
        # Unlike atexit, this also runs as a child of multiprocessing ends.
        self.close = util.Finalize(None, self._close, exitpriority=0)
        mesh.start()
        try:
            self._board = (WireBoard if len(hosts) > 1 else MemoryBoard)(
                mesh, range(mesh.size), "all"
            )
            if 1 < len(hosts) < mesh.size:
                [near] = [ranks for ranks in hosts if rank in ranks]
                leaders = [ranks[0] for ranks in hosts]
                among_leaders = WireBoard(mesh, leaders, "leaders") if rank in leaders else None
                self._tiers = MemoryBoard(mesh, near, "host"), among_leaders
            self.run(operations.agree, BARRIER)  # After this, nobody needs the store.
        except BaseException as error:
            mesh.fail_by(error)
            self.close()
            raise

    def run(self, job: Job, *args: Any) -> None:
        """Do a collective, on this thread unless earlier ones are still to come."""
        if self._queued or self.mesh.failure is not None:
            future = self.start(job, *args)
            try:
                return future.result()
            except KeyboardInterrupt as error:
                self.mesh.fail_by(error)
                raise
        return self._do(job, args)

    def start(self, job: Job, *args: Any) -> Future[None]:
        """Do a collective in the background. It cannot be cancelled: the others count on it."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        self.mesh.check()  # Before any lock, which a forked child may find taken.
        with self._starting:
            self.mesh.check()
            if self._worker is None:
                self._worker = start_thread("collectives", self._work)
            self._queued.append(future)
            self._jobs.put((job, args))
        # A future's callback runs on the worker, and may be about to wait for this.
        while self._worker is threading.current_thread() and not future.done():
            self._do_next()
        return future

    def all_reduce(self, board: Board, how: Reduction, flat: Flat) -> None:
        """A job."""
        if self._tiers is None:
            operations.all_reduce(board, how, flat)
        else:
            operations.all_reduce_by_host(board, *self._tiers, how, flat)

    def finish(self, seconds: float) -> None:
        """Give the collectives that were started this long to end."""
        with contextlib.suppress(Exception):  # Whoever started it gets its error.
            self._queued[-1].exception(seconds)

    def _do(self, job: Job, args: Any) -> None:
        mesh = self.mesh
        with self._turn:
            try:
                mesh.is_working = True
                if mesh.failure is not None:
                    mesh.check()
                job(self._board, *args)
            except MismatchError:
                raise
            except BaseException as error:  # This rank is out of step, and can never catch up.
                mesh.fail_by(error)
                raise
            finally:
                mesh.is_working = False

    def _work(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        if (item := self._jobs.get()) is None:
            return False
        try:
            self._do(*item)
        except Exception as error:
            self._queued.popleft().set_exception(error)
        else:
            self._queued.popleft().set_result(None)
        return True

    def _close(self) -> None:
        mesh = self.mesh
        mesh.is_closed = True
        if self._queued or self._turn.locked():
            mesh.fail(f"{mesh.name(mesh.rank)} closed it during a collective")
        mesh.close(_GOODBYE_SECONDS if mesh.failure is None else _BROKEN_GOODBYE_SECONDS)
        with self._starting:
            self._jobs.put(None)
        if self._worker not in (None, threading.current_thread()):
            self._worker.join(_GOODBYE_SECONDS)
        self._board = self._tiers = None
