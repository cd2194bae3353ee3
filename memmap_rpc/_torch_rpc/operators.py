"""Builtins and ScriptFunctions, which torch calls without pickling, as ordinary Python calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.rpc.functions import async_execution

from memmap_rpc._codec import DEFAULT_THRESHOLD, ByValue, Entry, is_promised
from memmap_rpc._memory import is_dense
from memmap_rpc._runtime import choice
from memmap_rpc._torch_rpc import internals
from memmap_rpc._util import private


def run_builtin(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    namespace, _, operator = name.partition("::")
    return getattr(getattr(torch.ops, namespace), operator)(*args, **kwargs)


def run_script(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (function := private.find_script(name)) is None:
        raise RuntimeError(f"attempted to get undefined function {name}")
    return function(*args, **kwargs)


@async_execution  # type: ignore[untyped-decorator]
def run_async_script(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return run_script(name, args, kwargs)


def shares_memory(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether torch's own way of making this call would break the sharing rule."""
    policy = choice.settings.for_arguments
    return any(
        isinstance(leaf, ByValue) or is_promised(_entry(leaf), policy)
        for leaf in _tensors_in((args, kwargs))
    )


def gains_from_python(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """The same for a builtin; or whether it is faster so, or might write to a copy unnoticed."""
    policy = choice.settings.for_arguments
    if policy.threshold is not None and (name.endswith("_") or "out" in kwargs):
        return True
    # Not the threshold: below this size a copy costs little, and a typed future is worth more.
    return shares_memory(args, kwargs) or any(
        is_dense(tensor) and tensor.nbytes >= DEFAULT_THRESHOLD
        for tensor in _tensors_in((args, kwargs))
    )


def has_rref(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return any(isinstance(leaf, internals.PyRRef) for leaf in _leaves((args, kwargs)))


def _entry(tensor: torch.Tensor) -> Entry:
    parameter = tensor if isinstance(tensor, torch.nn.Parameter) else None
    return Entry(tensor, of=parameter)


def _tensors_in(value: Any) -> Iterator[Any]:
    """The tensors and by_value wrappers among what TorchScript takes as arguments."""
    return (leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor | ByValue))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value
