"""RRefs with torch's methods, and their proxies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

import torch

from memmap_rpc._codec import devices
from memmap_rpc._rpc import autograd as contexts
from memmap_rpc._rpc import calls
from memmap_rpc._rpc.group import state
from memmap_rpc._rpc.workers import WorkerInfo
from memmap_rpc._runtime import (
    UNSET_TIMEOUT,
    Failure,
    Later,
    Owned,
    Ref,
    async_target,
    autograd,
    kinds,
    later,
    ticket_maker,
    tracing,
)
from memmap_rpc.errors import MemmapRpcError

T = TypeVar("T")


class RRef(Ref, Generic[T]):
    """A reference to a value that stays with its owner. `RRef(value)` makes this worker the owner.

    The value lives for as long as any worker has an RRef to it. Safe to use from any thread.
    """

    _known: frozenset[str] = frozenset()  # Attributes that the value is known to have.

    def __init__(self, value: T, type_hint: Any = None) -> None:
        if state.group is None:
            raise MemmapRpcError(
                "Current RPC agent is not set! Did you initialize the RPC framework with init_rpc?"
            )
        devices.finish_side_stream()
        self._owner, self._id = state.group.runtime.itself, next(state.group.runtime.ids)
        self._owned = Owned(self._id, value)

    def owner(self) -> WorkerInfo:
        return calls.get_worker_info(self._owner.name)

    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy on which `proxy.method(...)` runs the value's method in its owner."""
        return _Proxy(self, kinds.CALL, timeout)

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """The same, but each call returns a future."""
        return _Proxy(self, kinds.ASYNC_CALL, timeout)

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """The same, but each call returns an RRef."""
        return _Proxy(self, kinds.REMOTE, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run a backward pass from the value, a scalar. Without a context, only its owner can."""
        if not self.is_owner():
            if dist_autograd_ctx_id == -1:
                raise MemmapRpcError("User RRefs require 'dist_autograd_ctx_id' to be specified.")
            args = self, dist_autograd_ctx_id, retain_graph
            with contexts.entered(dist_autograd_ctx_id):
                calls.send(kinds.CALL, self._owner, RRef.backward, args, None, UNSET_TIMEOUT)
        elif not isinstance(value := self.local_value(), torch.Tensor):
            raise MemmapRpcError("RRef should contain a tensor for .backward().")
        elif dist_autograd_ctx_id == -1:
            value.backward(retain_graph=retain_graph)
        else:
            contexts.backward(dist_autograd_ctx_id, [value], retain_graph)

    def __await__(self) -> Generator[Any, None, T]:
        """The value, as from `to_here`."""
        has_failed = self._creation is not None and isinstance(self._creation.outcome, Exception)
        if self._owned is not None or has_failed:
            if self._owned is not None and not self._owned.is_ready:
                yield from self._owner.creation_of(self).__await__()
            return self.to_here()  # type: ignore[no-any-return]
        timeout = calls.get_rpc_timeout()
        if (context := autograd.current.get()) is None:
            future = self._owner.fetch_later(self, timeout)
        else:
            future = self._fetch_traced(kinds.ASYNC_CALL, context, timeout)
        return (yield from future.__await__())  # type: ignore[no-any-return]

    def _fetch(self, timeout: float) -> Any:
        if timeout != UNSET_TIMEOUT:
            timeout = calls.seconds(timeout)
        if (context := autograd.current.get()) is None:
            return self._owner.fetch(self, timeout)
        return self._fetch_traced(kinds.CALL, context, calls.seconds(timeout))

    def _fetch_traced(self, kind: int, context: autograd.Context, timeout: float) -> Any:
        message, refs = tracing.pack_call(context, self._owner, (_value_of, (self,), {}), timeout)
        message.kind = kinds.SERVICE  # Like any fetch, it must not queue behind calls.
        return self._owner.dispatch(kind, message, refs, timeout)


def remote(
    to: calls.Worker,
    func: Callable[..., Any],
    args: calls.Args = None,
    kwargs: calls.Kwargs = None,
    timeout: float = UNSET_TIMEOUT,
) -> RRef[Any]:
    """Start `func(*args, **kwargs)` in the worker `to`, and return an RRef to its result there."""
    return calls.send(kinds.REMOTE, to, func, args, kwargs, timeout)  # type: ignore[no-any-return]


def _value_of(rref: Any) -> Any:
    value = rref._owned.wait()
    return Failure(value.text, value.kind, keeps_type=True) if type(value) is Failure else value


class _Proxy:
    __slots__ = ("_kind", "_rref", "_timeout")

    def __init__(self, rref: RRef[Any], kind: int, timeout: float) -> None:
        self._rref, self._kind, self._timeout = rref, kind, timeout

    def __getattr__(self, name: str) -> Any:
        return functools.partial(_call_method, self._rref, self._kind, self._timeout, name)


def _call_method(
    rref: RRef[Any], kind: int, timeout: float, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    if kind == kinds.REMOTE and name not in rref._known:  # As in torch, a misspelling raises here.
        rref._owner.serve(_missing, (rref, name), calls.seconds(timeout)).wait()
        rref._known |= {name}
    return calls.send(kind, rref._owner, _local_invoke, (rref, name, args, kwargs), None, timeout)


def _local_invoke(rref: RRef[Any], name: str, args: Any, kwargs: Any) -> Any | Later:
    if (method := getattr(rref.local_value(), name, None)) is None and (
        failure := _missing(rref, name)
    ):
        return failure
    if async_target(method) is None:
        return method(*args, **kwargs)  # type: ignore[misc]
    if (make_ticket := ticket_maker(method)) is not None:
        return make_ticket(*args, **kwargs)
    return later(method(*args, **kwargs))  # type: ignore[misc]


def _missing(rref: RRef[Any], name: str) -> Failure | None:
    value = rref.local_value()
    try:
        getattr(value, name)
    except AttributeError as error:
        return Failure(f"On {calls.get_worker_info()}: {error}", AttributeError, keeps_type=True)
    return None
