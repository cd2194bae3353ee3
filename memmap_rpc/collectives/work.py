"""The handle of an operation, as torch.distributed and its C++ users expect it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import datetime
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from memmap_rpc._util import private
from memmap_rpc._util.threads import start_thread
from memmap_rpc.collectives.mesh import Mesh


def event(name: str) -> contextlib.AbstractContextManager[Any]:
    """A span in `torch.profiler`, if that is on."""
    is_on = private.is_profiling()
    return torch.profiler.record_function(f"memmap:{name}") if is_on else contextlib.nullcontext()


class Work(dist.Work):
    """A collective, which keeps its own time limit. `future` is None if it is over."""

    def __init__(self, tensors: Any, future: concurrent.futures.Future[Any] | None = None) -> None:
        super().__init__()
        self._tensors, self.future = tensors, future

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self.future is not None:
            seconds = timeout.total_seconds() if timeout else 0
            if seconds > 0 and concurrent.futures.wait([self.future], seconds).not_done:
                raise dist.DistError(f"Timed out after {seconds:g} s; the call is still pending.")
            self.future.result()
        return True

    def is_completed(self) -> bool:
        return self.future is None or self.future.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Any:
        return self.future.exception() if self.future and self.future.done() else None

    def result(self) -> Any:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        self.wait()
        return int(self.future.result()) if self.future else -1

    _source_rank = source_rank

    def get_future(self) -> Any:
        # Only an error that is raised inside `then` is one that DDP's C++ code can see.
        over, tensors = torch.futures.Future[Any](), self._tensors

        def unwrap(done: Any) -> Any:
            if (error := done.value()) is not None:
                raise RuntimeError(error)
            return tensors

        result = over.then(unwrap)
        if self.future is None:
            over.set_result(None)
        else:
            self._when_done(lambda done: over.set_result(_text(done.exception())))
        return result

    def _when_done(self, callback: Callable[[Any], object]) -> None:
        assert self.future is not None
        self.future.add_done_callback(callback)


class PairWork(Work):
    """A send or a receive, whose time runs only while somebody waits for it."""

    future: concurrent.futures.Future[int]

    def __init__(self, tensors: Any, future: Any, mesh: Mesh, peer: int | None) -> None:
        super().__init__(tensors, future)
        self._mesh, self._peers = mesh, list(mesh.connections) if peer is None else [peer]

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        try:
            if not timeout or timeout.total_seconds() < 0:
                self.future.exception(self._mesh.timeout)
        except concurrent.futures.TimeoutError:
            self._mesh.fail_by(self._mesh.timed_out(self._peers))
        except KeyboardInterrupt as error:  # Or an abandoned tensor would take the next message.
            self._mesh.fail_by(error)
            raise
        return super().wait(timeout)

    def _when_done(self, callback: Callable[[Any], object]) -> None:
        # Not on a reader's thread, which a callback that waits would hold up for good.
        super()._when_done(lambda done: start_thread("callback", callback, done))


def _text(error: BaseException | None) -> str | None:
    return None if error is None else str(error)
