"""Sends and receives between two ranks.

A sender makes an offer. The receiver matches it with a receive, and then answers each piece of data
until it has all. A small tensor goes with its offer, and a shared one is one piece: its handle.
The sender then confirms, by an empty piece, that it still held the tensor when the copy was over.
So a send ends when its tensor has arrived, and at most two pieces of it are staged at a time.
"""

from __future__ import annotations

import dataclasses
import itertools
import threading
from concurrent.futures import Future

import torch

from memmap_rpc import _memory as memory
from memmap_rpc.collectives.connections import SMALL_BLOCK, NearConnection, Note
from memmap_rpc.collectives.flat import NOTHING, Flat
from memmap_rpc.collectives.mesh import Mesh
from memmap_rpc.errors import MismatchError, PeerError

_PIECE_BYTES = 2 << 20
_AHEAD = 2


@dataclasses.dataclass(eq=False)
class _Transfer:
    flat: Flat
    peer: int | None  # None for a receive from anyone.
    tag: int
    future: Future[int] = dataclasses.field(default_factory=Future)  # Gives the peer.
    done: int = 0  # Bytes sent, or bytes received.
    is_zero_copy: bool = False


class Pairs:
    """Safe to use from any thread. Only a receive that has no sender yet can be cancelled."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._lock = threading.RLock()  # Held while copying, so that no write follows a failure.
        self._numbers = itertools.count()
        self._sends: dict[int, _Transfer] = {}
        self._receives: dict[tuple[int, int], _Transfer] = {}  # By the sender and its number.
        self._unmatched: list[_Transfer] = []
        self._offers: list[tuple[int, Note, torch.Tensor | None]] = []
        mesh.handlers.update(offer=self._on_offer, data=self._on_data, answer=self._on_answer)
        mesh.observers.append(self._on_news)

    def send(self, flat: Flat, peer: int, tag: int) -> Future[int]:
        transfer, number = _Transfer(flat, peer, tag), next(self._numbers)
        transfer.future.set_running_or_notify_cancel()
        self._mesh.check()  # Before the lock, which a forked child may find taken.
        with self._lock:
            self._check(peer)
            block = self._piece(transfer, peer) if flat.nbytes <= SMALL_BLOCK else None
            self._mesh.connections[peer].send(["offer", number, tag, _describe(flat)], block)
            self._sends[number] = transfer
        return transfer.future

    def receive(self, flat: Flat, peer: int | None, tag: int) -> Future[int]:
        transfer = _Transfer(flat, peer, tag)
        self._mesh.check()
        with self._lock:
            self._check(peer)
            self._unmatched.append(transfer)
            for position, offer in enumerate(self._offers):
                if self._match(*offer):
                    del self._offers[position]
                    break
        return transfer.future

    def _check(self, peer: int | None) -> None:
        mesh = self._mesh
        if peer is not None and peer not in mesh.connections:
            raise ValueError(f"Rank {mesh.rank} of {mesh.size} has no peer {peer}.")
        mesh.check([peer] if peer is not None else mesh.connections if self._is_alone() else ())
        if not mesh.connections:
            raise ValueError("A group of one has nobody to receive from.")

    def _is_alone(self) -> bool:
        return self._mesh.left >= self._mesh.connections.keys()

    def _on_offer(self, peer: int, note: Note, block: torch.Tensor | None) -> None:
        with self._lock:
            if not self._match(peer, note, block) and self._mesh.failure is None:
                self._offers.append((peer, note, block))

    def _match(self, peer: int, note: Note, block: torch.Tensor | None) -> bool:
        _, number, tag, offered = note
        for transfer in [t for t in self._unmatched if t.tag == tag and t.peer in (peer, None)]:
            self._unmatched.remove(transfer)
            if transfer.future.set_running_or_notify_cancel():
                break
        else:
            return False
        mesh, transfer.peer = self._mesh, peer
        if offered != (wanted := _describe(transfer.flat)):
            complaint = (
                f"The ranks disagree: {mesh.name(peer)} sends {offered}, and "
                f"{mesh.name(mesh.rank)} receives {wanted}."
            )
            mesh.connections[peer].send(["answer", number, complaint])
            transfer.future.set_exception(MismatchError(complaint))
            return True
        self._receives[peer, number] = transfer
        if block is not None:
            self._on_data(peer, ["data", number, False], block)
        else:
            mesh.connections[peer].send(["answer", number, _AHEAD])
        return True

    def _on_data(self, peer: int, note: Note, block: torch.Tensor | None) -> None:
        assert block is not None
        for start in range(0, max(len(block), 1), _PIECE_BYTES):
            with self._lock:
                if (transfer := self._receives.get((peer, note[1]))) is None:
                    return
                if nbytes := min(len(block) - start, _PIECE_BYTES):
                    transfer.flat.write(transfer.done, nbytes, block.data_ptr() + start)
                transfer.done += nbytes
                if transfer.done == transfer.flat.nbytes and not note[2]:
                    self._mesh.connections[peer].send(["answer", note[1], 0])
                    self._receives.pop((peer, note[1])).future.set_result(peer)
                    return
        self._mesh.connections[peer].send(["answer", note[1], 1])

    def _on_answer(self, peer: int, note: Note, _: torch.Tensor | None) -> None:
        """An answer is a complaint, or how many more pieces to send: 0 when all have arrived."""
        _, number, answer = note
        with self._lock:
            if (transfer := self._sends.get(number)) is None:
                return
            if isinstance(answer, str):
                self._sends.pop(number).future.set_exception(MismatchError(answer))
            elif not answer:
                self._sends.pop(number).future.set_result(peer)
            elif transfer.is_zero_copy:
                self._mesh.connections[peer].send(["data", number, False], NOTHING.tensor)
            else:
                for _count in range(answer):
                    if transfer.done < transfer.flat.nbytes:
                        piece = self._piece(transfer, peer)
                        self._mesh.connections[peer].send(
                            ["data", number, transfer.is_zero_copy], piece
                        )

    def _piece(self, transfer: _Transfer, peer: int) -> torch.Tensor:
        flat, connection = transfer.flat, self._mesh.connections[peer]
        may_share = (
            flat.nbytes > SMALL_BLOCK
            and not transfer.done
            and isinstance(connection, NearConnection)
        )
        if may_share and (place := flat.place()):
            block = memory.bytes_of(place[0])[place[1] : place[1] + flat.nbytes]
            transfer.is_zero_copy = True
        else:
            block = connection.new_block(min(flat.nbytes - transfer.done, _PIECE_BYTES))
            flat.read(transfer.done, len(block), block.data_ptr())
        transfer.done += len(block)
        return block

    def _on_news(self) -> None:
        with self._lock:
            lost = set()
            for transfer in (*self._sends.values(), *self._receives.values(), *self._unmatched):
                try:
                    self._check(transfer.peer)
                except PeerError as error:
                    lost.add(transfer)
                    if transfer.future.running() or transfer.future.set_running_or_notify_cancel():
                        transfer.future.set_exception(error.with_traceback(None))
            self._sends = {key: t for key, t in self._sends.items() if t not in lost}
            self._receives = {key: t for key, t in self._receives.items() if t not in lost}
            self._unmatched = [transfer for transfer in self._unmatched if transfer not in lost]
            self._offers = [offer for offer in self._offers if offer[0] not in self._mesh.left]


def _describe(flat: Flat) -> str:
    return f"{flat.nbytes // flat.dtype.itemsize} elements of {flat.dtype}"
