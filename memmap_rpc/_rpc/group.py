"""This worker's place in its group: its runtime, and who the others are just now."""

from __future__ import annotations

import os
import threading
from typing import Any

import torch

from memmap_rpc._rpc.workers import Member, WorkerInfo
from memmap_rpc._runtime import Peer, Runtime
from memmap_rpc.errors import MemmapRpcError


class Group:
    """Safe to use from any thread."""

    def __init__(
        self, name: str, size: int | None, info: WorkerInfo, runtime: Runtime, device_maps: Any
    ) -> None:
        """A group without a `size` is dynamic."""
        self._device_maps = device_maps
        self.name, self.size, self.info, self.runtime = name, size, info, runtime
        self.itself = Member(info.id, info.name, runtime.address)
        self.peers: dict[str | int, Peer] = {}  # By name and by rank.
        self.infos: dict[str | int, WorkerInfo] = {}
        self.is_leaving = threading.Event()
        self.ended = torch.futures.Future[None]()
        self._lock = threading.Lock()
        self.add(self.itself)

    def add(self, member: Member) -> None:
        """It takes the place of whoever had its name or its rank."""
        peer, info = (
            self.runtime.peer(member.address, member.name),
            WorkerInfo(member.name, member.rank),
        )
        peer.map_devices(self._device_maps.get(member.name, {}))
        with self._lock:
            for old in {self.infos.get(member.name), self.infos.get(member.rank)} - {None, info}:
                self._forget(old)
            before = self.peers.get(member.rank, peer)
            self.infos[member.name] = self.infos[member.rank] = info
            self.peers[member.name] = self.peers[member.rank] = peer
        if before is not peer:
            before.is_replaced = True
            before.declare_dead()

    def remove(self, member: Member) -> None:
        with self._lock:
            if (peer := self.peers.get(member.rank)) is not None and peer.address == member.address:
                self._forget(self.infos[member.rank])

    def _forget(self, info: Any) -> None:
        for table in (self.peers, self.infos):
            del table[info.name], table[info.id]

    def ranks(self) -> list[int]:
        return sorted(key for key in list(self.peers) if isinstance(key, int))

    def info_of(self, worker: Any) -> WorkerInfo:
        """`worker` is a name, a rank or a WorkerInfo."""
        key = getattr(worker, "name", worker)
        if not (isinstance(key, str) or hasattr(key, "__index__")):
            raise ValueError(f"Cannot get WorkerInfo from name {worker!r}.")
        if (info := self.infos.get(key if isinstance(key, str) else int(key))) is None:
            names = [name for name in list(self.infos) if isinstance(name, str)]
            raise MemmapRpcError(
                f"RPC could not find destination {worker!r}. The workers are {names}."
            )
        return info


class _State:
    """As in torch, a process is in one group at a time."""

    group: Group | None = None

    def joined_group(self) -> Group:
        if self.group is None:
            raise MemmapRpcError("RPC has not been initialized. Call init_rpc first.")
        return self.group


state = _State()
os.register_at_fork(after_in_child=lambda: setattr(state, "group", None))
