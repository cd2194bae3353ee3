"""The hooks on torch's calls, which choose between the runtime and TensorPipe."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch

from memmap_rpc._codec import CarrierNeededError
from memmap_rpc._memory import totals
from memmap_rpc._runtime import UNSET_TIMEOUT, CallFuture, async_target, choice, kinds, name_of
from memmap_rpc._torch_rpc import failures, fetching, internals, operators, tensorpipe
from memmap_rpc._torch_rpc.group import state
from memmap_rpc._torch_rpc.tensorpipe import Request

NOT_SENT: Any = object()
_KEYS = str, int
_ScriptFunction = torch.jit.ScriptFunction
_SYNC, _CONTROL_FUNCTION_IDS = internals.SYNC, internals.CONTROL_FUNCTION_IDS
_default_timeout = internals.default_timeout


class _Done(list[Any]):
    """All of a future that `rpc_sync` uses."""

    __slots__ = ()
    wait = list.pop


def invoke_rpc(
    to: Any,
    func: Any,
    rpc_type: Any,
    args: Any = None,
    kwargs: Any = None,
    rpc_timeout: float = UNSET_TIMEOUT,
) -> Any:
    """The common part of `rpc_sync` and `rpc_async`."""
    blocking, is_control = rpc_type is _SYNC, id(func) in _CONTROL_FUNCTION_IDS
    is_plain = type(func) is FunctionType and not func.__dict__
    is_script = not is_plain and isinstance(async_target(func) or func, _ScriptFunction)
    builtin, result = internals.builtin_table().get(id(func)), NOT_SENT
    if not (is_control or is_script) and (is_plain or callable(func)):
        call = func, args or (), kwargs or {}
        # A builtin's future has a static type, which TorchScript may need, and ours has none.
        if builtin is None or blocking or operators.gains_from_python(builtin, *call[1:]):
            if builtin is not None:
                call = operators.run_builtin, (builtin, *call[1:]), {}
            result = directly(kinds.CALL if blocking else kinds.ASYNC_CALL, to, call, rpc_timeout)
    if result is NOT_SENT:
        stock = internals.invoke_rpc.stock
        result = failures.naming(to, stock, to, func, rpc_type, args, kwargs, rpc_timeout)
        if state.group is None or is_control:
            return result
        totals.tensorpipe_calls += 1
        if blocking:
            result = failures.naming_call(to, name_of(func, args), result.wait)
        # A future of ours could neither have a static type nor wait for CUDA streams.
        elif not (is_script or builtin or torch.cuda.is_initialized()):
            theirs, result = result, CallFuture()
            failures.forward(theirs, result, internals.worker_info(to).name, name_of(func, args))
    return _Done((result,)) if blocking else result


def directly(kind: int, to: Any, call: tuple[Any, ...], timeout: float) -> Any:
    """Make a call through the runtime, unless it needs TensorPipe."""
    group = state.group
    if group is None or group.closing or not choice.settings.direct or internals.needs_agent():
        return NOT_SENT
    member = (type(to) in _KEYS and group.settled.get(to)) or group.member(to)
    if member is None or (peer := member.direct) is None:
        return NOT_SENT
    try:
        return peer.invoke(kind, call, _default_timeout() if timeout == UNSET_TIMEOUT else timeout)
    except CarrierNeededError:
        return NOT_SENT


def to_worker_info(to: Any) -> Any:
    """Torch's `remote` starts with this, and its own takes a tenth of a direct call's time."""
    group = state.group
    if group is not None and type(to) in _KEYS and (member := group.settled.get(to)):
        return group.frontend.worker_info(member.name)
    return internals.to_worker_info.stock(to)


def rpc_function(to: Any, request: Any, tensors: Any, timeout: float, is_async: bool) -> Any:
    if (member := tensorpipe.enabled_callee(to, request)) is not None:
        return tensorpipe.call(to, member, request, timeout, is_async)
    parts = tensorpipe.as_stock_sends(to, request, tensors)
    return internals.rpc_function.stock(to, *parts, timeout, is_async)


def remote_function(to: Any, request: Any, tensors: Any, timeout: float, is_async: bool) -> Any:
    if type(request) is Request:
        rref = directly(
            kinds.REMOTE, to.name, (request.func, request.args, request.kwargs), timeout
        )
        if rref is not NOT_SENT:
            return rref
    if (member := tensorpipe.enabled_callee(to, request)) is not None:
        return _torchs_rref(to, tensorpipe.remote, to, member, request, timeout, is_async)
    parts = tensorpipe.as_stock_sends(to, request, tensors)
    return _torchs_rref(to, internals.remote_function.stock, to, *parts, timeout, is_async)


def rpc_builtin(to: Any, name: str, timeout: float, /, *args: Any, **kwargs: Any) -> Any:
    if not operators.gains_from_python(name, args, kwargs):
        return internals.rpc_builtin.stock(to, name, timeout, *args, **kwargs)
    request = Request(operators.run_builtin, (name, args, kwargs), {})
    return rpc_function(to, request, [], timeout, False)


def remote_builtin(to: Any, name: str, timeout: float, /, *args: Any, **kwargs: Any) -> Any:
    if not operators.gains_from_python(name, args, kwargs):
        return _typed_rref(internals.remote_builtin, to, name, timeout, *args, **kwargs)
    request = Request(operators.run_builtin, (name, args, kwargs), {})
    return remote_function(to, request, [], timeout, False)


def rpc_script(to: str, name: str, args: Any, kwargs: Any, timeout: float, is_async: bool) -> Any:
    if not operators.shares_memory(args, kwargs):
        return internals.rpc_script.stock(to, name, args, kwargs, timeout, is_async)
    request = _script_request(name, args, kwargs, is_async)
    return rpc_function(internals.worker_info(to), request, [], timeout, is_async)


def remote_script(
    to: str, name: str, timeout: float, is_async: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if not operators.shares_memory(args, kwargs):
        return _typed_rref(internals.remote_script, to, name, timeout, is_async, *args, **kwargs)
    request = _script_request(name, args, kwargs, is_async)
    return remote_function(internals.worker_info(to), request, [], timeout, is_async)


def _torchs_rref(to: Any, start: Any, /, *args: Any, **kwargs: Any) -> Any:
    totals.tensorpipe_calls += 1
    # A worker that is known to be dead can fail `remote` itself, and not only `to_here`.
    rref = failures.naming(to, start, *args, **kwargs)
    fetching.created_here.add(rref)
    return rref


def _typed_rref(hook: internals.Hook, to: Any, /, *args: Any, **kwargs: Any) -> Any:
    rref = _torchs_rref(to, hook.stock, to, *args, **kwargs)
    if not operators.has_rref(args, kwargs):
        fetching.unshared.add(rref)
    return rref


def _script_request(name: str, args: Any, kwargs: Any, is_async: bool) -> Request:
    run = operators.run_async_script if is_async else operators.run_script
    return Request(run, (name, args, kwargs), {})
