"""Torch's process-wide profiler, which sees only what runs on the threads of its agent."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any

from memmap_rpc._torch_rpc import internals
from memmap_rpc._torch_rpc.group import state

_relayed: dict[int, Callable[[], None]] = {}


def started(config: Any) -> None:
    internals.server_profile_started.stock(config)
    _count(1)


def ended() -> Any:
    _count(-1)
    return internals.server_profile_ended.stock()


def _count(change: int) -> None:
    if (group := state.group) is not None:
        group.profiles = max(0, group.profiles + change)
        group.frontend.relay = _on_agent_thread if group.profiles else None


def _on_agent_thread(func: Any, args: Any, kwargs: Any) -> Any:
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        try:
            outcome.set_result(func(*args, **kwargs))
        except Exception as error:
            outcome.set_exception(error)

    _relayed[id(work)] = work
    request = internals.serialize.stock(internals.PythonUDF(_run_relayed, (id(work),), {}))
    itself = internals.current_agent().get_worker_info()
    internals.rpc_function.stock(itself, *request, 0, False).wait()
    return outcome.result()


def _run_relayed(key: int) -> None:
    _relayed.pop(key)()
