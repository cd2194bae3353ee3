"""An encoded value, and the tensors that were set aside from it."""

from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t, uint64_t

import torch


# Version 1 of DLPack's table of C functions, through which torch describes a tensor in one call.
# Reading the same from a tensor's attributes takes 0.8 us.
cdef struct Described:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t type_code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct Exchange:
    uint32_t major, minor
    void* unused[4]
    int (*describe)(void* tensor, Described* out) noexcept


cdef enum:
    CPU = 1


cdef Exchange* _find_exchange() except? NULL:
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef Exchange* table = <Exchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    return table if table.major == 1 and table.describe != NULL else NULL


cdef Exchange* exchange = _find_exchange()
cdef object strided = torch.strided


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
        self.is_simple = self.fill_from_dlpack() and self.address
        if not self.is_simple and tensor._is_zerotensor():  # Such a gradient has no memory.
            tensor = self.tensor = torch.zeros_like(tensor, requires_grad=tensor.requires_grad)
        self.dense = self.is_simple or (
            tensor.is_cpu
            and tensor.layout is strided
            and not (tensor.is_quantized or tensor.is_nested)
        )
        if self.dense:
            self.storage = tensor.untyped_storage()
            self.nbytes = self.nbytes or tensor.nbytes

    cdef bint fill_from_dlpack(self) except -1:
        """Returns whether the tensor is simple."""
        cdef Described it
        cdef int64_t count = 1
        cdef int dim
        if exchange == NULL:
            return False
        if exchange.describe(<void*>self.tensor, &it) != 0:  # It has no strides, or no data.
            PyErr_Clear()
            return False
        if it.device_type != CPU or it.ndim > MAX_SIMPLE_DIMS or it.lanes != 1 or it.bits % 8:
            return False
        for dim in range(it.ndim - 1, -1, -1):
            if it.strides == NULL or it.strides[dim] != count or not it.shape[dim]:
                return False
            self.geometry[dim], self.geometry[it.ndim + dim] = it.shape[dim], count
            count *= it.shape[dim]
        self.address, self.ndim = <size_t>it.data + it.byte_offset, it.ndim
        self.nbytes = count * (it.bits // 8)
        return True


cdef class Encoded:
    """The payload refers to entries and refs by their position.

    `others` has the tensors that require grad, but were pickled in parts, such as sparse ones.
    `modules` has the instances of `nn.Module` in the value. If it `has_devices`, some entries are
    on an accelerator, and no other transport will take them.
    """

    def __init__(self, bytes payload, entries=(), refs=(), others=(), modules=()):
        self.payload, self.entries, self.refs, self.others = payload, entries, refs, others
        self.modules = modules
