"""A module's buffers, which every part updates in a copy. As in DataParallel, the first counts."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from memmap_rpc._codec import Encoded, Entry, expect_writes, is_promised
from memmap_rpc._runtime import choice

Tensors = Sequence[torch.Tensor]


def copied_in(encoded: Encoded) -> list[torch.Tensor]:
    """The buffers of a value's modules, but for those that the sharing rule brings back itself."""
    policy = choice.settings.for_arguments
    found = {id(b): b for module in encoded.modules for b in module.buffers(recurse=False)}
    dense = [b for b in found.values() if b.layout is torch.strided and not b.is_meta]
    return [buffer for buffer in dense if not is_promised(Entry(buffer), policy)]


def before_part(own: Tensors, others: Tensors) -> list[torch.Tensor]:
    """A part reports on its `own` buffers. The version counter would miss BatchNorm's updates."""
    for buffer in (*own, *others):
        expect_writes(buffer)
    return [buffer.detach().clone() for buffer in own]


def changes(own: Tensors, before: Tensors) -> dict[int, torch.Tensor]:
    pairs = enumerate(zip(own, before, strict=True))
    return {index: now.detach() for index, (now, then) in pairs if not torch.equal(now, then)}


def apply(own: Tensors, changed: dict[int, torch.Tensor]) -> None:
    for index, value in changed.items():
        if own[index].shape == value.shape:
            own[index].data.copy_(value)
        else:  # The observers of quantization resize theirs.
            own[index].data = value
