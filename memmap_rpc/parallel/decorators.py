"""`parallelize`: a function that splits its own arguments over the workers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from memmap_rpc._runtime import UNSET_TIMEOUT
from memmap_rpc.parallel.calls import Partitioner, Reducer, remote_async_call, remote_sync_call
from memmap_rpc.parallel.functions import Undecorated
from memmap_rpc.parallel.reducers import mean_reducer

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def parallelize(
    partitioner: Partitioner | None = None,
    reducer: Reducer | None = None,
    timeout: float | None = UNSET_TIMEOUT,
) -> _Decorator:
    """Make each call of a function or method a `remote_sync_call`.

    With no partitioner, the batch is split along dimension 0, and the reducer defaults to the mean.
    """
    return _decorator(remote_sync_call, partitioner, reducer, timeout)


parallelize_sync = parallelize


def parallelize_async(
    partitioner: Partitioner | None = None,
    reducer: Reducer | None = None,
    timeout: float | None = UNSET_TIMEOUT,
) -> _Decorator:
    """Like `parallelize`, but each call returns a future."""
    return _decorator(remote_async_call, partitioner, reducer, timeout)


def _decorator(
    call: Callable[..., Any], partitioner: Any, reducer: Any, timeout: float | None
) -> _Decorator:
    if partitioner is None and reducer is None:
        reducer = mean_reducer
    options = {"partitioner": partitioner, "reducer": reducer, "timeout": timeout}

    def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(func):
            raise TypeError("Write the decorator with parentheses: @parallelize().")
        original = Undecorated(func)

        @functools.wraps(func)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return call(original, args=args, kwargs=kwargs, **options)

        vars(wrapper)["_parallelized"] = func  # A decorator above this one copies it along.
        return wrapper

    return decorate
