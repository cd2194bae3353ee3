"""Tensors on accelerators, which cross as copies through the CPU's memory.

Both copies block on their thread's current stream. So what is sent is finished, and what has
arrived is ready for any stream. A caller applies its device map in both directions: to its request
as it packs that, and backwards to the reply as it loads that.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from memmap_rpc._codec.entries import Entry
from memmap_rpc._codec.pieces import overlapping
from memmap_rpc._memory import reach
from memmap_rpc.errors import SharingError

DeviceMap = Mapping[torch.device, torch.device]
# A device as the sender names it, and its UUID. None in place of that means that a map named it.
Place = tuple[str, str | None]

CPU = torch.device("cpu")
allowed: set[torch.device] = set()  # If there are any, no other accelerator may be used.


def has_dense(tensor: torch.Tensor) -> bool:
    """Whether it is a plain strided tensor on an accelerator."""
    is_plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_plain and not (tensor.is_cpu or tensor.is_meta)


def count() -> int:
    return int(torch.get_device_module(kind).device_count()) if (kind := _kind()) else 0


def named(device: Any) -> torch.device:
    """A bare number is the index of an accelerator."""
    device = torch.device(f"{_kind() or 'cuda'}:{device}" if type(device) is int else device)
    return CPU if device.type == "cpu" else torch.device(device.type, device.index or 0)


def finish_side_stream() -> None:
    """Call this before another thread may send what this one has computed."""
    is_in_use = (kind := _kind()) and torch.get_device_module(kind).is_initialized()
    if is_in_use and (stream := torch.accelerator.current_stream()).stream_id:
        stream.synchronize()


def to_cpu(
    entries: Sequence[Entry], mapped: Sequence[bool], device_map: DeviceMap
) -> tuple[list[Entry], dict[int, Place]]:
    """Entries that are all on the CPU, and where those that are `mapped` or were not must land."""
    staged, scope = list(entries), object()
    places: dict[int, Place] = {}
    for index, entry in enumerate(entries):
        source = entry.tensor.device
        if mapped[index] and source in device_map:
            places[index] = str(device_map[source]), None
        elif source != CPU:
            places[index] = str(source), _uuid_of(_checked(source))
    copies = _copied([entries[index].tensor for index in places], [CPU] * len(places))
    for index, copy in zip(places, copies, strict=True):
        staged[index] = Entry(copy, scope)
    return staged, places


def land(
    tensors: list[torch.Tensor], places: Mapping[int, Place], copies: Sequence[int], back: DeviceMap
) -> None:
    """Replace tensors by copies on their devices. `back` maps a reply, and its CPU `copies` too."""
    targets = dict.fromkeys(copies, back[CPU]) if CPU in back else {}
    for index, (name, uuid) in places.items():
        source = torch.device(name)
        targets[index] = source if uuid is None else back.get(source) or _same_device(source, uuid)
    moved = _copied([tensors[index] for index in targets], list(map(_checked, targets.values())))
    for index, tensor in zip(targets, moved, strict=True):
        tensors[index] = tensor


def _copied(tensors: list[torch.Tensor], targets: list[torch.device]) -> list[torch.Tensor]:
    """Views that overlap are copied as one, so that they are still views of one storage."""
    copies = [tensor.detach() for tensor in tensors]
    for group in overlapping(copies):
        views, target = [copies[index] for index in group], targets[group[0]]
        if len(views) == 1 or len({(v.dtype, v.is_conj(), v.is_neg()) for v in views}) > 1:
            moved = [view.to(target) for view in views]
        else:
            starts = [int(view.storage_offset()) for view in views]
            stop = max(at + reach(v.shape, v.stride()) for at, v in zip(starts, views, strict=True))
            whole = views[0].as_strided((stop - starts[0],), (1,), starts[0]).to(target)
            shift = int(whole.storage_offset()) - starts[0]
            moved = [
                whole.as_strided(view.shape, view.stride(), start + shift).detach()
                for start, view in zip(starts, views, strict=True)
            ]
        for index, copy in zip(group, moved, strict=True):
            copies[index] = copy.requires_grad_(tensors[index].requires_grad)
    return copies


def _kind() -> str | None:
    """The kind that torch was built for. This host may have no such device."""
    accelerator = torch.accelerator.current_accelerator()
    return None if accelerator is None else accelerator.type


@functools.cache
def _uuid_of(device: torch.device) -> str:
    """Workers may number their GPUs differently. A kind of device without UUIDs goes by index."""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    return str(getattr(describe and describe(device.index), "uuid", device))


def _same_device(source: torch.device, uuid: str) -> torch.device:
    for index in range(count() if source.type == _kind() else 0):
        if _uuid_of(device := torch.device(source.type, index)) == uuid:
            return device
    raise SharingError(
        f"Cannot receive a tensor that was on the sender's {source}: this worker does not have "
        "that device. Give the caller a device map for its callee, or send tensor.cpu()."
    )


def _checked(device: torch.device) -> torch.device:
    if device != CPU and (device.type != _kind() or device.index >= count()):
        raise SharingError(f"Cannot put a tensor on {device}: this worker has no such device.")
    if device != CPU and allowed and device not in allowed:
        raise SharingError(f"Cannot pass a tensor on {device}, which is not in the option devices.")
    return device
