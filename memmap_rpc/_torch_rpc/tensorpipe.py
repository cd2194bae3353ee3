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
from memmap_rpc._codec import Delivery, Encoded, Loans, Policy
from memmap_rpc._runtime import (
    UNSET_TIMEOUT,
    CallFuture,
    Failure,
    Later,
    Peer,
    Ref,
    Token,
    choice,
    execute,
    name_of,
    write_back_error,
)
from memmap_rpc._torch_rpc import failures, internals
from memmap_rpc._torch_rpc.group import Member, state
from memmap_rpc._torch_rpc.rrefs import DIALECT, STOCK_DIALECT, allow_as_result
from memmap_rpc._util import timer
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
        if internals.has_custom_pickler() and state.group is not None:
            _check_for_custom_pickler(self)
        return internals.PythonUDF, (self.func, self.args, self.kwargs)


def _check_for_custom_pickler(request: Request) -> None:
    try:
        entries = codec.dumps((request.args, request.kwargs), DIALECT).entries
    except Exception:  # Only that pickler can look inside these arguments.
        return
    if any(codec.is_promised(entry, choice.settings.for_arguments) for entry in entries):
        raise SharingError(
            "Cannot share or lend a tensor under a custom pickler, which would copy it. Send "
            "by_value(tensor), or make this call outside _use_rpc_pickler."
        )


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
    """The future of a call to an enabled worker."""
    runtime, stock = state.joined_group().runtime, internals.rpc_function.stock
    reply_id = None if member.peer is None else runtime.expect()
    try:
        future, loans = _send(stock, to, member, request, timeout, is_async, _serve_call, reply_id)
    except BaseException:
        if reply_id is not None:
            runtime.forget(reply_id)
        raise
    if reply_id is not None:
        future.add_done_callback(lambda _: runtime.forget(reply_id))
    if loans is None:
        return future
    future.add_done_callback(functools.partial(_end_loans, loans))
    if torch.cuda.is_initialized():  # A future of ours could not wait for CUDA streams.
        return future
    failures.forward(
        future, after_loans := CallFuture(), to.name, name_of(request.func, request.args)
    )
    return after_loans


def remote(to: Any, member: Member, request: Request, timeout: float, is_async: bool) -> Any:
    stock = internals.remote_function.stock
    rref, loans = _send(stock, to, member, request, timeout, is_async, _serve_remote)
    if loans is not None:
        _loans_of[rref] = loans
        created = functools.partial(_on_creation, weakref.ref(rref))
        internals.creation_future(rref).add_done_callback(created)
        _sweeper.arm()
    return rref


_loans_of: dict[Any, Loans] = {}  # For each RRef whose `remote` call is in flight.


def note_created(rref: Any) -> None:
    """An RRef's value can arrive before the news of its creation, which ends its call's loans."""
    if _loans_of and (loans := _loans_of.get(rref)) is not None:
        loans.end(is_answered=True)
        _loans_of.pop(rref, None)


def _on_creation(reference: weakref.ref[Any], done: Any) -> None:
    if (loans := _loans_of.get(rref := reference())) is not None:
        _end_loans(loans, done)
        _loans_of.pop(rref, None)


def _sweep() -> bool:
    """If a callee dies, torch fails the creation, but neither runs nor frees its callbacks."""
    for rref in list(_loans_of):
        if (creation := internals.creation_future(rref)).done():
            _on_creation(weakref.ref(rref), creation)
    return bool(_loans_of)


_sweeper = timer.PeriodicCallback(1.0, _sweep)


def _end_loans(loans: Loans, done: Any) -> None:
    try:
        done.wait()
    except Exception as error:
        loans.end(is_answered=failures.is_callees(error))
    else:
        loans.end(is_answered=True)


def _send(
    stock: Any, to: Any, member: Member, request: Request, timeout: float, is_async: bool, *how: Any
) -> tuple[Any, Loans | None]:
    """`how` is the function that serves the request, and its last arguments."""
    encoded = codec.encode((request.func, request.args, request.kwargs), DIALECT)
    in_autograd = internals.in_autograd_context()
    envelope, loans = _seal(
        encoded, choice.settings.for_arguments, in_autograd, member.peer, timeout
    )
    lender = None if loans is None else state.joined_group().runtime.name
    try:
        args = envelope, _itself(member.peer), lender, in_autograd, *how[1:]
        parts = _parts(internals.PythonUDF(how[0], args, {}), envelope)
        if loans is not None:
            loans.is_out = True
        return stock(to, *parts, timeout, is_async or loans is not None), loans
    except BaseException:
        if type(stored := envelope[0]) is int and member.peer is not None:
            Token(member.peer, stored, stored)  # It ends at once, in place of the callee's.
        raise


# The callee's side.


def _serve_call(
    envelope: _Envelope, caller: _Worker, lender: str | None, in_autograd: bool, into: int | None
) -> Any:
    reply = functools.partial(_reply, caller, in_autograd, into)
    return _serve(envelope, caller, lender, reply, keep_type=False)


def _serve_remote(envelope: _Envelope, caller: _Worker, lender: str | None, _: bool) -> Any:
    return _serve(envelope, caller, lender, failures.for_torch, keep_type=True)


def _serve(
    envelope: _Envelope, caller: _Worker, lender: str | None, answer: Any, keep_type: bool
) -> Any:
    """`answer` turns the result into what torch gets. A call with a `lender` returns a future."""
    request = _open(envelope, caller)
    outcome = functools.partial(Later.outcome, keep_type=keep_type)
    if lender is None:
        if type(result := execute(request, envelope[1])) is Later:
            return result.future.then(lambda done: answer(outcome(done)))
        return answer(result)
    future, where = torch.futures.Future[Any](), state.joined_group().frontend.where

    def finish(result: Any, error: Exception | None) -> None:
        future.set_result(answer(result if error is None else Failure.kept(error, where)))

    def conclude(result: Any) -> None:
        try:
            if changes := request.end_loans():
                written = _write_back(changes, caller, lender)
                written.add_done_callback(lambda done: finish(result, write_back_error(done)))
                return
        except Exception as error:
            finish(result, error)
        else:
            finish(result, None)

    try:
        result = execute(request, envelope[1])
    except BaseException as error:
        result = Failure.reported(error, where)
    if type(result) is Later:
        result.future.add_done_callback(lambda done: conclude(outcome(done)))
    else:
        conclude(result)
    return future


def _write_back(changes: list[Any], caller: _Worker, lender: str) -> Any:
    group = state.joined_group()
    if caller is not None and all(data is None for _, _, _, data, _ in changes):
        return group.runtime.peer(*caller).serve(codec.write_back, (changes,), 0)
    request = Request(codec.write_back, (codec.by_value(changes),), {})
    member: Any = group.member(lender)
    sent, named = call(internals.worker_info(lender), member, request, 0, False), CallFuture()
    failures.forward(sent, named, lender)
    return named


def _reply(caller: _Worker, in_autograd: bool, into: int | None, result: Any) -> Any:
    try:
        if type(result) is Failure:
            return failures.for_torch(result)
        allow_as_result(result)
        peer = caller and state.joined_group().runtime.peer(*caller)
        encoded, policy = codec.encode(result, DIALECT), choice.settings.for_results
        envelope = _seal(encoded, policy, in_autograd, peer, UNSET_TIMEOUT, into)[0]
        return _Serialized(_parts(_Deferred(_open_reply, (envelope, _itself(peer))), envelope))
    except Exception as error:
        return failures.for_torch(Failure.of(error))


def _open_reply(envelope: _Envelope, callee: _Worker) -> Any:
    return _open(envelope, callee).load(envelope[1])


# Envelopes.


def _seal(
    encoded: Encoded,
    policy: Policy,
    in_autograd: bool,
    to: Peer | None,
    timeout: float,
    into: int | None = None,
) -> tuple[_Envelope, Loans | None]:
    policy = policy.on_route(far=to is None, in_autograd=in_autograd, has_carrier=True)
    message = codec.pack(encoded, policy)
    # Torch's pickler would not put a subclass in its table.
    carried = [
        t if type(t) is torch.Tensor else t.as_subclass(torch.Tensor) for t in message.carried
    ]
    ours = [ref for ref in encoded.refs if issubclass(type(ref), Ref)]
    if to is None or not (message.regions or ours):
        return (message.body, carried, list(encoded.refs)), message.loans
    try:
        seconds = internals.default_timeout() if timeout == UNSET_TIMEOUT else timeout
        to.store(message, ours, seconds, into)
    except BrokenError:
        pass  # TensorPipe finds that too, and fails the call in the place that users expect.
    theirs = [None if issubclass(type(ref), Ref) else ref for ref in encoded.refs]
    return (message.id, carried, theirs), message.loans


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
