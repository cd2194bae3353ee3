"""The sharing rule: which tensors are the same memory, which are lent, and which are copied."""

import torch
from tensordict import MemoryMappedTensor

from memmap_rpc import _memory as memory
from memmap_rpc._codec.kinds import Reason
from memmap_rpc._util import deadlines
from memmap_rpc.errors import SharingError

from memmap_rpc._codec.loans cimport move_if_due
from memmap_rpc._memory.storage cimport LENT, Place, locate, place_of

DEFAULT_THRESHOLD = 1 << 20

cdef object LEND = object(), SHARE = object()
cdef object Tensor = torch.Tensor, as_asked = Reason.NONE, small = Reason.SMALL
cdef str IS_PART = "_memmap_rpc_is_part"  # The attribute of a view that is lent at any size.


cdef class Policy:
    """All that decides how the tensors of a message travel.

    Args:
        threshold: Plain tensors of this size are lent. With None, they are all copied.
        snapshot_from: Copies of this size go through the pool.
        is_call: The message holds a call's arguments. Only such a one can have loans.
        is_enabled: `share_memory_()` is enough to make a tensor a shared one.
        by_reference: What would be lent is shared instead.
        has_carrier: Some other transport can take the tensors that we do not.
    """

    def __init__(
        self, *, threshold=None, snapshot_from=DEFAULT_THRESHOLD, is_call=False, is_enabled=True,
        by_reference=False, far=False, in_autograd=False, has_carrier=False,
    ):
        self.threshold, self.snapshot_from, self.is_call = threshold, snapshot_from, is_call
        self.is_enabled, self.by_reference, self.far = is_enabled, by_reference, far
        self.in_autograd, self.has_carrier = in_autograd, has_carrier

    def on_route(self, *, far=False, in_autograd=False, has_carrier=False):
        """The same rule, for a message that goes another way."""
        return Policy(
            threshold=self.threshold, is_call=self.is_call, is_enabled=self.is_enabled,
            snapshot_from=DEFAULT_THRESHOLD if far else self.snapshot_from,
            by_reference=self.by_reference, far=far, in_autograd=in_autograd,
            has_carrier=has_carrier,
        )


cdef choose(Entry entry, Policy policy):
    """How a tensor travels.

    The answer is the region of a shared one, LEND, SHARE for one that `share_first` must move, or
    the Reason why it is copied.
    """
    if not entry.dense:
        return Reason.NOT_DENSE
    if entry.needs_grad and policy.in_autograd:
        return Reason.AUTOGRAD
    if entry.scope is not None:
        return as_asked
    tensor = entry.tensor
    if (region := locate(tensor, entry.storage, policy.is_enabled)) is not None:
        return region
    if not entry.nbytes:
        return as_asked
    cdef Place place = place_of(entry.storage)
    cdef bint is_borrowed = place is not None and place.role == LENT
    if not is_borrowed and _claims_to_be_mapped(tensor):
        return SHARE
    if not policy.is_call or (policy.threshold is None and not is_borrowed):
        return as_asked
    if entry.needs_grad or entry.is_parameter:
        return Reason.GRADIENT
    if is_borrowed:
        return LEND
    if entry.nbytes < policy.threshold and not hasattr(tensor, IS_PART):
        return small
    return SHARE if policy.by_reference else LEND


cdef bint _claims_to_be_mapped(tensor) except -1:
    """A MemoryMappedTensor can be wrapped around unshared memory."""
    if type(tensor) is Tensor and (tensor := tensor._base) is None:
        return False
    return type(tensor) is not Tensor and isinstance(tensor, MemoryMappedTensor)


cdef share_first(Entry entry, Policy policy):
    memory.extent(entry.tensor, entry.storage)
    if policy.far:
        problem = "the receiver is on another host"
    else:
        deadline = deadlines.after(memory.PATIENCE_SECONDS)
        problem = memory.share_in_place(entry.tensor, entry.storage, deadline)
    if problem is None:
        memory.totals.bytes_copied += entry.storage.nbytes()
    elif _claims_to_be_mapped(entry.tensor):
        raise SharingError(
            f"Cannot share a MemoryMappedTensor that maps no file: {problem}. "
            "Send share(tensor) or by_value(tensor)."
        )
    else:
        raise SharingError(
            f"Cannot pass a tensor of shape {tuple(entry.tensor.shape)} by reference: {problem}. "
            'Send share(tensor) or by_value(tensor), or lend it with mode="inplace".'
        )


def is_promised(Entry entry, Policy policy):
    """Whether the rule says that the caller sees what a receiver on this host writes."""
    return not isinstance(choose(entry, policy.on_route()), Reason)


def is_same_memory(Entry entry, Policy policy):
    """Whether a receiver on this host goes on seeing the sender's writes after the call."""
    return type(choose(entry, policy.on_route())) is memory.Region


def prepare_parts(tensor, Policy policy):
    """Do for a tensor what sending it whole would. Returns whether its parts are to be lent."""
    if type(tensor) is not Tensor or policy.threshold is None:
        return False
    cdef Entry entry = Entry(tensor)
    way = choose(entry, policy)
    if way is SHARE:
        share_first(entry, policy)
    elif way is LEND:
        move_if_due(entry.storage, [tensor])
    return way is LEND


def as_lent_part(view):
    setattr(view, IS_PART, True)
    return view
