"""Distributed autograd, with torch's API."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from memmap_rpc._rpc.group import state
from memmap_rpc._runtime import autograd
from memmap_rpc._runtime.autograd import Context
from memmap_rpc._util.hooks import Hook
from memmap_rpc.errors import MemmapRpcError


class context:
    """Records the calls of this thread or task for a backward pass. Entering it gives its id."""

    def __enter__(self) -> int:
        group = state.joined_group()
        if autograd.current.get() is not None:
            raise MemmapRpcError("Already have an autograd context id for this thread.")
        # As in torch, the rank comes first. The rest differs from that of any predecessor's.
        context_id = group.info.id << 48 | secrets.randbits(48)
        self._context = Context.join(context_id, group.runtime.frontend.worker)[0]
        self._outer = autograd.current.set(self._context)
        return context_id

    def __exit__(self, *_: object) -> None:
        autograd.current.reset(self._outer)
        self._context.close()


@contextlib.contextmanager
def entered(context_id: int) -> Iterator[None]:
    outer = autograd.current.set(found(context_id))
    try:
        yield
    finally:
        autograd.current.reset(outer)


def found(context_id: int) -> Context:
    if (known := autograd.find(context_id)) is None:
        raise MemmapRpcError(
            f"Could not find autograd context with id: {context_id}. It has ended, or this worker "
            "was never called in it."
        )
    return known


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Add the gradients of the scalars `roots` to the context, in every worker that they reach."""
    if not (isinstance(roots, list | tuple) and all(isinstance(r, torch.Tensor) for r in roots)):
        raise TypeError(
            "backward(): incompatible function arguments. roots must be a list of tensors, such as "
            f"[loss], and not {type(roots).__name__}."
        )
    known = found(context_id)
    if not roots:
        raise MemmapRpcError("No tensors provided for gradient computation.")
    for position, root in enumerate(roots):
        if not root.requires_grad:
            raise MemmapRpcError(f"requires_grad not set on root {position}.")
        if root.numel() != 1:
            raise MemmapRpcError(f"Root {position} is not a scalar, all roots need to be scalar.")
        if root.grad_fn is None:
            raise MemmapRpcError(f"Root {position} does not have a valid gradient function.")
    timeout = state.joined_group().runtime.frontend.default_timeout()
    autograd.backward(known, roots, retain_graph, timeout)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradient of each of this worker's leaves that the context's passes have reached."""
    return dict(found(context_id).gradients)


ddp_forward_hook = Hook(DistributedDataParallel, "forward")


def ddp_forward(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    """Nothing else tells that DDP is going to average a parameter's gradient."""
    if (known := autograd.current.get()) is not None:
        known.replicated.update(p for p in self.parameters() if p.requires_grad)
    return ddp_forward_hook.stock(self, *args, **kwargs)
