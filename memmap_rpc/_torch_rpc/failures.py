"""The failures of calls over TensorPipe, made to look like those of direct calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from memmap_rpc._runtime import CallFuture, Failure, fail, gone
from memmap_rpc._torch_rpc import internals
from memmap_rpc.errors import BrokenError


def for_torch(value: Any) -> Any:
    """A result as torch wants it. A Failure becomes the record that makes a caller raise."""
    if type(value) is not Failure:
        return value
    # The caller undoes one level of backslash escapes.
    return internals.RemoteException(value.text.encode("unicode_escape").decode(), value.kind)


# An `async_execution` function may return our future to torch, which sends its value on.
CallFuture.stand_for = staticmethod(for_torch)  # type: ignore[method-assign, assignment]


def is_lost_connection(error: Exception) -> bool:
    text = str(error)
    # The second is an assertion of torch's, which trips if the connection fails during a send.
    signs = "this error originated at tensorpipe", "Future marked complete from outside the thread"
    return any(sign in text for sign in signs) and not is_callees(error)


def is_callees(error: Exception) -> bool:
    """Whether the callee itself reported this, and so has finished the call."""
    return "On WorkerInfo(" in str(error)


def named(error: Exception, callee: str) -> BrokenError:
    """TensorPipe reports a dead worker as a bare "end of file". Say who it was."""
    return BrokenError(f"{gone(callee)} TensorPipe says: {error}")


def naming(to: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that deals over TensorPipe with `to`, a worker or an RRef of its."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if is_lost_connection(error):
            name = to.owner_name() if hasattr(to, "owner_name") else internals.worker_info(to).name
            raise named(error, name) from None
        raise


def forward(source: Any, target: torch.futures.Future[Any], callee: str) -> None:
    """Complete `target` as TensorPipe's future `source` completes, but name a dead callee."""

    def complete(done: Any) -> None:
        try:
            value = done.wait()
        except Exception as error:
            fail(target, named(error, callee) if is_lost_connection(error) else error)
        else:
            target.set_result(value)

    source.add_done_callback(complete)
