"""A group with a backend for each kind of device, as "cpu:memmap,cuda:nccl" asks for.

Torch takes a backend that is written in Python for the whole group, and drops the others. So this
one makes those itself, and passes each operation on by the device of its tensors.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from memmap_rpc._util import private
from memmap_rpc.collectives.backend import ProcessGroup, new_group
from memmap_rpc.errors import UnsupportedError

_OPERATIONS = """_allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced
    all_to_all_single allgather allgather_coalesced allgather_into_tensor_coalesced allreduce
    allreduce_coalesced alltoall alltoall_base broadcast gather gather_single recv recv_anysource
    reduce reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
    reduce_scatter_tensor_coalesced scatter send"""


def create(options: Any, backends: dict[str, str]) -> ProcessGroup:
    """`backends` has the name of one for each kind of device."""
    others = {kind: _other(options, kind, name) for kind, name in backends.items() if kind != "cpu"}
    return MixedGroup(options, others) if others else ProcessGroup(new_group(options))


def _other(options: Any, kind: str, name: str) -> Any:
    store = dist.PrefixStore(f"{kind}/", options.store)
    place: Any = store, options.group_rank, options.group_size
    plugin = vars(dist.Backend)["_plugins"].get(name.upper())
    if name in ("gloo", "nccl"):
        backend = getattr(dist, "ProcessGroupGloo" if name == "gloo" else "ProcessGroupNCCL")
        made = backend(*place, timeout=options.timeout)
    elif plugin is not None and not plugin.extended_api:
        made = plugin.creator_fn(*place, options.timeout)
    else:
        raise UnsupportedError(
            f"The memmap backend cannot be in one group with {kind}:{name}. Make a group for each."
        )
    if isinstance(made, dist.ProcessGroup):
        return made
    group, backend_type = dist.ProcessGroup(*place), dist.Backend.backend_type_map[name]
    group._set_default_backend(backend_type)
    group._register_backend(torch.device(kind), backend_type, made)
    return group


class MixedGroup(ProcessGroup):
    def __init__(self, options: Any, others: dict[str, Any]) -> None:
        super().__init__(new_group(options))
        self.others = others

    def shutdown(self) -> None:
        super().shutdown()
        for other in self.others.values():
            other.shutdown()

    def abort(self) -> None:
        super().abort()
        for other in self.others.values():
            other.abort()

    @property
    def _device_types(self) -> list[torch.device]:
        own = super()._device_types
        return own and [*own, *map(torch.device, self.others)]

    def _get_backend(self, device: torch.device) -> Any:
        other = self.others.get((device := torch.device(device)).type)
        return super()._get_backend(device) if other is None else other._get_backend(device)

    get_backend = _get_backend


def _by_device(name: str) -> Any:
    def operation(self: MixedGroup, *args: Any, **kwargs: Any) -> Any:
        tensor = next(x for x in private.tree_leaves(args) if isinstance(x, torch.Tensor))
        group = self.others.get(tensor.device.type, super(MixedGroup, self))
        return getattr(group, name)(*args, **kwargs)

    return operation


for _name in _OPERATIONS.split():
    setattr(MixedGroup, _name, _by_device(_name))
