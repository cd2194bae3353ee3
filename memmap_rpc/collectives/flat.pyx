# distutils: include_dirs = memmap_rpc/collectives
# distutils: depends = memmap_rpc/collectives/copies.h
"""A tensor as a sequence of bytes in the order of its elements, whatever its strides."""

import torch

cimport cython
from libc.string cimport memcpy

from memmap_rpc._codec.entries cimport Entry
from memmap_rpc._memory.moves cimport use

from memmap_rpc import _memory as memory
from memmap_rpc._memory import libc
from memmap_rpc.errors import SharingError, UnsupportedError


cdef extern from "copies.h" nogil:
    void copy_past_cache(char* to, const char* source, size_t nbytes)
    void copy_for_other_core(char* to, const char* source, size_t nbytes)


cdef object Tensor = torch.Tensor, SharedTensor = memory.SharedTensor
cdef Entry entry = Entry.__new__(Entry)


cpdef Flat as_source(tensor):
    cdef Flat flat = Flat.__new__(Flat)
    if type(tensor) is Tensor or type(tensor) is SharedTensor:
        entry.tensor = tensor
        if entry.fill_from_dlpack():
            flat.address, flat.nbytes = entry.address, entry.nbytes
        entry.tensor = None
    elif hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        tensor = tensor.trigger_wait()
    if not flat.address:
        if not memory.is_dense(tensor):
            raise UnsupportedError(
                f"The memmap backend takes dense CPU tensors, and this one is {tensor.layout} on "
                f"{tensor.device}. Only all_reduce takes sparse COO ones. For CUDA, use NCCL."
            )
        if (nbytes := tensor.nbytes) and not tensor.data_ptr():
            raise ValueError(f"A {type(tensor).__name__} with no data of its own cannot be sent.")
        flat.address, flat.nbytes = tensor.data_ptr() if tensor.is_contiguous() else 0, nbytes
    flat.tensor, flat.dtype = tensor, tensor.dtype
    if tensor.is_neg() or (flat.dtype.is_complex and tensor.is_conj()):
        flat.address = 0
    flat.use = use(flat.address, flat.nbytes)
    return flat


cpdef Flat as_target(tensor):
    """A Flat that will be written to."""
    cdef Flat flat = as_source(tensor)
    if flat.nbytes and not flat.address and memory.repeats_elements(flat.tensor):
        raise ValueError("An expanded tensor cannot receive a result. Clone it first.")
    return flat


@cython.final
@cython.freelist(32)
cdef class Flat:
    """All of a tensor, or a window of it. Every offset and length is in bytes."""

    cpdef Flat window(self, int64_t start, int64_t nbytes):
        """A part, which ends early if this does."""
        cdef Flat part = Flat.__new__(Flat)
        part.tensor, part.dtype, part.start = self.tensor, self.dtype, self.start + start
        part.use = self.use
        part.nbytes = max(0, min(nbytes, self.nbytes - start))
        part.address = self.address + start if self.address else 0
        return part

    cdef list split(self, int64_t nbytes, int count):
        cdef int index
        return [self.window(index * nbytes, nbytes) for index in range(count)]

    cdef int copy_out(self, int64_t start, int64_t nbytes, char* to) except -1 nogil:
        if nbytes <= 0:
            return 0
        if self.address:
            copy_for_other_core(to, <char*>self.address + start, nbytes)
            return 0
        with gil:
            self._copy_by_views(start, nbytes, <size_t>to, False)
        return 0

    cdef int copy_in(self, int64_t start, int64_t nbytes, const char* source) except -1 nogil:
        if nbytes <= 0:
            return 0
        if not self.address:
            with gil:
                self._copy_by_views(start, nbytes, <size_t>source, True)
        elif <char*>self.address + start == source:
            pass
        elif self.skips_cache:
            copy_past_cache(<char*>self.address + start, source, nbytes)
        else:
            memcpy(<char*>self.address + start, source, nbytes)
        return 0

    def read(self, int64_t start, int64_t nbytes, size_t to):
        with nogil:
            self.copy_out(start, nbytes, <char*>to)

    def write(self, int64_t start, int64_t nbytes, size_t source):
        with nogil:
            self.copy_in(start, nbytes, <char*>source)

    def private_copy(self):
        count = self.nbytes // self.dtype.itemsize
        copy = as_source(memory.prototypes[self.dtype].new_empty(count))
        self.read(0, self.nbytes, copy.address)
        return copy

    cdef (size_t, size_t) bounds(self):
        """The first address that this touches, and the one past its last."""
        if self.address or not self.nbytes:
            return self.address, self.address + self.nbytes
        first, tensor = self.tensor.data_ptr(), self.tensor
        return first, first + memory.reach(tensor.shape, tensor.stride()) * tensor.itemsize

    def place(self):
        """The region that holds these bytes, and their offset in it, if they are shared."""
        if not self.address:
            return None
        storage = self.tensor.untyped_storage()
        try:
            region = memory.locate(self.tensor, storage)
        except SharingError:
            return None
        return region and (region, self.address - storage.data_ptr())

    def _copy_by_views(self, start, nbytes, address, is_inward):
        packed = tensor_at(address, nbytes, self.dtype)
        first = (self.start + start) // self.dtype.itemsize
        with torch.inference_mode():  # Which also allows writing to a leaf that requires grad.
            for own in _cover(self.tensor, first, first + len(packed)):
                part, packed = packed[: own.numel()].view(own.shape), packed[own.numel() :]
                own.copy_(part) if is_inward else part.copy_(own)


def tensor_at(address, nbytes, dtype):
    return torch.frombuffer(libc.view(address, nbytes), dtype=dtype)


def _cover(tensor, first, end):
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


NOTHING = as_source(torch.empty(0, dtype=torch.uint8, device="cpu"))
