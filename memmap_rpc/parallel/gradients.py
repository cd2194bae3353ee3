"""Carrying gradients across the parts of a call, so that they equal those of one process.

In a distributed autograd context, the parts are calls like any other. Outside one, the call gets a
context of its own: see `graphs`. Lists of inputs and outputs travel in one message with the value
that holds them, and so arrive as the very tensors that are inside it.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from memmap_rpc import _memory as memory
from memmap_rpc._codec import Encoded, encode
from memmap_rpc._runtime import async_target
from memmap_rpc._runtime import autograd as core
from memmap_rpc.errors import MemmapRpcError
from memmap_rpc.parallel import autograd, backend, graphs, waiting
from memmap_rpc.parallel.backend import Backend
from memmap_rpc.parallel.graphs import Tensors

_CONSTANTS = frozenset({type(None), bool, int, float, str, bytes, FunctionType})
_IN_A_CONTEXT = (
    "Pass its module as an argument, and not as a global or in an RRef. If that worker updates it "
    "itself, call the backward of rpc.autograd or of torch.distributed.autograd."
)


class Tracker:
    """The caller's side of one call."""

    def __init__(self, rpc: Backend) -> None:
        self._rpc, self.is_on = rpc, torch.is_grad_enabled()
        self._autocast = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )
        self._outer = rpc.autograd_context() if self.is_on else None
        self._context = graphs.join(rpc) if self.is_on and self._outer is None else None
        self._sent: list[Any] = []
        self._inputs: dict[int, torch.Tensor] = {}

    def task(self, func: Any, args: Any, kwargs: Any) -> tuple[_Task, tuple[Any, ...]]:
        """The function and the arguments of the RPC for the next part."""
        is_own, how = self._rpc is backend.own, None
        inputs = _needing_grad(self._rpc, (func, args, kwargs)) if self.is_on else []
        if self._context is not None:
            numbers = self._context.send(inputs, with_gates=False)
            self._sent.append((func, args, kwargs))
            self._inputs.update(zip(numbers, inputs, strict=True))
            how = self._context.id, self._context.worker.rank, numbers
        elif self.is_on and not is_own:
            how = _for_torch().stand_ins_for(inputs)
        return _Task(func), (args, kwargs, is_own, self.is_on, self._autocast, inputs, how)

    def connect(
        self, replies: list[Any], ranks: list[int], describe: waiting.Describe, timeout: float
    ) -> list[Any]:
        """The results in `replies`, joined to the caller's graph."""
        results, links = zip(*replies, strict=True)
        if self._outer is not None:
            for index, (tie, stranger) in enumerate(links):
                is_remote = stranger is not None and ranks[index] != self._rpc.get_worker_info().id
                refusal = f"{describe(index)}: {stranger} {_IN_A_CONTEXT}" if is_remote else None
                autograd.note_part(self._outer, tie, refusal)
        elif self._context is not None and any(links):
            entries = [e for e in _encoded(self._rpc, self._sent).entries if e.scope is None]
            self._context.note_lent(e.source for e in entries if memory.is_shared(e.tensor))
            graphs.connect(self._context, links, self._inputs, ranks, describe, timeout)
        self._context, self._sent, self._inputs = None, [], {}
        return list(results)


class _Task(NamedTuple):
    """A worker's side of one part."""

    func: Callable[..., Any]

    def __call__(
        self,
        args: Any,
        kwargs: Any,
        is_own: bool,
        grad_is_on: bool,
        autocast: torch.dtype | None,
        inputs: Tensors,
        how: Any,
    ) -> tuple[Any, Any]:
        """The result, and what links it to the caller's graph.

        `how` has the call's own context, or the stand-ins for torch's, or else is None.
        """
        if type(how) is list:
            _for_torch().follow(inputs, how)
        casting = torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(grad_is_on), casting:
            result = self.func(*args, **kwargs)
        if async_target(self.func) is not None:
            result = result.wait()
        if any(x.is_leaf and x.grad is not None for x in inputs):
            raise MemmapRpcError(
                "The function called backward(), and the gradients would stay in this worker. "
                "Return the loss and call backward() on that, or end with zero_grad()."
            )
        if not grad_is_on:
            return result, None
        # A Parameter that was made here is a new leaf for the caller, as after a local call.
        rpc, given = backend.of_caller(is_own), set(map(id, inputs))
        found = _needing_grad(rpc, result)
        outputs = [x for x in found if id(x) in given or not isinstance(x, Parameter)]
        if type(how) is tuple:
            context_id, caller, numbers = how
            numbered = dict(zip(numbers, inputs, strict=True))
            return result, graphs.save(
                rpc, context_id, caller, numbered, outputs
            ) if outputs else None
        arrived = getattr(core.current.get(), "origins", ())
        leaves = core.leaves_of(outputs)
        stranger = next((x for x in leaves if isinstance(x, Parameter) and x not in arrived), None)
        tie = None if is_own else _for_torch().tie(inputs, outputs)
        return result, (tie, None if stranger is None else graphs.complaint(stranger))


def _for_torch() -> Any:
    return importlib.import_module("memmap_rpc._torch_rpc.gradients")


def _needing_grad(rpc: Backend, value: Any) -> list[torch.Tensor]:
    if _is_plainly_constant(value):
        return []
    encoded = _encoded(rpc, value)
    for module in (ref for ref in encoded.refs if isinstance(ref, torch.nn.Module)):
        if any(parameter.requires_grad for parameter in module.parameters()):
            raise MemmapRpcError(
                "A gradient cannot flow into a ScriptModule across workers. Send the module that "
                "it was made from, freeze it, or call under torch.no_grad()."
            )
    return core.needing_grad(encoded)


def _encoded(rpc: Backend, value: Any) -> Encoded:
    """With the ScriptModules set aside among the refs."""
    ref_types = rpc.DIALECT.ref_types | {torch.jit._script.RecursiveScriptModule}
    return encode(value, rpc.DIALECT._replace(ref_types=ref_types))


def _is_plainly_constant(value: Any, depth: int = 3) -> bool:
    """Spares the commonest values a trial pickling, which takes ten times as long."""
    kind = type(value)
    if kind is torch.Tensor:
        return not value.requires_grad
    if depth and kind in (tuple, list, dict):
        items = value.values() if kind is dict else value
        return all(_is_plainly_constant(item, depth - 1) for item in items)
    return kind in _CONSTANTS and (kind is not FunctionType or value.__closure__ is None)
