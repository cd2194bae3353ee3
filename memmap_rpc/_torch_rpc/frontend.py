"""What the runtime needs to know of torch's RPC."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from memmap_rpc._codec import Encoded, encode
from memmap_rpc._runtime import Frontend, Ref
from memmap_rpc._torch_rpc import fetching, internals
from memmap_rpc._torch_rpc.rrefs import DIALECT, RRef, allow_as_result
from memmap_rpc._util import deadlines

# Only `confirmed_by_owner` depends on this wait, so a dead owner must not hold up the call.
_CONFIRMATION_SECONDS = 1.0


class TorchFrontend(Frontend):
    ref_class = RRef
    dialect = DIALECT
    has_carrier = True
    default_timeout = staticmethod(internals.default_timeout)

    def __init__(self, agent: Any) -> None:
        self.where = str(agent.get_worker_info())
        self._workers: dict[str, Any] = {}
        self._unconfirmed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_static: bool = agent.is_static_group

    def worker_info(self, name: str) -> Any:
        if (info := self._workers.get(name)) is None or not self._is_static:
            info = self._workers[name] = internals.worker_info(name)
        return info

    def encode_result(self, value: Any) -> Encoded:
        allow_as_result(value)
        return encode(value, DIALECT)

    def export_ref(self, foreign: Any) -> tuple[Any, bool]:
        return internals.fork_rref(foreign), foreign.is_owner()

    def import_ref(self, data: tuple[Any, bool]) -> Any:
        fork, is_from_owner = data
        rref = internals.join_rref(fork)
        if not (is_from_owner or rref.is_owner()):
            self._unconfirmed.add(rref)
        return rref

    def await_refs(self, refs: Sequence[Any]) -> None:
        """Torch holds a call back until the owners of its RRefs have confirmed them."""
        if not self._unconfirmed:
            return
        deadline = deadlines.after(_CONFIRMATION_SECONDS)
        for rref in refs:
            if rref in self._unconfirmed:
                deadlines.poll_until(rref.confirmed_by_owner, deadline)
                self._unconfirmed.discard(rref)

    def fetch_elsewhere(self, ref: Ref, timeout: float) -> Any:
        return fetching.over_tensorpipe(ref, timeout)
