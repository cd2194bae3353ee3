"""When a function ends: its result may come later than its return, or too late."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from memmap_rpc._runtime.failures import Failure
from memmap_rpc._util import private
from memmap_rpc.errors import MemmapRpcError

ASYNC_MARK = "_wrapped_async_rpc_function"
# How long an abrupt shutdown, or the interpreter's exit, waits for the functions that are running.
ABRUPT_SECONDS = 2.0


class Later(NamedTuple):
    """The result of an `async_execution` function, which is the value of a future."""

    future: Any

    @staticmethod
    def outcome(done: Any, *, keep_type: bool, where: str = "") -> Any:
        try:
            return done.wait()
        except Exception as error:
            keep_type |= isinstance(error, MemmapRpcError)
            return Failure.of(error, type(error) if keep_type else RuntimeError, where)


def async_execution(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that returns a Future. The callee replies when that future completes."""

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    setattr(wrapper, ASYNC_MARK, fn)  # Torch's own mark, so either RPC knows the function.
    return wrapper


def async_target(func: Any) -> Any:
    """The function inside `rpc.functions.async_execution`, or None for any other."""
    return getattr(func, ASYNC_MARK, None)


def later(result: Any) -> Later:
    if not isinstance(result, private.NativeFuture):
        raise RuntimeError(
            "Functions decorated with @rpc.async_function must return a "
            f"torch.futures.Future object, but got {type(result).__name__}."
        )
    return Later(result)
