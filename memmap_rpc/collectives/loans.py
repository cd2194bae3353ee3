"""Letting the other ranks of a host read shared tensors where they lie.

Sending a descriptor wakes a thread, which costs as much as staging 8 MiB. So borrowers keep the
arenas that they were sent, and from then on a loan is only an offset in the lender's header. They
take no lease: the lender holds its tensor until the collective's last step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from memmap_rpc import _memory as memory
from memmap_rpc._memory import Segment
from memmap_rpc.collectives.flat import Flat
from memmap_rpc.collectives.mesh import Mesh

LEND_FROM = 512 << 10
# An arena gives its pages back while it is still mapped. A file does not, and so is sent each time.
_LEND_FILES_FROM = 8 << 20
_MAX_ARENAS = 32


class Loan(NamedTuple):
    places: tuple[tuple[int, int], ...]  # For each source, a segment's key and an offset in it.
    announced: int  # How many segments were sent for this loan.
    is_fresh_start: bool  # Earlier segments of this lender are to be forgotten.


class Loans:
    def __init__(self, mesh: Mesh, members: Sequence[int], channel: str) -> None:
        self._mesh, self._channel = mesh, channel
        self._others = [member for member in members if member != mesh.rank]
        self._sent: set[int] = set()
        self._borrowed: dict[int, dict[int, Segment]] = {member: {} for member in self._others}

    def lend(self, sources: Sequence[Flat], nbytes: int) -> Loan | None:
        """None unless all of `sources` are shared, and lending their `nbytes` pays."""
        regions, places = {}, []
        for source in sources:
            if (found := source.place()) is None:
                return None
            region, offset = found
            if not (key := memory.handle_of(region)[0]):
                if nbytes < _LEND_FILES_FROM:
                    return None
                key = -id(region.segment)
            regions[key] = region
            places.append((key, region.offset + offset))
        if is_fresh_start := len(self._sent) > _MAX_ARENAS:
            self._sent.clear()
        new = regions.keys() - self._sent
        self._sent.update(key for key in new if key > 0)
        for key in new:
            for member in self._others:
                self._mesh.wires[member].send([self._channel, key], memory.bytes_of(regions[key]))
        return Loan(tuple(places), len(new), is_fresh_start)

    def borrow(self, lender: int, loan: Loan, position: int) -> tuple[Segment, int]:
        """The address of one source of a loan, which is valid while the segment is held."""
        known = self._borrowed[lender]
        files: dict[int, Segment] = {}
        if loan.is_fresh_start:
            known.clear()
        for _ in range(loan.announced):
            [((_, key), block)] = self._mesh.take(self._channel, [lender])
            assert block is not None
            (known if key > 0 else files)[key] = memory.region_of(block).segment
        key, offset = loan.places[position % len(loan.places)]
        segment = (known if key > 0 else files)[key]
        return segment, segment.address + offset
