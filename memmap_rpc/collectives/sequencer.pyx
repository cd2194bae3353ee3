"""The order of a group's collectives. The GIL guards the state here, and a lock the turn."""

import collections
import contextlib
import queue
import threading
from concurrent.futures import Future

from memmap_rpc.collectives.operations cimport Operation

from memmap_rpc._util import private
from memmap_rpc._util.threads import resting, start_thread
from memmap_rpc.collectives.work import Work, event
from memmap_rpc.errors import MismatchError

cdef object is_profiling = private.is_profiling


cdef class Sequencer:
    """Any thread may start an operation. They run one at a time, in the order of their starts."""

    cdef object mesh, turn, queued, bells, worker, starting

    def __init__(self, mesh):
        self.mesh, self.turn, self.starting = mesh, threading.Lock(), threading.Lock()
        self.queued, self.bells = collections.deque(), queue.SimpleQueue()

    @property
    def is_busy(self):
        return bool(self.queued) or self.turn.locked()

    def launch(self, name, Operation operation, options, results):
        """Do as torch's options say, and return the handle."""
        if is_profiling():
            with event(name):
                return self.work_of(operation, options, results)
        return self.work_of(operation, options, results)

    cdef work_of(self, Operation operation, options, results):
        if getattr(options, "asyncOp", True):
            return Work(results, self.start(operation))
        self.run(operation)
        return Work(results)

    cpdef run(self, Operation operation):
        """Do an operation, on this thread unless earlier ones are still to come."""
        if self.take_turn():
            try:
                self.advance(operation, True)
            finally:
                self.turn.release()
            return
        future = self.start(operation)
        try:
            future.result()
        except KeyboardInterrupt as error:
            self.mesh.fail_by(error)
            raise

    def run_or_start(self, Operation operation):
        """Do as much as takes only a moment. Returns a future if there is more to do."""
        if not self.take_turn():
            return self.start(operation)
        try:
            if self.advance(operation, False):
                return None
            return self.enqueue(operation, self.queued.appendleft)
        finally:
            self.turn.release()

    cpdef start(self, Operation operation):
        """Do it in the background. It cannot be cancelled: the other ranks count on it."""
        future = self.enqueue(operation, self.queued.append)
        # A future's callback runs on the worker, and may be about to wait for this.
        while self.worker is threading.current_thread() and not future.done():
            self.do_next()
        return future

    def finish(self, seconds):
        """Give the operations that were started this long to end."""
        with contextlib.suppress(Exception):  # Whoever started it gets its error.
            self.queued[-1][1].exception(seconds)

    def close(self, seconds):
        """Call this once the mesh has failed."""
        with self.starting:
            self.bells.put(False)
        if self.worker not in (None, threading.current_thread()):
            self.worker.join(seconds)

    cdef bint take_turn(self) except -1:
        return not self.queued and self.mesh.failure is None and self.turn.acquire(False)

    cdef enqueue(self, Operation operation, put):
        future = Future()
        future.set_running_or_notify_cancel()
        self.mesh.check()  # Before any lock, which a forked child may find taken.
        with self.starting:
            self.mesh.check()
            if self.worker is None:
                self.worker = start_thread("collectives", self._work)
            put((operation, future))
            self.bells.put(True)
        return future

    cdef bint advance(self, Operation operation, bint is_patient) except -1:
        mesh = self.mesh
        cdef bint is_over = True
        try:
            mesh.is_working = True
            if mesh.failure is not None:
                mesh.check()
            is_over = operation.advance(is_patient)
        except MismatchError:
            raise
        except BaseException as error:  # This rank is out of step, and can never catch up.
            mesh.fail_by(error)
            raise
        finally:
            mesh.is_working = not is_over
        return is_over

    def _work(self):
        while self.do_next():
            pass

    cdef bint do_next(self) except -1:
        resting.add(thread := threading.get_ident())
        has_operation = self.bells.get()
        resting.discard(thread)
        if not has_operation:
            return False
        try:
            with self.turn:
                operation, future = self.queued[0]
                try:
                    self.advance(operation, True)
                finally:
                    self.queued.popleft()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)
        return True
