"""Putting memmap_rpc into torch's RPC, and taking it out again."""

from __future__ import annotations

import threading
from typing import Any

from torch.distributed import rpc

from memmap_rpc._runtime import collect_all, collect_all_hook
from memmap_rpc._torch_rpc import fetching, internals, profiling, routing, rrefs, tensorpipe
from memmap_rpc._torch_rpc.frontend import TorchFrontend
from memmap_rpc._torch_rpc.group import Group, state

QUIET_TRANSPORTS = ["uv"]  # TensorPipe's others keep a core busy even when idle.

_lock = threading.RLock()


def install() -> None:
    with _lock:
        if state.group is None and internals.has_agent():
            _join(internals.current_agent())
        state.is_hooked = True
        for hook, replacement in (*_GROUP_HOOKS, *_CALL_HOOKS):
            hook.install(replacement)


def remove() -> None:
    with _lock:
        state.is_hooked = False
        for hook, _ in (*reversed(_CALL_HOOKS), *(() if state.group else _GROUP_HOOKS)):
            hook.remove()


def _join(agent: Any) -> None:
    if isinstance(agent, rpc.TensorPipeAgent):
        state.group = Group(agent, TorchFrontend(agent))  # Before anybody can call.
        try:
            state.group.open()
        except BaseException:
            state.group = None
            raise


def _new_options(self: Any, *args: Any, _transports: Any = None, **kwargs: Any) -> None:
    internals.new_options.stock(self, *args, _transports=_transports or QUIET_TRANSPORTS, **kwargs)


def _group_started(agent: Any) -> None:
    internals.group_started.stock(agent)
    with _lock:
        if state.group is None:
            _join(agent)


def _static_group_ending(timeout: float = 0) -> None:
    internals.static_group_ending.stock(timeout)
    if state.group is not None:
        state.group.finish_calls(timeout)


def _dynamic_group_ending(store: Any, name: str, is_join: bool) -> Any:
    if state.group is not None and not is_join:
        state.group.finish_calls(0)
    return internals.dynamic_group_ending.stock(store, name, is_join)


def _group_ended() -> None:
    try:
        if state.group is not None:
            state.group.close()
    finally:
        try:
            internals.group_ended.stock()
        finally:
            with _lock:
                state.group = None
                if not state.is_hooked:
                    remove()


# These stay after `disable` until the group ends, since the runtime serves until then.
_GROUP_HOOKS = (
    (internals.static_group_ending, _static_group_ending),
    (internals.dynamic_group_ending, _dynamic_group_ending),
    (internals.group_ended, _group_ended),
    (internals.server_profile_started, profiling.started),
    (internals.server_profile_ended, profiling.ended),
)
# In this order, and out in the reverse: a Request needs the three hooks before it.
_CALL_HOOKS = (
    (internals.rpc_function, routing.rpc_function),
    (internals.remote_function, routing.remote_function),
    (internals.serialize, tensorpipe.serialize),
    (internals.request_type, tensorpipe.Request),
    (internals.rpc_builtin, routing.rpc_builtin),
    (internals.remote_builtin, routing.remote_builtin),
    (internals.rpc_script, routing.rpc_script),
    (internals.remote_script, routing.remote_script),
    (internals.to_worker_info, routing.to_worker_info),
    (internals.to_here, fetching.to_here),
    (internals.local_value, fetching.local_value),
    (internals.call_method, rrefs.call_method),
    (collect_all_hook, collect_all),
    (internals.invoke_rpc, routing.invoke_rpc),
    (internals.new_options, _new_options),
    (internals.group_started, _group_started),
)
