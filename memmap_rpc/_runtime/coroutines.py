"""The event loop on which this process runs the `async def` functions that it is sent."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import threading
import traceback
import types
from collections.abc import Coroutine, Generator
from typing import Any

import torch

from memmap_rpc._runtime import autograd
from memmap_rpc._runtime.failures import Failure
from memmap_rpc._runtime.tracing import Scope
from memmap_rpc._util import private
from memmap_rpc._util.threads import start_thread
from memmap_rpc.errors import MemmapRpcError

_DEVICES = "cpu", "cuda"
_lock = threading.Lock()
_tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


def start(
    coroutine: Coroutine[Any, Any, Any], scope: Scope | None, where: str
) -> torch.futures.Future[Any]:
    """A future of the coroutine's result, or of its Failure."""
    future = torch.futures.Future[Any]()

    async def run() -> None:
        autograd.current.set(None if scope is None else scope.context)
        torch.set_grad_enabled(scope is None or scope.grad_is_on)
        try:
            result = await coroutine
        except BaseException as error:
            result = Failure.reported(error, where)
            # A child task, its error and the frames in that hold each other, and the arguments.
            traceback.clear_frames(error.__traceback__)
        future.set_result(result)

    def begin() -> None:
        _tasks.add(task := asyncio.ensure_future(run()))
        task.add_done_callback(_tasks.discard)

    with _lock:
        _loop(os.getpid()).call_soon_threadsafe(begin)
    return future


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    grad_is_on = torch.is_grad_enabled()

    async def run() -> Any:
        return await _with_own_modes(coroutine, grad_is_on)

    return asyncio.Task(run(), loop=loop, **options)


@types.coroutine
def _with_own_modes(coroutine: Any, grad_is_on: bool) -> Generator[Any, Any, Any]:
    """Torch's modes belong to the thread, so one task's `no_grad` would hold for all the others."""
    resume, value = coroutine.send, None
    modes: list[Any] = []  # Such as `torch.device`, innermost first.
    while True:
        try:
            torch.set_grad_enabled(grad_is_on)
            for mode in reversed(modes):
                private.push_function_mode(mode)
            awaited = resume(value)
        except StopIteration as end:
            return end.value
        finally:
            modes = [private.pop_function_mode() for _ in range(private.function_modes())]
            grad_is_on, value = torch.is_grad_enabled(), None
            torch.set_grad_enabled(True)
        try:
            if _is_in_a_mode_of_the_thread():
                raise MemmapRpcError(
                    "Cannot await inside inference_mode, autocast, saved_tensors_hooks or a "
                    "dispatch mode: it would apply to other calls too. End the block first."
                )
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


def _is_in_a_mode_of_the_thread() -> bool:
    is_casting = any(map(torch.is_autocast_enabled, _DEVICES))
    has_hooks = private.dispatch_modes() or private.saved_tensors_hooks(True)
    return bool(is_casting or has_hooks or torch.is_inference_mode_enabled())


class _ThreadsInContext(concurrent.futures.ThreadPoolExecutor):
    """So `run_in_executor` stays in its call's autograd context, as `to_thread` does."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super().submit(contextvars.copy_context().run, fn, *args, **kwargs)


@functools.cache
def _loop(_: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_task_factory(_new_task)
    loop.set_default_executor(_ThreadsInContext())
    start_thread("event loop", _run_for_good, loop)
    return loop


def _run_for_good(loop: asyncio.AbstractEventLoop) -> None:
    torch.init_num_threads()
    while True:
        # A task that raises one of these also stops its loop. Whoever awaits it gets the error.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
