"""Cutting the tensors and TensorDicts of a call into parts, along one dimension."""

import torch

from memmap_rpc import _memory as memory
from memmap_rpc._codec import as_lent_part, prepare_parts
from memmap_rpc.parallel.nests import map_tensors

cdef object Tensor = torch.Tensor


class SlicedArgs(tuple):
    """The args of a part. Their `span` of rows stays, even if another partitioner moves them."""


cdef class Slicer:
    """For one call. The parts of a tensor travel as `policy` would send the whole."""

    cdef object policy, shape, rows
    cdef dict seen
    cdef set lent  # The ids of the storages whose parts are lent.
    cdef int dim
    cdef Py_ssize_t size
    cdef bint is_exclusive, drops_dim, is_far

    def __init__(self, int dim, bint is_exclusive, bint keepdim, policy):
        self.dim, self.is_exclusive, self.policy = dim, is_exclusive, policy
        self.drops_dim, self.lent = is_exclusive and not keepdim, set()

    def parts(self, args, kwargs, list ranks, is_far):
        """A rank, args and kwargs for each part; none if there is nothing to cut."""
        map_tensors((args, kwargs), self._prepare)
        if self.shape is None:
            return []
        if not self.size:
            raise ValueError(f"Cannot split an empty batch, of shape {tuple(self.shape)}.")
        cdef Py_ssize_t count = self.size if self.is_exclusive else min(self.size, len(ranks))
        cdef Py_ssize_t index, start, stop = 0
        parts, cut = [], self._cut
        for index in range(count):  # They differ by at most one row, and the longer come first.
            start, stop = stop, stop + self.size // count + (index < self.size % count)
            rank = ranks[index % len(ranks)]
            self.rows = start if self.drops_dim else slice(start, stop)
            self.is_far, self.seen = is_far(rank), {}
            sliced = SlicedArgs(map_tensors(args, cut))
            sliced.span = range(start, stop)
            parts.append((rank, sliced, map_tensors(kwargs, cut)))
        return parts

    def _prepare(self, batch, bint is_copy):
        is_tensor, shape = isinstance(batch, Tensor), batch.shape
        if has_dim := -len(shape) <= self.dim < len(shape):
            self.note(shape)
        elif is_tensor:
            raise ValueError(
                f"Cannot split a tensor of shape {tuple(shape)} along dimension {self.dim}. "
                "To send it whole to every part, pass parallel.broadcast(tensor)."
            )
        for leaf in (batch,) if is_tensor else _leaves(batch):
            if not has_dim:
                self._prepare(leaf, is_copy)
            elif not is_copy and prepare_parts(leaf, self.policy):
                self.lent.add(id(leaf.untyped_storage()))
        return batch

    cdef note(self, shape):
        if self.shape is None:
            self.shape, self.size = shape, shape[self.dim]
        elif shape[self.dim] != self.size:
            raise ValueError(
                f"Cannot split the shapes {tuple(self.shape)} and {tuple(shape)} along dimension "
                f"{self.dim}: their sizes differ. To send a tensor whole to every part, pass "
                "parallel.broadcast(tensor)."
            )

    def _cut(self, batch, bint is_copy):
        if (part := self.seen.get(id(batch))) is None:  # What was one object stays one.
            part = self._view(batch)
            if self.is_far or (self.lent and not is_copy):
                finish = _copied if is_copy else self._finish
                part = finish(part) if isinstance(part, Tensor) else part.apply(finish)
            self.seen[id(batch)] = part
        return part

    def _finish(self, view):
        if memory.is_dense(view):
            if id(storage := view.untyped_storage()) in self.lent:
                return as_lent_part(view)
            if memory.locate(view, storage) is not None:
                return view
        return view.clone() if self.is_far else view  # TensorPipe would send the whole storage.

    def _view(self, batch):
        cdef int ndim = batch.ndim
        if not -ndim <= self.dim < ndim:
            return batch.apply(self._view, batch_size=[])
        return batch[(*[slice(None)] * (self.dim % ndim), self.rows) if self.dim else self.rows]


cdef list _leaves(batch):
    leaves = []
    batch.apply(leaves.append, filter_empty=True)  # Unlike values(), this stacks nothing lazy.
    return leaves


def _copied(view):
    return view.clone()
