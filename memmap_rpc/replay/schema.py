"""The structure of a row: taking one apart into its fields, and putting samples together."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, is_tensor_collection

from memmap_rpc.replay.fields import (
    SEQUENCES,
    Array,
    Field,
    Path,
    TextField,
    is_non_tensor,
    is_packed,
    label,
)


def is_branch(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | float | int):
        return False
    return (isinstance(value, Mapping) or is_tensor_collection(value)) and not is_non_tensor(value)


def items_of(branch: Any) -> Iterator[tuple[str, Any]]:
    for key, value in branch.items():
        if not isinstance(key, str):
            raise TypeError(f"Keys must be strings, not {key!r}.")
        yield key, value


def check_keys(what: str, missing: Sequence[Path], extra: Sequence[Path]) -> None:
    for problem, paths in (("lacks", missing), ("has the extra key", extra)):
        if paths:
            raise KeyError(f"{what} {problem} {', '.join(sorted(map(label, paths))[:10])}.")


class Branch(NamedTuple):
    """A dict, a TensorDict or a tuple within a row, or the row itself."""

    path: Path
    batch: tuple[int, ...] | None = None  # Only a TensorDict has one.
    names: tuple[str | None, ...] = ()


class Schema:
    """The fields of a row in their stored order, and its branches, of which parents come first."""

    def __init__(self, fields: list[Field], branches: list[Branch]) -> None:
        if not fields:
            raise ValueError("The example has no tensors, arrays or numbers in it.")
        self.fields, self.branches = fields, branches
        self.paths = [field.path for field in fields]
        self.row_bytes = sum(field.nbytes for field in fields)
        self.required = {field.path for field in fields if field.default is None}
        below = self.paths + [branch.path for branch in branches[1:]]
        self.tuples = {path[:-1] for path in below if isinstance(path[-1], int)}
        self._branch_paths = {branch.path for branch in branches}
        is_flat = all(len(path) == 1 for path in self.paths)
        self._flat_keys = [path[0] for path in self.paths] if is_flat else None
        self._is_plain = branches == [Branch(())] and all(field.is_native for field in fields)

    def to_json(self) -> dict[str, Any]:
        return {"fields": [field.to_json() for field in self.fields], "branches": self.branches}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Schema:
        branches = [
            Branch(tuple(path), None if batch is None else tuple(batch), tuple(names))
            for path, batch, names in data["branches"]
        ]
        return cls([Field.from_json(*field) for field in data["fields"]], branches)

    def values(self, item: Any, what: str) -> list[Any]:
        """The value of each field, or None for an optional one that `item` lacks."""
        if (keys := self._flat_keys) and type(item) is dict and len(item) == len(keys):
            try:
                return [item[key] for key in keys]
            except KeyError:
                pass  # The general way says which.
        return self.in_order(self.leaves(item, what), what, self.required)

    def leaves(self, item: Any, what: str) -> dict[Path, Any]:
        if not is_branch(item):
            raise TypeError(f"{what} must be a dict or a TensorDict, not {type(item).__name__}.")
        found: dict[Path, Any] = {}
        self._collect(item, (), found)
        return found

    def _collect(self, value: Any, path: Path, found: dict[Path, Any]) -> None:
        if is_branch(value):
            for key, part in items_of(value):
                self._collect(part, (*path, key), found)
        elif path in self.tuples and isinstance(value, SEQUENCES):
            for position, part in enumerate(value):
                self._collect(part, (*path, position), found)
        elif value is not None or path not in self._branch_paths:
            found[path] = value.tolist() if is_non_tensor(value) else value

    def in_order(self, found: dict[Path, Any], what: str, required: Container[Path]) -> list[Any]:
        missing = [path for path in self.paths if path not in found and path in required]
        values = [found.pop(path, None) for path in self.paths]
        check_keys(what, missing, list(found))
        return values

    def targets(self, out: Any, batch: tuple[int, ...]) -> list[Array]:
        """Arrays over the tensors of `out`, for a sample to be written into."""
        arrays = []
        for field, tensor in zip(self.fields, self.values(out, "out"), strict=True):
            if isinstance(field, TextField):
                raise TypeError(f"out cannot be used here: {label(field.path)} is Text.")
            is_fit = isinstance(tensor, torch.Tensor) and tensor.dtype is field.dtype
            if not (is_fit and (is_packed(tensor) or not tensor.numel())):
                raise TypeError(
                    f"{label(field.path)} in out must be a contiguous CPU tensor of {field.dtype}."
                )
            if tensor.shape != batch + field.shape:
                raise field.wrong_shape(tuple(tensor.shape), batch)
            arrays.append(field.array_over(tensor))
            torch.autograd.graph.increment_version(tensor)
        return arrays

    def build(self, arrays: list[Array], batch: tuple[int, ...]) -> Any:
        """The example's structure, with tensors over `arrays`."""
        if self._is_plain:
            return dict(zip(self._flat_keys or (), map(torch.from_numpy, arrays), strict=True))
        trees: dict[Path, Any] = {branch.path: {} for branch in self.branches}
        for field, array in zip(self.fields, arrays, strict=True):
            trees[field.path[:-1]][field.path[-1]] = field.value_of(array)
        for path, own_batch, names in reversed(self.branches):
            tree = trees[path]
            if path in self.tuples:
                tree = tuple(tree[position] for position in range(len(tree)))
            elif own_batch is not None:
                all_names = [*[None] * len(batch), *names] if any(names) else None
                tree = as_tensordict(tree, batch + own_batch, all_names)
            if path:
                trees[path[:-1]][path[-1]] = tree
        return tree


def as_tensordict(tree: Any, batch: tuple[int, ...], names: Any = None) -> Any:
    """A built dict as a TensorDict, in which text is a stack of strings."""

    def wrap(value: Any) -> Any:
        if isinstance(value, tuple):
            raise TypeError("A TensorDict cannot hold a tuple. Make it a dict in the example.")
        if isinstance(value, list):
            return NonTensorStack(*map(wrap, value))
        return {key: wrap(part) for key, part in value.items()} if type(value) is dict else value

    return TensorDict(wrap(tree), batch_size=batch, names=names)
