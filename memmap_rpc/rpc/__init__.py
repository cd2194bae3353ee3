"""The API of `torch.distributed.rpc`, on memmap_rpc's own runtime. It needs none of torch's RPC."""

from memmap_rpc._rpc.calls import (
    get_rpc_timeout,
    get_worker_info,
    rpc_async,
    rpc_sync,
    wait_for_worker,
)
from memmap_rpc._rpc.lifetime import init_rpc, is_available, shutdown
from memmap_rpc._rpc.optimizer import DistributedOptimizer
from memmap_rpc._rpc.options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions
from memmap_rpc._rpc.remote_module import RemoteModule
from memmap_rpc._rpc.rrefs import RRef, remote
from memmap_rpc._rpc.workers import WorkerInfo
from memmap_rpc.rpc import autograd, functions

PyRRef = RRef

__all__ = [
    "BackendType",
    "DistributedOptimizer",
    "PyRRef",
    "RRef",
    "RemoteModule",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "autograd",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "wait_for_worker",
]
