"""The server that workers are forked from. It imports torch once: 0.1 s for each, instead of 5.

It is not the one of `multiprocessing`, which may have imported the program's main module. Workers
would then share whatever that makes as it is imported, such as tensors and random state.
"""

from __future__ import annotations

import os
import types
from multiprocessing import context, forkserver, popen_forkserver, spawn
from typing import Any

_server: Any = forkserver.ForkServer()
_with_our_server = types.SimpleNamespace(
    **{**vars(forkserver), "connect_to_new_process": _server.connect_to_new_process}
)


def start_server(module: str) -> None:
    """It imports `module`, and those that the program has asked of the standard server."""
    asked = vars(forkserver)["_forkserver"]._preload_modules
    names = *asked, "memmap_rpc._util.preload", module
    _server.set_forkserver_preload([name for name in names if name != "__main__"])
    _server.ensure_running()


def _preparation(name: str) -> dict[str, Any]:
    data = spawn.get_preparation_data(name)
    if not os.path.isfile(data.get("init_main_from_path", "")):  # Such as "<stdin>".
        data.pop("init_main_from_path", None)
    return data


_with_our_preparation = types.SimpleNamespace(get_preparation_data=_preparation)


class _Popen(popen_forkserver.Popen):
    # The standard method, which finds its server and what it tells a child by global names.
    _launch = types.FunctionType(
        vars(popen_forkserver.Popen)["_launch"].__code__,
        {**vars(popen_forkserver), "forkserver": _with_our_server, "spawn": _with_our_preparation},
    )


class Process(context.ForkServerProcess):
    _Popen = staticmethod(_Popen)
