"""The event loop on which this process runs the `async def` functions that it is sent."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine
from typing import Any

import torch

from memmap_rpc._runtime import autograd
from memmap_rpc._runtime.failures import Failure
from memmap_rpc._util.threads import start_thread

_lock = threading.Lock()
_tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


def start(
    coroutine: Coroutine[Any, Any, Any], context: autograd.Context | None, where: str
) -> torch.futures.Future[Any]:
    """A future of the coroutine's result, or of its Failure."""
    future = torch.futures.Future[Any]()

    async def run() -> None:
        autograd.current.set(context)
        try:
            result = await coroutine
        except BaseException as error:
            result = Failure.reported(error, where)
        future.set_result(result)

    def begin() -> None:
        _tasks.add(task := asyncio.ensure_future(run()))
        task.add_done_callback(_tasks.discard)

    with _lock:
        _loop(os.getpid()).call_soon_threadsafe(begin)
    return future


@functools.cache
def _loop(_: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    start_thread("event loop", loop.run_forever)
    return loop
