"""What the runtime needs to know of this API: its refs, its futures and its pickling."""

from __future__ import annotations

import copyreg
import io
from collections.abc import Callable
from typing import Any

from memmap_rpc._codec import Dialect
from memmap_rpc._rpc.futures import Future
from memmap_rpc._rpc.remote_module import RemoteModule, reduce_remote_module
from memmap_rpc._rpc.rrefs import RRef
from memmap_rpc._rpc.workers import WorkerInfo
from memmap_rpc._runtime import CallFuture, Frontend, Runtime, autograd
from memmap_rpc._util import private
from memmap_rpc.errors import MemmapRpcError


def _reduce_script_function(function: Any) -> tuple[Any, ...]:
    return _find_script_function, (function.qualified_name,)


def _find_script_function(name: str) -> Any:
    if (function := private.find_script(name)) is None:
        raise MemmapRpcError(f"This worker has not scripted a function named {name}.")
    return function


def _reduce_script_module(module: Any) -> tuple[Any, ...]:
    private.save_script(module, file := io.BytesIO())
    return _load_script_module, (file.getvalue(),)


def _load_script_module(saved: bytes) -> Any:
    return private.load_script(io.BytesIO(saved))


DIALECT = Dialect(
    overrides={
        RemoteModule: reduce_remote_module,
        private.ScriptFunction: _reduce_script_function,
        private.ScriptModule: _reduce_script_module,
    },
    dispatch_table=copyreg.dispatch_table,
    ref_types=frozenset({RRef}),
    sends_code=True,
    has_carrier=False,
)


class OwnFrontend(Frontend):
    ref_class = RRef
    future_class = Future
    dialect = DIALECT

    def __init__(self, info: WorkerInfo, timeout: float) -> None:
        self._info, self.where, self.timeout = info, repr(info), timeout

    def attach(self, runtime: Runtime) -> None:
        def submit(label: str, func: Callable[..., Any], args: Any, timeout: float) -> CallFuture:
            return runtime.labelled(label).serve(func, args, timeout)

        self.worker = autograd.Worker(runtime.label.decode(), self._info.id, submit)

    def default_timeout(self) -> float:
        return self.timeout
