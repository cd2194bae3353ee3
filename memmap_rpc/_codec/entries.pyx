"""An encoded value, and the tensors that were set aside from it."""

from torch import strided as _strided

cdef object strided = _strided


cdef class Entry:
    """A tensor that was set aside, with the facts about it that the sharing rule reads.

    `scope` is None, or a token of the by_value() that holds the tensor; aliases end at the edge of
    a scope. `of` is the Parameter whose data the tensor is. If `refusal` is set, it is the error
    for a destination on another host.
    """

    def __init__(self, tensor, scope=None, of=None):
        self.fill(tensor, scope, of)

    cdef fill(self, tensor, scope, of):
        self.tensor, self.scope, self.refusal = tensor, scope, ""
        self.is_parameter = of is not None
        self.source = of if self.is_parameter else tensor  # The object that the user sent.
        self.needs_grad = self.source.requires_grad
        self.dense = (
            tensor.is_cpu
            and tensor.layout is strided
            and not (tensor.is_quantized or tensor.is_nested)
        )
        if self.dense:
            self.storage, self.nbytes = tensor.untyped_storage(), tensor.nbytes


cdef class Encoded:
    """The payload refers to entries and refs by their position."""

    def __init__(self, bytes payload, entries=(), refs=()):
        self.payload, self.entries, self.refs = payload, entries, refs
