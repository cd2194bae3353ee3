"""Turning the priorities and keys that users pass into checked arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from memmap_rpc.replay.fields import Array
from memmap_rpc.replay.layout import Description

_MAX_LEAF = 1e290  # So that the sum of 2**32 leaves is finite.


def keys_and_leaves(description: Description, key: Any, priority: Any) -> tuple[Array, Array]:
    keys = _flat(key)
    if len(shape := _shape(priority)) > 1 and len(_shape(key)) > 1 and _shape(key) != shape:
        raise ValueError(f"The keys have the shape {key.shape}, not {priority.shape}.")
    if len(keys) and keys.dtype.kind not in "iu":
        raise TypeError(f"Keys are integers, not {keys.dtype}.")
    return np.ascontiguousarray(keys, np.int64), leaves(description, priority, len(keys))


def alpha_of(description: Description) -> float:
    if description.alpha is None:
        raise ValueError("This replay buffer has no priorities. Make it with alpha=0.6, say.")
    return description.alpha


def leaf(description: Description, priority: Any) -> float:
    alpha = alpha_of(description)
    if isinstance(priority, float) and 0 <= priority < _MAX_LEAF - description.eps and alpha <= 1:
        return float((priority + description.eps) ** alpha)
    return float(leaves(description, priority, 1)[0])


def leaves(description: Description, priority: Any, count: int) -> Array:
    """What the sum tree holds for `count` priorities, or for one that stands for all."""
    alpha, values = alpha_of(description), _flat(priority)
    if values.dtype.kind not in "biuf" or len(values) not in (1, count):
        raise ValueError(f"Give one priority or {count}, not {len(values)} of {values.dtype}.")
    values = np.broadcast_to(values, count) if len(values) != count else values
    if count and not (values.min() >= 0 and (largest := float(values.max())) < np.inf):
        bad = values[~(np.isfinite(values) & (values >= 0))][0]
        raise ValueError(f"A priority must be finite and not negative, not {bad}.")
    eps = description.eps
    if count and alpha and largest + eps > _MAX_LEAF ** min(1 / alpha, 1):
        raise ValueError(f"The priority {largest} is too large for alpha={alpha}.")
    result: Array = (values.astype(np.float64, copy=False) + eps) ** alpha
    return result


def _shape(values: Any) -> list[int]:
    return [size for size in getattr(values, "shape", ()) if size != 1]


def _flat(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        # A copy, because `.numpy()` would bar the user's tensor from ever being resized or moved.
        wide = torch.float64 if values.is_floating_point() else values.dtype
        values = values.detach().to("cpu", wide, copy=True).numpy()
    return np.asarray(values).reshape(-1)
