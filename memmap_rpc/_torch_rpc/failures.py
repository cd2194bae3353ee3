"""The failures of calls over TensorPipe, made to look like those of direct calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from memmap_rpc import errors
from memmap_rpc._runtime import Failure, fail, gone, overdue
from memmap_rpc._torch_rpc import internals
from memmap_rpc._util import private


def for_torch(value: Any) -> Any:
    """A result as torch wants it. A Failure becomes the record that makes a caller raise."""
    return private.as_remote_exception(value.text, value.kind) if type(value) is Failure else value


def is_lost_connection(error: Exception) -> bool:
    text = str(error)
    # The second is an assertion of torch's, which trips if the connection fails during a send.
    signs = "this error originated at tensorpipe", "Future marked complete from outside the thread"
    return any(sign in text for sign in signs) and not is_callees(error)


def is_callees(error: Exception) -> bool:
    """Whether the callee itself reported this, and so has finished the call."""
    return "On WorkerInfo(" in str(error)


def explained(error: Exception, callee: str, function: str | None = None) -> Exception:
    """An error of TensorPipe's as a direct call would give it, or else that error itself."""
    text = str(error)
    if is_lost_connection(error):  # It is reported as a bare "end of file".
        return errors.BrokenError(f"{gone(callee)} TensorPipe says: {error}")
    if kind := _our_class(error):
        return kind(text)
    if "RPC ran for more than set timeout" in text and not is_callees(error):
        return (
            error if "The call " in text else RuntimeError(f"{text}. {overdue(callee, function)}")
        )
    return error


def _our_class(error: Exception) -> type[Exception] | None:
    """Torch's futures turn an error into a RuntimeError, whose text starts with its class."""
    kind = getattr(errors, str(error).partition(":")[0], None)
    return kind if isinstance(kind, type) and issubclass(kind, errors.MemmapRpcError) else None


def naming(to: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that deals over TensorPipe with `to`, a worker or an RRef of its."""
    return naming_call(to, None, functools.partial(function, *args, **kwargs))


def naming_call(to: Any, function: str | None, wait: Callable[[], Any]) -> Any:
    try:
        return wait()
    except RuntimeError as error:
        if not (is_lost_connection(error) or _our_class(error) or "set timeout" in str(error)):
            raise
        name = to.owner_name() if hasattr(to, "owner_name") else internals.worker_info(to).name
        if explained(error, name, function) is error:
            raise
        raise explained(error, name, function) from None


def forward(
    source: Any, target: torch.futures.Future[Any], callee: str, function: str | None = None
) -> None:
    """Complete `target` as TensorPipe's future `source` completes, but explain a failure."""

    def complete(done: Any) -> None:
        try:
            value = done.wait()
        except Exception as error:
            fail(target, explained(error, callee, function))
        else:
            target.set_result(value)

    source.add_done_callback(complete)


def raised(value: Any) -> Any:
    """The value of a fetch, unless it is a Failure."""
    if type(value) is Failure:
        raise value.exception()
    return value
