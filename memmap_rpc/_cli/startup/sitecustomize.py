"""Python runs this as it starts, in each process under `memmap-rpc run`.

It imports nothing heavy. Only a process that calls `init_rpc` imports and enables memmap_rpc.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _RpcFinder:
    """Finds torch's RPC package as usual, and wraps its `init_rpc` as soon as that exists."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch.distributed.rpc":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            spec.loader.exec_module = functools.partial(_load, spec.loader.exec_module)
        return spec


def _load(execute: Any, module: Any) -> None:
    execute(module)
    if (stock := getattr(module, "init_rpc", None)) is None:
        return

    @functools.wraps(stock)
    def init_rpc(*args: Any, **kwargs: Any) -> Any:
        from memmap_rpc._torch_rpc import ensure_enabled

        ensure_enabled()
        return stock(*args, **kwargs)

    module.init_rpc = init_rpc
    options = module.TensorPipeRpcBackendOptions
    # Options are made before `init_rpc`, and so before `enable` could choose their transport.
    options.__init__ = functools.partialmethod(options.__init__, _transports=["uv"])


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _RpcFinder())
    _run_the_hidden_sitecustomize()
