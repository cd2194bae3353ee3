"""Distributed autograd that puts gradients where `torch.autograd` does.

A parallelized call needs none of this for its arguments. Use it when gradients must also cross an
RRef or another RPC.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from memmap_rpc._runtime import autograd as core
from memmap_rpc.errors import MemmapRpcError
from memmap_rpc.parallel import backend
from memmap_rpc.parallel.world import is_available

DistAutogradContext = getattr(backend.torchs(), "DistAutogradContext", core.Context)

__all__ = ["DistAutogradContext", "backward", "context", "get_gradients", "grad", "is_available"]

_Tensors = torch.Tensor | Sequence[torch.Tensor]

# For each open context and each part of a call: what makes it take part in a pass of torch's, and
# why such a pass would be wrong, if it would.
_ties: dict[int, list[tuple[torch.Tensor | None, str | None]]] = {}
# The asynchronous calls in each context of torch's. Its pass would hang on one that had no tie yet.
_calls: dict[int, list[Any]] = {}


@contextlib.contextmanager
def context() -> Iterator[int]:
    """Record the RPCs of this thread for a backward pass. Gives the id that the pass needs."""
    with backend.chosen().context() as context_id:
        _ties[context_id], _calls[context_id] = [], []
        try:
            yield context_id
        finally:
            del _ties[context_id], _calls[context_id]


def note_part(context_id: int, tie: torch.Tensor | None, refusal: str | None) -> None:
    _ties.get(context_id, []).append((tie, refusal))


def note_call(context_id: int, future: Any) -> None:
    _calls.get(context_id, []).append(future)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The sum of all the context's passes, for each of this worker's leaves."""
    return _keeper_of(context_id).get_gradients(context_id)  # type: ignore[no-any-return]


def _keeper_of(context_id: int) -> backend.Backend:
    return backend.own if core.find(context_id) else backend.torchs() or backend.own


def backward(
    autograd_ctx_id: int,
    tensors: _Tensors,
    retain_graph: bool = False,
    inputs: _Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of this worker's leaves, or of `inputs`."""
    wanted = None if inputs is None else set(_leaves(inputs))
    for leaf, gradient in _one_pass(autograd_ctx_id, tensors, retain_graph).items():
        if wanted is None or leaf in wanted:
            leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient


def grad(
    autograd_ctx_id: int,
    outputs: _Tensors,
    inputs: _Tensors,
    retain_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    """The gradients of `outputs` with respect to `inputs`, which are leaves of this worker."""
    leaves = _leaves(inputs)
    gradients = _one_pass(autograd_ctx_id, outputs, retain_graph)
    for position, leaf in enumerate(leaves):
        if leaf not in gradients and not allow_unused:
            raise RuntimeError(
                f"Input {position} was not used. Pass allow_unused=True to get None."
            )
    return tuple(map(gradients.get, leaves))


def _one_pass(context_id: int, roots: _Tensors, retain: bool) -> dict[torch.Tensor, torch.Tensor]:
    """The gradients of this pass alone. The context goes on holding the sum of all passes."""
    for future in _calls.get(context_id, ()):
        with contextlib.suppress(Exception):  # That is for whoever made the call to see.
            future.wait()
    ties = _ties.get(context_id, [])
    if refusal := next((refusal for _, refusal in ties if refusal), None):
        raise MemmapRpcError(refusal)
    earlier = {leaf: total.clone() for leaf, total in get_gradients(context_id).items()}
    for total in get_gradients(context_id).values():
        total.zero_()
    more = [tie for tie, _ in ties if tie is not None]
    _keeper_of(context_id).backward(context_id, [*_listed(roots), *more], retain)
    gradients = {}
    for leaf, total in get_gradients(context_id).items():
        gradients[leaf] = total.clone()
        if leaf in earlier:
            total += earlier[leaf]
    return gradients


def _listed(tensors: _Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _leaves(inputs: _Tensors) -> list[torch.Tensor]:
    leaves = _listed(inputs)
    if not leaves or not all(leaf.is_leaf and leaf.requires_grad for leaf in leaves):
        raise ValueError("inputs must be one or more leaf tensors that require grad.")
    return leaves
