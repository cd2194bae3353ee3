"""The sharing rule: which tensors are passed as the same memory, and why the others are not."""

from __future__ import annotations

from typing import NamedTuple

import torch
from tensordict import MemoryMappedTensor

from memmap_rpc import _memory as memory
from memmap_rpc._codec.entries import Entry
from memmap_rpc._codec.kinds import Reason
from memmap_rpc._memory import Region, Role, locate
from memmap_rpc.errors import SharingError

DEFAULT_THRESHOLD = 1 << 20

# Adopting a storage for the sake of a view is refused when it is both of these.
_HUGE_BYTES, _HUGE_RATIO = 64 << 20, 16
# Looking a member up on its enum takes 0.1 us each time.
_SHARED, _ADOPTED, _BORROWED = Role.SHARED, Role.ADOPTED, Role.BORROWED
_AS_ASKED, _SMALL = Reason.NONE, Reason.SMALL


class Policy(NamedTuple):
    """All that decides how the tensors of a message travel."""

    # Plain tensors of this size are adopted. None for a result, and when the user asks for copies.
    adopt_from: int | None = None
    snapshot_from: int = DEFAULT_THRESHOLD  # Copies of this size go through the pool.
    far: bool = False
    in_autograd: bool = False
    has_carrier: bool = False  # Some other transport can take the tensors that we do not.


def choose(entry: Entry, policy: Policy) -> tuple[Region, Role] | Role | Reason:
    """How a tensor travels.

    The answer is the place that it is passed from, or the role in which it is first moved into
    shared memory, or the reason why it is copied.
    """
    if not entry.dense:
        return Reason.NOT_DENSE
    if entry.needs_grad and policy.in_autograd:
        return Reason.AUTOGRAD
    if entry.scope is not None:
        return _AS_ASKED
    tensor, adopt_from = entry.tensor, policy.adopt_from
    is_trained = entry.needs_grad or entry.is_parameter
    role = None
    if (place := locate(tensor, entry.storage)) is not None:
        role = place[1]
        is_live = role is _BORROWED or (
            role is _ADOPTED and adopt_from is not None and not is_trained
        )
        if role is _SHARED or (is_live and not policy.far):
            return place
    is_mapped = type(tensor) is not torch.Tensor and isinstance(tensor, MemoryMappedTensor)
    if is_mapped and entry.nbytes and role is not _BORROWED:  # Wrapped around unshared memory.
        return _SHARED
    if adopt_from is None or not entry.nbytes:
        return _AS_ASKED
    if is_trained:
        return Reason.GRADIENT
    if entry.nbytes < adopt_from:
        return _SMALL
    if policy.far:
        return Reason.FAR
    if entry.storage.nbytes() > max(_HUGE_BYTES, _HUGE_RATIO * entry.nbytes):
        return Reason.SMALL_VIEW
    obstacle = memory.obstacle(tensor)
    return _ADOPTED if obstacle is None else Reason(obstacle)


def is_promised(entry: Entry, policy: Policy) -> bool:
    """Whether the rule gives a receiver on this host the same memory."""
    return not isinstance(choose(entry, policy._replace(far=False, in_autograd=False)), Reason)


def adopt(entry: Entry, role: Role) -> bool:
    """Move a tensor as `choose` said. Returns False if other threads made that unsafe."""
    memory.extent(entry.tensor, entry.storage)
    obstacle = memory.obstacle(entry.tensor)
    if obstacle is None and (copied := memory.adopt(entry.tensor, role)) is not None:
        memory.totals.bytes_copied += copied
        return True
    if role is _SHARED:
        raise SharingError(
            f"Cannot share a MemoryMappedTensor that maps no file: {obstacle or Reason.BUSY.value}."
            " Send share(tensor) or by_value(tensor)."
        )
    return False


def adopt_ahead(tensor: torch.Tensor, policy: Policy) -> None:
    """Adopt a plain tensor now, if sending it whole would."""
    if type(tensor) is not torch.Tensor or policy.adopt_from is None:
        return
    is_large = tensor.numel() * tensor.itemsize >= policy.adopt_from
    if is_large and choose(entry := Entry(tensor), policy) is _ADOPTED:
        adopt(entry, _ADOPTED)
