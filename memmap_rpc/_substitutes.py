"""`run --replace-rpc`: memmap_rpc's own modules, under the names of torch's."""

from __future__ import annotations

import collections
import dis
import functools
import importlib
import itertools
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from memmap_rpc import rpc
from memmap_rpc._rpc import calls, options
from memmap_rpc._rpc.group import state
from memmap_rpc._runtime import UNSET_TIMEOUT, autograd
from memmap_rpc._util import private as private_names

_ROOT = "torch.distributed"
_gathers = collections.defaultdict[Any, Iterator[int]](itertools.count)  # By their members.
_offers: dict[Any, dict[str, Any]] = {}


def install() -> None:
    """This works whether or not torch still has the modules."""
    public = {name: getattr(rpc, name) for name in rpc.__all__}
    # Torch's optimizers and layers load their RPC parts only while they find torch's own RPC.
    for package, name in (("optim", "DistributedOptimizer"), ("nn", "RemoteModule")):
        setattr(importlib.import_module(f"{_ROOT}.{package}"), name, public.pop(name))
    del public["autograd"]
    agent = types.SimpleNamespace(
        get_worker_info=rpc.get_worker_info, get_worker_infos=_get_worker_infos
    )
    private = {
        "AllGatherStates": AllGatherStates,
        "UNSET_RPC_TIMEOUT": UNSET_TIMEOUT,
        "_all_gather": _all_gather,
        "_barrier": _barrier,
        "_get_current_rpc_agent": lambda: agent,
        "_is_current_rpc_agent_set": lambda: state.group is not None,
        "_require_initialized": _require_initialized,
        "_set_rpc_timeout": _set_rpc_timeout,
    }
    for name in ("rpc", "rpc.api", private_names.RPC_CORE):
        _substitute(name, **public, **private)
    _substitute("rpc.functions", async_execution=rpc.functions.async_execution)
    _substitute("rpc.options", TensorPipeRpcBackendOptions=rpc.TensorPipeRpcBackendOptions)
    _substitute(
        "rpc.backend_registry",
        BackendType=rpc.BackendType,
        construct_rpc_backend_options=lambda _, **given: rpc.TensorPipeRpcBackendOptions(**given),
    )
    defaults = rpc.TensorPipeRpcBackendOptions()
    _substitute(
        "rpc.constants",
        DEFAULT_INIT_METHOD=defaults.init_method,
        DEFAULT_NUM_WORKER_THREADS=defaults.num_worker_threads,
        DEFAULT_RPC_TIMEOUT_SEC=options.DEFAULT_TIMEOUT,
        UNSET_RPC_TIMEOUT=UNSET_TIMEOUT,
    )
    of_autograd = {name: getattr(rpc.autograd, name) for name in rpc.autograd.__all__}
    _substitute("autograd", **of_autograd, DistAutogradContext=autograd.Context)
    _substitute("optim.optimizer", DistributedOptimizer=rpc.DistributedOptimizer)
    _substitute("nn.api")
    _substitute("nn.api.remote_module", RemoteModule=rpc.RemoteModule)


def _substitute(name: str, /, **names: Any) -> None:
    name = name if name.startswith("torch.") else f"{_ROOT}.{name}"
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(__file__=__file__, __getattr__=functools.partial(_lacking, name))
    vars(module).update(names, __all__=[each for each in names if each[0] != "_"], __path__=[])
    parent, _, last = module.__name__.rpartition(".")
    setattr(sys.modules[parent], last, module)


def _lacking(module: str, name: str) -> NoReturn:
    # `from ... import` would replace an AttributeError with one that gives no cause.
    caller = sys._getframe(1)
    is_import = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
    raise (ImportError if is_import else AttributeError)(
        f"memmap_rpc.rpc has replaced {module}, and lacks its {name}. Run without --replace-rpc."
    )


# Private names of torch's, which many programs use.


class AllGatherStates:
    def __init__(self) -> None:
        self.gathered_objects: dict[str, Any] = {}
        self.proceed_signal = threading.Event()


def _require_initialized(func: Any) -> Any:
    @functools.wraps(func)
    def checked(*args: Any, **kwargs: Any) -> Any:
        state.joined_group()
        return func(*args, **kwargs)

    return checked


def _get_worker_infos() -> list[Any]:
    return [calls.get_worker_info(rank) for rank in state.joined_group().ranks()]


def _set_rpc_timeout(seconds: float) -> None:
    state.joined_group().runtime.frontend.timeout = calls.seconds(seconds)  # type: ignore[attr-defined]


def _barrier(worker_names: Iterable[str], timeout: float = 0) -> None:
    from memmap_rpc import parallel  # It must find the substitutes in place.

    parallel.barrier(worker_names, timeout=timeout)


def _all_gather(obj: Any, worker_names: Any = None, timeout: float = UNSET_TIMEOUT) -> Any:
    """Each worker's `obj` by name. Past the barrier, all have left theirs with each other."""
    group, seconds = state.joined_group(), 0 if timeout == UNSET_TIMEOUT else calls.seconds(timeout)
    names = sorted(worker_names or [info.name for info in _get_worker_infos()])
    peers = [group.peers[group.info_of(name).id] for name in names]
    members = tuple(peer.address for peer in peers)
    offer = (members, next(_gathers[members])), group.info.name, obj
    try:
        for call in [peer.serve(_take_offer, offer, seconds) for peer in peers]:
            call.wait()
        _barrier(names, seconds)
        return {name: _offers[offer[0]][name] for name in names}
    finally:
        _offers.pop(offer[0], None)


def _take_offer(key: Any, name: str, obj: Any) -> None:
    _offers.setdefault(key, {})[name] = obj
