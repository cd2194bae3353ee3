"""Waiting for several calls, but only until the first of them fails."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from memmap_rpc._runtime import text_of, wait_briefly
from memmap_rpc.errors import MemmapRpcError

Describe = Callable[[int], str]  # Says which call failed, given its position.


def when_decided(
    calls: Sequence[Any], describe: Describe, done: Callable[[list[Any] | Exception], None]
) -> None:
    """Call `done` once, from any thread, with all results in order or with the first failure."""
    results: list[Any] = [None] * len(calls)
    unfinished, undecided = set(range(len(calls))), threading.Lock()

    def complete(index: int, call: Any) -> None:
        outcome: list[Any] | Exception = results
        try:
            results[index] = call.wait()
            unfinished.remove(index)
            if unfinished:
                return
        except Exception as error:
            outcome = explained(error, describe(index))
        if undecided.acquire(blocking=False):
            done(outcome)

    if not calls:
        done(results)
    for index, call in enumerate(calls):
        call.add_done_callback(functools.partial(complete, index))


def results_of(calls: Sequence[Any], describe: Describe) -> list[Any]:
    """Unlike a future's own wait, this one yields to Ctrl-C."""
    wait_briefly([call.call for call in calls if getattr(call, "call", None)])
    with contextlib.suppress(Exception):  # Below, it is explained.
        if all(call.done() for call in calls):
            return [call.wait() for call in calls]
    decided: queue.SimpleQueue[list[Any] | Exception] = queue.SimpleQueue()
    when_decided(calls, describe, decided.put)
    if isinstance(outcome := decided.get(), Exception):
        try:
            raise outcome
        finally:
            del outcome  # Or this frame and the error would hold each other, and the arguments.
    return outcome


def explained(error: Exception, context: str) -> Exception:
    """An error of the type that RPC gives `error`, which also says where it happened."""
    kind = next((k for k in (ValueError, TypeError) if isinstance(error, k)), RuntimeError)
    kind = type(error) if isinstance(error, MemmapRpcError) else kind
    return kind(f"{context}: {text_of(error)}")
