"""The runtime's refs as torch's RRefs, and how each kind is pickled for RPC."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from typing import Any

import torch
from torch.distributed import rpc
from torch.distributed.rpc.functions import async_execution

from memmap_rpc._codec import Dialect, encode, pack
from memmap_rpc._runtime import UNSET_TIMEOUT, CallFuture, Ref, async_target, choice, fail
from memmap_rpc._torch_rpc import failures, internals
from memmap_rpc._torch_rpc.group import state


class RRef(Ref):
    """What a direct `remote` returns. It has the methods of torch's PyRRef.

    Where only one of torch's own will do, as for a worker on another host, it gets a *twin*: an
    RRef of torch's to the same object.
    """

    _kind: type | None = None  # The value's, once it is known.
    _kind_future: Any = None
    _twin: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(x, PyRRef)`. A true subclass would crash torch."""
        return internals.PyRRef  # type: ignore[no-any-return]

    def owner(self) -> Any:
        return self._owner.runtime.frontend.worker_info(self._owner.name)

    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> Any:
        return _Proxy(self, rpc.api.rpc_sync, timeout)

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        return _Proxy(self, rpc.api.rpc_async, timeout)

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        return _Proxy(self, rpc.api.remote, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        self.twin().backward(dist_autograd_ctx_id, retain_graph)

    def twin(self) -> Any:
        if self._twin is None:
            encoded = encode((_make_twin, (self,), {}), DIALECT)
            message = pack(encoded, choice.settings.for_results)
            twin = self._owner.call(message, encoded.refs, internals.default_timeout())
            self._twin = vars(self).setdefault("_twin", twin)
        return self._twin

    def __reduce__(self) -> Any:
        return _reduce_twin(self) if internals.is_pickling_a_call() else super().__reduce__()

    def __reduce_ex__(self, _: Any) -> Any:
        return self.__reduce__()

    def _fetch(self, timeout: float) -> Any:
        group = state.group
        # Torch's shutdown knows only of calls over TensorPipe, and so do its gradients.
        is_current = group is not None and group.runtime is self._owner.runtime
        if group and is_current and (group.closing or internals.autograd_context() is not None):
            return failures.raised(group.frontend.fetch_elsewhere(self, timeout))
        return self._owner.fetch(self, timeout)

    # Torch's own code uses the rest.

    def _get_type(self, timeout: float = UNSET_TIMEOUT, blocking: bool = True) -> Any:
        future = self._kind_future
        if future is None:
            future = internals.type_on_user(self, timeout, False)
            future.add_done_callback(functools.partial(_remember_type, weakref.ref(self)))
        return future.wait() if blocking else future

    def _get_future(self) -> Any:
        return self._owner.creation_of(self)

    def _serialize(self) -> Any:
        return internals.fork_rref(self.twin())

    def _pybind11_conduit_v1_(self, *args: Any) -> Any:
        """Pybind11 asks this for the C++ object, when torch's C++ code is given a PyRRef."""
        return self.twin()._pybind11_conduit_v1_(*args)


class _Proxy:
    """Calls a plain method of a known type at once, and leaves all else to torch's proxy."""

    __slots__ = ("_call", "_rref", "_timeout")

    def __init__(self, rref: RRef, call: Any, timeout: float) -> None:
        self._rref, self._call, self._timeout = rref, call, timeout

    def __getattr__(self, name: str) -> Any:
        rref = self._rref
        method = rref._kind and getattr(rref._kind, name, None)
        if method is None or async_target(method) is not None:
            return functools.partial(call_method, rref, self._call, name, self._timeout)
        return lambda *args, **kwargs: self._call(
            rref._owner.name,
            internals.local_invoke,
            (rref, name, args, kwargs),
            None,
            self._timeout,
        )


def call_method(rref: Any, call: Any, name: str, timeout: float, /, *args: Any, **kw: Any) -> Any:
    """The hook on the proxies of both kinds of RRef. `call` is `rpc_sync`, `rpc_async` or `remote`.

    Torch chains futures for `rpc_async` alone, and if they fail it never frees them. So it is given
    that function in disguise, once it no longer has to wait for the type.
    """
    stock = internals.call_method.stock
    if call is not rpc.api.rpc_async:
        return stock(rref, call, name, timeout, *args, **kw)
    result = CallFuture()

    def start(typed: Any) -> None:
        try:
            typed.wait()
            sent = stock(rref, functools.partial(call), name, timeout, *args, **kw)
            failures.forward(sent, result, rref.owner_name())
        except Exception as error:
            fail(result, error)

    typed = rref._get_type(timeout, blocking=False)
    if internals.in_autograd_context():  # A callback would make the call outside that context.
        start(typed)
    else:
        typed.add_done_callback(start)
    return result


def _remember_type(reference: weakref.ref[RRef], done: Any) -> None:
    """A failure is not remembered, since it may be a timeout."""
    with contextlib.suppress(Exception):
        kind = done.wait()
        if (rref := reference()) is not None:
            future = torch.futures.Future[type]()
            future.set_result(kind)
            rref._kind, rref._kind_future = kind, future


def _reduce_twin(rref: RRef) -> Any:
    return internals.reduce_rref(rref.twin())


def _make_twin(rref: RRef) -> Any:
    """In the owner. A `remote` to itself makes an RRef without waiting for the value."""
    _awaited[key := id(rref)] = rref
    udf = internals.serialize.stock(internals.PythonUDF(_value_for_twin, (key,), {}))
    return internals.remote_function.stock(rref.owner(), *udf, 0, True)


_awaited: dict[int, RRef] = {}


@async_execution  # type: ignore[untyped-decorator]
def _value_for_twin(key: int) -> torch.futures.Future[Any]:
    owned: Any = _awaited.pop(key)._owned
    future = torch.futures.Future[Any]()
    owned.when_ready(lambda: future.set_result(failures.for_torch(owned.value)))
    return future


def allow_as_result(value: Any) -> None:
    """As in stock RPC, a ScriptModule can be a result, but no argument."""
    if isinstance(value, torch.jit.ScriptModule):
        internals.dispatch_table[type(value)] = internals.reduce_script_module


# RRefs are set aside, because pickling one forks it, and a fork that is never delivered leaks.
DIALECT = Dialect(
    internals.registered_reducers, internals.dispatch_table, internals.RREF_TYPES | {RRef}
)
# The same, but with a payload that stock torch can load.
STOCK_DIALECT = Dialect(
    overrides=collections.ChainMap(
        internals.registered_reducers,
        {**dict.fromkeys(internals.RREF_TYPES, internals.reduce_rref), RRef: _reduce_twin},
    ),
    dispatch_table=internals.dispatch_table,
    tensor_at=internals.tensor_at,
)
