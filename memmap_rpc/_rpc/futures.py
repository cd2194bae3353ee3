"""The futures of this API, whose callbacks can go on in the caller's autograd context."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from memmap_rpc._rpc.group import state
from memmap_rpc._runtime import CallFuture, autograd, fail
from memmap_rpc._util.threads import start_thread

_MAX_DEPTH = 16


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


class _Chain(threading.local):
    depth = 0  # How many futures this thread is completing, one inside the other.


_chain = _Chain()


def _pass(target: Future, done: Any) -> None:
    if _chain.depth == _MAX_DEPTH:  # The rest of a long chain goes on with a fresh stack.
        if state.group is None:
            start_thread("callback", _pass, target, done)
        else:
            state.group.runtime.executor.submit(
                _pass, (target, done), state.group.runtime.callbacks
            )
        return
    _chain.depth += 1
    try:
        value = done.wait()
    except Exception as error:
        fail(target, error)
    else:
        target.set_result(value)
    finally:
        _chain.depth -= 1


def _in_this_context(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if (context := autograd.current.get()) is None:
        return callback
    grad_is_on = torch.is_grad_enabled()

    def run(done: Any) -> Any:
        outer = autograd.current.set(context)
        try:
            with torch.set_grad_enabled(grad_is_on):
                return callback(done)
        finally:
            autograd.current.reset(outer)

    return run
