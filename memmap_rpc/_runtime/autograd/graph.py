"""The two ends of an edge as nodes of torch's graph, and the walk over that graph."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from memmap_rpc._util import private
from memmap_rpc.errors import MemmapRpcError

Edge = tuple[Hashable, int]  # The sender, and the number that it gave the tensor.
Function: Any = torch.autograd.Function  # Its `apply` has no annotations.

# Makes a node that has no input require grad. It never gets one.
_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class RunningPass(Protocol):
    """What the nodes ask of the pass that is running them."""

    leaves: dict[Any, torch.Tensor]  # By node.
    hidden_leaves: list[Any]

    def await_gradient(self, number: int) -> torch.Tensor | None: ...
    def give(self, edge: Edge, gradient: torch.Tensor | None) -> None: ...


class _Running(threading.local):
    backward: RunningPass | None = None


running = _Running()


class Gate(Function):
    """Its backward waits for the gradient of a tensor that was sent."""

    @staticmethod
    def forward(ctx: Any, number: int, sent: torch.Tensor) -> torch.Tensor:
        ctx.number, ctx.device = number, sent.device
        return _ANCHOR.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        gradient = _current_pass().await_gradient(ctx.number)
        return None, None if gradient is None else gradient.to(ctx.device)


class Arrival(Function):
    """Its backward passes on the gradient of a tensor that was received."""

    @staticmethod
    def forward(ctx: Any, facts: tuple[int, Edge, int], held: list[torch.Tensor], _: Any) -> Any:
        ctx.context_id, ctx.edge, ctx.earlier_sends = facts
        ctx.set_materialize_grads(False)
        return held[0]  # Having come inside a list, it joins the graph in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        _current_pass().give(ctx.edge, gradient)
        return None, None, None


# Function.apply itself spends 3 us on functorch.
_new_gate, _new_arrival = super(Function, Gate).apply, super(Function, Arrival).apply
ARRIVAL_NODE = Arrival._backward_cls


def add_gate(number: int, tensor: torch.Tensor) -> torch.Tensor:
    """A scalar whose backward leads through a new gate to `tensor` as it is now."""
    token: Any = _new_gate(number, tensor)
    token.grad_fn._set_sequence_nr(number)
    return token  # type: ignore[no-any-return]


def add_arrival(context_id: int, edge: Edge, earlier_sends: int, tensor: torch.Tensor) -> None:
    _new_arrival((context_id, edge, earlier_sends), [tensor.requires_grad_(False)], _ANCHOR)


def sent_through(gate: torch.Tensor) -> Any:
    """The node of the tensor that a gate was made for."""
    return gate.grad_fn.next_functions[0][0]  # type: ignore[union-attr]


def _current_pass() -> RunningPass:
    if running.backward is None:
        raise MemmapRpcError(
            "backward() has reached a tensor that came from another worker in a distributed "
            "autograd context. Call autograd.backward(context_id, [loss]) inside that context, or "
            "detach the tensor."
        )
    return running.backward


def walk(nodes: Iterable[Any], seen: set[Any]) -> Iterator[Any]:
    """These nodes and all that they depend on, as far as they are new to `seen`."""
    pending = [node for node in set(nodes) if node not in seen]
    seen.update(pending)
    while pending:
        yield (node := pending.pop())
        if type(node) is not ARRIVAL_NODE:
            for parent, _ in node.next_functions:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    pending.append(parent)


def leaf_of(node: Any) -> torch.Tensor | None:
    return node.variable if type(node) is private.AccumulateGrad else None


def leaves_of(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    nodes = walk([output.grad_fn for output in outputs if not output.is_leaf], set())
    found = [leaf for node in nodes if (leaf := leaf_of(node)) is not None]
    return [output for output in outputs if output.is_leaf] + found
