"""Torch's futures, completed from Python, and awaited from asyncio."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import torch

from memmap_rpc._runtime.client import Call
from memmap_rpc._runtime.failures import Failure, text_of
from memmap_rpc._util import private
from memmap_rpc._util.awaiting import until_done
from memmap_rpc._util.hooks import Hook

_Native = private.NativeFuture
collect_all_hook = Hook(private.collect_all_owner, "_collect_all")


class CallFuture(torch.futures.Future[Any]):
    """A future that Python completes. Torch's C++ code cannot tell that such a one has failed.

    Waiting for it yields to Ctrl-C. If it belongs to a call, a thread that waits reads the reply
    itself, and its callbacks run in the runtime's executor.
    """

    call: Call | None = None

    def wait(self) -> Any:
        if self.call is not None:
            self.call.wait()
        elif not self.done():
            (ended := threading.Lock()).acquire()
            _Native.add_done_callback(self, lambda _: ended.release())
            ended.acquire()
        return _Native.wait(self)

    def done(self) -> bool:
        if self.call is not None:
            self.call.poll()
        return _Native.done(self)  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, Any]:
        """Cancelling the wait leaves the call running."""
        if not self.done():
            yield from until_done(self).__await__()
        return _Native.wait(self)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self.observe()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self.observe()
        super().add_done_callback(callback)

    def observe(self) -> None:
        """Say that callbacks will be added."""
        if self.call is not None:
            self.call.observe()


def fail(future: torch.futures.Future[Any], error: BaseException) -> None:
    # Not set_exception: the error's traceback would hold the future, in a cycle that passes
    # through C++ and so is never collected.
    failure = Failure(text_of(error), type(error))
    private.set_unwrap_func(future, functools.partial(_raise, failure))
    # An `async_execution` function may return this future to torch's RPC, which sends its value on.
    future.set_result(private.as_remote_exception(failure.text, failure.kind))


def _raise(failure: Failure, _: object) -> NoReturn:
    raise failure.exception()


def collect_all(futures: list[Any]) -> Any:
    """Torch's, which ends at the first failure, taught to see the failure of a CallFuture."""
    if not (kinds := {type(future) for future in futures if isinstance(future, CallFuture)}):
        return collect_all_hook.stock(futures)
    combined, undecided = (kinds - {CallFuture} or kinds).pop()(), threading.Lock()

    def complete(done: Any, is_last: bool = False) -> None:
        try:
            value = done.wait()
        except Exception as error:
            if undecided.acquire(blocking=False):
                fail(combined, error)
        else:
            if is_last and undecided.acquire(blocking=False):
                combined.set_result(value)

    for future in futures:
        future.add_done_callback(complete)
    everything = collect_all_hook.stock(futures)
    everything.add_done_callback(lambda done: complete(done, is_last=True))
    return combined
