"""Reading the structure of a row from the user's example."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import is_tensor_collection

from memmap_rpc.replay.fields import (
    IN_NUMPY,
    SEQUENCES,
    Default,
    Field,
    Path,
    Text,
    TextField,
    as_numbers,
    is_non_tensor,
    label,
)
from memmap_rpc.replay.schema import Branch, Schema, is_branch, items_of

_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32, complex: torch.cfloat}
_FROM_NUMPY = {numpy: dtype for dtype, numpy in IN_NUMPY.items()}


class _Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_python: bool = False  # It consists of Python's numbers, which have no dtype of their own.
    tuple_depth: int = 0


def schema_like(example: Any) -> Schema:
    if not is_branch(example):
        raise TypeError(f"example must be a dict or TensorDict, not {type(example).__name__}.")
    fields: list[Field] = []
    branches: list[Branch] = []

    def visit(path: Path, value: Any, is_optional: bool) -> None:
        if is_non_tensor(value):
            if value.batch_size:
                raise TypeError(f"{label(path)} cannot be in a TensorDict with batch dimensions.")
            visit(path, value.data, is_optional)
        elif isinstance(value, Default):
            visit(path, value.value, True)
        elif is_branch(value):
            has_batch = is_tensor_collection(value)
            batch = (tuple(value.batch_size), tuple(value.names)) if has_batch else ()
            branches.append(Branch(path, *batch))
            for key, part in items_of(value):
                visit((*path, key), part, is_optional)
        elif (field := _field(path, value, is_optional)) is not None:
            fields.append(field)
        else:
            branches.append(Branch(path))
            for position, part in enumerate(value):
                visit((*path, position), part, is_optional)

    visit((), example, False)
    return Schema(fields, branches)


def _field(path: Path, value: Any, is_optional: bool) -> Field | None:
    """None for a sequence of unlike parts."""
    field: Field
    if isinstance(value, Text):
        field, default = TextField(path, value.max_bytes), value.default
        default = "" if default is None and is_optional else default
    elif isinstance(value, str):
        raise TypeError(f"{label(path)} must hold numbers. For a string, use Text(max_bytes).")
    elif (form := _form(path, value)) is not None:
        field, default = Field(path, form.dtype, form.shape), value if is_optional else None
        field.tuple_depth = form.tuple_depth
    else:
        return None
    if default is not None:
        field.default = field.checked(default).tobytes()
    return field


def _form(path: Path, value: Any) -> _Form | None:
    if isinstance(value, torch.Tensor):
        return _Form(value.dtype, tuple(value.shape))
    if isinstance(value, Text | Default) or is_branch(value):
        return None
    if not (isinstance(value, SEQUENCES) and value):
        array = as_numbers(path, value)
        if isinstance(value, (*_PYTHON_DTYPES, *SEQUENCES)) and not isinstance(value, np.generic):
            return _Form(_PYTHON_DTYPES[type(array.dtype.type(0).item())], array.shape, True)
        return _Form(_FROM_NUMPY[array.dtype.newbyteorder("=")], array.shape)
    parts = [form for part in value if (form := _form(path, part))]
    if len(parts) < len(value) or len({part.shape for part in parts}) > 1:
        return None
    is_tuple = isinstance(value, tuple)
    if (is_tuple and not _are_alike(parts)) or (dtype := _common(parts)) is None:
        return None
    depth = 1 + min(part.tuple_depth for part in parts) if is_tuple else 0
    return _Form(dtype, (len(parts), *parts[0].shape), all(p.is_python for p in parts), depth)


def _are_alike(parts: list[_Form]) -> bool:
    """A Python number has no dtype of its own, so it is like any other number of its kind."""
    kinds = {(p.dtype is torch.bool, p.dtype.is_floating_point, p.dtype.is_complex) for p in parts}
    return len(kinds) == 1 and len({part.dtype for part in parts if not part.is_python}) <= 1


def _common(parts: list[_Form]) -> torch.dtype | None:
    """A dtype that holds every value of the parts that have a dtype, if there is one."""
    try:
        common = functools.reduce(torch.promote_types, {part.dtype for part in parts})
    except RuntimeError:
        return None
    if common.is_floating_point or common.is_complex:
        for dtype in {part.dtype for part in parts if not part.is_python} - {torch.bool}:
            is_integer = not (dtype.is_floating_point or dtype.is_complex)
            if is_integer and torch.iinfo(dtype).max > 2 / torch.finfo(common).eps:
                return None
    return common
