"""What the runtime needs to know of torch's RPC."""

from __future__ import annotations

import concurrent.futures
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from memmap_rpc._codec import Encoded, encode
from memmap_rpc._runtime import Host, Peer, Ref, StandIn, leave_with
from memmap_rpc._torch_rpc import fetching, internals
from memmap_rpc._torch_rpc.forks import KeptForks
from memmap_rpc._torch_rpc.rrefs import DIALECT, RRef, allow_as_result
from memmap_rpc._util import deadlines

# A stand-in keeps an RRef alive in its receiver, and that one may get stand-ins in turn. This
# bounds the chain, and is enough for an RRef to go from its owner to a user and back.
_MAX_CHAIN = 2
# Only `confirmed_by_owner` depends on this wait, so a dead owner must not hold up the call.
_CONFIRMATION_SECONDS = 1.0


class _Travels:
    """Where one of torch's RRefs has been sent from here."""

    def __init__(self, chain: int) -> None:
        self.chain = chain  # How many stand-ins it descends from.
        self.stand_ins: dict[Peer, StandIn | None] = {}


class TorchHost(Host):
    ref_class = RRef
    dialect = DIALECT
    has_carrier = True
    default_timeout = staticmethod(internals.default_timeout)

    def __init__(self, agent: Any) -> None:
        self._description = str(agent.get_worker_info())
        self._workers: dict[str, Any] = {}
        self._travels: weakref.WeakKeyDictionary[Any, _Travels] = weakref.WeakKeyDictionary()
        self._unconfirmed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._kept: dict[Peer, KeptForks] = {}
        self._is_static: bool = agent.is_static_group
        self._profiles = 0

    def count_profiles(self, change: int) -> None:
        self._profiles = max(0, self._profiles + change)
        self.relay = _on_agent_thread if self._profiles else None

    def forget(self) -> None:
        self._travels.clear()
        self._kept.clear()

    def worker_info(self, name: str) -> Any:
        if (info := self._workers.get(name)) is None or not self._is_static:
            info = self._workers[name] = internals.worker_info(name)
        return info

    def describe(self, name: str) -> str:
        return self._description

    def encode_result(self, value: Any) -> Encoded:
        allow_as_result(value)
        return encode(value, DIALECT)

    def export_ref(self, foreign: Any, to: Peer, deadline: float | None) -> Any:
        """Each fork of torch's RRef costs messages over TensorPipe. So the second time that one is
        an argument to or from its owner, a fork is left there, for as long as the RRef lives here.
        """
        if (travels := self._travels.get(foreign)) is None:
            travels = self._travels.setdefault(foreign, _Travels(0))
        is_owners = foreign.is_owner() or foreign.owner_name() == to.name
        if deadline is None or travels.chain >= _MAX_CHAIN or not is_owners:
            return _fork(foreign, 0)
        if to not in travels.stand_ins:
            travels.stand_ins[to] = None
            return _fork(foreign, 0)
        if (stand_in := travels.stand_ins[to]) is None:
            if foreign.is_owner():
                trial = _fork(foreign, 0)
                try:
                    alias = internals.join_rref(trial[0])
                except RuntimeError:  # Torch cannot return every type, so only `to` can end this.
                    return trial
            data = _fork(foreign, travels.chain + 1)
            stand_in = travels.stand_ins[to] = leave_with(to, data, deadline)
            if foreign.is_owner():
                kept = self._kept.setdefault(to, KeptForks(to))
                kept.watch(foreign, alias, data[0], travels.stand_ins.clear)
        return stand_in

    def import_ref(self, data: Any) -> Any:
        fork, chain, is_from_owner = data
        rref = internals.join_rref(fork)
        if not (is_from_owner or rref.is_owner()):
            self._unconfirmed.add(rref)
        if chain:
            self._travels[rref] = _Travels(chain)
        return rref

    def await_refs(self, refs: Sequence[Any]) -> None:
        """Torch holds a call back until the owners of its RRefs have confirmed them."""
        for rref in refs if self._unconfirmed else ():
            if rref in self._unconfirmed:
                deadlines.poll_until(
                    rref.confirmed_by_owner, deadlines.after(_CONFIRMATION_SECONDS)
                )
                self._unconfirmed.discard(rref)

    def fetch_elsewhere(self, ref: Ref, timeout: float) -> Any:
        return fetching.over_tensorpipe(ref, timeout)

    def fetch_with_torch(self, ref: Ref, timeout: float) -> Any:
        return fetching.raised(fetching.over_tensorpipe(ref, timeout))


def _fork(rref: Any, chain: int) -> tuple[Any, int, bool]:
    return internals.fork_rref(rref), chain, rref.is_owner()


_relayed: dict[int, Callable[[], None]] = {}


def _on_agent_thread(func: Any, args: Any, kwargs: Any) -> Any:
    """Torch's process-wide profiler sees only what runs on the threads of its agent."""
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
