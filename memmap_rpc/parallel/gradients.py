"""Carrying gradients across the parts of a call, so that they equal those of one process.

Outside a distributed autograd context, each worker keeps the graph of its part on a tape (see
`tapes`). Inside one, torch records the calls itself, but needs help twice. A Parameter is pickled
without its gradient, so a stand-in goes with it. And torch drops the gradient of a tensor that went
to any call whose result is unused, so each part also returns a *tie*, for `autograd.backward`.

Lists of inputs and outputs travel in one pickle with the value that holds them, and so arrive as
the very tensors that are inside it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from memmap_rpc import _memory as memory
from memmap_rpc import _torch_rpc as core
from memmap_rpc.errors import MemmapRpcError
from memmap_rpc.parallel import autograd, tapes, waiting, world
from memmap_rpc.parallel.tapes import Function, Tensors

_CONSTANTS = frozenset({type(None), bool, int, float, str, bytes, FunctionType})


class Tracker:
    """The caller's side of one call."""

    def __init__(self) -> None:
        self.is_on = torch.is_grad_enabled()
        self._autocast = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )
        self._context = core.autograd_context() if self.is_on else None
        self._sent: list[tuple[Any, Tensors]] = []

    def task(self, func: Any, args: Any, kwargs: Any) -> tuple[_Task, tuple[Any, ...]]:
        """The function and the arguments of the RPC for the next part."""
        inputs = _needing_grad((func, args, kwargs)) if self.is_on else []
        self._sent.append(((func, args, kwargs), inputs))
        stand_ins = None
        if self._context is not None:
            stand_ins = [_StandIn.apply(x) for x in inputs if isinstance(x, Parameter)]
        return _Task(func), (args, kwargs, self.is_on, self._autocast, inputs, stand_ins)

    def connect(
        self, replies: list[Any], ranks: list[int], describe: waiting.Describe, timeout: float
    ) -> list[Any]:
        """The results in `replies`, joined to the caller's graph."""
        sent, self._sent = self._sent, []
        results, links = zip(*replies, strict=True)
        if self._context is not None:
            for index, (tie, stranger) in enumerate(links):
                is_remote = stranger is not None and ranks[index] != world.get_rank()
                refusal = f"{describe(index)}: {stranger} {_IN_A_CONTEXT}" if is_remote else None
                autograd.tie(self._context, tie, refusal)
        elif any(links):
            entries = core.tensors_in([value for value, _ in sent])
            live = [e.source for e in entries if e.scope is None and memory.is_shared(e.tensor)]
            tapes.connect(links, [inputs for _, inputs in sent], live, ranks, describe, timeout)
        return list(results)


_IN_A_CONTEXT = (
    "Pass its module as an argument, and not as a global or in an RRef. If that worker updates it "
    "itself, call torch.distributed.autograd.backward."
)


class _Task(NamedTuple):
    """A worker's side of one part."""

    func: Callable[..., Any]

    def __call__(
        self,
        args: Any,
        kwargs: Any,
        grad_is_on: bool,
        autocast: torch.dtype | None,
        inputs: Tensors,
        stand_ins: Tensors | None,
    ) -> tuple[Any, Any]:
        """The result, and what links it to the caller's graph."""
        if stand_ins:
            parameters = [x for x in inputs if isinstance(x, Parameter)]
            for parameter, stand_in in zip(parameters, stand_ins, strict=True):
                _Follow.apply([parameter.requires_grad_(False)], stand_in)
        casting = torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(grad_is_on), casting:
            result = self.func(*args, **kwargs)
        if core.async_target(self.func) is not None:
            result = result.wait()
        if any(x.is_leaf and x.grad is not None for x in inputs):
            raise MemmapRpcError(
                "The function called backward(), and the gradients would stay in this worker. "
                "Return the loss and call backward() on that, or end with zero_grad()."
            )
        # A Parameter that was made here is a new leaf for the caller, as after a local call.
        given = set(map(id, inputs))
        found = _needing_grad(result) if grad_is_on else ()
        outputs = [x for x in found if id(x) in given or not isinstance(x, Parameter)]
        if stand_ins is None:
            return result, tapes.record(inputs, outputs) if outputs else None
        if any(isinstance(x, Parameter) for x in outputs):
            raise MemmapRpcError(
                "A Parameter cannot be returned with its gradient inside autograd.context(). "
                "Return parameter.clone(), or parameter.detach()."
            )
        strangers = [leaf for leaf in tapes.leaves_of(outputs) if isinstance(leaf, Parameter)]
        tie = _Tie.apply(*inputs, *outputs) if inputs or outputs else None
        return result, (tie, tapes.complaint(strangers[0]) if strangers else None)


def _needing_grad(value: Any) -> list[torch.Tensor]:
    if _is_plainly_constant(value):
        return []
    entries = [entry for entry in core.tensors_in(value, _refuse_script) if entry.needs_grad]
    if any(entry.scope is not None for entry in entries):
        raise MemmapRpcError(
            "A gradient cannot flow through by_value() or a subclass of Tensor. Send a plain "
            "tensor or Parameter without by_value, detach it, or call under torch.no_grad()."
        )
    return [entry.source for entry in entries]


def _refuse_script(module: torch.nn.Module) -> None:
    if any(parameter.requires_grad for parameter in module.parameters()):
        raise MemmapRpcError(
            "A gradient cannot flow into a ScriptModule across workers. Send the module that it "
            "was made from, freeze it, or call under torch.no_grad()."
        )


def _is_plainly_constant(value: Any, depth: int = 3) -> bool:
    """Spares the commonest values a trial pickling, which takes ten times as long."""
    kind = type(value)
    if kind is torch.Tensor:
        return not value.requires_grad
    if depth and kind in (tuple, list, dict):
        items = value.values() if kind is dict else value
        return all(_is_plainly_constant(item, depth - 1) for item in items)
    return kind in _CONSTANTS


class _StandIn(Function):
    """Has the shape and the gradient of a Parameter, and one element of data."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor) -> torch.Tensor:
        return parameter.new_empty_strided(parameter.shape, [0] * parameter.ndim).zero_()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


class _Follow(Function):
    """Sends the gradient of a Parameter that has arrived to its stand-in, in place."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensors, _: torch.Tensor) -> torch.Tensor:
        return parameter[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, grad


class _Tie(Function):
    """Depends on tensors, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.count = len(tensors)
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        return (None,) * ctx.count
