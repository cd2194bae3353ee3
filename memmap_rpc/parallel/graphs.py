"""Plain `backward()` through a parallelized call.

The call has a distributed autograd context of its own, in which each worker saves the graph of its
part. One node of the caller's graph stands for the whole call, and runs a pass in that context.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from memmap_rpc._codec import by_value
from memmap_rpc._runtime import autograd
from memmap_rpc._runtime.autograd import Context
from memmap_rpc._util import private
from memmap_rpc.errors import MemmapRpcError
from memmap_rpc.parallel import waiting
from memmap_rpc.parallel.backend import Backend

Tensors = Sequence[torch.Tensor]
_Function: Any = torch.autograd.Function  # Its `apply` has no annotations.


class SavedGraph(NamedTuple):
    """What a worker tells the caller of its part."""

    context: Any  # An RRef, which keeps the graph.
    outputs: Tensors
    numbers: list[int]  # Those of the outputs.
    used: list[int]  # Those of the inputs that the outputs depend on.
    refusal: str | None


def join(backend: Backend, context_id: int) -> Context:
    def submit(rank: int, func: Any, args: tuple[Any, ...], timeout: float) -> Any:
        copies = tuple(by_value(arg) if type(arg) is dict else arg for arg in args)
        return backend.rpc_async(rank, func, copies, timeout=timeout)

    rank = backend.get_worker_info().id
    return Context.join(context_id, autograd.Worker(rank, rank, submit))[0]


def save(
    backend: Backend,
    context_id: int,
    caller: int,
    inputs: dict[int, torch.Tensor],
    outputs: Tensors,
) -> SavedGraph:
    """`inputs` has each tensor under the number that the caller gave it."""
    leaves = {id(leaf): leaf for leaf in autograd.leaves_of(outputs)}
    used = [number for number, tensor in inputs.items() if leaves.pop(id(tensor), None) is not None]
    refusal = None
    if leaves:
        refusal = (
            f"{complaint(leaves.popitem()[1])} Pass it, or its module, as an argument, or freeze "
            "it. If the function makes it and only needs it inside, use autograd.context()."
        )
    context = join(backend, context_id)
    context.receive(caller, used, [inputs[number] for number in used], as_leaves=True)
    return SavedGraph(backend.RRef(context), outputs, context.send(outputs), used, refusal)


def complaint(leaf: torch.Tensor) -> str:
    return (
        f"The result depends on a {type(leaf).__name__} of shape {tuple(leaf.shape)} that was not "
        "an argument, so its gradient would be lost."
    )


def connect(
    context: Context,
    graphs: Sequence[SavedGraph | None],
    inputs: dict[int, torch.Tensor],
    ranks: list[int],
    describe: waiting.Describe,
    timeout: float,
) -> None:
    """Join the parts' outputs to their inputs."""
    outputs, used, edges, kept = [], [], [], [context]
    for index, graph in enumerate(graphs):
        if graph is not None:
            refusal = graph.refusal and f"{describe(index)}: {graph.refusal}"
            outputs += [tensor.requires_grad_(False) for tensor in graph.outputs]
            edges += [((ranks[index], number), refusal) for number in graph.numbers]
            used += graph.used
            kept.append(graph.context)
    anchor = torch.empty(0, requires_grad=True)  # There may be no input.
    _WholeCall.apply((kept, edges, used, timeout), outputs, anchor, *map(inputs.get, used))


class _WholeCall(_Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], outputs: Tensors, *_: torch.Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(outputs)  # Having come inside a list, they join the graph in place.

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        kept, edges, used, timeout = ctx.call
        if torch.is_grad_enabled():
            raise MemmapRpcError(
                "create_graph=True cannot reach across a parallelized call. Take the inner "
                "gradient inside the function."
            )
        if not kept:
            raise MemmapRpcError(
                "Trying to backward through the graph a second time. Use retain_graph=True."
            )
        given = {}
        for (edge, refusal), grad in zip(edges, grads, strict=True):
            if grad is not None and refusal:
                raise MemmapRpcError(refusal)
            if grad is not None:
                given[edge] = grad
        retain = private.keeps_graph()
        found = autograd.backward(kept[0], (), retain, timeout, given)
        if not retain:  # The inputs may be a whole copy of a model.
            kept.clear()
        return None, None, None, *map(found.get, used)
