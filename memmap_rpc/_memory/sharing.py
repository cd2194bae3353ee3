"""Asking for shared memory: `share`, `empty`, `zeros` and `is_shared`."""

from __future__ import annotations

import collections
import copy
import operator
import os
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np
import torch
from tensordict import MemoryMappedTensor, is_tensor_collection

from memmap_rpc._memory import adoption, files
from memmap_rpc._memory.pool import pool
from memmap_rpc._memory.segment import Region
from memmap_rpc._memory.storage import (
    PLACE,
    Role,
    mapped_region,
    mark_if_within_shared,
    place_of,
    storage_over,
)
from memmap_rpc._memory.tensor import as_shared, extent, is_dense, view_of
from memmap_rpc._util import private
from memmap_rpc.errors import SharingError

T = TypeVar("T")
_Path = str | os.PathLike[str]


def locate(tensor: torch.Tensor, storage: torch.UntypedStorage) -> tuple[Region, Role] | None:
    """Where a dense tensor lies in shared memory, and in what role; None if it does not."""
    if (place := getattr(storage, PLACE, None)) is not None:
        return place.region, place.role
    expected = type(tensor) is not torch.Tensor and isinstance(tensor, MemoryMappedTensor)
    if not expected and storage.resizable() and not storage.is_shared():  # Nearly all leave here.
        return None
    if (place := mark_if_within_shared(storage)) is not None:
        return place.region, place.role
    region = mapped_region(storage, expected=expected)
    return None if region is None else (region, Role.SHARED)


def bytes_of(region: Region) -> torch.Tensor:
    """A region as a tensor, which is the form in which messages carry one."""
    return view_of(storage_over(region, Role.SHARED), torch.uint8, 0, (region.nbytes,), (1,))


def region_of(tensor: torch.Tensor) -> Region:
    """The reverse of `bytes_of`, for a tensor that has arrived."""
    place = locate(tensor, tensor.untyped_storage())
    if place is None or place[1] is not Role.SHARED:
        raise SharingError("Shared memory arrived as a copy. Call memmap_rpc.enable() everywhere.")
    return place[0]


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is shared or adopted memory, or a view of it. A snapshot is neither."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"is_shared() takes a tensor, not {type(tensor).__name__}.")
    if not _is_plain_data(tensor):
        return False
    try:
        place = locate(tensor, tensor.untyped_storage())
    except SharingError:
        return False
    return place is not None and place[1] is not Role.SNAPSHOT


def is_over_shared(array: np.ndarray[Any, Any]) -> bool:
    """Whether a NumPy array was made from a tensor that `is_shared`."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, torch.Tensor) and is_shared(base)


@overload
def share(x: torch.nn.Parameter) -> torch.nn.Parameter: ...
@overload
def share(x: torch.Tensor) -> torch.Tensor: ...
@overload
def share(x: T) -> T: ...
def share(x: Any) -> Any:
    """Put `x` in shared memory, in place where possible. Use the return value.

    A tensor comes back as a MemoryMappedTensor. A Parameter, Module, TensorDict, dict, list or
    tuple keeps its type, with every tensor inside it shared. Aliases stay aliases.
    """
    if not (isinstance(x, (torch.Tensor, torch.nn.Module, dict, list, tuple)) or _is_batch(x)):
        raise TypeError(
            "share() takes a tensor, Module, TensorDict, dict, list or tuple, "
            f"not {type(x).__name__}."
        )
    return _Sharer().visit(x)


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, path: _Path | None = None
) -> torch.Tensor:
    """A MemoryMappedTensor with arbitrary contents, born shared.

    With `path`, it lives in that file, which must not exist and is never deleted.
    """
    return _create(pool.empty, size, dtype, path)


def zeros(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, path: _Path | None = None
) -> torch.Tensor:
    """Like `empty`, but filled with zeros."""
    return _create(pool.zeros, size, dtype, path)


def _create(
    allocate: Callable[[int], Region], size: Any, dtype: torch.dtype | None, path: _Path | None
) -> torch.Tensor:
    if len(size) == 1 and isinstance(size[0], (list, tuple)):
        size = size[0]
    try:
        shape = [operator.index(length) for length in size]
    except TypeError:
        raise TypeError(f"The size must be made of integers, not {size!r}.") from None
    if any(length < 0 for length in shape):
        raise ValueError(f"The size cannot be negative: {tuple(shape)}.")
    if not isinstance(dtype, torch.dtype | None) or str(dtype).startswith("torch.q"):
        raise TypeError(f"dtype must be a dense torch.dtype, not {dtype!r}.")
    model = torch.empty(shape, dtype=dtype, device="meta")
    region = allocate(model.nbytes) if path is None else files.create_file(path, model.nbytes)
    tensor = view_of(storage_over(region, Role.SHARED), model.dtype, 0, shape, model.stride())
    return as_shared(tensor, None if path is None else os.path.abspath(path))


def _is_batch(x: Any) -> bool:
    return not isinstance(x, type) and bool(is_tensor_collection(x))


def _is_plain_data(tensor: torch.Tensor) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_dense(tensor) and not wraps_others


def _hides_unshared_tensor(x: Any) -> bool:
    pending, seen = [x], set()
    while pending:
        if id(item := pending.pop()) in seen or isinstance(item, type | types.ModuleType):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            if not is_shared(item):
                return True
        elif isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list | tuple | set | frozenset | collections.deque):
            pending.extend(item)
        else:
            pending.extend(getattr(item, "__dict__", {}).values())
            pending.extend(getattr(item, name, None) for name in getattr(item, "__slots__", ()))
    return False


class _Sharer:
    """One call of `share`. It remembers what it has seen, so that aliases stay aliases."""

    def __init__(self) -> None:
        self._results: dict[int, tuple[Any, Any]] = {}  # Holds each original, so ids stay unique.

    def visit(self, x: Any) -> Any:
        return self._once(x, self._convert)

    def _once(self, x: T, convert: Callable[[T], Any]) -> Any:
        if id(x) not in self._results:
            self._results[id(x)] = x, convert(x)
        return self._results[id(x)][1]

    def _convert(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return self._tensor(x)
        if isinstance(x, torch.nn.Module):
            for tensor in (*x.parameters(), *x.buffers()):
                self._share_in_place(tensor)
            return x
        if _is_batch(x):
            return x.apply(self.visit, propagate_lock=True, filter_empty=False)
        if isinstance(x, dict | list):
            result = copy.copy(x)
            self._results[id(x)] = x, result  # It may contain itself.
            for key, value in x.items() if isinstance(x, dict) else enumerate(x):
                result[key] = self.visit(value)
            return result
        if isinstance(x, tuple):
            return getattr(x, "_make", type(x))([self.visit(item) for item in x])
        if _hides_unshared_tensor(x):
            raise TypeError(
                f"share() does not look inside a {type(x).__name__}, and this one holds a tensor "
                "that is not shared. Share its tensors first."
            )
        return x

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, torch.nn.Parameter):
            self._share_in_place(tensor)
            return tensor
        if type(tensor) is not torch.Tensor and not isinstance(tensor, MemoryMappedTensor):
            raise SharingError(
                f"Cannot share a {type(tensor).__name__}: subclasses are sent as copies. "
                "Share tensor.as_subclass(torch.Tensor)."
            )
        alias = self._shared_alias(tensor)
        in_place = alias.untyped_storage() is tensor.untyped_storage()
        if in_place and type(tensor) is not torch.Tensor:
            return tensor
        return as_shared(alias.requires_grad_(tensor.requires_grad))

    def _share_in_place(self, tensor: torch.Tensor) -> None:
        alias = self._shared_alias(tensor)
        if alias.untyped_storage() is not tensor.untyped_storage():
            tensor.data = alias

    def _shared_alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new plain tensor with the values of `tensor`, in shared memory."""
        if torch.nn.parameter.is_lazy(tensor) or not _is_plain_data(tensor):
            raise SharingError(
                f"Cannot share a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}: "
                "only dense, initialized CPU tensors can be shared."
            )
        storage = tensor.untyped_storage()
        extent(tensor, storage)
        if locate(tensor, storage) is None or place_of(storage):
            stays = id(storage) in self._results or adoption.obstacle(tensor)
            if stays or adoption.adopt(tensor, Role.SHARED) is None:
                return self._rebased(tensor, self._once(storage, _shared_copy))
        return torch.Tensor.detach(tensor)

    @staticmethod
    def _rebased(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
        offset = int(tensor.storage_offset())
        alias = view_of(storage, tensor.dtype, offset, tensor.shape, tensor.stride())
        private.set_conj(alias, tensor.is_conj())
        private.set_neg(alias, tensor.is_neg())
        return alias


def _shared_copy(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return storage_over(pool.copy_of(storage.data_ptr(), storage.nbytes()), Role.SHARED)
