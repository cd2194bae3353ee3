"""Letting the other ranks of a host read shared tensors where they lie.

Sending a descriptor wakes a thread, which costs as much as staging 8 MiB. So readers keep the
arenas that they were sent, and from then on a source is only an offset in its owner's header. They
take no lease: the owner holds its tensor until the collective's last step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from memmap_rpc import _memory as memory
from memmap_rpc._memory import Segment
from memmap_rpc.collectives.flat import Flat
from memmap_rpc.collectives.mesh import Mesh

# An arena gives its pages back while it is still mapped. A file does not, and so is sent each time.
_FILES_FROM = 8 << 20
_MAX_ARENAS = 32


class Offer(NamedTuple):
    places: list[tuple[int, int]]  # For each source, a segment's key and an offset in it.
    announced: int  # How many segments were sent for this offer.
    is_fresh_start: bool  # Earlier segments of this rank are to be forgotten.


class ZeroCopySources:
    def __init__(self, mesh: Mesh, members: Sequence[int], channel: str) -> None:
        self._mesh, self._channel = mesh, channel
        self._others = [member for member in members if member != mesh.rank]
        self._sent: set[int] = set()
        self._known: dict[int, dict[int, Segment]] = {member: {} for member in self._others}

    def offer(self, sources: Sequence[Flat], nbytes: int) -> Offer | None:
        """None unless all of `sources` are shared, and reading their `nbytes` in place pays."""
        regions, places = {}, []
        for source in sources:
            if (found := source.place()) is None:
                return None
            region, offset = found
            if not (key := memory.handle_of(region)[0]):
                if nbytes < _FILES_FROM:
                    return None
                key = -id(region.segment)
            regions[key] = region
            places.append((key, region.offset + offset))
        if is_fresh_start := len(self._sent) > _MAX_ARENAS:
            self._sent.clear()
        new = regions.keys() - self._sent
        self._sent.update(key for key in new if key > 0)
        for key in new:
            block = memory.bytes_of(regions[key])
            for member in self._others:
                self._mesh.connections[member].send([self._channel, key], block)
        return Offer(places, len(new), is_fresh_start)

    def segment(self, owner: int, key: int, announced: int, is_fresh_start: bool) -> Segment:
        """Take in what came with another rank's offer, and return one of its segments."""
        known = self._known[owner]
        files: dict[int, Segment] = {}
        if is_fresh_start:
            known.clear()
        for _ in range(announced):
            [((_, new), block)] = self._mesh.take(self._channel, [owner])
            assert block is not None
            (known if new > 0 else files)[new] = memory.region_of(block).segment
        return (known if key > 0 else files)[key]
