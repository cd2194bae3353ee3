"""The time during which a group is this process's own, and its two ways of ending.

In a graceful shutdown, the lowest living rank leads. It asks each worker to answer once it has
called `shutdown` and has no call in flight. When two rounds find the same counts of calls made,
nothing was in flight between them, and nothing can be any more. If the leader dies, the next rank
starts again.
"""

from __future__ import annotations

import atexit
import contextlib
import time
from typing import Any

from memmap_rpc._rpc.autograd import ddp_forward, ddp_forward_hook
from memmap_rpc._rpc.group import Group, state
from memmap_rpc._rpc.workers import Member
from memmap_rpc._runtime import (
    ABRUPT_SECONDS,
    CallFuture,
    Later,
    Peer,
    collect_all,
    collect_all_hook,
)
from memmap_rpc._util import deadlines
from memmap_rpc.errors import MemmapRpcError, PeerError

_HOOKS = (collect_all_hook, collect_all), (ddp_forward_hook, ddp_forward)

left: set[str] = set()  # The groups that this process has been in.


def begin(group: Group) -> None:
    for hook, replacement in _HOOKS:
        hook.install(replacement, __name__)
    atexit.register(_close_at_exit)
    state.group = group


def close(group: Group, deadline: float) -> None:
    """Fail the calls in flight, and wait until `deadline` for the functions that are running."""
    try:
        group.runtime.close(0)
        group.is_leaving.set()
        group.runtime.await_tasks(deadline)
    finally:
        if state.group is group:
            state.group = None
            left.add(group.name)
            atexit.unregister(_close_at_exit)
            for hook, _ in _HOOKS:
                hook.remove(__name__)


def _close_at_exit() -> None:
    if state.group is not None:
        close(state.group, deadlines.after(ABRUPT_SECONDS))


def await_everyone(group: Group, deadline: float) -> None:
    """Serve calls until every worker of a static group is leaving too, or is dead."""
    group.is_leaving.set()
    for rank in group.ranks():
        if rank == group.info.id:
            break
        with contextlib.suppress(PeerError):
            _wait(group.peers[rank], _start(group.peers[rank], _until_ended, deadline))
            return
    before = None
    while (counts := _count_calls(group, deadline)) != before:
        before = counts
    group.ended.set_result(None)


def say_goodbye(group: Group, deadline: float) -> None:
    """Leave a dynamic group, once this worker's calls and those that it is serving are over."""
    runtime = group.runtime
    _until_idle(group, deadline)
    peers = {*group.peers.values()} - {runtime.itself}
    calls = {peer: _start(peer, _forget, deadline, *group.itself) for peer in peers}
    for peer, call in calls.items():
        with contextlib.suppress(PeerError):
            _wait(peer, call)
    _until_idle(group, deadline)


def _count_calls(group: Group, deadline: float) -> dict[Peer, int]:
    calls = {peer: _start(peer, _calls_made, deadline) for peer in {*group.peers.values()}}
    counts = {}
    for peer, call in calls.items():
        with contextlib.suppress(PeerError):
            counts[peer] = _wait(peer, call)
    return counts


def _start(peer: Peer, func: Any, deadline: float, *args: Any) -> CallFuture:
    seconds = 0 if deadline == deadlines.NEVER else max(deadline - time.monotonic(), 0.001)
    return peer.serve(func, args, seconds)


def _wait(peer: Peer, call: CallFuture) -> Any:
    try:
        return call.wait()
    except MemmapRpcError:
        raise
    except RuntimeError as error:
        raise MemmapRpcError(f"The shutdown gave up waiting for {peer.name}: {error}") from None


def _until_idle(group: Group, deadline: float) -> None:
    runtime = group.runtime
    if not deadlines.poll_until(lambda: runtime.is_closed or not runtime.is_waiting(), deadline):
        raise MemmapRpcError("The shutdown timed out, with calls of this worker still in flight.")


def _calls_made() -> int | None:
    if (group := state.group) is None:
        return None
    group.is_leaving.wait()
    _until_idle(group, deadlines.NEVER)
    return group.runtime.calls_made()


def _until_ended() -> Later | None:
    return None if state.group is None else Later(state.group.ended)


def _forget(*member: Any) -> None:
    """Stop calling a worker that is leaving, and let the calls to it end."""
    if (group := state.group) is not None:
        leaver = Member(*member)
        group.remove(leaver)
        peer = group.runtime.peer(leaver.address, leaver.name)
        deadlines.poll_until(lambda: not peer.is_waiting(), deadlines.NEVER)
