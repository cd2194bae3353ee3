"""Walking arguments that are nested in tuples, lists, deques and mappings."""

import collections
import copy
from collections.abc import Mapping
from types import FunctionType

import torch
from tensordict import is_tensor_collection

from memmap_rpc._codec import ByValue

cdef object Tensor = torch.Tensor
cdef int MAX_DEPTH = 200
cdef set ATOMS = {type(None), bool, int, float, str, bytes}


cpdef map_tensors(value, func, bint is_copy=False, int depth=0):
    """`value` with `func(it, is_copy)` for each tensor and TensorDict that is not broadcast."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if (depth := depth + 1) > MAX_DEPTH:
        raise ValueError(
            f"Cannot split arguments that contain themselves, or are nested over {MAX_DEPTH} deep. "
            "To send such a one whole to every part, pass parallel.broadcast(value)."
        )
    if isinstance(value, tuple):
        items = [map_tensors(item, func, is_copy, depth) for item in value]
        for new, old in zip(items, value):
            if new is not old:
                return tuple(items) if kind is tuple else getattr(value, "_make", kind)(items)
        return value
    if kind is ByValue:
        return ByValue(map_tensors(value.value, func, True, depth))
    if kind is not dict and kind is not list:
        if isinstance(value, Tensor) or not isinstance(value, type) and is_tensor_collection(value):
            return func(value, is_copy)
        if not isinstance(value, (list, collections.deque, Mapping)):
            return value
    changes = {}
    for key, old in value.items() if isinstance(value, (dict, Mapping)) else enumerate(value):
        if (new := map_tensors(old, func, is_copy, depth)) is not old:
            changes[key] = new
    return _with_changes(value, changes) if changes else value


cdef _with_changes(container, dict changes):
    if isinstance(container, (dict, list, collections.deque, collections.UserDict)):
        container = copy.copy(container)
        for key, item in changes.items():
            container[key] = item
        return container
    try:  # A shallow copy of any other mapping might share its contents with the original.
        return type(container)({**container, **changes})
    except TypeError:
        raise TypeError(
            f"Cannot split a {type(container).__name__}, which cannot be made from a dict. "
            "Pass dict(batch), or parallel.broadcast(batch)."
        ) from None


cpdef bint is_plainly_constant(value, int depth=3) except -1:
    """Spares the commonest values a trial pickling, which takes ten times as long."""
    kind = type(value)
    if kind is Tensor:
        return not value.requires_grad
    if depth and (kind is tuple or kind is list or kind is dict):
        for item in value.values() if kind is dict else value:
            if not is_plainly_constant(item, depth - 1):
                return False
        return True
    return kind in ATOMS or (kind is FunctionType and value.__closure__ is None)
