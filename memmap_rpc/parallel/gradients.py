"""Carrying gradients across the parts of a call, so that they equal those of one process.

In a distributed autograd context, the parts are calls like any other. Outside one, the call gets a
context of its own: see `graphs`. Lists of inputs and outputs travel in one message with the value
that holds them, and so arrive as the very tensors that are inside it.
"""

from __future__ import annotations

import contextlib
import secrets
from typing import Any

import torch
from torch.nn import Parameter

from memmap_rpc._codec import Encoded, encode, is_same_memory
from memmap_rpc._runtime import async_target, choice
from memmap_rpc._runtime import autograd as core
from memmap_rpc._util import private
from memmap_rpc.errors import MemmapRpcError
from memmap_rpc.parallel import autograd, backend, buffers, functions, graphs, waiting
from memmap_rpc.parallel.backend import Backend
from memmap_rpc.parallel.graphs import Tensors
from memmap_rpc.parallel.nests import is_plainly_constant

_NOTHING = Encoded(b"")
_IN_A_CONTEXT = (
    "Pass its module as an argument, and not as a global or in an RRef. If that worker updates it "
    "itself, call the backward of rpc.autograd or of torch.distributed.autograd."
)


class Tracker:
    """The caller's side of one call."""

    def __init__(self, rpc: Backend, rank: int) -> None:
        self._rpc, self._rank, self.is_on = rpc, rank, torch.is_grad_enabled()
        self._autocast = (
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        )
        self._outer = rpc.autograd_context() if self.is_on else None
        self._context_id = secrets.randbits(63) if self.is_on and self._outer is None else None
        self._sent: list[Any] = []
        self._inputs: dict[int, torch.Tensor] = {}
        self._buffers: list[Tensors] = []  # For each part, those that no earlier one has.

    def task(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """The arguments of `run_part` for the next part."""
        is_own, how = self._rpc is backend.own, None
        encoded = _encoded(self._rpc, (func, args, kwargs))
        inputs, copied = _needing_grad(encoded) if self.is_on else [], buffers.copied_in(encoded)
        taken = {id(buffer) for earlier in self._buffers for buffer in earlier}
        self._buffers.append([buffer for buffer in copied if id(buffer) not in taken])
        watched = (self._buffers[-1], copied) if copied else None
        if self._context_id is not None:
            numbers = core.new_numbers(len(inputs))
            self._sent.append((func, args, kwargs))
            self._inputs.update(zip(numbers, inputs, strict=True))
            how = self._context_id, self._rank, numbers
        elif self.is_on and not is_own:
            how = _for_torch().shadows_for(inputs)
        return func, args, kwargs, is_own, self.is_on, self._autocast, inputs, how, watched

    def expect(self, future: Any) -> None:
        """Say that `connect` will come later, but before `future` ends."""
        if self._outer is not None and self._rpc is not backend.own:
            autograd.note_call(self._outer, future)

    def connect(
        self, replies: list[Any], ranks: list[int], describe: waiting.Describe, timeout: float
    ) -> list[Any]:
        """The results in `replies`, joined to the caller's graph."""
        results, links, changes = zip(*replies, strict=True)
        for own, changed in zip(self._buffers, changes, strict=True):
            buffers.apply(own, changed or {})
        if self._outer is not None:
            for index, (tie, stranger) in enumerate(links):
                is_remote = stranger is not None and ranks[index] != self._rank
                refusal = f"{describe(index)}: {stranger} {_IN_A_CONTEXT}" if is_remote else None
                autograd.note_part(self._outer, tie, refusal)
        elif self._context_id is not None and any(links):
            context = graphs.join(self._rpc, self._context_id)
            sent, policy = _set_aside(self._rpc, self._sent), choice.settings.for_arguments
            context.note_shared(e.source for e in sent.entries if is_same_memory(e, policy))
            graphs.connect(context, links, self._inputs, ranks, describe, timeout)
        self._sent, self._inputs = [], {}
        return list(results)


def run_part(
    func: Any,
    args: Any,
    kwargs: Any,
    is_own: bool,
    grad_is_on: bool,
    autocast: torch.dtype | None,
    inputs: Tensors,
    how: Any,
    watched: tuple[Tensors, Tensors] | None,
) -> tuple[Any, Any, Any]:
    """A worker's side of one part. Returns the result, its link to the caller's graph, and buffers.

    `how` has the call's own context, or the shadows for torch's, or else is None.
    """
    if type(func) is tuple:
        func = functions.find(func)
    if type(how) is list:
        _for_torch().follow(inputs, how)
    before = watched and buffers.before_part(*watched)
    if autocast or grad_is_on != torch.is_grad_enabled():
        casting = torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(grad_is_on), casting:
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    if async_target(func) is not None:
        result = result.wait()
    if inputs and any(x.is_leaf and x.grad is not None for x in inputs):
        raise MemmapRpcError(
            "The function called backward(), and the gradients would stay in this worker. "
            "Return the loss and call backward() on that, or end with zero_grad()."
        )
    changed = watched and buffers.changes(watched[0], before or ())
    if not grad_is_on or (type(how) is tuple and is_plainly_constant(result)):
        return result, None, changed
    return result, _link(result, is_own, inputs, how), changed


def _link(result: Any, is_own: bool, inputs: Tensors, how: Any) -> Any:
    # A Parameter that was made here is a new leaf for the caller, as after a local call.
    rpc, given = backend.of_caller(is_own), set(map(id, inputs))
    found = _needing_grad(_encoded(rpc, result))
    outputs = [x for x in found if id(x) in given or not isinstance(x, Parameter)]
    if type(how) is tuple:
        context_id, caller, numbers = how
        numbered = dict(zip(numbers, inputs, strict=True))
        return graphs.save(rpc, context_id, caller, numbered, outputs) if outputs else None
    arrived = getattr(core.current.get(), "origins", ())
    leaves = core.leaves_of(outputs)
    stranger = next((x for x in leaves if isinstance(x, Parameter) and x not in arrived), None)
    tie = None if is_own else _for_torch().tie(inputs, outputs)
    return tie, None if stranger is None else graphs.complaint(stranger)


def _for_torch() -> Any:
    from memmap_rpc._torch_rpc import gradients  # Torch may have no RPC.

    return gradients


def _needing_grad(encoded: Encoded) -> list[torch.Tensor]:
    for module in (ref for ref in encoded.refs if isinstance(ref, torch.nn.Module)):
        if any(parameter.requires_grad for parameter in module.parameters()):
            raise MemmapRpcError(
                "A gradient cannot flow into a ScriptModule across workers. Send the module that "
                "it was made from, freeze it, or call under torch.no_grad()."
            )
    return core.needing_grad(encoded)


def _encoded(rpc: Backend, value: Any) -> Encoded:
    return _NOTHING if is_plainly_constant(value) else _set_aside(rpc, value)


def _set_aside(rpc: Backend, value: Any) -> Encoded:
    """With the ScriptModules among the refs."""
    ref_types = rpc.DIALECT.ref_types | {private.ScriptModule}
    return encode(value, rpc.DIALECT._replace(ref_types=ref_types))
