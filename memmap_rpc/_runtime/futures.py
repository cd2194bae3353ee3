"""Torch's futures, completed from Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from memmap_rpc._runtime.client import Call
from memmap_rpc._runtime.failures import Failure

_Native = torch._C.Future


class CallFuture(torch.futures.Future[Any]):
    """A future that Python completes. Torch's C++ code cannot tell that such a one has failed.

    If it belongs to a call, a thread that waits for it reads the reply itself, and yields to
    Ctrl-C. Its callbacks run in the runtime's pool.
    """

    call: Call | None = None

    @staticmethod
    def stand_for(failure: Failure) -> Any:
        """What C++ code takes for the value of a failed future. An adapter may replace this."""
        return failure

    def wait(self) -> Any:
        if self.call is not None:
            self.call.wait()
        return _Native.wait(self)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self.observe()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self.observe()
        super().add_done_callback(callback)

    def observe(self) -> None:
        """Say that callbacks will be added. They may block, so no waiter must run them."""
        if self.call is not None:
            self.call.observed = True


def fail(future: torch.futures.Future[Any], error: BaseException) -> None:
    # Not set_exception: the error's traceback would hold the future, in a cycle that passes
    # through C++ and so is never collected.
    failure = Failure(str(error), type(error))
    _Native._set_unwrap_func(future, functools.partial(_raise, failure))
    future.set_result(CallFuture.stand_for(failure))


def _raise(failure: Failure, _: object) -> NoReturn:
    raise failure.exception()
