"""Tensors over shared storage."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from tensordict import MemoryMappedTensor

from memmap_rpc._util import private
from memmap_rpc.errors import SharingError


class SharedTensor(MemoryMappedTensor):
    """A MemoryMappedTensor that works wherever a plain tensor does.

    Its base class pickles as a file name and an index. This one saves, pickles and copies as data.
    """

    # Only a lent tensor has this. It lists those that become plain tensors when the loan ends.
    _on_loan: list[weakref.ref[torch.Tensor]] | None = None

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._rewrap(torch.Tensor.__getitem__(self, index))

    def unbind(self, dim: int = 0) -> tuple[torch.Tensor, ...]:
        return tuple(map(self._rewrap, torch.unbind(self, dim)))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[torch.Tensor, ...]:
        return tuple(map(self._rewrap, torch.chunk(self, chunks, dim)))

    def split(self, split_size: Any, dim: int = 0) -> tuple[torch.Tensor, ...]:
        parts = torch.Tensor.split(self, split_size, dim)  # type: ignore[no-untyped-call]
        return tuple(map(self._rewrap, parts))

    def detach(self) -> torch.Tensor:
        alias = torch.Tensor.detach(self)
        if self._on_loan is None or torch.compiler.is_compiling():
            return self._rewrap(alias)
        return as_lent(alias, self._on_loan)  # nn.Parameter needs an alias of the same type.

    def resize_(self, *size: Any, **options: Any) -> torch.Tensor:
        resized = torch.empty(0, dtype=self.dtype, device="meta").resize_(*size, **options)
        if self.storage_offset() * self.itemsize + resized.nbytes > self.untyped_storage().nbytes():
            raise SharingError(
                f"Cannot resize a shared or lent tensor to {tuple(resized.shape)}: its storage "
                "cannot grow. Resize a clone()."
            )
        return torch.Tensor.resize_(self, *size, **options)

    def _rewrap(self, result: torch.Tensor) -> torch.Tensor:
        if (
            not torch.compiler.is_compiling()
            and self._on_loan is None
            and result is not self
            and type(result) is torch.Tensor
            and private.is_alias_of(result, self)
        ):
            return as_shared(result, self._filename)
        return result

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        # nn.Parameter(subclass) would only set this flag on a detached alias, which optimizers and
        # torch.save take for a foreign type. Make the alias a real Parameter instead.
        if value:
            self.__dict__.pop("_filename", None)
            self.__dict__.pop("_on_loan", None)
            self.__class__ = torch.nn.Parameter  # type: ignore[assignment]

    def _as_plain(self) -> torch.Tensor:
        return torch.Tensor.detach(self).requires_grad_(self.requires_grad)

    def __format__(self, spec: str) -> str:
        return format(self._as_plain(), spec) if self.ndim == 0 else super().__format__(spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __reduce__(self) -> Any:
        return self.__reduce_ex__(2)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        duplicate = copy.deepcopy(self._as_plain(), memo)
        if self.is_leaf and self.grad is not None:
            duplicate.grad = copy.deepcopy(self.grad, memo)
        return duplicate


def as_shared(tensor: torch.Tensor, filename: str | None = None) -> SharedTensor:
    """Retype a tensor that nobody else has seen yet."""
    _teach_compiler()
    tensor.__class__ = SharedTensor
    if filename is not None:
        vars(tensor)["_filename"] = filename
    return cast(SharedTensor, tensor)


def as_lent(tensor: torch.Tensor, on_loan: list[weakref.ref[torch.Tensor]]) -> SharedTensor:
    """The same, until `end_loan` is called with this list."""
    vars(tensor)["_on_loan"] = on_loan
    on_loan.append(weakref.ref(tensor))
    return as_shared(tensor)


def end_loan(on_loan: list[weakref.ref[torch.Tensor]]) -> None:
    for reference in on_loan:
        if type(tensor := reference()) is SharedTensor:
            tensor.__dict__.pop("_on_loan", None)
            tensor.__class__ = torch.Tensor  # type: ignore[assignment]


@functools.cache
def _teach_compiler() -> None:
    # A check on the first run of a compiled function fails on any subclass that it does not list.
    with contextlib.suppress(ImportError, AttributeError):
        private.compiler_input_checks().HANDLED_TYPES += (SharedTensor,)


class _Prototypes(dict[torch.dtype, torch.Tensor]):
    def __missing__(self, dtype: torch.dtype) -> torch.Tensor:
        return self.setdefault(dtype, torch.empty(0, dtype=dtype, device="cpu"))


# An empty CPU tensor of each dtype. Its `new_*` methods are the cheapest way to make another.
prototypes = _Prototypes()


def view_of(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    return prototypes[dtype].new().set_(storage, offset, shape, strides)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is fully described by a CPU storage, a dtype, a shape and strides."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether it is expanded, so that it cannot be written to."""
    return not tensor.is_contiguous() and any(
        size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def extent(tensor: torch.Tensor, storage: torch.UntypedStorage) -> tuple[int, int]:
    """The range of bytes of its storage that a dense tensor covers."""
    itemsize = tensor.itemsize
    start = int(tensor.storage_offset()) * itemsize
    if tensor.is_contiguous():
        stop = start + tensor.nbytes
    else:
        stop = start + reach(tensor.shape, tensor.stride()) * itemsize
    if stop == start:
        return 0, 0
    if stop > storage.nbytes() or not storage.data_ptr():
        raise SharingError(
            f"Cannot send a tensor of shape {tuple(tensor.shape)}: it needs {stop} bytes, and its "
            f"storage has {storage.nbytes() if storage.data_ptr() else 0}."
        )
    return start, stop
