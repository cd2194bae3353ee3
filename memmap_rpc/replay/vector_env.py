"""Reading batches as gymnasium's vector envs give them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from memmap_rpc.replay.fields import Array, Path, as_numbers, is_non_tensor, label
from memmap_rpc.replay.schema import Schema, is_branch

_MODES = ("NextStep", "SameStep", "Disabled")


def resets_in_next_step(envs: Any, autoreset: Any) -> bool:
    """Whether the row that follows an episode's end is only a reset, and no step."""
    if autoreset is None:
        # In gymnasium 1.2, all vector envs of one kind share their metadata.
        own = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
        autoreset = own or getattr(envs, "metadata", {}).get("autoreset_mode")
        if autoreset is None:
            raise ValueError(
                f"Give one of {_MODES} as autoreset, since envs names no mode. "
                'In gymnasium it is "NextStep" by default. With "Disabled", every row is a step.'
            )
    if (mode := getattr(autoreset, "value", autoreset)) not in _MODES:
        raise ValueError(f"autoreset must be an AutoresetMode or one of {_MODES}, not {mode!r}.")
    return bool(mode == "NextStep")


def flag(name: str, value: Any) -> bool:
    """Not its truth in Python, by which a dict or a list of several False is true."""
    if type(value) is bool:
        return value
    if isinstance(value, Mapping) or (array := as_numbers((name,), value)).size != 1:
        raise ValueError(
            f"{name} must be one bool, not {value!r:.60}. For the batches of a vector env, use "
            "buffer.writer(envs)."
        )
    return bool(array.any())


def flags(name: str, value: Any, envs: int) -> Array:
    array = as_numbers((name,), value)
    if array.shape not in ((), (envs,), (envs, 1)):
        raise ValueError(f"{name} has the shape {array.shape}, and must have {(envs,)}.")
    return np.broadcast_to(array.reshape(-1) != 0, envs)


def values(schema: Schema, step: Any, envs: int) -> list[Any]:
    """Each field's values for all envs.

    A Tuple space is batched part by part. Beside a key that only some envs have, `info` has a mask
    under that key with a leading underscore.
    """
    found = schema.leaves(step, "The step")
    masks: set[Path] = set()
    for field in schema.fields:
        if field.tuple_depth and isinstance(parts := found.get(field.path), tuple):
            array = field.convert(parts)
            if array.ndim > field.tuple_depth:
                found[field.path] = field.as_input(np.moveaxis(array, field.tuple_depth, 0))
        for depth, key in enumerate(field.path if field.default is not None else ()):
            mask = (*field.path[:depth], f"_{key}")
            if mask in found and mask not in schema.paths:
                masks.add(mask)
                array = field.checked(found.get(field.path), (envs,)).copy()
                array[~flags(label(mask), found[mask], envs)] = field.checked(None)
                found[field.path] = field.as_input(array)
    rest = {path: value for path, value in found.items() if path not in masks}
    return schema.in_order(rest, "The step", schema.required)


def part_of(schema: Schema, batch: Any, env: int, envs: int, path: Path = ()) -> Any:
    """One env's part of `final`. Under SameStep, a value is an array of objects, one for each."""
    if batch is None:
        return None
    if is_branch(batch):
        return {key: part_of(schema, part, env, envs, (*path, key)) for key, part in batch.items()}
    if isinstance(batch, tuple) and _is_tuple_at(schema, path):
        return tuple(part_of(schema, part, env, envs, (*path, i)) for i, part in enumerate(batch))
    batch = batch.tolist() if is_non_tensor(batch) else batch
    if getattr(batch, "ndim", hasattr(batch, "__len__")) == 0 or len(batch) != envs:
        name = f"{label(path)} in final" if path else "final"
        raise ValueError(f"{name} must have an entry for each of the {envs} envs.")
    return batch[env]


def _is_tuple_at(schema: Schema, path: Path) -> bool:
    return path in schema.tuples or any(
        path[: len(field.path)] == field.path and len(path) < len(field.path) + field.tuple_depth
        for field in schema.fields
    )
