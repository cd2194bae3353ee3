"""The event loop on which this process runs the `async def` functions that it is sent."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
import types
from collections.abc import Coroutine, Generator
from typing import Any

import torch

from memmap_rpc._runtime import autograd
from memmap_rpc._runtime.failures import Failure
from memmap_rpc._util.threads import start_thread
from memmap_rpc.errors import MemmapRpcError

_DEVICES = "cpu", "cuda"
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


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    async def run() -> Any:
        return await _with_own_grad_mode(coroutine)

    return asyncio.Task(run(), loop=loop, **options)


@types.coroutine
def _with_own_grad_mode(coroutine: Any) -> Generator[Any, Any, Any]:
    """Torch's modes belong to the thread, so one task's `no_grad` would hold for all the others."""
    resume, value, is_on = coroutine.send, None, True
    while True:
        try:
            torch.set_grad_enabled(is_on)
            awaited = resume(value)
        except StopIteration as end:
            return end.value
        finally:
            is_on = torch.is_grad_enabled()
            torch.set_grad_enabled(True)
        try:
            if torch.is_inference_mode_enabled() or any(map(torch.is_autocast_enabled, _DEVICES)):
                raise MemmapRpcError(
                    "Cannot await inside torch.inference_mode or torch.autocast: the mode would "
                    "apply to other calls on the event loop. End the block before the await."
                )
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


@functools.cache
def _loop(_: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_task_factory(_new_task)
    loop.call_soon(torch.init_num_threads)
    start_thread("event loop", loop.run_forever)
    return loop
