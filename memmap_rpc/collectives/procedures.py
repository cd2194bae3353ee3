"""Collectives that are made of several others."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from memmap_rpc.collectives import operations
from memmap_rpc.collectives.agreement import Kind
from memmap_rpc.collectives.arithmetic import Reduction, reduction
from memmap_rpc.collectives.flat import Flat, as_source, as_target
from memmap_rpc.collectives.staging import StagingBuffer
from memmap_rpc.errors import MismatchError


class Tiers(NamedTuple):
    """Of a group that has several hosts, and several ranks on some."""

    host: StagingBuffer
    leaders: StagingBuffer | None  # For the first rank of each host.


def coalesced(
    staging: StagingBuffer, results: Sequence[torch.Tensor], parts: Sequence[operations.Operation]
) -> None:
    """They are agreed on first, so that a mismatch in one leaves the earlier ones unwritten."""
    digest = zlib.crc32(repr([(tensor.dtype, tensor.numel()) for tensor in results]).encode())
    operations.agree(staging, Kind.COALESCED, None, digest, len(parts)).run()
    for part in parts:
        part.run()


def all_reduce_by_host(whole: StagingBuffer, tiers: Tiers, how: Reduction, flat: Flat) -> None:
    """Reduce to one leader on each host, then among the leaders, then broadcast on each host."""
    operations.agree(whole, Kind.ALL_REDUCE, how, flat.nbytes).run()
    partial = reduction("SUM" if how.name == "AVG" else how.name, how.wide_dtype)
    for start in range(0, flat.nbytes, whole.capacity):
        window = flat.window(start, whole.capacity)
        copy = window.private_copy()
        narrow = copy.tensor.view(how.real_dtype)
        wide = as_target(narrow.to(how.wide_dtype))
        operations.all_reduce(tiers.host, partial, wide, root=0).run()
        if tiers.leaders is not None:
            operations.all_reduce(tiers.leaders, partial, wide).run()
        operations.broadcast(tiers.host, wide, root=0).run()
        narrow.copy_(torch.div(wide.tensor, whole.size) if how.name == "AVG" else wide.tensor)
        window.write(0, window.nbytes, copy.address)


def sparse_all_reduce(staging: StagingBuffer, how: Reduction, tensor: torch.Tensor) -> None:
    """Every rank gathers all entries, and adds up those of one index in the order of the ranks."""
    operations.agree(staging, Kind.SPARSE_ALL_REDUCE, how).run()
    with torch.no_grad(), torch.device("cpu"):
        wide = torch.promote_types(how.dtype, torch.float32)
        own = tensor.to(wide if how.wide_dtype != how.real_dtype else how.dtype).coalesce()
        lengths = _gather(staging, torch.tensor([[own.ndim, len(own.values())]]))
        ranks_ndim, counts = lengths.T.tolist()
        form = torch.tensor([own.sparse_dim(), *own.shape])
        sizes = [1 + ndim for ndim in ranks_ndim]
        forms = [each.tolist() for each in _gather(staging, form, sizes).split(sizes)]
        if any(each != forms[0] for each in forms):
            each = [
                f"rank {label} has the shape {tuple(shape)} with {sparse_dim} sparse dimensions"
                for label, (sparse_dim, *shape) in zip(staging.labels, forms, strict=True)
            ]
            raise MismatchError(f"The ranks disagree on a sparse tensor: {'; '.join(each)}.")
        indices = _gather(staging, own.indices().T, counts).T
        values = _gather(staging, own.values(), counts)
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
        total = total.coalesce() / staging.size if how.name == "AVG" else total.coalesce()
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total.to(tensor.dtype))


def _gather(
    staging: StagingBuffer, own: torch.Tensor, rows: Sequence[int] | None = None
) -> torch.Tensor:
    """All ranks' tensors, joined along the first dimension, in which they have these sizes."""
    rows = rows or [len(own)] * staging.size
    whole = own.new_empty(sum(rows), *own.shape[1:])
    targets = [as_target(part) for part in whole.split(list(rows))]
    operations.exchange(staging, Kind.ALL_GATHER, [as_source(own)], targets).run()
    return whole
