"""Handles: how one process names a region to another, beside a descriptor of its segment."""

from __future__ import annotations

import os
import weakref
from multiprocessing import context, reduction
from typing import Any, NoReturn

from memmap_rpc._memory import segments
from memmap_rpc._memory.region import Region, in_arena

# Arena id (0 for an ordinary file), slot, generation, offset and length in bytes.
Handle = tuple[int, int, int, int, int]


def handle_of(region: Region) -> Handle:
    check_backing(region)
    return region.segment.id, region.slot, region.generation, region.offset, region.nbytes


def check_backing(region: Region) -> None:
    """Refuse a region whose file has been shortened. No arena can be."""
    if not region.segment.id:
        segments.check_length(region.segment.fd, region.offset + region.nbytes)


def claim(fd: int, handle: Handle) -> Region:
    """Check `handle` against the file that `fd` opens, and hold the region that it names."""
    return in_arena(fd, *handle[1:]) if handle[0] else segments.map_file(fd, *handle[3:])


class Portable:
    """Arrives as the region itself, whether multiprocessing or memmap_rpc's transport sends it."""

    def __init__(self, region: Region, refusal: str = "This cannot go to another host.") -> None:
        self.region = region
        self.refusal = refusal  # What to say if its destination is another host.

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "Shared memory cannot be pickled. It travels as an argument of multiprocessing, of "
            "memmap_rpc.spawn, or of an RPC between workers that have called memmap_rpc.enable()."
        )


def _reduce_for_multiprocessing(portable: Portable) -> tuple[Any, ...]:
    region = portable.region
    handle, fd = handle_of(region), region.secure()
    try:
        return _arrive, (reduction.DupFd(fd), handle)
    finally:
        if (child := context.get_spawning_popen()) is None:
            os.close(fd)
        else:  # A process that is starting inherits the descriptor later, under this number.
            weakref.finalize(child, os.close, fd)


reduction.ForkingPickler.register(Portable, _reduce_for_multiprocessing)


def _arrive(descriptor: Any, handle: Handle) -> Region:
    fd = descriptor.detach()
    try:
        return claim(fd, handle)
    finally:
        os.close(fd)
