"""`run --replace-rpc`: memmap_rpc's own modules, under the names of torch's."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

from memmap_rpc._rpc import calls, options
from memmap_rpc._rpc.group import state
from memmap_rpc._runtime import UNSET_TIMEOUT

_ROOT = "torch.distributed"


def install() -> None:
    """This works whether or not torch still has the modules."""
    rpc: Any = importlib.import_module("memmap_rpc.rpc")
    public = {name: getattr(rpc, name) for name in rpc.__all__}
    # Torch's optimizers and layers load their RPC parts only while they find torch's own RPC.
    for package, name in (("optim", "DistributedOptimizer"), ("nn", "RemoteModule")):
        setattr(importlib.import_module(f"{_ROOT}.{package}"), name, public.pop(name))
    del public["autograd"]
    agent = types.SimpleNamespace(
        get_worker_info=rpc.get_worker_info, get_worker_infos=_get_worker_infos
    )
    private = {
        "_get_current_rpc_agent": lambda: agent,
        "_is_current_rpc_agent_set": lambda: state.group is not None,
    }
    _substitute("rpc", **public, **private, _set_rpc_timeout=_set_rpc_timeout)
    _substitute("rpc.api", **public, **private, _barrier=_barrier)
    _substitute("rpc.functions", async_execution=rpc.functions.async_execution)
    _substitute("rpc.options", TensorPipeRpcBackendOptions=rpc.TensorPipeRpcBackendOptions)
    _substitute(
        "rpc.backend_registry",
        BackendType=rpc.BackendType,
        construct_rpc_backend_options=lambda _, **given: rpc.TensorPipeRpcBackendOptions(**given),
    )
    _substitute(
        "rpc.constants",
        DEFAULT_RPC_TIMEOUT_SEC=options.DEFAULT_TIMEOUT,
        UNSET_RPC_TIMEOUT=UNSET_TIMEOUT,
    )
    _substitute("autograd", **{name: getattr(rpc.autograd, name) for name in rpc.autograd.__all__})
    _substitute("optim.optimizer", DistributedOptimizer=rpc.DistributedOptimizer)
    _substitute("nn.api")
    _substitute("nn.api.remote_module", RemoteModule=rpc.RemoteModule)


def _substitute(name: str, /, **names: Any) -> None:
    module = sys.modules[f"{_ROOT}.{name}"] = types.ModuleType(f"{_ROOT}.{name}")
    vars(module).update(names, __all__=[each for each in names if each[0] != "_"], __path__=[])
    parent, _, last = module.__name__.rpartition(".")
    setattr(sys.modules[parent], last, module)


# Private functions of torch's, which many programs call.


def _get_worker_infos() -> list[Any]:
    return [calls.get_worker_info(rank) for rank in state.joined_group().ranks()]


def _set_rpc_timeout(seconds: float) -> None:
    state.joined_group().runtime.host.timeout = calls.seconds(seconds)  # type: ignore[attr-defined]


def _barrier(worker_names: list[str]) -> None:
    importlib.import_module("memmap_rpc.parallel").barrier(worker_names, timeout=0)
