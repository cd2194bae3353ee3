"""Forming a group, or joining one that is running, through a store.

The store has the name and the size of the latest group, and under that name a log of its members.
It may be left over from an earlier run. So a worker first asks those members whether the group
lives. If it does, the worker replaces a dead one or, in a dynamic group, is simply added.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist

from memmap_rpc import _net as net
from memmap_rpc._codec import devices
from memmap_rpc._rpc import leaving, network
from memmap_rpc._rpc.frontend import OwnFrontend
from memmap_rpc._rpc.group import Group, state
from memmap_rpc._rpc.options import TensorPipeRpcBackendOptions, device_facts, device_problems
from memmap_rpc._rpc.workers import Member, WorkerInfo
from memmap_rpc._runtime import CallFuture, Peer, Runtime, fail
from memmap_rpc._util import deadlines
from memmap_rpc.errors import BrokenError, MemmapRpcError, MismatchError, PeerError

_LATEST = "latest"
_OTHER_KEY = f"has another key than this worker. {net.KEY_CURE}"


class Joiner:
    """One worker's way into a group. `store_host` is None if the store is a file."""

    def __init__(
        self,
        store: dist.Store,
        store_host: str | None,
        info: WorkerInfo,
        size: int | None,
        options: TensorPipeRpcBackendOptions,
        timeout: float,
        gives_up: Callable[[], bool],
    ) -> None:
        self._store: Any = dist.PrefixStore("memmap_rpc/rpc", store)
        self._store_host, self._gives_up = store_host, gives_up
        self._info, self._size, self._options = info, size, options
        self._timeout, self._deadline = timeout, deadlines.after(timeout)

    def join(self) -> None:
        """When this returns, `state.group` is set, and every living member knows of this one."""
        while True:
            latest = self._store.get(_LATEST).decode() if self._store.check([_LATEST]) else ""
            name, size = json.loads(latest or '["", 0]')
            known = self._members(name)
            if (known or size is None) and self._enter(name, size, known):
                return
            if self._size is None:
                self._store.compare_set(_LATEST, latest, json.dumps([secrets.token_hex(16), None]))
            elif self._form(lambda name=name, known=known: self._members(name) != known):
                return

    # A new group.

    def _form(self, earlier_one_lives: Any) -> bool:
        """Returns False if the earlier group turns out to have a member after all."""
        rank, ranks = self._info.id, range(self._size or 0)
        facts = self._info.name, net.host_id(), device_facts(self._options)
        try:
            name, cards = net.swap_cards(
                self._store,
                rank,
                facts,
                ranks,
                self._left(),
                lambda: self._gives_up() or earlier_one_lives(),
            )
        except TimeoutError as error:
            if earlier_one_lives():
                return False
            raise TimeoutError(
                f"{str(error).partition(' within')[0]} within {self._timeout:g} s. Each rank must "
                "be started exactly once, with the same init_method."
            ) from None
        hosts = {card[1] for card in cards}
        problem = next(self._problems(name, cards), None)
        with contextlib.ExitStack() as stack:
            if problem is None:
                group = stack.enter_context(self._opened(name, is_open=len(hosts) > 1))
                if len({host.rpartition(" ")[0] for host in hosts}) > 1:  # Without the users.
                    network.check_reachable("this worker", group.runtime.address)
                self._log(group)
                self._meet(f"{name}/logged")
                for member in self._members(name):
                    group.add(member)
                leaving.begin(group)
                self._store.set(_LATEST, json.dumps([name, self._size]))
            self._meet(f"{name}/ready")
            # Rank 0 may host the store, and may exit as soon as it returns.
            self._meet(f"{name}/done", waits=rank == 0)
        if problem is not None:
            raise problem
        return True

    def _problems(self, name: str, cards: list[Any]) -> Iterator[Exception]:
        names = [card[0] for card in cards]
        for rank, each in enumerate(names):
            if (first := names.index(each)) != rank:
                yield MismatchError(
                    f"The worker name {each} is not unique: ranks {first} and {rank} have it."
                )
        yield from map(ValueError, device_problems({card[0]: card[2] for card in cards}, True))
        own = network.signature(f"join {name}", spans_hosts=len({card[1] for card in cards}) > 1)
        signs = [f"{name}/sign/{rank}" for rank in range(len(cards))]
        self._store.set(signs[self._info.id], own)
        self._meet(f"{name}/signed")
        for each, sign in zip(names, self._store.multi_get(signs), strict=True):
            if sign.decode() != own:
                yield MismatchError(f"{each} {_OTHER_KEY}")

    def _meet(self, key: str, waits: bool = True) -> None:
        """The count is not polled, since each `add` makes a file store longer for all readers."""
        if self._store.add(key, 1) == self._size:
            self._store.set(f"{key}/all", "")
        elif waits:
            self._await(lambda: self._store.check([f"{key}/all"]))

    def _await(self, condition: Any) -> None:
        deadline = max(self._deadline, deadlines.after(1))
        has_ended = deadlines.poll_until(lambda: condition() or self._gives_up(), deadline)
        if not has_ended or self._gives_up():
            raise TimeoutError(f"A worker died or stalled while {self._info.name} was joining it.")

    # A group that is running.

    def _enter(self, name: str, size: int | None, known: list[Member]) -> bool:
        """Returns False if there is no such group to enter."""
        if size is not None and name in leaving.left:
            return False
        is_open = size is None or any("|" in member.address for member in known)
        with self._opened(name, is_open) as group:
            here = None, network.network_of(group.runtime.address)
            elsewhere = [each for each in known if network.network_of(each.address) not in here]
            for member in elsewhere:  # Such a one would look dead from here.
                network.check_reachable(member.name, member.address)
            living = self._living(group, known)
            if {*living} & {*elsewhere}:
                network.check_reachable("this worker", group.runtime.address)
            if not living and (size is not None or self._size is not None):
                group.runtime.close(0)
                return False
            if (size is None) != (self._size is None):
                raise MismatchError(
                    "RPC group mixes statically and dynamically initialized members which is not "
                    "supported. Give every worker a world_size, or none."
                )
            if size != self._size:
                raise MismatchError(f"The group has {size} workers, not {self._size}.")
            self._check_vacant(living)
            for problem in device_problems({self._info.name: device_facts(self._options)}, False):
                raise ValueError(problem)
            if size is not None and known[self._info.id].name != self._info.name:
                raise MismatchError(f"Rank {self._info.id} is named {known[self._info.id].name}.")
            for member in living if size is None else known:
                if member.rank != self._info.id:
                    group.add(member)
            leaving.begin(group)
            self._log(group)
            # Of two workers that join at once, the later one in the log sees the other there.
            log = self._read_log(name)
            earlier = log[: log.index(group.itself)]
            others = self._living(group, [m for m in _latest(earlier) if m not in known])
            self._check_vacant(others)
            for member in others:
                group.add(member)
            for each in self._ask(group, [*living, *others], _welcome, *group.itself).items():
                _answer_of(*each)
        return True

    def _living(self, group: Group, members: Iterable[Member]) -> list[Member]:
        # The predecessor comes last: if its host is silent, the others may know that already.
        ordered = sorted(members, key=lambda member: member.rank == self._info.id)
        living, dead = [], set[str]()
        for member, call in self._ask(group, ordered, _vouch, group.name).items():
            if member.address in dead:
                group.runtime.peer(member.address, member.name).declare_dead()
            elif (answer := _answer_of(member, call)) is not None:
                if answer[0] != network.signature(f"vouch {group.name}", spans_hosts=False):
                    raise MismatchError(f"{member.name} {_OTHER_KEY}")
                living.append(member)
                dead.update(answer[1])
        return living

    def _ask(
        self, group: Group, members: Iterable[Member], func: Any, *args: Any
    ) -> dict[Member, CallFuture]:
        """A silent host takes as long as a missed heartbeat to count as gone."""
        calls = {}
        for member in members:
            peer = group.runtime.peer(member.address, member.name)
            seconds = max(self._timeout, 2 * network.patience() if peer.is_far else 0)
            calls[member] = group.runtime.frontend.future_class()
            group.runtime.executor.submit(_relay, (peer, func, args, seconds, calls[member]))
        return calls

    def _check_vacant(self, living: Iterable[Member]) -> None:
        for member in living:
            if member.name == self._info.name or member.rank == self._info.id:
                raise MemmapRpcError(
                    f"{self._info} is not unique: {member.name} lives, with rank {member.rank}."
                )

    # Both.

    @contextlib.contextmanager
    def _opened(self, name: str, is_open: bool) -> Iterator[Group]:
        """A group that lasts unless the block raises. If it `is_open`, it has a port."""
        gateway = network.new_gateway(name, self._store_host) if is_open else None
        frontend = OwnFrontend(self._info, self._options.rpc_timeout)
        threads = self._options.num_worker_threads
        runtime = Runtime(self._info.name, "memmap_rpc/worker/", frontend, threads, gateway)
        frontend.attach(runtime)
        group = Group(name, self._size, self._info, runtime, self._options.device_maps)
        devices.allowed = set(self._options.devices)
        runtime.start()
        try:
            yield group
        except BaseException:
            leaving.close(group, 0)
            raise

    def _log(self, group: Group) -> None:
        self._store.append(f"{group.name}/members", json.dumps(group.itself) + "\n")

    def _read_log(self, name: str) -> list[Member]:
        key = f"{name}/members"
        lines = self._store.get(key).splitlines() if self._store.check([key]) else []
        return [Member(*json.loads(line)) for line in lines]

    def _members(self, name: str) -> list[Member]:
        return _latest(self._read_log(name))

    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)


def _latest(log: list[Member]) -> list[Member]:
    """The last one of each rank, in the order of ranks."""
    return sorted({member.rank: member for member in log}.values())


def _relay(peer: Peer, func: Any, args: Any, seconds: float, future: CallFuture) -> None:
    """Sending to a far worker waits for the handshake, so each has a thread."""
    try:
        future.set_result(peer.serve(func, args, seconds).wait())
    except Exception as error:
        fail(future, error)


def _answer_of(member: Member, call: CallFuture) -> Any:
    """None if the member is gone."""
    try:
        return call.wait()
    except BrokenError:
        return None
    except PeerError:
        raise
    except RuntimeError as error:
        raise TimeoutError(f"{member.name} is alive, but does not answer: {error}") from None


def _vouch(name: str) -> tuple[str, list[str]] | None:
    """A sign of this worker's key, and the addresses of the members that it counts as dead."""
    group = state.group
    if group is None or group.name != name or group.ended.done():
        return None
    dead = [peer.address for peer in {*group.peers.values()} if peer.is_dead]
    return network.signature(f"vouch {name}", spans_hosts=False), dead


def _welcome(*member: Any) -> None:
    if state.group is not None:
        state.group.add(Member(*member))
