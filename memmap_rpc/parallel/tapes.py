"""Backward through a parallelized call, with no distributed autograd context.

Each worker keeps the graph of its part on a *tape*. One node of the caller's graph stands for the
whole call, and its backward plays all tapes at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import rpc

from memmap_rpc._codec import by_value
from memmap_rpc.errors import MemmapRpcError
from memmap_rpc.parallel import waiting

Tensors = Sequence[torch.Tensor]
Grads = Sequence[torch.Tensor | None]
Function: Any = torch.autograd.Function  # Its `apply` has no annotations.


class Link(NamedTuple):
    """What a worker tells the caller of its tape."""

    tape: Any  # An RRef.
    outputs: Tensors
    used: list[int]  # The positions of the inputs that the outputs depend on.


class _Tape:
    def __init__(self, inputs: Tensors, outputs: Tensors, refusal: str | None) -> None:
        self.inputs, self.outputs, self.refusal = inputs, outputs, refusal


def record(inputs: Tensors, outputs: Tensors) -> Link:
    leaves = {id(leaf): leaf for leaf in leaves_of(outputs)}
    used = [at for at, tensor in enumerate(inputs) if leaves.pop(id(tensor), None) is not None]
    refusal = None
    if leaves:
        refusal = (
            f"{complaint(leaves.popitem()[1])} Pass it, or its module, as an argument, or freeze "
            "it. If the function makes it and only needs it inside, use autograd.context()."
        )
    return Link(rpc.RRef(_Tape([inputs[at] for at in used], outputs, refusal)), outputs, used)


def complaint(leaf: torch.Tensor) -> str:
    return (
        f"The result depends on a {type(leaf).__name__} of shape {tuple(leaf.shape)} that was not "
        "an argument, so its gradient would be lost."
    )


def leaves_of(outputs: Tensors) -> list[torch.Tensor]:
    leaves = [output for output in outputs if output.is_leaf]
    seen = {output.grad_fn for output in outputs if not output.is_leaf}
    pending: list[Any] = list(seen)
    while pending:
        if isinstance(leaf := getattr(node := pending.pop(), "variable", None), torch.Tensor):
            leaves.append(leaf)
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return leaves


def _play(rref: Any, grads: Grads, keep: bool) -> Grads:
    tape: _Tape = rref.local_value()
    if tape.refusal:
        raise MemmapRpcError(tape.refusal)
    inputs, outputs = tape.inputs, tape.outputs
    if not keep:  # The inputs may be a whole copy of a model.
        tape.inputs = tape.outputs = ()
        tape.refusal = "Trying to backward through the graph a second time. Use retain_graph=True."
    pairs = [pair for pair in zip(outputs, grads, strict=True) if pair[1] is not None]
    roots, given = zip(*pairs, strict=True)
    return torch.autograd.grad(roots, inputs, given, retain_graph=keep, allow_unused=True)


def connect(
    links: Sequence[Link | None],
    inputs: Sequence[Tensors],
    live: Tensors,
    ranks: list[int],
    describe: waiting.Describe,
    timeout: float,
) -> None:
    """Join the parts' outputs to their inputs. The tapes read the `live` tensors where they lie."""
    parts = {index: link for index, link in enumerate(links) if link is not None}
    outputs = [tensor.requires_grad_(False) for link in parts.values() for tensor in link.outputs]
    used = [inputs[index][at] for index, link in parts.items() for at in link.used]
    tapes = {index: (link.tape, len(link.used), len(link.outputs)) for index, link in parts.items()}
    versions = [(tensor, tensor._version) for tensor in live if not tensor.is_inference()]
    anchor = torch.empty(0, requires_grad=True)  # There may be no input.
    _WholeCall.apply(_Player(tapes, versions, ranks, describe, timeout), outputs, anchor, *used)


class _Player(NamedTuple):
    tapes: dict[int, tuple[Any, int, int]]  # By part: an RRef, and how many inputs and outputs.
    versions: list[tuple[torch.Tensor, int]]
    ranks: list[int]
    describe: waiting.Describe
    timeout: float

    def play(self, grads: Grads) -> Grads:
        for tensor, version in self.versions:
            if tensor._version != version:
                raise MemmapRpcError(
                    f"A shared argument of shape {tuple(tensor.shape)} was changed in place after "
                    "the call, and backward() may need its old values. Send a clone of it."
                )
        if not (keep := torch._C._autograd._get_current_graph_task_keep_graph()):
            self.versions.clear()
        remaining, calls = iter(grads), {}
        for part, (rref, _, n_outputs) in self.tapes.items():
            own = list(itertools.islice(remaining, n_outputs))
            if any(grad is not None for grad in own):
                args = rref, by_value(own), keep
                calls[part] = rpc.rpc_async(self.ranks[part], _play, args, timeout=self.timeout)
        parts = list(calls)
        played = waiting.results_of([*calls.values()], lambda index: self.describe(parts[index]))
        found = dict(zip(parts, played, strict=True))
        return [g for part, (_, n, _) in self.tapes.items() for g in found.get(part, [None] * n)]


class _WholeCall(Function):
    @staticmethod
    def forward(ctx: Any, player: _Player, outputs: Tensors, *_: torch.Tensor) -> Any:
        ctx.player = player
        ctx.set_materialize_grads(False)
        return tuple(outputs)  # Having come inside a list, they join the graph in place.

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise MemmapRpcError(
                "create_graph=True cannot reach across a parallelized call. Take the inner "
                "gradient inside the function."
            )
        return None, None, None, *ctx.player.play(grads)
