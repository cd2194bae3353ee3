"""The coroutines of all worlds. Each hands its operation to a process group, and awaits the end."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from memmap_rpc._util.threads import start_thread
from memmap_rpc.collectives.backend import ProcessGroup
from memmap_rpc.errors import BrokenError, ClosedError, PeerError

Tensor = torch.Tensor
Tensors = Sequence[Tensor]

DEFAULT_WORLD = "default"
_SUM = dist.ReduceOp.SUM


class BrokenWorldException(PeerError):
    """A member of this world died, left, timed out or cancelled a call. Other worlds go on."""

    def __init__(self, world_name: str, reason: str) -> None:
        super().__init__(world_name, reason)
        self.world_name = world_name

    def __str__(self) -> str:
        return f"The world {self.args[0]!r} is broken: {self.args[1]}"


class WorldLostError(BrokenWorldException, BrokenError):
    """The world broke while this process still wanted it."""


class WorldRemovedError(BrokenWorldException, ClosedError):
    """This process removed the world."""


class World:
    """A world that runs on a process group of torch's own."""

    def __init__(self, process_group: Any) -> None:
        self.process_group = process_group
        self.failures: type[Exception] = dist.DistError  # What a broken world's calls raise.
        self._failure: str | None = None

    @property
    def failure(self) -> str | None:
        return self._failure

    def fail(self, reason: str) -> None:
        if self._failure is None:
            self._failure = reason
            start_thread("world abort", self.process_group.abort)

    def future_of(self, work: Any) -> concurrent.futures.Future[Any]:
        return in_thread(work.wait)

    def close(self) -> None:
        self.process_group.shutdown()


class MemmapWorld(World):
    def __init__(self, process_group: ProcessGroup) -> None:
        super().__init__(process_group)
        self.failures = PeerError
        self._mesh = process_group.group.mesh

    @property
    def failure(self) -> str | None:
        mesh = self._mesh
        return mesh.failure or (f"{mesh.name(*sorted(mesh.left))} left" if mesh.left else None)

    def fail(self, reason: str) -> None:
        self._mesh.fail(reason)

    def future_of(self, work: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = work.future
        return future

    def close(self) -> None:
        self.process_group.group.close()


def in_thread(func: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """Not the loop's executor, whose few threads would let waiting worlds hold up the others."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(func())
        except Exception as error:
            future.set_exception(error)

    start_thread("world", run)
    return future


class Communicator:
    """Operations in place, on the world that is named last. Ranks are those of that world.

    The collectives of one world run in the order in which their coroutines start. Cancelling a
    `recv` that no sender has met withdraws it; cancelling any other call breaks its world.
    """

    def __init__(self, worlds: Mapping[str, World]) -> None:
        self._worlds = worlds

    def is_broken(self, world_name: str) -> bool:
        """Whether this world has lost a member, or is not one that this process is in."""
        return world_name not in self._worlds or self._worlds[world_name].failure is not None

    async def send(self, tensor: Tensor, dst: int, world_name: str = DEFAULT_WORLD) -> None:
        await self._run(world_name, "send", [tensor], dst, 0)

    async def recv(self, tensor: Tensor, src: int, world_name: str = DEFAULT_WORLD) -> None:
        await self._run(world_name, "recv", [tensor], src, 0)

    async def broadcast(self, tensor: Tensor, src: int, world_name: str = DEFAULT_WORLD) -> None:
        await self._run(world_name, "broadcast", [tensor], _options("Broadcast", root=src))

    async def all_reduce(
        self, tensor: Tensor, op: Any = _SUM, world_name: str = DEFAULT_WORLD
    ) -> None:
        await self._run(world_name, "allreduce", [tensor], _options("Allreduce", op))

    async def reduce(
        self, tensor: Tensor, dst: int, op: Any = _SUM, world_name: str = DEFAULT_WORLD
    ) -> None:
        await self._run(world_name, "reduce", [tensor], _options("Reduce", op, dst))

    async def all_gather(
        self, tensors: Tensors, tensor: Tensor, world_name: str = DEFAULT_WORLD
    ) -> None:
        await self._run(world_name, "allgather", [list(tensors)], [tensor], _options("Allgather"))

    async def gather(
        self,
        tensor: Tensor,
        gather_list: Tensors | None = None,
        dst: int = 0,
        world_name: str = DEFAULT_WORLD,
    ) -> None:
        outputs = [list(gather_list)] if gather_list else []
        await self._run(world_name, "gather", outputs, [tensor], _options("Gather", root=dst))

    async def scatter(
        self,
        tensor: Tensor,
        scatter_list: Tensors | None = None,
        src: int = 0,
        world_name: str = DEFAULT_WORLD,
    ) -> None:
        inputs = [list(scatter_list)] if scatter_list else []
        await self._run(world_name, "scatter", [tensor], inputs, _options("Scatter", root=src))

    async def all_to_all(
        self, outputs: Tensors, inputs: Tensors, world_name: str = DEFAULT_WORLD
    ) -> None:
        await self._run(world_name, "alltoall", list(outputs), list(inputs), _options("AllToAll"))

    async def reduce_scatter(
        self, output: Tensor, inputs: Tensors, op: Any = _SUM, world_name: str = DEFAULT_WORLD
    ) -> None:
        options = _options("ReduceScatter", op)
        await self._run(world_name, "reduce_scatter", [output], [list(inputs)], options)

    async def barrier(self, world_name: str = DEFAULT_WORLD) -> None:
        await self._run(world_name, "barrier", _options("Barrier"))

    async def _run(self, world_name: str, operation: str, *args: Any) -> None:
        if (world := self._worlds.get(world_name)) is None:
            raise ValueError(f"There is no world {world_name!r} here, only {list(self._worlds)}.")
        try:
            future = world.future_of(getattr(world.process_group, operation)(*args))
            try:
                await until_done(future)
            except asyncio.CancelledError:
                if not future.cancel():  # Even if it is over: the caller will think it is not.
                    world.fail(f"rank {world.process_group.rank()} cancelled its {operation}")
                    await until_done(future)  # So that nothing is written after this call ends.
                raise
            future.result()
        except world.failures as error:
            kind = WorldLostError if self._worlds.get(world_name) is world else WorldRemovedError
            raise kind(world_name, f"{world.failure or error}.") from None


async def until_done(future: concurrent.futures.Future[Any]) -> None:
    """Unlike `asyncio.wrap_future`, this leaves the future alone when it is cancelled."""
    loop, over = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(over.set)

    future.add_done_callback(wake)
    await over.wait()


def _options(kind: str, op: Any = None, root: int | None = None) -> Any:
    options = getattr(c10d, f"{kind}Options")()
    if op is not None:
        if not isinstance(op, dist.ReduceOp):
            raise TypeError(f"op must be a torch.distributed.ReduceOp, not {op!r}.")
        options.reduceOp = op
    if root is not None:
        options.rootRank = root
    return options
