"""What torch's distributed autograd lacks for `parallel`, when a call is made in its context.

Torch pickles a Parameter without its gradient, so a *shadow* goes with it. And it drops the
gradient of a tensor that went to any call whose result is unused, so each part also returns a
*tie*, which the backward pass takes as one more root. Torch also sends zeros back for whatever is
unused, which an infinite slope turns into NaN. So a gradient of only zeros counts as none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Parameter

from memmap_rpc.errors import MemmapRpcError

_Tensors = Sequence[torch.Tensor]
_Function: Any = torch.autograd.Function  # Its `apply` has no annotations.


def shadows_for(inputs: _Tensors) -> list[torch.Tensor]:
    _stop_zeros(inputs)
    return [_Shadow.apply(x) for x in inputs if isinstance(x, Parameter)]


def follow(inputs: _Tensors, shadows: _Tensors) -> None:
    """In the callee, have the gradient of each Parameter among `inputs` go to its shadow."""
    parameters = [x for x in inputs if isinstance(x, Parameter)]
    for parameter, shadow in zip(parameters, shadows, strict=True):
        _Follow.apply([parameter.requires_grad_(False)], shadow)


def tie(inputs: _Tensors, outputs: _Tensors) -> torch.Tensor | None:
    if any(isinstance(x, Parameter) for x in outputs):
        raise MemmapRpcError(
            "A Parameter cannot be returned with its gradient inside autograd.context(). "
            "Return parameter.clone(), or parameter.detach()."
        )
    _stop_zeros(outputs)
    return _Tie.apply(*inputs, *outputs) if inputs or outputs else None


def _stop_zeros(tensors: _Tensors) -> None:
    for node in {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}:
        node.register_prehook(_without_zeros)


def _without_zeros(grads: Sequence[torch.Tensor | None]) -> Any:
    return tuple(None if grad is None or not grad.any() else grad for grad in grads)


class _Shadow(_Function):
    """Has the shape and the gradient of a Parameter, and one element of data."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor) -> torch.Tensor:
        return parameter.new_empty_strided(parameter.shape, [0] * parameter.ndim).zero_()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


class _Follow(_Function):
    """Sends the gradient of a Parameter that has arrived to its shadow, in place."""

    @staticmethod
    def forward(ctx: Any, parameter: _Tensors, _: torch.Tensor) -> torch.Tensor:
        return parameter[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, grad


class _Tie(_Function):
    """Depends on tensors, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.count = len(tensors)
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        return (None,) * ctx.count
