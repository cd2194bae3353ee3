"""Every private name of torch's RPC that memmap_rpc uses.

They are looked up when this module is imported, but a missing one is reported only by `check`,
which `enable` calls before it touches anything.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from typing import Any

from memmap_rpc._util import hooks, private

_names = private.Names()
_find = _names.find

with contextlib.suppress(ImportError):  # Torch itself imports this only on first use.
    importlib.import_module("torch.distributed.rpc.rref_proxy")


class Hook(hooks.Hook):
    """A function of torch's RPC that `enable` replaces."""

    def __init__(self, owner: str, name: str, parameters: str | None = None) -> None:
        super().__init__(_find(owner), name)
        self.path = f"torch.{owner}.{name}"
        if _find(f"{owner}.{name}") == self.stock and parameters is not None:
            found = " ".join(inspect.signature(self.stock).parameters)
            if found != parameters:
                _names.problems.append(f"{self.path} takes ({found}), not ({parameters})")


_RPC = "distributed.rpc"
_API = f"{_RPC}.api"
_PICKLER = f"{_RPC}.internal._internal_rpc_pickler"
_PROFILER = f"{_RPC}.server_process_global_profiler"

# Every hook. docs/design.md says what each is for.
invoke_rpc = Hook(_API, "_invoke_rpc", "to func rpc_type args kwargs rpc_timeout")
request_type = Hook(_API, "PythonUDF", "func args kwargs")
rpc_function = Hook(_API, "_invoke_rpc_python_udf")
rpc_builtin = Hook(_API, "_invoke_rpc_builtin")
rpc_script = Hook(_API, "_invoke_rpc_torchscript")
remote_function = Hook(_API, "_invoke_remote_python_udf")
remote_builtin = Hook(_API, "_invoke_remote_builtin")
remote_script = Hook(_API, "_invoke_remote_torchscript")
to_worker_info = Hook(_API, "_to_worker_info", "to")
serialize = Hook(_PICKLER, "serialize", "obj")
to_here = Hook(f"{_RPC}.PyRRef", "to_here")
local_value = Hook(f"{_RPC}.PyRRef", "local_value")
call_method = Hook(
    f"{_RPC}.rref_proxy", "_invoke_rpc", "rref rpc_api func_name timeout args kwargs"
)
new_options = Hook(f"{_RPC}.TensorPipeRpcBackendOptions", "__init__")
group_started = Hook(_API, "_init_rpc_states", "agent")
static_group_ending = Hook(_API, "_wait_all_workers", "timeout")
dynamic_group_ending = Hook(_API, "_group_membership_management", "store name is_join")
group_ended = Hook(_API, "_finalize_shutdown", "")
server_profile_started = Hook(_PROFILER, "_enable_server_process_global_profiler")
server_profile_ended = Hook(_PROFILER, "_disable_server_process_global_profiler")

PythonUDF = _find(f"{_RPC}.internal.PythonUDF")
_find(f"{_RPC}.internal.RemoteException")  # For `private.as_remote_exception`.
local_invoke = _find(f"{_RPC}.rref_proxy._local_invoke")
SYNC = _find(f"{_RPC}.internal.RPCExecMode.SYNC")
PyRRef = _find(f"{_RPC}.PyRRef")
RREF_TYPES = frozenset({PyRRef, _find(f"{_RPC}.RRef")})

deserialize = _find(f"{_RPC}.internal.deserialize")
registered_reducers = _find(f"{_PICKLER}._class_reducer_dict")
dispatch_table = _find(f"{_PICKLER}._dispatch_table")
tensor_at = _find(f"{_PICKLER}._tensor_receiver")
reduce_rref = _find(f"{_PICKLER}._py_rref_reducer")
reduce_script_module = _find(f"{_PICKLER}._script_module_reducer")
fork_rref = _find(f"{_RPC}.PyRRef._serialize")
join_rref = _find(f"{_RPC}.PyRRef._deserialize")
creation_future = _find(f"{_RPC}.PyRRef._get_future")
has_agent = _find(f"{_API}._is_current_rpc_agent_set")
current_agent = _find(f"{_API}._get_current_rpc_agent")
agent_options = _find(f"{_RPC}.TensorPipeAgent._get_backend_options")
worker_info = _find(f"{_API}._to_worker_info")
default_timeout = _find(f"{_API}.get_rpc_timeout")
builtin_table: Any = functools.cache(_find("jit._builtins._get_builtin_table"))
infer_type = _find("_C._jit_try_infer_type")
type_on_user = _find(f"{_API}._rref_typeof_on_user")

# Torch's own calls, by which a group starts and ends. They must reach any worker, enabled or not.
CONTROL_FUNCTION_IDS = frozenset(
    id(_find(f"{_RPC}.{name}"))
    for name in (
        "api._gather_to_leader",
        "api._broadcast_to_followers",
        "api._update_group_membership",
        "backend_registry._get_device_infos",
    )
)

_rpc = _find(_RPC)
_api = _find(_API)
_pickler = _find(_PICKLER)
_profiler_enabled = _find("autograd._profiler_enabled")
_should_profile = _find(f"{_API}._get_should_profile")
_autograd_counts = _find("distributed.autograd._get_debug_info")
_current_context = _find("distributed.autograd._current_context")
_pickling = _find(f"{_RPC}.internal._thread_local_tensor_tables")
_find(f"{_API}._default_pickler")
_find(f"{_RPC}._init_counter")


def groups_joined() -> int:
    return int(_rpc._init_counter)


def needs_agent() -> bool:
    """Whether a call made now depends on a profiler, a custom pickler or an autograd context."""
    return bool(
        _api._default_pickler is not _pickler
        or (_profiler_enabled() and _should_profile())
        or (_autograd_counts()["num_autograd_contexts"] and in_autograd_context())
    )


def has_custom_pickler() -> bool:
    return _api._default_pickler is not _pickler


def is_customized() -> bool:
    """Whether torch's own code must make a call, for the sake of a profiler or a custom pickler."""
    return has_custom_pickler() or bool(_should_profile())


def is_pickling_a_call() -> bool:
    return hasattr(_pickling, "send_tables")


def in_autograd_context() -> bool:
    return autograd_context() is not None


def autograd_context() -> int | None:
    """The id of this thread's distributed autograd context."""
    # Asking for the context costs 21 us when there is none; counting this process's, under 1.
    if not _autograd_counts()["num_autograd_contexts"]:
        return None
    try:
        return int(_current_context()._context_id())
    except RuntimeError:
        return None


def check() -> None:
    private.names.check()
    _names.check()
