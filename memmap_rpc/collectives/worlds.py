"""`WorldManager`: independent groups that one process joins and leaves at any time."""

from __future__ import annotations

import concurrent.futures
import contextlib
import datetime
import functools
import os
import socket
import threading
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from memmap_rpc import _net as net
from memmap_rpc._util import checks, deadlines
from memmap_rpc._util.awaiting import until_done
from memmap_rpc.collectives import stores
from memmap_rpc.collectives.communicator import Communicator, WorldRemovedError
from memmap_rpc.collectives.engines import MemmapWorld, TorchWorld, World, in_thread
from memmap_rpc.collectives.group import Group
from memmap_rpc.errors import UnsupportedError

_BACKENDS = ("memmap", "gloo", "nccl")


class _Plan(NamedTuple):
    name: str
    rank: int
    size: int
    backend: str
    addr: str
    port: int
    timeout: float
    device: torch.device | str
    give_up: threading.Event


class WorldManager:
    """The worlds that this process is in. Use it from the thread of one event loop."""

    def __init__(self) -> None:
        self._worlds: dict[str, World] = {}
        self._joining: dict[str, threading.Event] = {}
        self._closing: dict[str, concurrent.futures.Future[Any]] = {}
        self.communicator = Communicator(self._worlds)

    async def initialize_world(
        self,
        world_name: str,
        rank: int,
        world_size: int,
        backend: str = "memmap",
        addr: str = "127.0.0.1",
        port: int = stores.BY_NAME,
        timeout: float = 30,
        device: torch.device | str = "cpu",
    ) -> None:
        """Join a world, and return once all of its members have. A broken one is replaced.

        Args:
            addr: The address of rank 0.
            port: Where rank 0 listens. Members of one host need none, and meet by the name.
            timeout: Seconds to wait for the others: now, and in each collective.
            device: This member's GPU, for the "nccl" backend.
        """
        net.checked_name(world_name or "")
        checks.whole("rank", rank, 0, checks.whole("world_size", world_size, 1) - 1)
        checks.whole("port", port, stores.BY_NAME, 65535)
        if backend not in _BACKENDS or not port or not checks.real("timeout", timeout):
            raise ValueError(
                f"backend must be one of {_BACKENDS}, and port and timeout cannot be 0: "
                f"got {backend!r}, {port} and {timeout}."
            )
        if backend == "nccl" and not dist.is_nccl_available():
            raise UnsupportedError("This build of torch has no NCCL.")
        if backend != "nccl" and torch.device(device).type != "cpu":
            raise UnsupportedError(f'{backend!r} is for the CPU. For {device}, use "nccl".')
        if world_name in self._joining or not self.communicator.is_broken(world_name):
            raise ValueError(f"This process is in the world {world_name!r} already.")
        self.remove_world(world_name)
        give_up = self._joining[world_name] = threading.Event()
        plan = _Plan(world_name, rank, world_size, backend, addr, port, timeout, device, give_up)
        # What is left of a predecessor may still hold the port.
        joined = in_thread(functools.partial(_join, plan, self._closing.get(world_name)))
        try:
            await until_done(joined)
            if give_up.is_set():
                raise WorldRemovedError(world_name, "it was removed while it formed.")
            self._worlds[world_name] = joined.result()
        except BaseException:
            give_up.set()
            self._closing[world_name] = in_thread(lambda: joined.result().close())
            raise
        finally:
            del self._joining[world_name]

    def remove_world(self, world_name: str) -> None:
        """Leave a world, if this process is in it. Calls that need this member then fail."""
        self._closing = {name: done for name, done in self._closing.items() if not done.done()}
        if world_name in self._joining:
            self._joining[world_name].set()
        if (world := self._worlds.pop(world_name, None)) is not None:
            self._closing[world_name] = in_thread(world.close)

    def cleanup(self) -> None:
        """Leave every world, and wait until nothing is left of them."""
        concurrent.futures.wait(self._leave_all())

    async def __aenter__(self) -> WorldManager:
        return self

    async def __aexit__(self, *_: object) -> None:
        for closing in self._leave_all():
            await until_done(closing)

    def _leave_all(self) -> list[concurrent.futures.Future[Any]]:
        for world_name in [*self._worlds, *self._joining]:
            self.remove_world(world_name)
        return list(self._closing.values())


def _join(plan: _Plan, predecessor: concurrent.futures.Future[Any] | None) -> World:
    if predecessor is not None:
        concurrent.futures.wait([predecessor], plan.timeout)
    if plan.rank == 0:
        with stores.serve(plan.name, plan.addr, plan.port, plan.timeout) as store:
            return _make_world(plan, store)
    deadline = deadlines.after(plan.timeout)
    while True:
        if (found := stores.connect(plan.name, plan.addr, plan.port, deadline)) is not None:
            with contextlib.suppress(dist.DistNetworkError):  # It was the predecessor's store.
                return _make_world(plan, found)
        if deadlines.has_passed(deadline) or plan.give_up.wait(0.02):
            raise TimeoutError(f"Rank 0 of {plan.name!r} was not found within {plan.timeout:g} s.")


def _make_world(plan: _Plan, store: dist.Store) -> World:
    if plan.backend == "nccl":
        make_nccl: Any = dist.ProcessGroupNCCL
        nccl = make_nccl(store, plan.rank, plan.size, datetime.timedelta(seconds=plan.timeout))
        if (device := torch.device(plan.device)).type == "cuda" and device.index is not None:
            nccl.bound_device_id = device
        return TorchWorld(nccl)
    group = Group(
        store,
        plan.rank,
        range(plan.size),
        plan.timeout,
        functools.partial(_gloo, plan.addr),
        share_memory=plan.backend == "memmap",
        give_up=plan.give_up,
    )
    return MemmapWorld(group)


def _gloo(addr: str, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """On the interface that leads to rank 0, unless the user has named one."""
    gloo: Any = dist.ProcessGroupGloo
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return gloo(store, rank, size, timeout)
    family, *_, address = socket.getaddrinfo(addr, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # This sends nothing.
        device = gloo.create_device(hostname=probe.getsockname()[0])
    options = gloo._Options()
    options._devices, options._timeout = [device], timeout
    return gloo(store, rank, size, options)
