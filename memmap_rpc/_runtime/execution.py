"""Running the function of a request."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from memmap_rpc._codec import Delivery
from memmap_rpc._runtime import diagnostics
from memmap_rpc._runtime.failures import Failure
from memmap_rpc._runtime.tracing import Scope

_ASYNC_MARK = "_wrapped_async_rpc_function"


class Later(NamedTuple):
    """The result of an `async_execution` function, which is the value of a future."""

    future: Any

    @staticmethod
    def outcome(done: Any, *, keep_type: bool, where: str = "") -> Any:
        try:
            return done.wait()
        except Exception as error:
            return Failure.of(error, type(error) if keep_type else RuntimeError, where)


def async_execution(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that returns a Future. The callee replies when that future completes."""

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    setattr(wrapper, _ASYNC_MARK, fn)  # Torch's own mark, so either RPC knows the function.
    return wrapper


def async_target(func: Any) -> Any:
    """The function inside `rpc.functions.async_execution`, or None for any other."""
    return getattr(func, _ASYNC_MARK, None)


def execute(
    request: Delivery, carried: Sequence[torch.Tensor] = (), relay: Callable[..., Any] | None = None
) -> Any:
    """The function's result, or a Later. With `relay`, the call is `relay(func, args, kwargs)`."""
    try:
        try:
            func, args, kwargs, *traced = request.load(carried)
        except Exception as error:
            raise _unpickling_failure(error) from error
        if traced:
            relay = request.scope = Scope(*traced)
        if request.lent:
            diagnostics.check_buffers(request, func, args)
        result = func(*args, **kwargs) if relay is None else relay(func, args, kwargs)
        if request.copies and (reason := request.written_copy()):
            diagnostics.warn_of_write(reason, func, args)
    finally:
        request.copies = ()
    return result if getattr(func, _ASYNC_MARK, None) is None else later(result)


def later(result: Any) -> Later:
    if not isinstance(result, torch._C.Future):
        raise RuntimeError(
            "Functions decorated with @rpc.async_function must return a "
            f"torch.futures.Future object, but got {type(result).__name__}."
        )
    return Later(result)


def _unpickling_failure(error: Exception) -> Exception:
    if isinstance(error, AttributeError):
        return AttributeError(
            f"{error}. The RPC pickler does not serialize function code, so a function or class "
            "must be defined under the same name in both workers."
        )
    return RuntimeError(f"Cannot unpickle the call: {type(error).__name__}: {error}")
