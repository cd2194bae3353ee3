"""The pieces of work that are timed over RPC. Rank 0 calls the other ranks in turn."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import os
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import MemoryMappedTensor, TensorDict

import memmap_rpc
from memmap_rpc import parallel, rpc
from memmap_rpc._bench import splitting, training
from memmap_rpc._bench.plan import Plan
from memmap_rpc._bench.timing import Step

STOCK, NAMED, HANDLES, DIRECT = "stock", "named file", "memmap_rpc", "memmap_rpc direct"
OWN, ALONE = "memmap_rpc.rpc", "one process"
_MAIN = STOCK, DIRECT, OWN
_SIZES = (4 << 10, 1 << 20, 64 << 20)
_REFERENCE_SIDE = 10_000
_ROW = 10
_IN_FLIGHT = 64
_MANY = 200
_HOLDERS = 64
_ROW_SIZE = 100_000_000

_Sizes = tuple[int, ...] | None  # None leaves a case its own.

# What a worker keeps between the calls of one piece of work.
kept: dict[str, Any] = {}


@dataclasses.dataclass
class Scene:
    plan: Plan
    contender: str
    folder: str  # For the named files.

    @functools.cached_property
    def rpc(self) -> Any:
        return rpc if self.contender == OWN else importlib.import_module("torch.distributed.rpc")

    @property
    def callees(self) -> range:
        return range(1, self.plan.world_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scene, (self.plan, self.contender, self.folder)

    def callee(self, number: int) -> int:
        return 1 + number % (self.plan.world_size - 1)

    def name(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy in a named file: the workaround that users of stock RPC have."""
        path = os.path.join(self.folder, uuid.uuid4().hex)
        named: torch.Tensor = MemoryMappedTensor.from_tensor(tensor, filename=path)
        return named

    def shared(self, tensor: torch.Tensor) -> torch.Tensor:
        """As shared as this contender can make it."""
        if self.contender == STOCK:
            return tensor
        if self.contender == NAMED:
            return self.name(tensor)
        return memmap_rpc.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


class Work(NamedTuple):
    case: str
    name: str
    size: int
    build: Callable[[Scene], Step]
    contenders: tuple[str, ...] = (STOCK, NAMED, HANDLES, DIRECT, OWN)


def works(plan: Plan) -> Iterator[Work]:
    for case in plan.cases:
        yield from _WORKS[case](plan.sizes)


def pattern(size: int) -> torch.Tensor:
    """Distinct values, but for the first: each step writes its number there."""
    return torch.arange(size // 4, dtype=torch.int32)


def checksum(tensor: torch.Tensor) -> int:
    """Reads every element. The sum wraps around, so it is exact at any size."""
    return int(tensor.sum(dtype=torch.int32)) % 2**32


def expected_checksum(size: int, number: int) -> int:
    count = size // 4
    return (count * (count - 1) // 2 + number) % 2**32


def _sync(api: Any, to: int, func: Any, args: Any = ()) -> Any:
    return api.rpc_sync(to, func, args)


def _remote(api: Any, to: int, func: Any, args: Any = ()) -> Any:
    return api.remote(to, func, args).to_here()


def _summary(_: _Sizes) -> Iterator[Work]:
    for case, name, size, label in (
        ("inplace", "remote", None, "Reference program: change a row of 400 MB"),
        ("lend", "row of a plain tensor", _ROW_SIZE, "Change a row of a plain 100 MB argument"),
        ("send", "reused", 64 << 20, "Read a reused 64 MiB argument"),
        ("call", "tensor", None, "Send a 256 B tensor"),
        ("call", "remote", None, "Empty remote().to_here()"),
        ("call", "rpc_sync", None, "Empty rpc_sync()"),
    ):
        plan = Plan((case,), None if size is None else (size,))
        [work] = (work for work in works(plan) if work.name == name)
        yield work._replace(case="summary", name=label, contenders=_MAIN)


def _calls(_: _Sizes) -> Iterator[Work]:
    def work(name: str, size: int, build: Callable[[Scene], Step]) -> Work:
        return Work("call", name, size, build, (STOCK, HANDLES, DIRECT, OWN))

    def empty(call: Callable[[Any, int, int], Any]) -> Callable[[Scene], Step]:
        return lambda scene: Step(functools.partial(call, scene.rpc), lambda n: n, scene.callee)

    yield work("rpc_sync", 0, empty(lambda api, n, to: api.rpc_sync(to, _same, (n,))))
    yield work("rpc_async", 0, empty(lambda api, n, to: api.rpc_async(to, _same, (n,)).wait()))
    yield work(f"{_IN_FLIGHT} in flight", 0, _in_flight)
    yield work("remote", 0, empty(lambda api, n, to: api.remote(to, _same, (n,)).to_here()))
    yield work("method of an RRef", 0, _method)
    yield work("RRef as an argument", 0, _rref_argument)
    yield work("tensor", 256, lambda scene: _untouched(scene, pattern(256)))
    yield work("shared tensor", 1 << 20, lambda s: _untouched(s, s.shared(pattern(1 << 20))))
    leaves = {f"layer{i}": pattern(256) + i for i in range(_MANY)}
    yield work(f"dict of {_MANY}", 256 * _MANY, lambda scene: _untouched(scene, leaves))
    batch = TensorDict(leaves, batch_size=[])
    yield work(f"TensorDict of {_MANY}", 256 * _MANY, lambda scene: _untouched(scene, batch))


def _loans(sizes: _Sizes) -> Iterator[Work]:
    for size in sizes or (_ROW_SIZE,):
        for kind in ("plain", "shared"):
            build = functools.partial(_change_row, size, kind)
            yield Work("lend", f"row of a {kind} tensor", size, build, _MAIN)
    for size in sizes or _SIZES[-1:]:
        for kind in ("kept", "unmovable", "by_value", "array"):
            yield Work("lend", kind, size, functools.partial(_send, size, kind), _MAIN)


def _same(number: int) -> int:
    return number


class _Echo:
    def same(self, number: int) -> int:
        return number


def _method(scene: Scene) -> Step:
    rrefs = {callee: scene.rpc.remote(callee, _Echo) for callee in scene.callees}
    return Step(lambda n, to: rrefs[to].rpc_sync().same(n), lambda n: n, scene.callee)


def _owner_of(rref: Any) -> str:
    return str(rref.owner_name())


def _rref_argument(scene: Scene) -> Step:
    rref, name = scene.rpc.RRef(pattern(256)), scene.rpc.get_worker_info().name
    return Step(
        lambda _, to: scene.rpc.rpc_sync(to, _owner_of, (rref,)), lambda _: name, scene.callee
    )


def _count(value: Any) -> int:
    return value.numel() if isinstance(value, torch.Tensor) else len(value.keys())


def _untouched(scene: Scene, value: Any) -> Step:
    return Step(
        lambda _, to: scene.rpc.rpc_sync(to, _count, (value,)),
        lambda _: _count(value),
        scene.callee,
    )


def _held(holders: int, scene: Scene) -> Step:
    """Forked children hold the tensors that are sent, for as long as the step lives."""
    tensors = {number: scene.shared(pattern(256)) for number in range(_MANY)}
    step, (reader, writer), children = _untouched(scene, tensors), os.pipe(), []
    for _ in range(holders):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
            children.append(os.fork())
        if not children[-1]:
            os.close(writer)
            os._exit(len(os.read(reader, 1)))
    os.close(reader)
    weakref.finalize(step.run, _dismiss, writer, children)
    return step


def _dismiss(writer: int, children: list[int]) -> None:
    os.close(writer)
    for child in children:
        os.waitpid(child, 0)


def _in_flight(scene: Scene) -> Step:
    def run(number: int, _: None) -> list[int]:
        calls = [
            scene.rpc.rpc_async(scene.callee(i), _same, (number + i,)) for i in range(_IN_FLIGHT)
        ]
        return [call.wait() for call in calls]

    return Step(run, lambda n: list(range(n, n + _IN_FLIGHT)), calls=_IN_FLIGHT)


def _keep(tensor: torch.Tensor) -> None:
    kept["tensor"] = tensor
    tensor.sum()  # Its pages count as this worker's only once they have been read.


def _add_one() -> torch.Tensor:
    tensor: torch.Tensor = kept["tensor"]
    tensor[min(_ROW, len(tensor) - 1)] += 1
    return tensor


def _inplace(size: int, call: Callable[..., Any], scene: Scene) -> Step:
    width = min(_REFERENCE_SIDE, size // 4)
    tensor = torch.zeros(size // 4 // width, width)
    if scene.contender == NAMED:
        tensor = scene.name(tensor)
    elif scene.contender != STOCK and scene.plan.tensortype == "memmap":
        tensor = MemoryMappedTensor.from_tensor(tensor)
    elif scene.contender != STOCK:
        tensor = memmap_rpc.share(tensor)
    for callee in scene.callees:
        _remote(scene.rpc, callee, _keep, (tensor,))
    row, callees = min(_ROW, len(tensor) - 1), len(scene.callees)

    def observe(result: torch.Tensor) -> set[float]:
        seen = [result] if scene.contender == STOCK else [result, tensor]
        return {float(extreme) for each in seen for extreme in each[row].aminmax()}

    def expected(number: int) -> set[float]:
        # On stock RPC, each worker changes a copy of its own.
        return {-(-number // callees) if scene.contender == STOCK else number}

    return Step(lambda _, to: call(scene.rpc, to, _add_one), expected, scene.callee, observe)


def _add_to_row(tensor: torch.Tensor, row: int) -> float:
    return float(tensor[row].add_(1)[-1])


def _change_row(size: int, kind: str, scene: Scene) -> Step:
    """Stock RPC does less: its callee changes a copy, and nothing is sent back."""
    width = min(_REFERENCE_SIDE, size // 4)
    tensor = torch.zeros(size // 4 // width, width)
    if kind == "shared" or tensor.nbytes < 1 << 20:  # A small plain one would not be lent.
        tensor = scene.shared(tensor)
    row, is_stock = min(_ROW, len(tensor) - 1), scene.contender == STOCK
    return Step(
        lambda _, to: _remote(scene.rpc, to, _add_to_row, (tensor, row)),
        lambda number: (1, 0) if is_stock else (number, number),
        scene.callee,
        lambda result: (result, float(tensor[row, 0])),
    )


def _keep_and_sum(tensor: torch.Tensor) -> int:
    kept["tensor"] = tensor
    return checksum(tensor)


def _sum_array(array: Any) -> int:
    return checksum(torch.from_numpy(array))


def _send(size: int, kind: str, scene: Scene) -> Step:
    source = pattern(size)
    named = scene.name(source) if scene.contender == NAMED and kind == "fresh" else None
    if kind == "shared" or (kind == "reused" and scene.contender == NAMED):
        source = scene.shared(source)
    elif kind == "unmovable":
        source = torch.from_numpy(source.numpy())
    func = {"kept": _keep_and_sum, "array": _sum_array}.get(kind, checksum)

    def prepare(number: int) -> Any:
        tensor = source.clone() if kind == "fresh" else source
        tensor[0] = number
        if kind == "by_value" and scene.contender != STOCK:
            return memmap_rpc.by_value(tensor)
        return tensor.numpy() if kind == "array" else tensor

    def run(number: int, tensor: Any) -> Any:
        argument = tensor if named is None else named.copy_(tensor)
        return scene.rpc.rpc_sync(scene.callee(number), func, (argument,))

    return Step(run, functools.partial(expected_checksum, size), prepare)


def _stock_up(size: int, scene: Scene) -> None:
    kept["tensor"] = pattern(size)
    kept["named"] = scene.name(kept["tensor"]) if scene.contender == NAMED else None


def _fetch(number: int) -> Any:
    kept["tensor"][0] = number
    return kept["tensor"] if kept["named"] is None else kept["named"].copy_(kept["tensor"])


def _echo(size: int, scene: Scene) -> Step:
    for callee in scene.callees:
        scene.rpc.rpc_sync(callee, _stock_up, (size, scene))
    return Step(
        lambda n, _: checksum(scene.rpc.rpc_sync(scene.callee(n), _fetch, (n,))),
        functools.partial(expected_checksum, size),
    )


def _train(size: int, scene: Scene) -> Step:
    if scene.contender == OWN:
        return training.step(training.Api(rpc, rpc.autograd, rpc.DistributedOptimizer), size)
    autograd, optim = (
        importlib.import_module(f"torch.distributed.{m}") for m in ("autograd", "optim")
    )
    return training.step(training.Api(scene.rpc, autograd, optim.DistributedOptimizer), size)


def _split(split: splitting.Split, scene: Scene) -> Step:
    return splitting.step(split, None if scene.contender == ALONE else parallel)


_WORKS: dict[str, Callable[[_Sizes], Iterator[Work]]] = {
    "summary": _summary,
    "call": _calls,
    "inplace": lambda sizes: (
        Work("inplace", name, size, functools.partial(_inplace, size, call))
        for size in sizes or (4 * _REFERENCE_SIDE**2,)
        for name, call in (("remote", _remote), ("rpc_sync", _sync))
    ),
    "send": lambda sizes: (
        Work("send", kind, size, functools.partial(_send, size, kind))
        for size in sizes or _SIZES
        for kind in ("fresh", "reused", "shared")
    ),
    "lend": _loans,
    "holders": lambda _: (
        Work("holders", f"{n} other holders", 256 * _MANY, functools.partial(_held, n), _MAIN[1:])
        for n in (0, _HOLDERS)
    ),
    "echo": lambda sizes: (
        Work("echo", "result", size, functools.partial(_echo, size)) for size in sizes or _SIZES
    ),
    "train": lambda sizes: (
        Work("train", "step", size, functools.partial(_train, size), _MAIN)
        for size in sizes or training.SIZES
    ),
    "parallel": lambda sizes: (
        Work("parallel", each.name, each.size, functools.partial(_split, each), (*_MAIN, ALONE))
        for each in splitting.splits(sizes)
    ),
}
