"""Python runs this as it starts, in each process under `memmap-rpc run`.

It imports nothing heavy. Only a process that calls `init_rpc` imports memmap_rpc. With
`--replace-rpc`, any process that imports torch does.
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
        from memmap_rpc._launch import hook_as_run_says

        hook_as_run_says()
        return stock(*args, **kwargs)

    module.init_rpc = init_rpc
    options = module.TensorPipeRpcBackendOptions
    # Options are made before `init_rpc`, and so before `enable` could choose their transport.
    options.__init__ = functools.partialmethod(options.__init__, _transports=["uv"])


class _Substituter:
    """Steps in before the first import of torch, even one that another package is about to make."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("torch", "tensordict", "memmap_rpc"):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name)  # For those who only look.
        found = importlib.machinery.ModuleSpec(name, self, origin=spec and spec.origin)  # type: ignore[arg-type]
        found.submodule_search_locations = spec and spec.submodule_search_locations
        return found

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        """Python takes whatever `sys.modules` holds afterwards for the module."""
        sys.meta_path.remove(self)
        del sys.modules[module.__name__]
        _substitute()


def _substitute() -> None:
    from memmap_rpc import _substitutes

    _substitutes.install()


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    replaces = os.environ.get("MEMMAP_RPC_RUN_REPLACES")
    if not replaces:
        sys.meta_path.insert(0, _RpcFinder())
    _run_the_hidden_sitecustomize()
    if replaces and "torch" in sys.modules:
        _substitute()
    elif replaces:
        sys.meta_path.insert(0, _Substituter())
