"""The structure of a row, and turning what users pass into arrays that are known to fit it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection

from memmap_rpc._memory import is_dense, libc

Path = tuple[str, ...]
Array = np.ndarray[Any, Any]

_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)
_KIND_NAMES = ("bool", "integer", "floating-point", "complex")
_NUMPY_KINDS = {"b": _BOOL, "i": _INTEGER, "u": _INTEGER, "f": _FLOAT, "c": _COMPLEX}
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32, complex: torch.cfloat}
_IN_NUMPY = {
    getattr(torch, name): np.dtype(name)
    for family in ("bool", "int8 int16 int32 int64", "uint8 uint16 uint32 uint64")
    for name in f"{family} float16 float32 float64 complex64 complex128".split()
}
_FROM_NUMPY = {numpy: dtype for dtype, numpy in _IN_NUMPY.items()}
# Float types that NumPy lacks are stored as their bits.
_AS_BITS = {torch.bfloat16: "int16", torch.float8_e4m3fn: "uint8", torch.float8_e5m2: "uint8"}


def label(path: Path) -> str:
    return repr(path[0] if len(path) == 1 else path)


def is_branch(value: Any) -> bool:
    return isinstance(value, Mapping) or (
        not isinstance(value, torch.Tensor | np.ndarray) and bool(is_tensor_collection(value))
    )


def leaves(tree: Any, prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf of a nested dict or TensorDict, with the keys that lead to it."""
    for key, value in tree.items():
        if not isinstance(key, str):
            raise TypeError(f"Keys must be strings, not {key!r}.")
        if is_branch(value) and not _is_non_tensor(value):
            yield from leaves(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def in_order(tree: Any, paths: Sequence[Path], what: str) -> list[Any]:
    """The leaves of `tree`, which must be at exactly these paths."""
    if not is_branch(tree):
        raise TypeError(f"{what} must be a dict or a TensorDict, not {type(tree).__name__}.")
    found = dict(leaves(tree))
    for problem, keys in (
        ("lacks", [path for path in paths if path not in found]),
        ("has the extra key", list(found.keys() - set(paths))),
    ):
        if keys:
            raise KeyError(f"{what} {problem} {', '.join(map(label, sorted(keys)[:10]))}.")
    return [found[path] for path in paths]


def _is_non_tensor(value: Any) -> bool:
    return bool(getattr(value, "_is_non_tensor", False))


class Field:
    """One leaf of a row."""

    def __init__(self, path: Path, dtype: torch.dtype, shape: Sequence[int]) -> None:
        if dtype not in _IN_NUMPY and dtype not in _AS_BITS:
            raise TypeError(f"{label(path)} has the dtype {dtype}, which cannot be stored.")
        self.path, self.dtype, self.shape = path, dtype, tuple(shape)
        self.is_bits = dtype in _AS_BITS
        self.stored: np.dtype[Any] = _IN_NUMPY.get(dtype) or np.dtype(_AS_BITS[dtype])
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._kind = _FLOAT if self.is_bits else _NUMPY_KINDS[self.stored.kind]

    @classmethod
    def like(cls, path: Path, value: Any) -> Field:
        if isinstance(value, torch.Tensor):
            return cls(path, value.dtype, value.shape)
        array = _as_numbers(path, value)
        if isinstance(value, np.ndarray | np.generic):
            return cls(path, _FROM_NUMPY[array.dtype.newbyteorder("=")], array.shape)
        return cls(path, _PYTHON_DTYPES[type(array.dtype.type(0).item())], array.shape)

    def convert(self, value: Any) -> Array:
        """`value` in the stored dtype. The result may point into `value`, so keep that alive."""
        if isinstance(value, torch.Tensor):
            if value.dtype is self.dtype and _is_packed(value):
                return self.array_over(value)
            value = value.detach().cpu().resolve_conj().resolve_neg()
            value = value.clone() if value.dtype in _IN_NUMPY else value.float()
            value = value.numpy()
        array = value if type(value) is np.ndarray else _as_numbers(self.path, value)
        return array if array.dtype == self.stored and not self.is_bits else self._cast(array)

    def array_over(self, tensor: torch.Tensor) -> Array:
        # Not tensor.numpy(), which would bar the user's tensor from ever being resized or adopted.
        if not (nbytes := tensor.nbytes):
            return np.empty(tensor.shape, self.stored)
        return np.ndarray(tensor.shape, self.stored, libc.view(tensor.data_ptr(), nbytes))

    def tensor_over(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.view(self.dtype) if self.is_bits else tensor

    def _cast(self, array: Array) -> Array:
        if (kind := _NUMPY_KINDS.get(array.dtype.kind)) is None:
            raise TypeError(f"{label(self.path)} must hold numbers, not {array.dtype}.")
        if kind > self._kind and array.size:  # NumPy takes an empty list for floats.
            raise TypeError(
                f"{label(self.path)} is {self.dtype} in the example, so it cannot hold "
                f"{_KIND_NAMES[kind]} values. Convert them, or change the example."
            )
        if self.is_bits:
            exact = torch.tensor(array.astype(np.float64))
            tensor = exact.to(self.dtype).contiguous()
            in_range = exact.abs() <= torch.finfo(self.dtype).max  # Some types saturate.
            if (in_range | exact.isnan() | (tensor.double() == exact)).all():
                return self.array_over(tensor).copy()
        elif self._kind == _INTEGER:
            result = array.astype(self.stored)
            if (result == array).all():
                return result
        else:
            try:
                with np.errstate(over="raise"):
                    return array.astype(self.stored)
            except FloatingPointError:
                pass
        raise ValueError(f"{label(self.path)} has a value that is out of range for {self.dtype}.")


def _is_packed(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are just the bytes at its data pointer."""
    return (
        is_dense(tensor)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.data_ptr() != 0
    )


def _as_numbers(path: Path, value: Any) -> Array:
    try:
        array = np.asarray(None if _is_non_tensor(value) else value)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{label(path)} cannot be read as an array: {error}") from None
    if array.dtype.kind not in _NUMPY_KINDS or array.dtype.char in "gG":
        raise TypeError(f"{label(path)} must hold numbers, not {value!r:.60}.")
    return array


class Branch(NamedTuple):
    """A dict or a TensorDict within a row, or the row itself."""

    path: Path
    batch: tuple[int, ...] | None  # None for a dict.
    names: tuple[str | None, ...] = ()


def _branches(tree: Any, path: Path = ()) -> Iterator[Branch]:
    """Parents come before their children."""
    if is_tensor_collection(tree):
        yield Branch(path, tuple(tree.batch_size), tuple(tree.names))
    else:
        yield Branch(path, None)
    for key, value in tree.items():
        if is_branch(value) and not _is_non_tensor(value):
            yield from _branches(value, (*path, key))


class Schema:
    """The fields of a row, in the order in which they are stored."""

    def __init__(self, fields: list[Field], branches: list[Branch]) -> None:
        if not fields:
            raise ValueError("The example has no tensors, arrays or numbers in it.")
        self.fields, self.branches = fields, branches
        self.paths = [field.path for field in fields]
        self.row_bytes = sum(field.nbytes for field in fields)
        is_flat = all(len(path) == 1 for path in self.paths)
        self._flat_keys = [path[0] for path in self.paths] if is_flat else None

    @classmethod
    def like(cls, example: Any) -> Schema:
        if not is_branch(example):
            raise TypeError(f"example must be a dict or TensorDict, not {type(example).__name__}.")
        fields = [Field.like(path, value) for path, value in leaves(example)]
        return cls(fields, list(_branches(example)))

    def to_json(self) -> dict[str, Any]:
        fields = [[f.path, str(f.dtype).removeprefix("torch."), f.shape] for f in self.fields]
        return {"fields": fields, "branches": self.branches}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Schema:
        fields = [
            Field(tuple(p), getattr(torch, dtype), shape) for p, dtype, shape in data["fields"]
        ]
        branches = [
            Branch(tuple(path), None if batch is None else tuple(batch), tuple(names))
            for path, batch, names in data["branches"]
        ]
        return cls(fields, branches)

    def values(self, item: Any, what: str) -> list[Any]:
        if (keys := self._flat_keys) and type(item) is dict and len(item) == len(keys):
            try:
                return [item[key] for key in keys]
            except KeyError:
                pass  # The general way says which.
        return in_order(item, self.paths, what)

    def row(self, values: list[Any]) -> list[Array]:
        arrays = []
        for field, value in zip(self.fields, values, strict=True):
            arrays.append(array := field.convert(value))
            if array.shape != field.shape:
                raise _wrong_shape(field, array.shape, field.shape)
        return arrays

    def rows(self, values: list[Any]) -> list[Array]:
        arrays = [field.convert(value) for field, value in zip(self.fields, values, strict=True)]
        count = arrays[0].shape[:1] or ("rows",)
        for field, array in zip(self.fields, arrays, strict=True):
            if array.shape != count + field.shape:
                raise _wrong_shape(field, array.shape, count + field.shape)
        return arrays

    def targets(self, out: Any, batch: tuple[int, ...]) -> list[Array]:
        """Arrays over the tensors of `out`, for a sample to be written into."""
        arrays = []
        for field, tensor in zip(self.fields, self.values(out, "out"), strict=True):
            is_fit = isinstance(tensor, torch.Tensor) and tensor.dtype is field.dtype
            if not (is_fit and (_is_packed(tensor) or not tensor.numel())):
                raise TypeError(
                    f"{label(field.path)} in out must be a contiguous CPU tensor of {field.dtype}."
                )
            if tensor.shape != batch + field.shape:
                raise _wrong_shape(field, tuple(tensor.shape), batch + field.shape)
            arrays.append(field.array_over(tensor))
            torch.autograd.graph.increment_version(tensor)
        return arrays

    def build(self, arrays: list[Array], batch: tuple[int, ...]) -> Any:
        """The example's structure, with tensors over `arrays`."""
        trees: dict[Path, Any] = {branch.path: {} for branch in self.branches}
        for field, array in zip(self.fields, arrays, strict=True):
            trees[field.path[:-1]][field.path[-1]] = field.tensor_over(array)
        for path, own_batch, names in reversed(self.branches):
            tree = trees[path]
            if own_batch is not None:
                all_names = [*[None] * len(batch), *names] if any(names) else None
                tree = TensorDict(tree, batch_size=batch + own_batch, names=all_names)
            if path:
                trees[path[:-1]][path[-1]] = tree
        return tree


def _wrong_shape(field: Field, found: tuple[Any, ...], wanted: tuple[Any, ...]) -> ValueError:
    return ValueError(f"{label(field.path)} has the shape {found}, and must have {wanted}.")
