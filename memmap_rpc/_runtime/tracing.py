"""Calls that are made in an autograd context, and so record the tensors that they send.

A callee's part of a context is held by a ref that its first caller owns. So the end of the context
costs no message of its own, follows every call that was made in it, and also comes if that caller
dies.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from memmap_rpc._codec import Dialect, Encoded, Message, encode, is_same_memory, pack
from memmap_rpc._runtime import autograd
from memmap_rpc._runtime.autograd import Context
from memmap_rpc._runtime.client import Token
from memmap_rpc._runtime.refs import Ref, new_ref
from memmap_rpc.errors import MemmapRpcError

if TYPE_CHECKING:
    from memmap_rpc._runtime.peer import Peer

# The context's id, the sender's label, and the numbers of the tensors that require grad, and those.
# In one message with the value that holds them, these arrive as the very tensors inside it.
_Trace = tuple[int, Any, list[int], list[torch.Tensor]]


def pack_call(context: Context, to: Peer, call: tuple[Any, ...], timeout: float) -> tuple[Any, ...]:
    """The message and the refs of a request: the call's three parts, a trace and a hold."""
    if (hold := context.holds.get(to)) is None:
        ref_id = to.store(Message(), (), timeout, is_quiet=True)
        hold = new_ref(to, ref_id, Token(to, ref_id, ref_id), None)
        hold = context.holds.setdefault(to, hold)
    dialect = to.runtime.host.dialect
    encoded = _traced(context, encode(call, dialect), lambda trace: (*call, trace, hold), dialect)
    message = pack(encoded, to.for_arguments)
    if message.regions and torch.is_grad_enabled():
        data = [entry for entry in encoded.entries if not entry.needs_grad]
        context.note_shared(e.tensor for e in data if is_same_memory(e, to.for_arguments))
    return message, encoded.refs


def _traced(
    context: Context, trial: Encoded, with_trace: Callable[[_Trace], Any], dialect: Dialect
) -> Encoded:
    count = len(trial.entries) + len(trial.others)
    tensors = autograd.needing_grad(trial) if count and torch.is_grad_enabled() else []
    trace = context.id, context.worker.label, context.send(tensors), tensors
    encoded = encode(with_trace(trace), dialect)
    if tensors and len(encoded.entries) + len(encoded.others) != count:
        raise MemmapRpcError(
            "A gradient cannot flow through an object that makes new tensors as it is pickled. "
            "Send the tensors themselves."
        )
    return encoded


def open_result(result: Any, trace: _Trace) -> Any:
    if (context := autograd.find(trace[0])) is not None:
        context.receive(*trace[1:])
    return result


class Scope:
    """The callee's side of one such call."""

    __slots__ = ("context",)

    def __init__(self, trace: _Trace, hold: Ref) -> None:
        self.context, is_new = Context.join(trace[0], hold._owner.runtime.host.worker)
        if is_new:  # Only the first, or workers that call each other would hold each other.
            hold._owned.value = self.context  # type: ignore[union-attr]
        self.context.receive(*trace[1:])

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        outer = autograd.current.set(self.context)
        try:
            return func(*args, **kwargs)
        finally:
            autograd.current.reset(outer)

    def encode(self, result: Any, trial: Encoded, dialect: Dialect) -> Encoded:
        with torch.enable_grad():
            return _traced(self.context, trial, lambda trace: (result, trace), dialect)
