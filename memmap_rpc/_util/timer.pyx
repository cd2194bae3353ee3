"""One background thread for work that is due later. It sleeps while nothing is.

This module is compiled so that a destructor can schedule a callback without running bytecode. A
signal handler can run in any bytecode, and a destructor would swallow the KeyboardInterrupt that it
raises.
"""

import collections
import heapq
import itertools
import logging
import os
import threading
import time

from memmap_rpc._util.threads import resting, start_thread

_log = logging.getLogger("memmap_rpc")


cdef class _Timer:
    # Not a SimpleQueue. If the timeout of its `get` ends within microseconds, it can wait for ever.
    cdef object inbox, bell, order
    cdef bint is_started

    def __cinit__(self):
        self.inbox, self.bell, self.order = collections.deque(), threading.Lock(), itertools.count()

    cdef put(self, double moment, callback):
        self.inbox.append((moment, next(self.order), callback))
        if self.bell.locked():  # Or else the thread is about to look.
            self.bell.release()

    cdef start(self):
        if not self.is_started:
            self.is_started = True
            try:
                start_thread("timer", self.run)
            except RuntimeError:
                self.is_started = False
                raise

    def run(self):
        due = []
        resting.add(threading.get_ident())
        while True:
            while self.inbox:
                heapq.heappush(due, self.inbox.popleft())
            wait = min(due[0][0] - time.monotonic(), 3600.0) if due else 3600.0
            if wait > 0:
                self.bell.acquire(timeout=wait)
                continue
            try:
                heapq.heappop(due)[2]()
            except Exception:
                _log.exception("A background callback of memmap_rpc failed")


cdef _Timer _timer = _Timer()
cdef object monotonic = time.monotonic


def start():
    """Start the thread now, for a user that cannot do without it. May raise RuntimeError."""
    _timer.start()


def call_later(double delay, callback):
    """Run `callback`, which must not block, after `delay` seconds. Safe inside a destructor."""
    _timer.put(monotonic() + delay, callback)
    try:
        _timer.start()
    except RuntimeError:  # There is no thread to be had just now. The next callback tries again.
        pass


cdef class PeriodicCallback:
    """A callback that runs every `period` seconds for as long as it returns True.

    Arming it is cheap enough for every call. A costly callback is spaced out, by up to ten periods,
    so that it uses 0.5% of a core.
    """

    cdef double period
    cdef object callback
    cdef _Timer armed_on  # Not a flag, which a fork would leave set.

    def __cinit__(self, double period, callback):
        self.period, self.callback = period, callback

    def arm(self, double delay=0.0):
        if self.armed_on is not _timer:
            self.armed_on = _timer
            call_later(max(delay, self.period), self._run)

    def _run(self):
        self.armed_on = None
        start = time.thread_time()
        if self.callback():
            self.arm(min(200 * (time.thread_time() - start), 10 * self.period))


def _restart():
    global _timer
    _timer = _Timer()


os.register_at_fork(after_in_child=_restart)
