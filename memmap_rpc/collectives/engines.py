"""What a world runs on: a group of ours, or a process group of torch's."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from memmap_rpc._util.threads import start_thread
from memmap_rpc.collectives.flat import as_source, as_target
from memmap_rpc.collectives.group import Group
from memmap_rpc.errors import PeerError


class World(Protocol):
    rank: int
    failures: type[Exception]  # What a broken world's calls raise.

    @property
    def failure(self) -> str | None: ...

    def start(self, operation: str, args: tuple[Any, ...]) -> Future[Any] | None:
        """Takes the names and arguments of `Planner`. Returns None if the call is over already."""

    def fail(self, reason: str) -> None: ...

    def close(self) -> None: ...


class MemmapWorld:
    failures: type[Exception] = PeerError

    def __init__(self, group: Group) -> None:
        self._group, self.rank = group, group.mesh.rank

    @property
    def failure(self) -> str | None:
        mesh = self._group.mesh
        return mesh.failure or (f"{mesh.name(*sorted(mesh.left))} left" if mesh.left else None)

    def start(self, operation: str, args: tuple[Any, ...]) -> Future[Any] | None:
        group = self._group
        if operation == "send":
            return group.pairs.send(as_source(args[0]), args[1], 0)
        if operation == "recv":
            return group.pairs.receive(as_target(args[0]), args[1], 0)
        return group.sequencer.run_or_start(getattr(group.plan, operation)(*args))

    def fail(self, reason: str) -> None:
        self._group.mesh.fail(reason)

    def close(self) -> None:
        self._group.close()


def _options(kind: str, **values: Any) -> Any:
    options = getattr(c10d, f"{kind}Options")()
    for name, value in values.items():
        setattr(options, name, value)
    return options


_ON_TORCHS: dict[str, Callable[..., Any]] = {
    "send": lambda group, tensor, peer: group.send([tensor], peer, 0),
    "recv": lambda group, tensor, peer: group.recv([tensor], peer, 0),
    "barrier": lambda group: group.barrier(_options("Barrier")),
    "broadcast": lambda group, tensor, root: group.broadcast(
        [tensor], _options("Broadcast", rootRank=root)
    ),
    "all_reduce": lambda group, tensor, op: group.allreduce(
        [tensor], _options("Allreduce", reduceOp=op)
    ),
    "reduce": lambda group, tensor, op, root: group.reduce(
        [tensor], _options("Reduce", reduceOp=op, rootRank=root)
    ),
    "all_gather": lambda group, outputs, input: group.allgather(
        [outputs], [input], _options("Allgather")
    ),
    "gather": lambda group, outputs, input, root: group.gather(
        [outputs] if outputs else [], [input], _options("Gather", rootRank=root)
    ),
    "scatter": lambda group, output, inputs, root: group.scatter(
        [output], [inputs] if inputs else [], _options("Scatter", rootRank=root)
    ),
    "all_to_all": lambda group, outputs, inputs: group.alltoall(
        outputs, inputs, _options("AllToAll")
    ),
    "reduce_scatter": lambda group, output, inputs, op: group.reduce_scatter(
        [output], [inputs], _options("ReduceScatter", reduceOp=op)
    ),
}


class TorchWorld:
    failures: type[Exception] = dist.DistError

    def __init__(self, process_group: Any) -> None:
        self._group, self.rank = process_group, process_group.rank()
        self.failure: str | None = None

    def start(self, operation: str, args: tuple[Any, ...]) -> Future[Any]:
        return in_thread(_ON_TORCHS[operation](self._group, *args).wait)

    def fail(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason
            start_thread("world abort", self._group.abort)

    def close(self) -> None:
        self._group.shutdown()


def in_thread(func: Callable[[], Any]) -> Future[Any]:
    """Not the loop's executor, whose few threads would let waiting worlds hold up the others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(func())
        except Exception as error:
            future.set_exception(error)

    start_thread("world", run)
    return future
