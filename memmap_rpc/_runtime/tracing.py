"""Calls that are made in an autograd context, and so record the tensors that they send.

A callee's part of a context is held by a ref that its first caller owns. So the end of the context
costs no message of its own, follows every call that was made in it, and also comes if that caller
dies.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from memmap_rpc._codec import Dialect, Encoded, Message, encode, is_same_memory, pack
from memmap_rpc._runtime import autograd
from memmap_rpc._runtime.autograd import Context
from memmap_rpc._runtime.client import Token
from memmap_rpc._runtime.naming import name_of
from memmap_rpc._runtime.protocols import PeerLike
from memmap_rpc._runtime.refs import Ref, new_ref
from memmap_rpc.errors import MemmapRpcError

# The context's id, the sender's label, the numbers of the tensors that require grad, those tensors,
# and the tensors that are aliases. Under `no_grad` there are no numbers. In one message with the
# value that holds them, the tensors arrive as the very ones inside it.
_Trace = tuple[int, Any, list[int] | None, list[torch.Tensor], list[torch.Tensor]]


def pack_call(
    context: Context, to: PeerLike, call: tuple[Any, ...], timeout: float
) -> tuple[Any, ...]:
    """The message and the refs of a request: the call's three parts, a trace and a hold."""
    if (hold := context.holds.get(to)) is None:
        ref_id = to.store(Message(), (), timeout, is_quiet=True)
        hold = new_ref(to, ref_id, Token(to, ref_id, ref_id), None)
        hold = context.holds.setdefault(to, hold)
    dialect, policy, is_on = to.runtime.frontend.dialect, to.for_arguments, torch.is_grad_enabled()
    trial = encode(call, dialect)
    encoded = _traced(context, is_on, trial, lambda trace: (*call, trace, hold), dialect)
    message = pack(encoded, policy, to.device_map)
    message.function = name_of(*call[:2])
    if message.regions and is_on:
        data = [entry for entry in encoded.entries if not entry.needs_grad]
        context.note_shared(entry.tensor for entry in data if is_same_memory(entry, policy))
    return message, encoded.refs


def _traced(
    context: Context,
    is_on: bool,
    trial: Encoded,
    with_trace: Callable[[_Trace], Any],
    dialect: Dialect,
) -> Encoded:
    sender, count = (context.id, context.worker.label), len(trial.entries) + len(trial.others)
    if not is_on:
        sources = [e.source for e in trial.entries if e.needs_grad and e.scope is None]
        return encode(with_trace((*sender, None, [*sources, *trial.others], [])), dialect)
    tensors = autograd.needing_grad(trial) if count else []
    aliases = autograd.aliases_in(trial) if tensors and count > 1 else []
    encoded = encode(with_trace((*sender, context.send(tensors), tensors, aliases)), dialect)
    if tensors and len(encoded.entries) + len(encoded.others) != count:
        raise MemmapRpcError(
            "A gradient cannot flow through an object that makes new tensors as it is pickled. "
            "Send the tensors themselves."
        )
    return encoded


def open_result(result: Any, trace: _Trace) -> Any:
    context_id, sender, numbers, tensors, aliases = trace
    if numbers is None:
        for tensor in tensors:
            tensor.requires_grad_(isinstance(tensor, torch.nn.Parameter))
    elif (context := autograd.find(context_id)) is not None:
        context.receive(sender, numbers, tensors, aliases)
    return result


class Scope:
    """The callee's side of one such call. The function runs in its caller's grad mode."""

    __slots__ = ("context", "grad_is_on")

    def __init__(self, trace: _Trace, hold: Ref) -> None:
        context_id, sender, numbers, tensors, aliases = trace
        self.context, is_new = Context.join(context_id, hold._owner.runtime.frontend.worker)
        if is_new:  # Only the first, or workers that call each other would hold each other.
            hold._owned.value = self.context  # type: ignore[union-attr]
        self.grad_is_on = numbers is not None
        if numbers:
            self.context.receive(sender, numbers, tensors, aliases)

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        outer = autograd.current.set(self.context)
        try:
            if self.grad_is_on:
                return func(*args, **kwargs)
            with torch.no_grad():
                return func(*args, **kwargs)
        finally:
            autograd.current.reset(outer)

    def encode(self, result: Any, trial: Encoded, dialect: Dialect) -> Encoded:
        with torch.enable_grad():
            return _traced(self.context, self.grad_is_on, trial, lambda t: (result, t), dialect)
