"""Calls that stay on TensorPipe, and still follow the sharing rule.

TensorPipe can carry neither descriptors nor the runtime's refs. A message that has any is stored
with its receiver, as the value of a ref, and TensorPipe carries that ref's id.
"""

from __future__ import annotations

import functools
import pickle
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed import rpc

from memmap_rpc import _codec as codec
from memmap_rpc._codec import Delivery, Encoded, Policy
from memmap_rpc._runtime import (
    UNSET_TIMEOUT,
    Failure,
    Later,
    Peer,
    Ref,
    Token,
    choice,
    execute,
    note_kept,
)
from memmap_rpc._torch_rpc import failures, internals
from memmap_rpc._torch_rpc.group import Member, state
from memmap_rpc._torch_rpc.rrefs import DIALECT, STOCK_DIALECT, allow_as_result
from memmap_rpc.errors import BrokenError, SharingError

_Parts = tuple[Any, list[torch.Tensor]]  # A pickle and its table of tensors.
_Worker = tuple[str, str] | None  # The address and the name of one on this host.
# The body or, if it was stored, the ref's id; the tensors and the RRefs that torch is to carry.
_Envelope = tuple[bytes | int, list[torch.Tensor], list[Any]]


class Request:
    """A call as torch's `rpc_sync`, `rpc_async` and `remote` hand it to their pickler."""

    __slots__ = ("args", "func", "kwargs")

    def __init__(self, func: Any, args: Any, kwargs: Any) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs

    def __reduce__(self) -> tuple[Any, ...]:
        return internals.PythonUDF, (self.func, self.args, self.kwargs)


class _Deferred(NamedTuple):
    """Unpickles as `function(*args)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


class _Serialized(NamedTuple):
    """A result that is ready for TensorPipe."""

    parts: _Parts

    def __reduce__(self) -> tuple[Any, ...]:  # For a worker whose own hook has been removed.
        return _load_as_stock, self.parts


def serialize(obj: Any) -> _Parts:
    """Torch calls this for each request, each reply, and each value that its `to_here` fetches."""
    if type(obj) is Request:
        return obj, []  # Put off until the destination is known.
    if type(obj) is _Serialized:
        return obj.parts
    if state.group is None:
        return _stock_parts(obj)
    # A result for a call that torch made by itself, and for a caller that it does not name.
    allow_as_result(obj)
    entries = codec.encode(obj, DIALECT).entries
    if any(codec.is_promised(entry, choice.settings.for_results) for entry in entries):
        box = _Box(obj)
        _boxes[id(box)] = box
        return _stock_parts(_Deferred(_collect, (rpc.RRef(box), id(box))))
    return _copies(obj)


class _Box:
    """Holds a result until its receiver has collected it, or has dropped the box's RRef."""

    def __init__(self, value: Any) -> None:
        self.contents = [value]


_boxes: weakref.WeakValueDictionary[int, _Box] = weakref.WeakValueDictionary()


def _collect(rref: Any, key: int) -> Any:
    """Come back for a result with shared tensors, by a call that says who is asking."""
    group = state.joined_group()
    member: Any = group.member(owner := rref.owner())
    if member.peer is None:
        return call(owner, member, Request(_unbox, (key,), {}), UNSET_TIMEOUT, False).wait()
    message = codec.pack(codec.encode((_unbox, (key,), {})), choice.settings.for_results)
    return member.peer.call(message, (), internals.default_timeout())


def _unbox(key: int) -> Any:
    return _boxes[key].contents.pop()


# The caller's side.


def enabled_callee(to: Any, request: Any) -> Member | None:
    """The callee, unless the request must go just as stock torch would send it."""
    if state.group is None or type(request) is not Request:
        return None
    return None if id(request.func) in internals.CONTROL_FUNCTION_IDS else state.group.member(to)


def as_stock_sends(to: Any, request: Any, tensors: Any) -> _Parts:
    if type(request) is not Request:  # A pickler of the user's own has serialized it.
        return request, tensors
    if state.group is None or id(request.func) in internals.CONTROL_FUNCTION_IDS:
        return _stock_parts(request)
    entries = codec.dumps(request, DIALECT).entries
    if any(codec.is_promised(entry, choice.settings.for_arguments) for entry in entries):
        raise SharingError(
            f"Cannot share a tensor with {to.name}: it has not called memmap_rpc.enable(). "
            "Call that in every worker, or send by_value(tensor)."
        )
    return _copies(request)


def call(to: Any, member: Member, request: Request, timeout: float, is_async: bool) -> Any:
    """Torch's future of a call to an enabled worker."""
    runtime, stock = state.joined_group().runtime, internals.rpc_function.stock
    if member.peer is None:
        return _send(stock, to, member, request, timeout, is_async, _serve_call, None)
    reply_id = runtime.expect()
    try:
        future = _send(stock, to, member, request, timeout, is_async, _serve_call, reply_id)
    except BaseException:
        runtime.forget(reply_id)
        raise
    future.add_done_callback(lambda _: runtime.forget(reply_id))
    return future


def remote(to: Any, member: Member, request: Request, timeout: float, is_async: bool) -> Any:
    stock = internals.remote_function.stock
    return _send(stock, to, member, request, timeout, is_async, _serve_remote)


def _send(
    stock: Any, to: Any, member: Member, request: Request, timeout: float, is_async: bool, *how: Any
) -> Any:
    """`how` is the function that serves the request, and its last arguments."""
    encoded = codec.encode((request.func, request.args, request.kwargs), DIALECT)
    in_autograd = internals.in_autograd_context()
    policy = choice.settings.for_arguments._replace(in_autograd=in_autograd)
    envelope = _seal(encoded, policy, member.peer, timeout)
    try:
        udf = internals.PythonUDF(
            how[0], (envelope, _itself(member.peer), in_autograd, *how[1:]), {}
        )
        return stock(to, *_parts(udf, envelope), timeout, is_async)
    except BaseException:
        if type(stored := envelope[0]) is int and member.peer is not None:
            Token(member.peer, stored, stored)  # It ends at once, in place of the callee's.
        raise


# The callee's side.


def _serve_call(envelope: _Envelope, caller: _Worker, in_autograd: bool, into: int | None) -> Any:
    request = _open(envelope, caller)
    result = execute(request, envelope[1])
    reply = functools.partial(_reply, caller, in_autograd, into)
    if type(result) is Later:
        return result.future.then(lambda done: reply(Later.outcome(done, keep_type=False)))
    result = reply(result)
    note_kept(request)
    return result


def _serve_remote(envelope: _Envelope, caller: _Worker, _: bool) -> Any:
    request = _open(envelope, caller)
    result = execute(request, envelope[1])
    if type(result) is Later:
        outcome = functools.partial(Later.outcome, keep_type=True)
        return result.future.then(lambda done: failures.for_torch(outcome(done)))
    note_kept(request, result)
    return result


def _reply(caller: _Worker, in_autograd: bool, into: int | None, result: Any) -> Any:
    try:
        if type(result) is Failure:
            return failures.for_torch(result)
        allow_as_result(result)
        peer = caller and state.joined_group().runtime.peer(*caller)
        policy = choice.settings.for_results._replace(in_autograd=in_autograd)
        envelope = _seal(codec.encode(result, DIALECT), policy, peer, UNSET_TIMEOUT, into)
        return _Serialized(_parts(_Deferred(_open_reply, (envelope, _itself(peer))), envelope))
    except Exception as error:
        return failures.for_torch(Failure.of(error))


def _open_reply(envelope: _Envelope, callee: _Worker) -> Any:
    return _open(envelope, callee).load(envelope[1])


# Envelopes.


def _seal(
    encoded: Encoded, policy: Policy, to: Peer | None, timeout: float, into: int | None = None
) -> _Envelope:
    message = codec.pack(encoded, policy._replace(far=to is None, has_carrier=True))
    # Torch's pickler would not put a subclass in its table.
    carried = [
        t if type(t) is torch.Tensor else t.as_subclass(torch.Tensor) for t in message.carried
    ]
    ours = [ref for ref in encoded.refs if issubclass(type(ref), Ref)]
    if to is None or not (message.regions or ours):
        return message.body, carried, list(encoded.refs)
    try:
        seconds = internals.default_timeout() if timeout == UNSET_TIMEOUT else timeout
        to.store(message, ours, seconds, into)
    except BrokenError:
        pass  # TensorPipe finds that too, and fails the call in the place that users expect.
    return message.id, carried, [None if issubclass(type(r), Ref) else r for r in encoded.refs]


def _open(envelope: _Envelope, sender: _Worker) -> Delivery:
    body, _, refs = envelope
    if isinstance(body, bytes):
        delivery = Delivery(body)
    else:
        runtime = state.joined_group().runtime
        delivery = runtime.take(body, runtime.peer(*sender or ()))
    ours = iter(delivery.refs)
    delivery.refs = [next(ours) if ref is None else ref for ref in refs]
    return delivery


def _itself(peer: Peer | None) -> _Worker:
    return None if peer is None else (peer.runtime.address, peer.runtime.name)


def _parts(obj: Any, envelope: _Envelope) -> _Parts:
    """Pickle `obj`, which holds `envelope`. Torch's slower pickler is used only if it has work."""
    return _stock_parts(obj) if envelope[1] or envelope[2] else (pickle.dumps(obj), [])


def _stock_parts(obj: Any) -> _Parts:
    parts: _Parts = internals.serialize.stock(obj)
    return parts


def _copies(obj: Any) -> _Parts:
    """A pickle that stock torch can load, in which every tensor is a copy."""
    encoded = codec.dumps(obj, STOCK_DIALECT)
    return encoded.payload, [entry.tensor for entry in encoded.entries]


def _load_as_stock(payload: bytes, tensors: list[torch.Tensor]) -> Any:
    try:
        return internals.deserialize(payload, tensors)
    finally:
        tensors.clear()  # If it fails, torch keeps the list for as long as the thread lives.
