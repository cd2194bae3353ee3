"""`enable` and `disable`: putting memmap_rpc into torch's RPC, and taking it out again."""

from __future__ import annotations

import json
import os
import threading
import warnings
from typing import Any, Literal

from torch.distributed import rpc

from memmap_rpc import _memory as memory
from memmap_rpc._codec import DEFAULT_THRESHOLD
from memmap_rpc._torch_rpc import failures, fetching, internals, routing, tensorpipe
from memmap_rpc._torch_rpc.group import Group, state
from memmap_rpc._torch_rpc.host import TorchHost
from memmap_rpc._torch_rpc.settings import Settings
from memmap_rpc.errors import SharingWarning, UnsupportedError

QUIET_TRANSPORTS = ["uv"]  # TensorPipe's others keep a core busy even when idle.

_lock = threading.RLock()
_warned_of_old_torch = False


def enable(
    threshold: int | None = DEFAULT_THRESHOLD,
    mode: Literal["reference", "copy"] = "reference",
    direct: bool = True,
    *,
    max_bytes: int | None = None,
) -> None:
    """Pass tensors through `torch.distributed.rpc` as shared memory. Call it in every worker.

    Call it before `init_rpc` or just after; call it again to change the settings.

    Args:
        threshold: Plain arguments of at least this many bytes are passed as the same memory.
            None shares only what is explicitly shared.
        mode: "copy" sends large plain arguments as private snapshots instead.
        direct: Send calls within this host over memmap_rpc's own connections.
        max_bytes: The most shared memory that this process may allocate.
    """
    settings = Settings(threshold, mode, direct, max_bytes)
    internals.check()
    _check_kernel()
    _warn_of_old_torch(settings)
    with _lock:
        state.settings = settings
        if state.group is not None:
            state.group.host.apply(settings)
        elif internals.has_agent():
            _join(internals.current_agent())
        state.enabled, memory.pool.max_bytes = True, max_bytes
        for hook, replacement in (*_GROUP_HOOKS, *_CALL_HOOKS):
            hook.install(replacement)


def disable() -> None:
    """Make this worker's calls stock calls again. Tensors that are shared stay shared.

    Until `shutdown`, it goes on answering the workers that are still enabled.
    """
    with _lock:
        state.enabled, memory.pool.max_bytes = False, None
        for hook, _ in (*reversed(_CALL_HOOKS), *(() if state.group else _GROUP_HOOKS)):
            hook.remove()


def ensure_enabled() -> None:
    """Enable, with the settings of `memmap-rpc run` if there are any, unless the user has."""
    if not state.enabled:
        enable(**json.loads(os.environ.get("MEMMAP_RPC_RUN_SETTINGS", "{}")))


def _check_kernel() -> None:
    if not os.path.isdir("/proc/self/fd"):
        raise UnsupportedError("memmap_rpc needs a mounted /proc. Run `memmap-rpc doctor`.")


def _warn_of_old_torch(settings: Settings) -> None:
    global _warned_of_old_torch
    if not (memory.CAN_MOVE or _warned_of_old_torch or settings.for_arguments.adopt_from is None):
        _warned_of_old_torch = True
        warnings.warn(
            "This release of torch cannot move a storage, so large plain arguments are sent as "
            "copies. Only explicit sharing works: use the result of memmap_rpc.share().",
            SharingWarning,
            stacklevel=3,
        )


def _join(agent: Any) -> None:
    if isinstance(agent, rpc.TensorPipeAgent):
        state.group = Group(agent, TorchHost(agent, state.settings))  # Before anybody can call.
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
                if not state.enabled:
                    disable()


def _server_profile_started(config: Any) -> None:
    internals.server_profile_started.stock(config)
    if state.group is not None:
        state.group.host.count_profiles(1)


def _server_profile_ended() -> Any:
    if state.group is not None:
        state.group.host.count_profiles(-1)
    return internals.server_profile_ended.stock()


# These stay after `disable` until the group ends, since the runtime serves until then.
_GROUP_HOOKS = (
    (internals.static_group_ending, _static_group_ending),
    (internals.dynamic_group_ending, _dynamic_group_ending),
    (internals.group_ended, _group_ended),
    (internals.server_profile_started, _server_profile_started),
    (internals.server_profile_ended, _server_profile_ended),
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
    (internals.to_here, fetching.to_here),
    (internals.local_value, fetching.local_value),
    (internals.collect_all, failures.collect_all),
    (internals.invoke_rpc, routing.invoke_rpc),
    (internals.new_options, _new_options),
    (internals.group_started, _group_started),
)
