"""Calls to a worker that is given by its name, its rank or its WorkerInfo."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from memmap_rpc._memory import totals
from memmap_rpc._rpc.futures import Future
from memmap_rpc._rpc.group import state
from memmap_rpc._rpc.workers import WorkerInfo
from memmap_rpc._runtime import UNSET_TIMEOUT, Peer, autograd, kinds, tracing
from memmap_rpc._util import checks, deadlines
from memmap_rpc.errors import ClosedError

Worker = str | int | WorkerInfo
Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None
_current_context = autograd.current.get


def rpc_sync(
    to: Worker,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_TIMEOUT,
) -> Any:
    """Run `func(*args, **kwargs)` in the worker `to`, and return its result.

    `timeout` is in seconds. The default is the group's, and 0 sets no limit.
    """
    return send(kinds.CALL, to, func, args, kwargs, timeout)


def rpc_async(
    to: Worker,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_TIMEOUT,
) -> Future:
    """Start such a call, and return a torch Future, which can also be awaited."""
    return send(kinds.ASYNC_CALL, to, func, args, kwargs, timeout)  # type: ignore[no-any-return]


def send(kind: int, to: Any, func: Any, args: Args, kwargs: Kwargs, timeout: float) -> Any:
    """`to` may also be a Peer, which is one incarnation of a worker."""
    if type(to) is not Peer:
        group = state.group or state.joined_group()
        is_key = type(to) is str or type(to) is int
        to = (is_key and group.peers.get(to)) or group.peers[group.info_of(to).id]
    if not callable(func):
        raise TypeError(f"function should be callable, and {func!r} is not.")
    if args is not None and type(args) is not tuple:
        args = _as_tuple(args)
    call = func, args or (), kwargs or {}
    timeout = to.runtime.frontend.timeout if timeout == UNSET_TIMEOUT else seconds(timeout)
    if (context := _current_context()) is None:
        return to.invoke(kind, call, timeout)
    totals.direct_calls += 1
    return to.dispatch(kind, *tracing.pack_call(context, to, call, timeout), timeout)


def _as_tuple(args: Any) -> tuple[Any, ...]:
    if hasattr(args, "shape") or not hasattr(args, "__iter__"):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. Write args=(x,).")
    return tuple(args)


def seconds(timeout: Any) -> float:
    """A timeout as the runtime takes it."""
    return get_rpc_timeout() if timeout == UNSET_TIMEOUT else checks.seconds(timeout) or 0.0


def get_rpc_timeout() -> float:
    """The default timeout of this worker's calls, in seconds."""
    return state.joined_group().runtime.frontend.default_timeout()


def wait_for_worker(worker: Worker, timeout: float | None = UNSET_TIMEOUT) -> WorkerInfo:
    """Wait until a worker of this name or rank is serving, such as the replacement of a dead one.

    The default timeout is the group's, and 0 or None sets no limit.
    """
    group, limit = state.joined_group(), seconds(timeout)
    deadline = deadlines.after(limit or None)
    if group.size is not None:
        worker = group.info_of(worker)  # No other name will ever join.
    key: Any = getattr(worker, "name", worker)

    def is_serving() -> bool:
        if group.runtime.is_closed:
            raise ClosedError("This process has shut down.")
        with contextlib.suppress(KeyError, RuntimeError):
            group.peers[key].serve(int, (), limit and max(deadlines.left(deadline), 0.001)).wait()
            return True
        return False

    if not deadlines.poll_until(is_serving, deadline):
        raise TimeoutError(f"After {limit:g} s, no worker {key!r} is serving.")
    return group.info_of(key)


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """The WorkerInfo of the worker with this name or rank; by default, of this one."""
    group = state.joined_group()
    return group.info if worker_name is None else group.info_of(worker_name)
