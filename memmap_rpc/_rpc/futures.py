"""The futures of this API, whose callbacks can go on in the caller's autograd context."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from memmap_rpc._runtime import CallFuture, autograd, fail


class Future(CallFuture):
    """What `then` returns is one of these too, and so can be awaited."""

    def then(self, callback: Callable[[Any], Any]) -> Any:
        chained = Future()
        super().then(_in_this_context(callback)).add_done_callback(
            functools.partial(_pass, chained)
        )
        return chained

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        super().add_done_callback(_in_this_context(callback))


def _pass(target: Future, done: Any) -> None:
    try:
        value = done.wait()
    except Exception as error:
        fail(target, error)
    else:
        target.set_result(value)


def _in_this_context(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if (context := autograd.current.get()) is None:
        return callback

    def run(done: Any) -> Any:
        outer = autograd.current.set(context)
        try:
            return callback(done)
        finally:
            autograd.current.reset(outer)

    return run
