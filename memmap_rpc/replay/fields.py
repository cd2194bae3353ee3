"""One leaf of a row, and turning what users pass for it into an array that is known to fit."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from memmap_rpc._memory import is_dense, use
from memmap_rpc._util import checks

Path = tuple[str | int, ...]  # An integer is a position in a tuple.
Array = np.ndarray[Any, Any]

_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)
_KIND_NAMES = ("bool", "integer", "floating-point", "complex")
_NUMPY_KINDS = {"b": _BOOL, "i": _INTEGER, "u": _INTEGER, "f": _FLOAT, "c": _COMPLEX}
IN_NUMPY = {
    getattr(torch, name): np.dtype(name)
    for family in ("bool", "int8 int16 int32 int64", "uint8 uint16 uint32 uint64")
    for name in f"{family} float16 float32 float64 complex64 complex128".split()
}
# Float types that NumPy lacks are stored as their bits.
_AS_BITS = {torch.bfloat16: "int16", torch.float8_e4m3fn: "uint8", torch.float8_e5m2: "uint8"}
_LENGTH_BYTES = 4
SEQUENCES = (list, tuple, collections.deque)


@dataclasses.dataclass(frozen=True)
class Text:
    """In an example, a field for a string of at most `max_bytes` bytes in UTF-8.

    With a `default`, a row may leave it out.
    """

    max_bytes: int
    default: str | None = None

    def __post_init__(self) -> None:
        checks.whole("max_bytes", self.max_bytes, 1, 2**32 - 1)


@dataclasses.dataclass(frozen=True)
class Default:
    """In an example, a field that a row may leave out or set to None. It is then `value`."""

    value: Any


def label(path: Path) -> str:
    return repr(path[0] if len(path) == 1 else path)


def is_non_tensor(value: Any) -> bool:
    """Whether this is how a TensorDict wraps a value that is no tensor."""
    return bool(getattr(value, "_is_non_tensor", False))


class Field:
    """Numbers of one dtype and shape."""

    default: bytes | None = None
    tuple_depth = 0  # So many of the first dimensions were tuples in the example.

    def __init__(self, path: Path, dtype: torch.dtype, shape: Sequence[int]) -> None:
        if dtype not in IN_NUMPY and dtype not in _AS_BITS:
            raise TypeError(f"{label(path)} has the dtype {dtype}, which cannot be stored.")
        self.path, self.dtype, self.shape = path, dtype, tuple(shape)
        self.is_native = dtype in IN_NUMPY  # An array of the stored dtype is taken as it is.
        self.native_dtype: torch.dtype | None = dtype  # So is a tensor of this one.
        self.stored: np.dtype[Any] = (
            IN_NUMPY[dtype] if self.is_native else np.dtype(_AS_BITS[dtype])
        )
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._kind = _NUMPY_KINDS[self.stored.kind] if self.is_native else _FLOAT

    def to_json(self) -> list[Any]:
        options = {
            "default": None if self.default is None else self.default.hex(),
            "tuples": self.tuple_depth,
        }
        dtype = "text" if isinstance(self, TextField) else str(self.dtype).removeprefix("torch.")
        return [self.path, dtype, self.shape, options]

    @staticmethod
    def from_json(path: list[Any], dtype: str, shape: list[int], options: Any = None) -> Field:
        field = (
            TextField(tuple(path), shape[0] - _LENGTH_BYTES)
            if dtype == "text"
            else Field(tuple(path), getattr(torch, dtype), shape)
        )
        if options is not None:
            field.tuple_depth = options["tuples"]
            field.default = (
                None if options["default"] is None else bytes.fromhex(options["default"])
            )
        if min(shape, default=0) < 0 or (
            field.default is not None and len(field.default) != field.nbytes
        ):
            raise ValueError(f"the description of {label(field.path)} makes no sense")
        return field

    def checked(self, value: Any, batch: tuple[int, ...] = ()) -> Array:
        """`convert`, for a value that must have these leading dimensions."""
        if value is None and self.default is not None:
            return np.frombuffer(self.default * math.prod(batch), self.stored).reshape(
                batch + self.shape
            )
        if (array := self.convert(value)).shape != batch + self.shape:
            raise self.wrong_shape(array.shape, batch)
        return array

    def as_input(self, array: Array) -> Any:
        """An array that `convert` gave, in a form that it takes again."""
        return array if self.is_native else self.value_of(array.copy())

    def convert(self, value: Any) -> Array:
        """A contiguous array in the stored dtype, which keeps alive whatever it points into."""
        if isinstance(value, torch.Tensor) and value.dtype is self.dtype and is_packed(value):
            return self.array_over(value).copy()
        array = as_numbers(self.path, value)
        if array.dtype != self.stored or not self.is_native:
            array = self._cast(array)
        return np.asarray(array, order="C")

    def wrong_shape(self, found: tuple[Any, ...], batch: tuple[Any, ...]) -> ValueError:
        wanted = batch + self.shape
        return ValueError(f"{label(self.path)} has the shape {found}, and must have {wanted}.")

    def array_over(self, tensor: torch.Tensor) -> Array:
        # Not tensor.numpy(), which would bar the user's tensor from ever being resized or moved.
        if not (nbytes := tensor.nbytes):
            return np.empty(tensor.shape, self.stored)
        buffer: Any = use(tensor.data_ptr(), nbytes)
        return np.ndarray(tensor.shape, self.stored, buffer)

    def value_of(self, array: Array) -> Any:
        """What a sample has for these stored values."""
        tensor = torch.from_numpy(array)
        return tensor if self.is_native else tensor.view(self.dtype)

    def _cast(self, array: Array) -> Array:
        kind = _NUMPY_KINDS[array.dtype.kind]
        if kind > self._kind and array.size:  # NumPy takes an empty list for floats.
            raise TypeError(
                f"{label(self.path)} is {self.dtype} in the example, so it cannot hold "
                f"{_KIND_NAMES[kind]} values. Convert them, or change the example."
            )
        if not self.is_native:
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


class TextField(Field):
    """A string, stored as its length and then its bytes in UTF-8."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        super().__init__(path, torch.uint8, (_LENGTH_BYTES + max_bytes,))
        self.is_native, self.native_dtype, self._max_bytes = False, None, max_bytes

    def convert(self, value: Any) -> Array:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, list | tuple):
            rows = bytearray().join(map(self._encode, value))
            return np.frombuffer(rows, np.uint8).reshape(len(value), self.nbytes)
        return np.frombuffer(self._encode(value), np.uint8)

    def wrong_shape(self, found: tuple[Any, ...], batch: tuple[Any, ...]) -> ValueError:
        wanted = f"a list of {batch[0]} strings" if batch else "one string"
        given = f"a list of {found[0]}" if len(found) > 1 else "one"
        return ValueError(f"{label(self.path)} must be {wanted}, not {given}.")

    def value_of(self, array: Array) -> Any:
        if array.ndim > 1:
            return [self.value_of(part) for part in array]
        length = int.from_bytes(array[:_LENGTH_BYTES].data, "little")
        return str(array[_LENGTH_BYTES : _LENGTH_BYTES + length].data, "utf-8", "surrogatepass")

    def _encode(self, text: Any) -> bytes:
        if text is None and self.default is not None:
            return self.default
        if not isinstance(text, str):
            raise TypeError(f"{label(self.path)} must be a string, not {text!r:.60}.")
        if len(data := text.encode("utf-8", "surrogatepass")) > self._max_bytes:
            raise ValueError(
                f"{label(self.path)} has {len(data)} bytes in UTF-8, and the example allows "
                f"{self._max_bytes}. Shorten it, or raise the limit in Text(max_bytes)."
            )
        return len(data).to_bytes(_LENGTH_BYTES, "little") + data.ljust(self._max_bytes, b"\0")


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are just the bytes at its data pointer."""
    return (
        is_dense(tensor)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.data_ptr() != 0
    )


def as_numbers(path: Path, value: Any) -> Array:
    try:
        array = np.asarray(_without_tensors(value))
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{label(path)} cannot be read as an array: {error}") from None
    if array.dtype.kind not in _NUMPY_KINDS or array.dtype.char in "gG":
        raise TypeError(f"{label(path)} must hold numbers, not {value!r:.60}.")
    return array


def _without_tensors(value: Any) -> Any:
    """NumPy cannot read a tensor that is on a GPU, requires grad or has a dtype that it lacks."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        return (value.clone() if value.dtype in IN_NUMPY else value.float()).numpy()
    first = value
    while isinstance(first, SEQUENCES) and first:
        first = first[0]
    return [_without_tensors(part) for part in value] if isinstance(first, torch.Tensor) else value
