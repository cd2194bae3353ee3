"""Checking the arguments of torch's collectives, and making an operation of each call."""

import itertools

import torch
import torch.distributed as dist

from libc.stdint cimport int64_t

from memmap_rpc.collectives cimport operations
from memmap_rpc.collectives.agreement cimport Kind
from memmap_rpc.collectives.arithmetic cimport Reduction, reduction
from memmap_rpc.collectives.flat cimport Flat, as_source, as_target
from memmap_rpc.collectives.staging cimport StagingBuffer

from memmap_rpc.collectives import procedures
from memmap_rpc.collectives.flat import NOTHING
from memmap_rpc.collectives.operations import Procedure

# An operation hashes to its number, in each of the two forms that torch has for it.
cdef dict OP_NAMES = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
cdef object sparse_coo = torch.sparse_coo
cdef set SPARSE_DTYPES = {  # Those that torch can coalesce.
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128,
}


cdef class Planner:
    """`op` is a ReduceOp or None, and a root is a rank of this group."""

    cdef readonly StagingBuffer staging
    cdef object tiers
    cdef int rank, size

    def __init__(self, StagingBuffer staging, tiers):
        self.staging, self.tiers, self.rank, self.size = staging, tiers, staging.rank, staging.size

    def barrier(self):
        return operations.agree(self.staging, Kind.BARRIER)

    def all_reduce(self, tensor, op):
        if tensor.layout is sparse_coo and tensor.is_cpu:
            return self.sparse_all_reduce(tensor, op)
        cdef Flat flat = as_target(tensor)
        how = _how(op, flat.dtype)
        if self.tiers is None:
            return operations.all_reduce(self.staging, how, flat)
        return Procedure(procedures.all_reduce_by_host, self.staging, self.tiers, how, flat)

    cdef sparse_all_reduce(self, tensor, op):
        # Torch passes a real view of a complex tensor, which new indices would part from its base.
        if tensor._base is not None and tensor._base.is_complex():
            tensor = tensor._base
        how = _how(op, tensor.dtype)
        if how.name not in ("SUM", "AVG") or tensor.dtype not in SPARSE_DTYPES:
            raise TypeError(
                f"The memmap backend cannot reduce sparse {tensor.dtype} with {how.name}."
            )
        return Procedure(procedures.sparse_all_reduce, self.staging, how, tensor)

    def reduce(self, tensor, op, root):
        cdef Flat flat = as_target(tensor)
        return operations.all_reduce(self.staging, _how(op, flat.dtype), flat, self.checked(root))

    def broadcast(self, tensor, root):
        flat = as_source(tensor) if self.checked(root) == self.rank else as_target(tensor)
        return operations.broadcast(self.staging, flat, root)

    def all_gather(self, outputs, input):
        """Here and below, `outputs` and `inputs` are one for each rank, or one tensor to divide."""
        targets = self.parts(outputs, True)
        return operations.exchange(self.staging, Kind.ALL_GATHER, [as_source(input)], targets)

    def gather(self, outputs, input, root):
        is_root = self.checked(root) == self.rank
        targets = self.parts(outputs, True) if is_root else [NOTHING] * self.size
        return operations.exchange(self.staging, Kind.GATHER, [as_source(input)], targets, root)

    def scatter(self, output, inputs, root):
        targets = [NOTHING] * self.size
        sources = self.parts(inputs, False) if self.checked(root) == self.rank else targets.copy()
        targets[root] = as_target(output)
        return operations.exchange(self.staging, Kind.SCATTER, sources, targets, root)

    def all_to_all(self, outputs, inputs):
        sources, targets = self.parts(inputs, False), self.parts(outputs, True)
        return operations.exchange(self.staging, Kind.ALL_TO_ALL, sources, targets)

    def all_to_all_by_rows(self, output, input, output_rows, input_rows):
        sources = self.row_parts(as_source(input), input_rows)
        targets = self.row_parts(as_target(output), output_rows)
        return operations.exchange(self.staging, Kind.ALL_TO_ALL, sources, targets)

    def reduce_scatter(self, output, inputs, op):
        cdef list sources = self.parts(inputs, False)
        cdef Flat target = as_target(output)
        return operations.reduce_scatter(self.staging, _how(op, target.dtype), sources, target)

    def coalesced(self, results, list parts):
        if len(parts) == 1:
            return parts[0]
        return Procedure(procedures.coalesced, self.staging, results, parts)

    cdef int checked(self, root) except -1:
        if not 0 <= root < self.size:
            raise ValueError(f"The root must be from 0 to {self.size - 1}, not {root}.")
        return root

    cdef list parts(self, tensors, bint are_targets):
        cdef Flat flat
        if isinstance(tensors, (list, tuple)):
            if (count := len(tensors)) != self.size:
                raise ValueError(f"A group of {self.size} needs as many tensors, not {count}.")
            return [as_target(each) if are_targets else as_source(each) for each in tensors]
        flat = as_target(tensors) if are_targets else as_source(tensors)
        if flat.nbytes % (<int64_t>flat.dtype.itemsize * self.size):
            raise ValueError(f"{flat.tensor.numel()} elements do not divide by {self.size} ranks.")
        return flat.split(flat.nbytes // self.size, self.size)

    cdef list row_parts(self, Flat flat, rows):
        cdef int64_t total = flat.tensor.size(0)
        if not rows and total % self.size == 0:
            return flat.split(flat.nbytes // self.size, self.size)
        rows = rows or [total // self.size] * self.size
        if len(rows) != self.size or sum(rows) != total or min(rows) < 0:
            raise ValueError(f"{total} rows cannot be split over {self.size} ranks as {rows}.")
        sizes = [count * (flat.nbytes // max(total, 1)) for count in rows]
        starts = itertools.accumulate(sizes, initial=0)
        return [flat.window(start, size) for start, size in zip(starts, sizes)]


cdef Reduction _how(op, dtype):
    return reduction("SUM" if op is None else OP_NAMES[hash(op)], dtype)
