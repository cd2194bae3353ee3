"""Answering the requests of other workers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import torch

from memmap_rpc import _net as net
from memmap_rpc._codec import CarrierNeededError, Delivery, Message, Policy, decode, encode, pack
from memmap_rpc._memory import SharedTensor
from memmap_rpc._runtime import coroutines, diagnostics, kinds, lending
from memmap_rpc._runtime.execution import Later, execute
from memmap_rpc._runtime.failures import Failure
from memmap_rpc._runtime.inbox import Inbox
from memmap_rpc._runtime.owned import Owned
from memmap_rpc._runtime.settings import choice
from memmap_rpc._util import deadlines
from memmap_rpc.errors import PeerError

if TYPE_CHECKING:
    from memmap_rpc._runtime.peer import Peer
    from memmap_rpc._runtime.runtime import Runtime

_NO_NOTE: tuple[Sequence[Any], Sequence[Any]] = (), ()
_INERT = frozenset({type(None), bool, int, float, str, bytes, torch.Tensor, SharedTensor})
_is_grad_enabled = torch.is_grad_enabled


class Server:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._host, self._table = runtime, runtime.host, runtime.table
        self._where = self._host.describe(runtime.name)
        self.inboxes: set[Inbox] = set()
        self._freed: list[Owned] = []

    def on_closed(self, inbox: Inbox) -> None:
        self.inboxes.discard(inbox)

    def admit(self, inbox: Inbox, request: Delivery) -> bool:
        """Do the bookkeeping of a request's refs. Returns whether `run` has more to do."""
        kind, table = request.kind, self._table
        items, drops = decode(request.note) if request.note else _NO_NOTE
        if kind == kinds.FETCH or kind == kinds.AWAIT:
            request.target = table.get(items[0])
        elif kind == kinds.FORK:
            ref_id, token, address, name = items
            holder = self._runtime.peer(address, name)
            table.grant(table.get(ref_id), token, holder, self._sender(inbox))
        elif kind == kinds.VOID:
            self._freed += table.drop(items, if_known=True)
        elif kind == kinds.AUDIT:
            self._runtime.pool.submit(self._audit, (self._sender(inbox), *items))
        elif not kinds.SERVICE <= kind <= kinds.FILL:
            raise PeerError("Refused a request of an unknown kind.")
        elif items:
            try:
                request.refs = lending.receive(items, self._runtime)
            except Exception as error:  # That fails this request, and not the connection.
                request.refs = Failure.of(error)
        if kind == kinds.REMOTE or kind == kinds.STORE:
            sender = inbox.sender or self._sender(inbox)
            request.target = table.get(request.id)
            table.grant(request.target, request.id, sender, sender)
        if drops:
            self._freed += table.drop(drops)
        if kind <= kinds.AWAIT:
            if self._freed:
                self._free()
            return True
        if kind <= kinds.FILL and (owned := table.find(request.id)) is not None:
            request.target = None
            request.hold()
            owned.set(request)
        elif request.refs:
            self._freed.append(Owned(request.id, request))
        if self._freed:
            self._free()
        return False

    def _free(self) -> None:
        """A value whose destructor might block is dropped in a job of its own."""
        freed, self._freed = self._freed, []
        if not _INERT.issuperset([type(owned.value) for owned in freed]):
            self._runtime.pool.submit(freed.clear)

    def run(self, inbox: Inbox, request: Delivery) -> None:
        kind = request.kind
        if kind >= kinds.FETCH:
            return self._fetch(inbox, request)
        if self._runtime.is_closed:
            return None
        if not _is_grad_enabled():  # An earlier call left it so on this thread.
            torch.set_grad_enabled(True)
        try:
            if request.refs:
                if type(request.refs) is Failure:
                    raise request.refs.exception()
                self._host.await_refs(request.refs)
            result = execute(request, (), self._host.relay)
            if type(result) is CoroutineType:
                context = request.scope and request.scope.context
                result = Later(coroutines.start(result, context, self._where))
        except BaseException as error:
            result = Failure.reported(error, self._where)
        if type(result) is Later:
            result.future.add_done_callback(functools.partial(self._finish, inbox, request))
            return None
        if kind == kinds.REMOTE:
            if request.lent:
                diagnostics.note_kept(request, result)
            request.target.set(result)
            request.target = result = None
            return self._send(inbox, _created(request), (), True)
        reply, refs = self._reply(inbox, request, result)
        del result  # Dropping it may take long, so it comes before the reply.
        if request.lent:
            diagnostics.note_kept(request)
        return self._send(inbox, reply, refs, not refs)

    def _finish(self, inbox: Inbox, request: Delivery, done: Any) -> None:
        """Answer for an `async_execution` function, in the thread that completes its future."""
        result = Later.outcome(done, keep_type=request.kind == kinds.REMOTE, where=self._where)
        if request.kind == kinds.REMOTE:
            request.target.set(result)
            self._send(inbox, _created(request), (), False)
        else:
            self._send(inbox, *self._reply(inbox, request, result), False)

    def _fetch(self, inbox: Inbox, request: Delivery) -> None:
        owned: Owned = request.target
        if not owned.is_ready:
            pool = self._runtime.pool
            return owned.when_ready(functools.partial(pool.submit, self._fetch, (inbox, request)))
        reply, refs = self._reply(
            inbox, request, owned.value if request.kind == kinds.FETCH else None
        )
        request.target = None
        del owned
        return self._send(inbox, reply, refs, not refs)

    def _reply(self, inbox: Inbox, request: Delivery, result: Any) -> tuple[Message, Sequence[Any]]:
        host, kind, settings = self._host, kinds.RESULT, choice.settings
        policy = settings.for_far_results if inbox.is_far else settings.for_results
        try:
            encoded = host.encode_result(result)
            if request.scope is not None and (encoded.entries or encoded.others):
                encoded, kind = request.scope.encode(result, encoded, host.dialect), kinds.TRACED
            try:
                reply = pack(encoded, policy)
            except CarrierNeededError:
                encoded, kind = host.encode_result(self._runtime.own(result)), kinds.ELSEWHERE
                reply = pack(encoded, policy)
        except BaseException as error:
            encoded, kind = encode(Failure.of(error, where=self._where)), kinds.RESULT
            reply = pack(encoded, policy)
        reply.kind, reply.id = kind, request.id
        return reply, encoded.refs

    def _send(self, inbox: Inbox, reply: Message, refs: Sequence[Any], is_last: bool) -> None:
        items: Sequence[Any] = ()
        try:
            if refs:
                items = lending.lend(refs, self._sender(inbox), None)
                reply.note = encode(items).payload
            inbox.answer(reply, is_last)
        except Exception as error:
            lending.take_back(items, self._runtime)
            refusal = pack(encode(Failure.of(error, where=self._where)), Policy(far=inbox.is_far))
            refusal.kind, refusal.id = kinds.RESULT, reply.id
            with contextlib.suppress(*net.ENDED):  # The caller is gone.
                inbox.answer(refusal)

    def _sender(self, inbox: Inbox) -> Peer:
        if inbox.sender is None:
            inbox.sender = self._runtime.labelled((inbox.label or b" ").decode())
        return inbox.sender

    def _audit(self, owner: Peer, address: str, name: str, gifts: list[tuple[int, int]]) -> None:
        """Tell an owner which of a dead worker's gifts never arrived here."""
        giver = self._runtime.peer(address, name)
        if giver.is_far:
            giver.declare_dead()
        self._runtime.catch_up(giver)
        giver.drain()
        # In this order: a token leaves the first only after it has entered the second.
        unopened = [lending.tokens_in(decode(note)) for note in list(giver.unopened.values())]
        arrived = set().union(*unopened, owner.held)
        owner.tell(kinds.VOID, [gift for gift in gifts if gift[1] not in arrived], deadlines.NEVER)


def _created(request: Delivery) -> Message:
    reply = Message()
    reply.kind, reply.id = kinds.CREATED, request.id
    return reply
