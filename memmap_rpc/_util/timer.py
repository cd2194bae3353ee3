"""One background thread for work that is due later. It sleeps while nothing is."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable

from memmap_rpc._util.threads import start_thread

_log = logging.getLogger("memmap_rpc")
_Job = tuple[float, int, Callable[[], object]]


class _Timer:
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._order = itertools.count()
        self._started = threading.Lock()

    def call_later(self, delay: float, job: Callable[[], object]) -> None:
        self._inbox.put((time.monotonic() + delay, next(self._order), job))
        with contextlib.suppress(RuntimeError):  # No thread just now: the next job tries again.
            self.start()

    def start(self) -> None:
        if not sys.is_finalizing() and self._started.acquire(blocking=False):
            try:
                start_thread("timer", self._run)
            except RuntimeError:
                self._started.release()
                raise

    def _run(self) -> None:
        due: list[_Job] = []
        while True:
            wait = min(max(0.0, due[0][0] - time.monotonic()), 3600.0) if due else None
            with contextlib.suppress(queue.Empty):
                heapq.heappush(due, self._inbox.get(timeout=wait))
            while due and due[0][0] <= time.monotonic():
                try:
                    heapq.heappop(due)[2]()
                except Exception:
                    _log.exception("A background job of memmap_rpc failed")


_timer = _Timer()


def start() -> None:
    """Start the thread now, for a user that cannot do without it. May raise RuntimeError."""
    _timer.start()


def call_later(delay: float, job: Callable[[], object]) -> None:
    """Run `job`, which must not block, after `delay` seconds. Safe inside a finalizer."""
    _timer.call_later(delay, job)


class PeriodicTask:
    """A job that runs every `period` seconds for as long as it returns True.

    Arming it is cheap enough for every call. A costly job is spaced out, by up to ten periods, so
    that it uses 0.5% of a core.
    """

    def __init__(self, period: float, job: Callable[[], bool]) -> None:
        self._period = period
        self._job = job
        self._armed_on: _Timer | None = None  # Not a flag, which a fork would leave set.

    def arm(self, delay: float = 0.0) -> None:
        if self._armed_on is not _timer:
            self._armed_on = _timer
            call_later(max(delay, self._period), self._run)

    def _run(self) -> None:
        self._armed_on = None
        start = time.thread_time()
        if self._job():
            self.arm(min(200 * (time.thread_time() - start), 10 * self._period))


def _restart() -> None:
    global _timer
    _timer = _Timer()


os.register_at_fork(after_in_child=_restart)
