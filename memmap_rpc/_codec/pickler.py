"""Pickling that sets tensors aside. How each one travels is decided later, for a destination."""

from __future__ import annotations

import copyreg
import io
import pickle
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MappingProxyType
from typing import Any, NamedTuple, TypeVar, cast

import cloudpickle
import numpy as np
import torch
from tensordict import MemoryMappedTensor

from memmap_rpc import _memory as memory
from memmap_rpc._codec import code, devices
from memmap_rpc._codec.entries import Encoded, Entry
from memmap_rpc._memory import Portable, SharedTensor, is_dense
from memmap_rpc._util import private
from memmap_rpc.errors import SharingError, SharingWarning

T = TypeVar("T")
Reducers = Mapping[type, Callable[[Any], Any]]

_PROTOCOL = 4  # What stock RPC uses.
_LARGE_ARRAY = 128 << 10  # From here on, its bytes travel as a tensor, and not inside the pickle.
_ARRAY_IS_COPIED = (
    "A NumPy array over shared memory was sent as a copy, so neither side will see the other's "
    "writes. Send its tensor to share the memory, or by_value(array) if a copy is intended."
)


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
    sends_code: bool = False  # Lambdas, closures and a notebook's functions can be sent.
    has_carrier: bool = True  # Some other transport takes the tensors that are not dense.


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
    others: list[torch.Tensor]
    modules: list[torch.nn.Module]  # Not those inside `by_value`.
    scope: object = None
    opaque: object = None  # The one tensor that this pickler leaves to its own __reduce_ex__.

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in self.dialect.ref_types:
            self.refs.append(obj)
            return _ref_at, (len(self.refs) - 1,)
        if self.scope is None and issubclass(kind, torch.nn.Module):
            self.modules.append(obj)
            if issubclass(kind, torch.jit.ScriptModule):
                _check_unshared(obj)
        if kind in self.dialect.overrides:
            return self.dialect.overrides[kind](obj)
        if kind is FunctionType or isinstance(obj, type):
            return self._reduce_code(obj) if self.dialect.sends_code else NotImplemented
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
        return self._reduce_array(obj) if isinstance(obj, np.ndarray) else NotImplemented

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        if self.scope is None and array.flags.writeable and memory.is_over_shared(array):
            warnings.warn(_ARRAY_IS_COPIED, SharingWarning, stacklevel=1)
        if (
            array.nbytes < _LARGE_ARRAY
            or type(array) is not np.ndarray
            or array.dtype.hasobject
            or self.dialect.tensor_at is not None
            or np.ndarray in self.dialect.dispatch_table
        ):
            return NotImplemented
        order: Any = "F" if array.flags.fnc else "C"
        packed = np.asarray(array, order=order)
        buffer: Any = memory.use(packed.ctypes.data, packed.nbytes, packed)
        entry = Entry(torch.frombuffer(buffer, dtype=torch.uint8), object())
        entry.is_array = True
        return _load_array, (entry, array.shape, array.dtype, order)

    def _reduce_code(self, obj: Any) -> Any:
        if code.is_sent_whole(obj.__module__):
            raise pickle.PicklingError  # Other code that cannot be imported makes pickle raise.
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor, kind: Any) -> Any:
        if tensor is self.opaque:
            return tensor.__reduce_ex__(_PROTOCOL)
        if kind is torch.Tensor or issubclass(kind, MemoryMappedTensor):
            if not (self.dialect.has_carrier or is_dense(tensor) or devices.has_dense(tensor)):
                return self._reduce_in_parts(tensor)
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
            if is_dense(plain) or (devices.has_dense(plain) and not self.dialect.has_carrier):
                load, index = self._set_aside(Entry(plain, self.scope or object()))
                state = private.state_of(tensor)
                return private.rebuild_subclass, (load, kind, index, state)
        return self._in_new_scope(tensor, opaque=tensor)

    def _reduce_in_parts(self, tensor: torch.Tensor) -> Any:
        if not tensor.requires_grad:
            return self._in_new_scope(tensor, opaque=tensor)
        self.others.append(tensor)
        return torch.Tensor.requires_grad_, (tensor.detach(),)

    def _reduce_parameter(self, parameter: torch.Tensor) -> Any:
        rebuild, (data, *rest) = cast(Any, parameter.__reduce_ex__(_PROTOCOL))
        if type(data) is torch.Tensor and is_dense(data):
            data = Entry(data, self.scope, of=parameter)
        elif parameter.requires_grad:
            self.others.append(parameter)
        return rebuild, (data, *rest)

    def _set_aside(self, entry: Entry) -> tuple[Any, tuple[int]]:
        self.entries.append(entry)
        return self.dialect.tensor_at or _tensor_at, (len(self.entries) - 1,)

    def _in_new_scope(self, obj: Any, opaque: object = None) -> Any:
        # A pickler of its own, so that (x, by_value(x)) is not taken for one object seen twice.
        file = io.BytesIO()
        inner = _new_pickler(type(self), file, self.dialect, self.entries, self.refs, self.others)
        inner.scope, inner.opaque = self.scope or object(), opaque
        inner.dump(obj)
        return _load_scope if self.dialect.tensor_at is None else pickle.loads, (file.getvalue(),)


class _CodePickler(_Pickler, cloudpickle.Pickler):
    dispatch_table = vars(pickle.Pickler)["dispatch_table"]  # Cloudpickle's own is a constant.

    def _reduce_code(self, obj: Any) -> Any:
        if code.is_importable(obj):
            return NotImplemented
        reduced = cloudpickle.Pickler.reducer_override(self, obj)
        return code.leaving_known_class(obj, reduced) if isinstance(obj, type) else reduced


def _check_unshared(module: torch.jit.ScriptModule) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if is_dense(tensor) and memory.locate(tensor, tensor.untyped_storage(), False) is not None:
            raise SharingError(
                f"Cannot send a ScriptModule whose {name} is shared: it would arrive as a copy. "
                "Send the module that it was scripted from, or by_value(module)."
            )


def _load_scope(payload: bytes) -> Any:
    value = pickle.loads(payload)
    unchecked = private.sparse_tensors_to_validate()  # Only torch.load ever empties this.
    unchecked[:] = [tensor for tensor in unchecked if tensor is not value]
    return value


def _load_array(data: torch.Tensor, shape: Any, dtype: Any, order: Any) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, data.numpy(), order=order)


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
    kind: type[_Pickler], file: io.BytesIO, dialect: Dialect, *aside: list[Any]
) -> _Pickler:
    pickler = kind(file, _PROTOCOL)
    pickler.dispatch_table = dialect.dispatch_table
    pickler.dialect, (pickler.entries, pickler.refs, pickler.others) = dialect, aside
    pickler.modules = []
    return pickler


PLAIN = Dialect()


def dumps(obj: Any, dialect: Dialect = PLAIN) -> Encoded:
    try:
        return _dump(_Pickler, obj, dialect)
    except (pickle.PicklingError, AttributeError):
        if not dialect.sends_code:
            raise
    table = {**cloudpickle.Pickler.dispatch_table, **dialect.dispatch_table}
    return _dump(_CodePickler, obj, dialect._replace(dispatch_table=table))


def _dump(kind: type[_Pickler], obj: Any, dialect: Dialect) -> Encoded:
    file = io.BytesIO()
    pickler = _new_pickler(kind, file, dialect, [], [], [])
    pickler.dump(obj)
    aside = pickler.entries, pickler.refs, pickler.others, pickler.modules
    encoded = Encoded(file.getvalue(), *aside)
    encoded.has_devices = not (dialect.has_carrier or all(e.dense for e in pickler.entries))
    return encoded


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
