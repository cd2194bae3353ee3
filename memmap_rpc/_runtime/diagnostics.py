"""Warnings for the two mistakes that the threshold invites, each given once per function."""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from memmap_rpc._codec import Delivery, Reason
from memmap_rpc.errors import SharingWarning

_wrote_to_copy: set[str] = set()
_kept_buffer: set[str] = set()
# Adopted buffers that a finished call left this process holding, by their block.
_kept: weakref.WeakValueDictionary[object, torch.UntypedStorage] = weakref.WeakValueDictionary()


def check_buffers(request: Delivery, func: Any, args: Sequence[Any]) -> None:
    """Call this before the function runs."""
    if not (_kept and any(block in _kept for block, _ in request.lent)):
        return
    if (name := _name(func, args)) in _kept_buffer:
        return
    _kept_buffer.add(name)
    gc.collect()  # Garbage that waits in a cycle does not count as kept.
    if any(block in _kept for block, _ in request.lent):
        _warn(
            f"{name} received a buffer that this worker still keeps from an earlier call. Both "
            "are the same memory, so what it kept changes whenever the sender reuses the "
            "buffer. Send memmap_rpc.by_value(tensor) for a copy, or share(tensor) if that is "
            "intended."
        )


def warn_of_write(reason: Reason, func: Any, args: Sequence[Any]) -> None:
    if (name := _name(func, args)) not in _wrote_to_copy:
        _wrote_to_copy.add(name)
        _warn(
            f"{name} wrote to an argument that was sent as a copy, because {reason.value}: "
            "the caller will not see the change. Send memmap_rpc.share(tensor) to share "
            "it, or by_value(tensor) if a copy is intended."
        )


def note_kept(request: Delivery, stored_result: object = None) -> None:
    """Call this when the arguments, and the result unless a ref stores it, have been dropped."""
    for block, reference in request.lent:
        storage = reference()
        handed_back = (
            isinstance(stored_result, torch.Tensor)
            and stored_result.layout is torch.strided
            and stored_result.untyped_storage() is storage
        )
        if storage is not None and not handed_back:
            _kept[block] = storage


def _name(func: Any, args: Sequence[Any]) -> str:
    func = getattr(func, "func", func)  # functools.partial
    name: str = getattr(func, "__qualname__", type(func).__qualname__)
    if name in ("_local_invoke", "_local_invoke_async_execution"):  # What an RRef's proxy runs.
        return f"{type(args[0].local_value()).__qualname__}.{args[1]}"
    if name == "run_part":  # Of `parallel`, which may give a function as its module and name.
        return args[0][1] if type(args[0]) is tuple else _name(args[0], args[1])
    return f"{args[0]}" if name in ("run_builtin", "run_script") else f"{name}"


def _warn(text: str) -> None:
    warnings.warn(text, SharingWarning, stacklevel=1)
