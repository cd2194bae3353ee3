"""A tensor as a sequence of bytes in the order of its elements, whatever its strides."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from memmap_rpc import _memory as memory
from memmap_rpc._memory import Region, libc
from memmap_rpc.errors import SharingError, UnsupportedError

_copy = libc.copy


class Flat:
    """All of a tensor, or a window of it. Every offset and length is in bytes."""

    __slots__ = ("_start", "address", "dtype", "nbytes", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # The result of a functional collective.
        if not memory.is_dense(tensor):
            raise UnsupportedError(
                f"The memmap backend takes dense CPU tensors, and this one is {tensor.layout} on "
                f"{tensor.device}. Use a group with NCCL for CUDA tensors, or gloo for sparse ones."
            )
        self.tensor, self.dtype, self.nbytes = tensor, tensor.dtype, tensor.nbytes
        self._start = 0
        self.address = tensor.data_ptr()  # 0 unless the bytes simply lie there.
        if self.nbytes and not self.address:
            raise ValueError(f"A {type(tensor).__name__} with no data of its own cannot be sent.")
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            self.address = 0

    @classmethod
    def target(cls, tensor: torch.Tensor) -> Flat:
        """A Flat that will be written to."""
        flat = cls(tensor)
        steps = zip(tensor.shape, tensor.stride(), strict=True) if not flat.address else ()
        if flat.nbytes and any(size > 1 and not stride for size, stride in steps):
            raise ValueError("An expanded tensor cannot receive a result. Clone it first.")
        return flat

    def window(self, start: int, nbytes: int) -> Flat:
        """A part, which ends early if this does."""
        part = object.__new__(Flat)
        part.tensor, part.dtype, part._start = self.tensor, self.dtype, self._start + start
        part.nbytes = max(0, min(nbytes, self.nbytes - start))
        part.address = self.address and self.address + start
        return part

    def split(self, sizes: Sequence[int]) -> list[Flat]:
        return list(map(self.window, itertools.accumulate(sizes, initial=0), sizes))

    def read(self, start: int, nbytes: int, to: int) -> None:
        if self.address:
            _copy(to, self.address + start, nbytes)
        elif nbytes:
            with torch.inference_mode():
                for own, packed in self._pairs(start, nbytes, to):
                    packed.copy_(own)

    def write(self, start: int, nbytes: int, source: int) -> None:
        if self.address:
            _copy(self.address + start, source, nbytes)
        elif nbytes:
            with torch.inference_mode():  # Which also allows writing to a leaf that requires grad.
                for own, packed in self._pairs(start, nbytes, source):
                    own.copy_(packed)

    def private_copy(self) -> Flat:
        count = self.nbytes // self.dtype.itemsize
        copy = Flat(memory.prototypes[self.dtype].new_empty(count))
        self.read(0, self.nbytes, copy.address)
        return copy

    def bounds(self) -> tuple[int, int]:
        """The first address that this touches, and the one past its last."""
        if self.address:
            return self.address, self.address + self.nbytes
        first, tensor = self.tensor.data_ptr(), self.tensor
        return first, first + memory.reach(tensor.shape, tensor.stride()) * tensor.itemsize

    def place(self) -> tuple[Region, int] | None:
        """The region that holds these bytes, and their offset in it, if they are shared."""
        if not self.address:
            return None
        storage = self.tensor.untyped_storage()
        try:
            found = memory.locate(self.tensor, storage)
        except SharingError:
            return None
        return found and (found[0], self.address - storage.data_ptr())

    def _pairs(self, start: int, nbytes: int, address: int) -> Iterator[tuple[torch.Tensor, ...]]:
        """Views that cover a range, each with its counterpart among the bytes at `address`."""
        packed = tensor_at(address, nbytes, self.dtype)
        first = (self._start + start) // self.dtype.itemsize
        for own in _cover(self.tensor, first, first + len(packed)):
            yield own, packed[: own.numel()].view(own.shape)
            packed = packed[own.numel() :]


def tensor_at(address: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(libc.view(address, nbytes), dtype=dtype)


def _cover(tensor: torch.Tensor, first: int, end: int) -> Iterator[torch.Tensor]:
    """Views that hold the elements in range(first, end): a partial row, whole ones, a partial."""
    if end - first == tensor.numel():
        yield tensor
        return
    width = tensor.numel() // len(tensor)
    while first < end:
        row, within = divmod(first, width)
        if not within and (rows := (end - first) // width):
            yield tensor[row : row + rows]
            first += rows * width
        else:
            count = min(width - within, end - first)
            yield from _cover(tensor[row], within, within + count)
            first += count


NOTHING = Flat(torch.empty(0, dtype=torch.uint8, device="cpu"))
