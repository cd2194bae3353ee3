"""Pickling that sets tensors aside. How each one travels is decided later, for a destination."""

from __future__ import annotations

import copyreg
import io
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MappingProxyType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from tensordict import MemoryMappedTensor

from memmap_rpc import _memory as memory
from memmap_rpc._codec.entries import Encoded, Entry
from memmap_rpc._memory import Portable, SharedTensor, is_dense
from memmap_rpc.errors import SharingError

T = TypeVar("T")
Reducers = Mapping[type, Callable[[Any], Any]]

_PROTOCOL = 4  # What stock RPC uses.


class ByValue:
    """Marks a value whose tensors are sent as copies. It arrives as the value itself."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return cast, (None, self.value)  # `cast` is the standard library's identity function.

    def __repr__(self) -> str:
        return f"by_value({self.value!r})"


def by_value(x: T) -> T:
    """Send `x`, an argument or a result, as a copy: whatever its size, and even if it is shared.

    Wrap a value only to send it. The wrapper is taken off on arrival, and is no tensor until then.
    """
    return cast(T, ByValue(x))


class Dialect(NamedTuple):
    """What a user of this module adds to plain pickling."""

    overrides: Reducers = MappingProxyType({})  # These come before our own handling of tensors.
    dispatch_table: Reducers = copyreg.dispatch_table  # These come after it.
    ref_types: frozenset[type] = frozenset()  # Set aside whole, for the layer above to send.
    tensor_at: Callable[[int], torch.Tensor] | None = None  # Replaces ours in the payload.


class _Unpickling(threading.local):
    aside: tuple[Sequence[torch.Tensor], Sequence[Any]] = ((), ())


_unpickling = _Unpickling()


def _tensor_at(index: int) -> torch.Tensor:
    return _unpickling.aside[0][index]


def _ref_at(index: int) -> Any:
    return _unpickling.aside[1][index]


class _Pickler(pickle.Pickler):
    dialect: Dialect
    entries: list[Entry]
    refs: list[Any]
    scope: object = None
    opaque: object = None  # The one tensor that this pickler leaves to its own __reduce_ex__.

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in self.dialect.ref_types:
            self.refs.append(obj)
            return _ref_at, (len(self.refs) - 1,)
        if kind in self.dialect.overrides:
            return self.dialect.overrides[kind](obj)
        if kind is FunctionType:
            return NotImplemented
        if (kind is torch.Tensor or kind is SharedTensor) and (
            entry := Entry(obj, self.scope)
        ).dense:
            return self._set_aside(entry)
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj, kind)
        if kind is Entry:
            return self._set_aside(obj)
        if kind is Portable:
            return memory.region_of, (_entry_for(obj),)
        if kind is ByValue:
            return self._in_new_scope(obj.value)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor, kind: Any) -> Any:
        if tensor is self.opaque:
            return tensor.__reduce_ex__(_PROTOCOL)
        if kind is torch.Tensor or issubclass(kind, MemoryMappedTensor):
            if not tensor.is_nested and tensor.layout in (torch.strided, torch.sparse_coo):
                return self._set_aside(Entry(tensor, self.scope))
            # Stock RPC refuses the other layouts, or aborts the process on them.
            if tensor.requires_grad:
                raise SharingError(
                    "Cannot send a nested, compressed or opaque tensor that requires grad: "
                    "its gradient would be lost. Send tensor.detach()."
                )
        elif kind.__reduce_ex__ is torch.nn.Parameter.__reduce_ex__:
            return self._reduce_parameter(tensor)
        elif _is_thin_subclass(kind):
            plain = tensor.as_subclass(torch.Tensor)
            if is_dense(plain):
                load, index = self._set_aside(Entry(plain, self.scope or object()))
                state = torch._utils._get_obj_state(tensor)
                return torch._tensor._rebuild_from_type_v2, (load, kind, index, state)
        return self._in_new_scope(tensor, opaque=tensor)

    def _reduce_parameter(self, parameter: torch.Tensor) -> Any:
        rebuild, (data, *rest) = cast(Any, parameter.__reduce_ex__(_PROTOCOL))
        if type(data) is torch.Tensor and is_dense(data):
            data = Entry(data, self.scope, of=parameter)
        return rebuild, (data, *rest)

    def _set_aside(self, entry: Entry) -> tuple[Any, tuple[int]]:
        self.entries.append(entry)
        return self.dialect.tensor_at or _tensor_at, (len(self.entries) - 1,)

    def _in_new_scope(self, obj: Any, opaque: object = None) -> Any:
        # A pickler of its own, so that (x, by_value(x)) is not taken for one object seen twice.
        file = io.BytesIO()
        inner = _new_pickler(file, self.dialect, self.entries, self.refs)
        inner.scope, inner.opaque = self.scope or object(), opaque
        inner.dump(obj)
        return pickle.loads, (file.getvalue(),)


def _entry_for(portable: Portable) -> Entry:
    entry = Entry(memory.bytes_of(portable.region), None)
    entry.refusal = portable.refusal
    return entry


def _is_thin_subclass(kind: Any) -> bool:
    """Whether a subclass of Tensor adds nothing to the data but its type and attributes."""
    return (
        kind.__reduce_ex__ is torch.Tensor.__reduce_ex__
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _new_pickler(
    file: io.BytesIO, dialect: Dialect, entries: list[Entry], refs: list[Any]
) -> _Pickler:
    pickler = _Pickler(file, _PROTOCOL)
    pickler.dispatch_table = dialect.dispatch_table
    pickler.dialect, pickler.entries, pickler.refs = dialect, entries, refs
    return pickler


PLAIN = Dialect()


def dumps(obj: Any, dialect: Dialect = PLAIN) -> Encoded:
    file = io.BytesIO()
    pickler = _new_pickler(file, dialect, [], [])
    pickler.dump(obj)
    return Encoded(file.getvalue(), pickler.entries, pickler.refs)


def loads(
    payload: bytes | memoryview,
    tensors: Sequence[torch.Tensor] = (),
    refs: Sequence[Any] = (),
) -> Any:
    if not tensors and not refs:
        return pickle.loads(payload)
    outer, _unpickling.aside = _unpickling.aside, (tensors, refs)
    try:
        return pickle.loads(payload)
    finally:
        _unpickling.aside = outer
