"""This worker's place in torch's RPC group: its runtime, and how each other worker is reached."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import secrets
from typing import Any, NamedTuple

from memmap_rpc import _net as net
from memmap_rpc._runtime import ABRUPT_SECONDS, MIN_THREADS, Frontend, Peer, Runtime
from memmap_rpc._torch_rpc import internals
from memmap_rpc._util import deadlines
from memmap_rpc.errors import MemmapRpcError, PeerError

# How long the first call to a worker waits for it to call enable(), perhaps just after init_rpc.
_ENABLE_SECONDS = 3.0
_SERIAL = "serial_"  # In the address of a worker that has one RPC thread.
_REJOINED = "rejoined_"  # In that of a process that has been in an earlier group.


class Member(NamedTuple):
    """An enabled worker, which may be this one."""

    name: str
    peer: Peer | None  # None if it is on another host.
    # Also None if it has one RPC thread. It then runs calls one at a time, as programs rely on.
    direct: Peer | None = None
    is_certain: bool = True  # False for one that counts as far because the store did not answer.
    # Torch lets a process be sent its own RRefs only in the first group that it joins.
    takes_own_rrefs: bool = True


class Group:
    """Lasts from `init_rpc` or `enable`, whichever comes later, until `shutdown`."""

    def __init__(self, agent: Any, frontend: Frontend) -> None:
        self.name: str = agent.get_worker_info().name
        self.frontend = frontend
        self.closing = False  # Once set, every new call goes over TensorPipe.
        self.profiles = 0  # How many of torch's process-wide profilers are on.
        self._store = agent.store
        self.is_static: bool = agent.is_static_group
        self._secret = self._store.compare_set("memmap_rpc/group", "", secrets.token_hex(16))
        self._members: dict[str, Member] = {}
        self.settled: dict[str | int, Member] = {}  # By name and by rank, those that cannot change.
        self.names: dict[int, str] = {}  # By rank, once they are known, if the group is static.
        self._waited_for: set[str] = set()
        threads: int = internals.agent_options(agent).num_worker_threads
        prefix = self._prefix(self.name) + (_SERIAL if threads == 1 else "")
        prefix += _REJOINED if internals.groups_joined() > 1 else ""
        self.runtime = Runtime(self.name, prefix, frontend, max(threads, MIN_THREADS))

    def open(self) -> None:
        """Start serving, and tell the other workers."""
        self.runtime.start()
        atexit.register(self.close)
        try:
            card = [net.VERSION, net.host_id(), self.runtime.address]
            self._store.set(_key(self.name), json.dumps(card))
        except BaseException:
            self.close()
            raise

    def member(self, to: Any) -> Member | None:
        """The worker with this name, rank or WorkerInfo; None if it has not called `enable`."""
        key = to if type(to) is str or type(to) is int else internals.worker_info(to).name
        if known := self.settled.get(key):
            return known
        member = self._named(internals.worker_info(to).name)
        if member and member.is_certain and self.is_static:
            self.settled[key] = member
        return member

    def finish_calls(self, timeout: float) -> None:
        """Wait for this worker's direct calls. TensorPipe's shutdown waits for all later ones."""
        self.closing = True
        deadlines.poll_until(
            lambda: not self.runtime.is_waiting(), deadlines.after(timeout or None)
        )

    def close(self) -> None:
        # Calls that their callers gave up on may still be running.
        atexit.unregister(self.close)
        self.runtime.close(deadlines.after(None if self.closing else ABRUPT_SECONDS))

    def _named(self, name: str) -> Member | None:
        known = self._members.get(name)
        if known and not known.is_certain:
            return self._remember(self._find_near(name) or known)
        # In a dynamic group, a worker may have left and another joined under its name.
        if known and (self.is_static or known.peer is None or known.peer.is_alive()):
            return known
        found: list[Member] = []

        def is_found() -> bool:
            found.extend(filter(None, [self._find_near(name) or self._find_in_store(name)]))
            return bool(found)

        patience = 0 if name in self._waited_for else _ENABLE_SECONDS
        if deadlines.poll_until(is_found, deadlines.after(patience)):
            return self._remember(found[0])
        self._waited_for.add(name)
        return None

    def _remember(self, member: Member) -> Member:
        self._members[member.name] = member
        return member

    def _find_near(self, name: str) -> Member | None:
        """The kernel's list of sockets answers even if the store's host is dead."""
        addresses = net.listening(self._prefix(name))
        return self._near(name, addresses[0]) if addresses else None

    def _find_in_store(self, name: str) -> Member | None:
        try:
            if not self._store.check([_key(name)]):
                return None
            version, host, *address = json.loads(self._store.get(_key(name)))
        except RuntimeError:
            return Member(name, None, is_certain=False)
        if version != net.VERSION:
            raise PeerError(f"Cannot call {name}. {net.other_version(version)}")
        # If it is on this host, either it began to listen just now or it is gone.
        if host == net.host_id():
            return self._near(name, *address)
        return Member(name, None, takes_own_rrefs=_REJOINED not in address[0])

    def _near(self, name: str, address: str) -> Member:
        peer = self.runtime.peer(address, name)
        return Member(
            name, peer, None if _SERIAL in address else peer, True, _REJOINED not in address
        )

    def _prefix(self, name: str) -> str:
        # With the uid, since another user's process shares no memory with ours.
        digest = hashlib.sha256(self._secret + f" {os.geteuid()} {name}".encode()).hexdigest()
        return f"memmap_rpc/{digest[:32]}/"


class _State:
    """Torch allows one RPC agent in a process, so there is one of these."""

    def __init__(self) -> None:
        self.is_hooked = False
        self.group: Group | None = None

    def joined_group(self) -> Group:
        if self.group is None:
            raise MemmapRpcError(
                "Received shared memory, but this worker is shutting down or has not called "
                "memmap_rpc.enable(). Call it in every worker."
            )
        return self.group


state = _State()


def _leave_group_to_parent() -> None:
    state.group = None


os.register_at_fork(after_in_child=_leave_group_to_parent)


def _key(name: str) -> str:
    return f"memmap_rpc/worker/{name}"
