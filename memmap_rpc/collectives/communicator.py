"""The coroutines of all worlds. Each hands its operation to its world, and awaits the end."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from memmap_rpc._util import deadlines
from memmap_rpc._util.awaiting import until_done
from memmap_rpc.collectives.engines import World
from memmap_rpc.errors import BrokenError, ClosedError, PeerError

Tensor = torch.Tensor
Tensors = Sequence[Tensor]

DEFAULT_WORLD = "default"
_SUM = dist.ReduceOp.SUM
# A small collective can end without waiting. A loop of those lets other tasks run this often.
_TURN_SECONDS = 0.001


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


class Communicator:
    """Operations in place, on the world that is named last. Ranks are those of that world.

    The collectives of one world run in the order in which their coroutines start. Cancelling a
    `recv` that no sender has met withdraws it; cancelling any other call breaks its world.
    """

    def __init__(self, worlds: Mapping[str, World]) -> None:
        self._worlds, self._turn_ends = worlds, 0.0

    def is_broken(self, world_name: str) -> bool:
        """Whether this world has lost a member, or is not one that this process is in."""
        return world_name not in self._worlds or self._worlds[world_name].failure is not None

    async def send(self, tensor: Tensor, dst: int, world_name: str = DEFAULT_WORLD) -> None:
        await self._run(world_name, "send", tensor, dst)

    async def recv(self, tensor: Tensor, src: int, world_name: str = DEFAULT_WORLD) -> None:
        await self._run(world_name, "recv", tensor, src)

    async def broadcast(self, tensor: Tensor, src: int, world_name: str = DEFAULT_WORLD) -> None:
        await self._run(world_name, "broadcast", tensor, src)

    async def all_reduce(
        self, tensor: Tensor, op: Any = _SUM, world_name: str = DEFAULT_WORLD
    ) -> None:
        await self._run(world_name, "all_reduce", tensor, _checked(op))

    async def reduce(
        self, tensor: Tensor, dst: int, op: Any = _SUM, world_name: str = DEFAULT_WORLD
    ) -> None:
        await self._run(world_name, "reduce", tensor, _checked(op), dst)

    async def all_gather(
        self, tensors: Tensors, tensor: Tensor, world_name: str = DEFAULT_WORLD
    ) -> None:
        await self._run(world_name, "all_gather", list(tensors), tensor)

    async def gather(
        self,
        tensor: Tensor,
        gather_list: Tensors | None = None,
        dst: int = 0,
        world_name: str = DEFAULT_WORLD,
    ) -> None:
        await self._run(world_name, "gather", list(gather_list or ()), tensor, dst)

    async def scatter(
        self,
        tensor: Tensor,
        scatter_list: Tensors | None = None,
        src: int = 0,
        world_name: str = DEFAULT_WORLD,
    ) -> None:
        await self._run(world_name, "scatter", tensor, list(scatter_list or ()), src)

    async def all_to_all(
        self, outputs: Tensors, inputs: Tensors, world_name: str = DEFAULT_WORLD
    ) -> None:
        await self._run(world_name, "all_to_all", list(outputs), list(inputs))

    async def reduce_scatter(
        self, output: Tensor, inputs: Tensors, op: Any = _SUM, world_name: str = DEFAULT_WORLD
    ) -> None:
        await self._run(world_name, "reduce_scatter", output, list(inputs), _checked(op))

    async def barrier(self, world_name: str = DEFAULT_WORLD) -> None:
        await self._run(world_name, "barrier")

    async def _run(self, world_name: str, operation: str, *args: Any) -> None:
        if (world := self._worlds.get(world_name)) is None:
            raise ValueError(f"There is no world {world_name!r} here, only {list(self._worlds)}.")
        try:
            future = world.start(operation, args)
            if future is None and not deadlines.has_passed(self._turn_ends):
                return
            try:
                await (asyncio.sleep(0) if future is None else until_done(future))
            except asyncio.CancelledError:
                if future is None or not future.cancel():  # The caller will think it is not over.
                    world.fail(f"rank {world.rank} cancelled its {operation}")
                if future is not None:
                    await until_done(future)  # So that nothing is written after this call ends.
                raise
            self._turn_ends = deadlines.after(_TURN_SECONDS)
            if future is not None:
                future.result()
        except world.failures as error:
            kind = WorldLostError if self._worlds.get(world_name) is world else WorldRemovedError
            raise kind(world_name, f"{world.failure or error}.") from None


def _checked(op: Any) -> Any:
    if op is not _SUM and not isinstance(op, dist.ReduceOp):
        raise TypeError(f"op must be a torch.distributed.ReduceOp, not {op!r}.")
    return op
