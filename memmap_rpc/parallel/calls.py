"""Running the parts of a call on their workers, and gathering the results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from memmap_rpc._runtime import UNSET_TIMEOUT, CallFuture, fail
from memmap_rpc.parallel import backend, gradients, waiting
from memmap_rpc.parallel.functions import Undecorated
from memmap_rpc.parallel.partitioners import TensorDimensionPartitioner, batch_partitioner, split
from memmap_rpc.parallel.reducers import Results
from memmap_rpc.parallel.slicing import SlicedArgs

Partitioner = int | str | Callable[..., Sequence[tuple[int | str, Any, Any]]]
Reducer = Callable[[list[Any]], Any]


def remote_sync_call(
    func: Callable[..., Any],
    *,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    partitioner: Partitioner | None = None,
    reducer: Reducer | None = None,
    timeout: float | None = UNSET_TIMEOUT,
) -> Any:
    """Call `func` once for each part of the arguments. Returns the results in order, or reduced.

    Args:
        partitioner: A rank, a name, or a callable that takes the arguments and returns
            (worker, args, kwargs) triples; `batch_partitioner` by default.
        timeout: Seconds for each part. The default is the group's, and 0 sets no limit.
    """
    call = _Call(func, args, kwargs, partitioner, reducer, timeout)
    return call.finish(waiting.results_of(call.start(), call.describe))


def remote_async_call(
    func: Callable[..., Any],
    *,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    partitioner: Partitioner | None = None,
    reducer: Reducer | None = None,
    timeout: float | None = UNSET_TIMEOUT,
) -> torch.futures.Future[Any]:
    """Like `remote_sync_call`, but returns a future at once."""
    call, future = _Call(func, args, kwargs, partitioner, reducer, timeout), CallFuture()

    def complete(outcome: list[Any] | Exception) -> None:
        if isinstance(outcome, Exception):
            fail(future, outcome)
            return
        try:
            with torch.set_grad_enabled(call.tracker.is_on):
                value = call.finish(outcome)
        except Exception as error:
            fail(future, waiting.explained(error, "The reducer failed"))
        else:
            future.set_result(value)

    waiting.when_decided(call.start(), call.describe, complete)
    call.tracker.expect(future)
    return future


class _Call:
    def __init__(
        self, func: Any, args: Any, kwargs: Any, partitioner: Any, reducer: Any, timeout: Any
    ) -> None:
        if not callable(func) or not (reducer is None or callable(reducer)):
            raise TypeError(f"func and reducer must be callable, not {func!r} and {reducer!r}.")
        if not isinstance(args, tuple | list | None):
            raise TypeError(f"args must be a tuple, not {type(args).__name__}.")
        self._rpc, self._reducer = backend.for_call(func, args, kwargs), reducer
        is_named = type(func) is Undecorated
        self._func = func.portable(self._rpc is backend.own) if is_named else func
        self._timeout = self._rpc.get_rpc_timeout() if timeout in (None, UNSET_TIMEOUT) else timeout
        self._names = self._rpc.worker_names()
        partitioner = batch_partitioner if partitioner is None else partitioner
        if type(partitioner) is TensorDimensionPartitioner:
            self._parts = split(
                partitioner, self._rpc, tuple(args or ()), kwargs or {}, self._names
            )
        elif callable(partitioner):
            self._parts = [*map(self._checked, partitioner(*args or (), **kwargs or {}))]
        else:
            self._parts = [self._checked((partitioner, args, kwargs))]
        if not self._parts:
            raise ValueError("The partitioner returned no parts.")
        spans = [args.span for _, args, _ in self._parts if isinstance(args, SlicedArgs)]
        self._spans = spans if len(spans) == len(self._parts) else []
        self._ranks = [rank for rank, _, _ in self._parts]
        self._own_rank = self._rpc.get_worker_info().id
        self.tracker = gradients.Tracker(self._rpc, self._own_rank)

    def start(self) -> list[Any]:
        parts, self._parts = self._parts, []
        tasks = [self.tracker.task(self._func, tuple(args), kwargs) for _, args, kwargs in parts]
        calls: list[Any] = [None] * len(parts)
        # This worker's own parts last: once they run, they compete with this thread.
        for is_own in (False, True):
            for index, rank in enumerate(self._ranks):
                if (rank == self._own_rank) == is_own:
                    calls[index] = self._rpc.rpc_async(
                        rank, gradients.run_part, tasks[index], None, self._timeout
                    )
        return calls

    def finish(self, replies: list[Any]) -> Any:
        results = Results(self.tracker.connect(replies, self._ranks, self.describe, self._timeout))
        results.rows = [len(span) for span in self._spans] or None
        return results if self._reducer is None else results.reduced_by(self._reducer)

    def describe(self, index: int) -> str:
        rows = f" (rows {s[index].start}:{s[index].stop})" if (s := self._spans) else ""
        return (
            f"Part {index} of {len(self._ranks)}{rows} failed on {self._names[self._ranks[index]]}"
        )

    def _checked(self, part: Any) -> tuple[int, Any, Any]:
        if not (isinstance(part, tuple | list) and len(part) == 3):
            raise TypeError(f"A partitioner returns (worker, args, kwargs), not {part!r:.60}.")
        return (
            backend.rank_in(self._names, part[0]),
            () if part[1] is None else part[1],
            part[2] or {},
        )
