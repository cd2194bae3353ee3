"""A make-believe accelerator, on torch's Python backend for PrivateUse1.

Its memory is that of CPU tensors. That backend makes tensors only on device 0, so each storage also
notes the index that it was asked for.
"""

import functools
import types

import torch
from torch.utils import _pytree, backend_registration

KIND = "toy"
DEVICE = f"{KIND}:0"
uuids = ["first", "second"]  # A test may change these, as CUDA_VISIBLE_DEVICES would.
aten, Keys = torch.ops.aten, torch._C.DispatchKeySet


class Module(backend_registration._DummyBackendModule):
    def device_count(self):
        return len(uuids)

    def get_device_properties(self, index):
        return types.SimpleNamespace(uuid=uuids[index])


def index_of(tensor):
    return tensor.untyped_storage().index_asked_for


def empty_strided(size, stride, dtype=None, device=None, **_):
    memory = torch.empty_strided(size, stride, dtype=dtype).untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(DEVICE), memory.nbytes()
    )
    storage.memory, storage.index_asked_for = memory, device.index
    tensor = torch._C._acc.create_empty_tensor((0,), dtype or torch.float32)
    aten.set_.source_Storage_storage_offset.redispatch(
        Keys(torch._C.DispatchKey.CPU), tensor, storage, 0, size, stride
    )
    return tensor


def empty(size, memory_format=None, **options):
    return empty_strided(size, torch.empty(size, device="meta").stride(), **options)


def on_cpu(tensor):
    if tensor.is_cpu:
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().memory, *layout)


def copy_from(source, target, non_blocking=False):
    assert not non_blocking
    on_cpu(target).copy_(on_cpu(source))
    return target


def run_on_cpu(op, *args, **kwargs):
    if op.is_view:
        return op.redispatch(Keys(torch._C.DispatchKey.CPU), *args, **kwargs)
    originals = {}

    def down(tensor):
        alias = on_cpu(tensor)
        originals[id(alias)] = tensor, alias
        return alias

    def up(result):
        return originals[id(result)][0] if id(result) in originals else result.to(DEVICE)

    args, kwargs = _pytree.tree_map_only(torch.Tensor, down, (args, kwargs))
    return _pytree.tree_map_only(torch.Tensor, up, op(*args, **kwargs))


@functools.cache
def plug_in():
    backend_registration._setup_privateuseone_for_python_backend(KIND, Module())
    everything, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run_on_cpu, "PrivateUse1")
    some.impl("empty_strided", empty_strided, "PrivateUse1")
    some.impl("empty.memory_format", empty, "PrivateUse1")
    some.impl("_copy_from", copy_from, "PrivateUse1")
    return everything, some
