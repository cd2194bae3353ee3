"""The decorator that makes one run of a function serve many calls."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import secrets
from collections.abc import Callable
from types import NoneType
from typing import Any, overload

import numpy as np
import torch

from memmap_rpc._runtime.batching import BATCHER, Batcher
from memmap_rpc._runtime.execution import ASYNC_MARK, async_target
from memmap_rpc._util import checks, private
from memmap_rpc.errors import MemmapRpcError

_Function = Callable[..., Any]

# The other words that an annotation for one bool may have, in any of its spellings.
_AROUND_BOOL = {"typing", "Optional", "Union", "ForwardRef", "None", "NoneType", "np", "numpy"}


@overload
def batched(func: _Function, /) -> _Function: ...
@overload
def batched(
    *, max_size: int = ..., max_wait: float = ..., stack: bool = ...
) -> Callable[[_Function], _Function]: ...
def batched(
    func: _Function | None = None,
    /,
    *,
    max_size: int = 256,
    max_wait: float = 0.0,
    stack: bool = True,
) -> Any:
    """Decorate a function or a method, so that calls which are waiting run as one batch.

    The function gets their arguments stacked along a new first dimension, and row i of its result
    goes to caller i. Calls that differ in a switch, such as `greedy=False`, form separate batches.
    Called locally, and not by RPC, it returns a future.

    Args:
        max_size: The most rows in a batch.
        max_wait: Seconds for which a batch that is not full waits for more calls.
        stack: If False, each call brings several rows, and they are concatenated.
    """
    options = checks.whole("max_size", max_size, 1), checks.real("max_wait", max_wait), bool(stack)

    def decorate(func: _Function) -> _Function:
        if not callable(func):
            raise TypeError(f"batched decorates a function, not {func!r}. Give options by name.")
        if inspect.iscoroutinefunction(func) or async_target(func) is not None:
            raise TypeError("A batched function must return its result, not a future or coroutine.")
        parameters = list(inspect.signature(func).parameters.values())
        is_method = bool(parameters) and parameters[0].name in ("self", "cls")
        switches = _switches(_parameters_of_forward(func) or parameters[is_method:])
        batcher = Batcher(secrets.token_hex(8), func, *options, is_method, switches)

        @functools.wraps(func)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return _submit(batcher, args, kwargs)

        vars(wrapper).update({ASYNC_MARK: func, BATCHER: batcher})
        return wrapper

    return decorate if func is None else decorate(func)


def _parameters_of_forward(func: Any) -> list[inspect.Parameter]:
    """If this is a module that passes its arguments on to a `forward` in Python."""
    if type(func).__call__ is not torch.nn.Module.__call__ or not inspect.ismethod(func.forward):
        return []
    return list(inspect.signature(func.forward).parameters.values())


def _switches(parameters: list[inspect.Parameter]) -> dict[int | str, tuple[type, ...]]:
    """A function tests these with `if` or `is None`, and a list such as `[False]` would fool it."""
    switches: dict[int | str, tuple[type, ...]] = {}
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        words = set(re.findall(r"\w+", inspect.formatannotation(parameter.annotation)))
        if isinstance(parameter.default, bool) or words - _AROUND_BOOL in ({"bool"}, {"bool_"}):
            types: tuple[type, ...] = NoneType, bool, np.bool_, int
        elif parameter.default is None:
            types = NoneType, bool, np.bool_
        else:
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            switches[position] = types
        switches[parameter.name] = types
    return switches


def _submit(batcher: Batcher, args: Any, kwargs: Any) -> Any:
    if private.is_in_torchs_autograd_context():
        raise MemmapRpcError(
            "A batched function cannot be called in a context of torch's distributed autograd. "
            "Call it outside the context, or use memmap_rpc.rpc."
        )
    future = batcher.submit(args, kwargs, is_serial := private.is_torchs_only_rpc_thread())
    if is_serial:  # Such a worker promises that its calls run one at a time.
        with contextlib.suppress(Exception):
            future.wait()
    return future
