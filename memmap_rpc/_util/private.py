"""Torch's private names, but for those of its RPC, which `_torch_rpc/internals.py` finds alike.

If a release of torch drops one, only the feature that calls it fails, with an error that names it.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint

from memmap_rpc.errors import UnsupportedError


class Names:
    """Looks names up, and remembers which are missing."""

    def __init__(self) -> None:
        self.problems: list[str] = []

    def find(self, path: str) -> Any:
        """What `torch.<path>` is. If it is gone, this gives a class that raises when called."""
        try:
            return functools.reduce(getattr, path.split("."), torch)
        except AttributeError:
            self.problems.append(problem := f"torch.{path} is gone")

        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise _unsupported([problem])

        return type("Gone", (), {"__new__": refuse})

    def check(self) -> None:
        if self.problems:
            raise _unsupported(self.problems)


def _unsupported(problems: list[str]) -> UnsupportedError:
    causes = "; ".join(dict.fromkeys(problems))
    return UnsupportedError(f"memmap_rpc cannot work with torch {torch.__version__}: {causes}.")


names = Names()

is_alias_of = names.find("_C._is_alias_of")
set_conj = names.find("_C._set_conj")
set_neg = names.find("_C._set_neg")
storage_use_count = names.find("_C._storage_Use_Count")
without_torch_function = names.find("_C.DisableTorchFunction")
increment_version = names.find("_C._increment_version")
state_of = names.find("_utils._get_obj_state")
rebuild_subclass = names.find("_tensor._rebuild_from_type_v2")
tree_leaves = names.find("utils._pytree.tree_leaves")
tree_map_only = names.find("utils._pytree.tree_map_only")

# Newer releases keep one such list for each thread.
if hasattr(torch._utils, "_get_sparse_tensors_to_validate"):
    sparse_tensors_to_validate = names.find("_utils._get_sparse_tensors_to_validate")
else:
    _only_list = names.find("_utils._sparse_tensors_to_validate")
    sparse_tensors_to_validate = lambda: _only_list  # noqa: E731

NativeFuture = names.find("_C.Future")
set_unwrap_func = names.find("_C.Future._set_unwrap_func")
collect_all_owner = torch._C

AccumulateGrad = names.find("_C._functions.AccumulateGrad")
run_backward = names.find("autograd.Variable._execution_engine.run_backward")
run_backward_owner = torch.autograd
keeps_graph = names.find("_C._autograd._get_current_graph_task_keep_graph")

function_modes = names.find("_C._len_torch_function_stack")
pop_function_mode = names.find("_C._pop_torch_function_stack")
push_function_mode = names.find("_C._push_on_torch_function_stack")
dispatch_modes = names.find("_C._len_torch_dispatch_stack")
saved_tensors_hooks = names.find("_C._autograd._top_saved_tensors_default_hooks")

ScriptFunction = names.find("_C.ScriptFunction")
ScriptModule = names.find("jit._script.RecursiveScriptModule")
save_script = names.find("jit._serialization.save")
load_script = names.find("jit._serialization.load")
find_script = names.find("jit._state._python_cu.find_function")

RPC_CORE = "torch._C._distributed_rpc"  # The name of a module that `--replace-rpc` replaces.
is_profiling = names.find("_C._autograd._profiler_enabled")
process_groups = names.find("distributed.distributed_c10d._world")

# These are used as attributes of an object, and are listed only to be checked.
for _path in (
    "Tensor._base",
    "Tensor._is_zerotensor",
    "Tensor._post_accumulate_grad_hooks",
    "Tensor._use_count",
    "Tensor._values",
    "Tensor._version",
    "UntypedStorage._cdata",
    "_C._collect_all",
    "_C._FunctionBase._sequence_nr",
    "_C._FunctionBase._set_sequence_nr",
    "autograd._engine_run_backward",
    "utils.checkpoint.CheckpointFunction._backward_cls",
):
    names.find(_path)


def compiler_input_checks() -> Any:
    """The module with the types that a compiled function accepts. Not every release has it."""
    return importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers")


def is_in_torchs_autograd_context() -> bool:
    """False also if torch no longer has its distributed autograd."""
    module: Any = sys.modules.get("torch.distributed.autograd")
    try:
        # Asking for the context costs 21 us when there is none.
        return bool(module._get_debug_info()["num_autograd_contexts"] and module._current_context())
    except (AttributeError, RuntimeError):
        return False


def is_torchs_only_rpc_thread() -> bool:
    """Python calls a thread that it has not started a dummy."""
    if not threading.current_thread().name.startswith("Dummy"):
        return False
    module: Any = sys.modules.get("torch.distributed.rpc")
    try:
        return bool(module._get_current_rpc_agent()._get_backend_options().num_worker_threads == 1)
    except (AttributeError, RuntimeError):
        return False


def as_remote_exception(text: str, kind: type[BaseException]) -> Any:
    """The result that makes a caller of torch's RPC raise. None if torch no longer has that."""
    record = getattr(sys.modules.get("torch.distributed.rpc.internal"), "RemoteException", None)
    # The caller undoes one level of backslash escapes.
    return record and record(text.encode("unicode_escape").decode(), kind)
