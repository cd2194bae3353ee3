"""Which bytes to copy for the views of one storage, so that aliases stay aliases."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from memmap_rpc._memory import extent, libc, reach, view_of

_WIDEST_ITEM = 16
_ALWAYS_CHEAP = 8192
_MAX_COMPARED = 64  # Views are compared in pairs; more than this many are assumed to overlap.
_RAW_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.cdouble}


class Span(NamedTuple):
    """A range of a storage's bytes, and the positions of the views that lie in it."""

    start: int
    stop: int
    members: list[int]


def plan(tensors: list[torch.Tensor], storage: torch.UntypedStorage) -> list[Span]:
    """One span for all views, unless most of it would be gaps: then one for each set of aliases."""
    spans = [Span(*extent(tensor, storage), [i]) for i, tensor in enumerate(tensors)]
    if len(spans) == 1:
        return spans
    if not is_wasteful(whole := _join(spans), tensors):
        return [whole]
    result = []
    for run in _overlapping_runs(spans):
        if len(run) <= _MAX_COMPARED and is_wasteful(_join(run), tensors):
            result += [_join(group) for group in _aliases(run, tensors)]
        else:
            result.append(_join(run))
    return result


def is_wasteful(span: Span, tensors: list[torch.Tensor]) -> bool:
    size = span.stop - span.start
    return size > _ALWAYS_CHEAP and size > 2 * sum(tensors[i].nbytes for i in span.members)


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits as a type that every copy kernel knows, with no lazy negation or conjugate."""
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
    return view_of(storage, _RAW_DTYPES[tensor.itemsize], offset, tensor.shape, tensor.stride())


def _join(spans: list[Span]) -> Span:
    if len(spans) == 1:
        return spans[0]
    start = min((span.start for span in spans if span.stop), default=0)
    members = [i for span in spans for i in span.members]
    return Span(start - start % _WIDEST_ITEM, max(span.stop for span in spans), members)


def _overlapping_runs(spans: list[Span]) -> list[list[Span]]:
    runs: list[list[Span]] = []
    stop = 0
    for span in sorted(spans):
        if span.start >= stop:
            runs.append([])
        runs[-1].append(span)
        stop = max(stop, span.stop)
    return runs


def _aliases(run: list[Span], tensors: list[torch.Tensor]) -> list[list[Span]]:
    """Group interleaved views, such as the columns of a matrix, by the elements that they share."""
    arrays = [_as_array(tensors[span.members[0]], span) for span in run]
    group_of = list(range(len(run)))
    for a, b in itertools.combinations(range(len(run)), 2):
        if group_of[a] != group_of[b] and _share_elements(arrays[a], arrays[b]):
            kept, merged = group_of[a], group_of[b]
            group_of = [kept if group == merged else group for group in group_of]
    return [[s for s, g in zip(run, group_of, strict=True) if g == group] for group in {*group_of}]


def _as_array(tensor: torch.Tensor, span: Span) -> np.ndarray:
    # Not tensor.numpy(), which would bar the storage from being moved later.
    buffer = libc.view(tensor.data_ptr(), span.stop - span.start)
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, f"V{tensor.itemsize}", buffer, strides=strides)


def _share_elements(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(np.may_share_memory(a, b, max_work=10_000))  # type: ignore[arg-type]


def overlapping(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """The positions of strided tensors, on any device, in groups whose bytes may overlap."""
    by_storage: dict[int, list[Span]] = {}
    storages = [tensor.untyped_storage() for tensor in tensors]
    for index, (tensor, storage) in enumerate(zip(tensors, storages, strict=True)):
        start = int(tensor.storage_offset()) * tensor.itemsize
        stop = start + reach(tensor.shape, tensor.stride()) * tensor.itemsize
        by_storage.setdefault(id(storage), []).append(Span(start, stop, [index]))
    runs = (run for spans in by_storage.values() for run in _overlapping_runs(spans))
    return [[span.members[0] for span in run] for run in runs]
