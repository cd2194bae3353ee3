"""Asking for shared memory: `share`, `empty`, `zeros` and `is_shared`."""

from __future__ import annotations

import collections
import copy
import operator
import os
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np
import torch
from tensordict import MemoryMappedTensor, is_tensor_collection

from memmap_rpc._memory import files, moves
from memmap_rpc._memory.pool import pool
from memmap_rpc._memory.region import Region
from memmap_rpc._memory.storage import is_lent, locate, shared_storage
from memmap_rpc._memory.tensor import as_shared, extent, is_dense, view_of
from memmap_rpc._util import deadlines, private
from memmap_rpc.errors import SharingError, SharingWarning

T = TypeVar("T")
_Path = str | os.PathLike[str]

# How long one `share` waits for other threads to reach a wait, before it settles for a copy.
PATIENCE_SECONDS = 0.05


def bytes_of(region: Region) -> torch.Tensor:
    """A region as a tensor, which is the form in which messages carry one."""
    return view_of(shared_storage(region), torch.uint8, 0, (region.nbytes,), (1,))


def region_of(tensor: torch.Tensor) -> Region:
    """The reverse of `bytes_of`, for a tensor that has arrived."""
    if (region := locate(tensor, tensor.untyped_storage())) is None:
        raise SharingError("Shared memory arrived as a copy. Call memmap_rpc.enable() everywhere.")
    return region


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether another worker can see writes to `tensor`: it is shared, or is lent to this call."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"is_shared() takes a tensor, not {type(tensor).__name__}.")
    if not _is_plain_data(tensor):
        return False
    try:
        return is_lent(storage := tensor.untyped_storage()) or locate(tensor, storage) is not None
    except SharingError:
        return False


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
    tensor = view_of(shared_storage(region), model.dtype, 0, shape, model.stride())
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
        self._deadline = deadlines.after(PATIENCE_SECONDS)

    def visit(self, x: Any) -> Any:
        return self._once(x, self._convert)

    def _once(self, x: T, convert: Callable[[T], Any]) -> Any:
        if id(x) not in self._results:
            self._results[id(x)] = x, convert(x)
        return self._results[id(x)][1]

    def _convert(self, x: Any) -> Any:
        if isinstance(x, torch.nn.Parameter | torch.nn.Module):
            return x if self._share_in_place(_tensors_of(x)) else self._shared_duplicate(x)
        if isinstance(x, torch.Tensor):
            return self._tensor(x)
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
        if type(tensor) is not torch.Tensor and not isinstance(tensor, MemoryMappedTensor):
            raise SharingError(
                f"Cannot share a {type(tensor).__name__}: subclasses are sent as copies. "
                "Share tensor.as_subclass(torch.Tensor)."
            )
        if not self._share_storage(tensor):
            alias = self._copy_of(tensor)
        elif type(tensor) is torch.Tensor:
            alias = tensor.detach()
        else:
            return tensor
        return as_shared(alias.requires_grad_(tensor.requires_grad))

    def _share_storage(self, tensor: torch.Tensor) -> bool:
        """Returns whether the tensor's own storage is shared now."""
        if torch.nn.parameter.is_lazy(tensor) or not _is_plain_data(tensor):
            raise SharingError(
                f"Cannot share a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}: "
                "only dense, initialized CPU tensors can be shared."
            )
        extent(tensor, storage := tensor.untyped_storage())
        if locate(tensor, storage) is not None:
            files.note_asked_for(storage)
            return True
        has_a_copy = id(storage) in self._results
        return not has_a_copy and moves.share_in_place(tensor, storage, self._deadline) is None

    def _share_in_place(self, tensors: list[torch.Tensor]) -> bool:
        """Share the tensors as the objects that they are, if no write to them can be lost."""
        stuck = [tensor for tensor in tensors if not self._share_storage(tensor)]
        storages = {id(storage): storage for storage in map(torch.Tensor.untyped_storage, stuck)}
        copies = {
            key: self._results.get(key) or (storage, shared_storage(pool.empty(storage.nbytes())))
            for key, storage in storages.items()
        }
        aliases = [(t, _rebased(t, copies[id(t.untyped_storage())][1])) for t in stuck]
        if stuck and not moves.rebind([*copies.values()], aliases, self._deadline):
            return False
        self._results.update(copies)
        return True

    def _shared_duplicate(self, x: Any) -> Any:
        warnings.warn(
            f"share() returned a copy of this {type(x).__name__}, because {moves.BUSY}. Use the "
            "result, or call share() before other threads start.",
            SharingWarning,
            stacklevel=5,
        )
        duplicate = copy.deepcopy(x)
        for old, new in zip(_tensors_of(x), _tensors_of(duplicate), strict=True):
            new.data = torch.Tensor.detach(old) if self._share_storage(old) else self._copy_of(old)
        return duplicate

    def _copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return _rebased(tensor, self._once(tensor.untyped_storage(), _shared_copy))


def _tensors_of(x: torch.Tensor | torch.nn.Module) -> list[torch.Tensor]:
    return [x] if isinstance(x, torch.Tensor) else [*x.parameters(), *x.buffers()]


def _rebased(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    offset = int(tensor.storage_offset())
    alias = view_of(storage, tensor.dtype, offset, tensor.shape, tensor.stride())
    private.set_conj(alias, tensor.is_conj())
    private.set_neg(alias, tensor.is_neg())
    return alias


def _shared_copy(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return shared_storage(pool.copy_of(storage.data_ptr(), storage.nbytes()))
