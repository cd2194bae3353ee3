"""Answering the requests of other workers."""

import contextlib
import functools
import time
from types import CoroutineType, FunctionType

import torch

from libc.stdint cimport uint64_t

from memmap_rpc import _net as net
from memmap_rpc._codec import CarrierNeededError, Policy, Reason, write_back
from memmap_rpc._memory import SharedTensor
from memmap_rpc._runtime import coroutines, diagnostics, handover, kinds
from memmap_rpc._runtime.autograd import Context
from memmap_rpc._runtime.batching import BatchFuture
from memmap_rpc._runtime.execution import ASYNC_MARK, Later, later
from memmap_rpc._runtime.failures import Failure, text_of
from memmap_rpc._runtime.settings import choice
from memmap_rpc._runtime.tracing import Scope
from memmap_rpc._util import deadlines, private
from memmap_rpc.errors import OutOfMemoryError, PeerError, SharingError

from memmap_rpc._codec.entries cimport Encoded
from memmap_rpc._codec.packing cimport Message, pack
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._codec.values cimport decode_at, encode
from memmap_rpc._runtime.batching cimport Ticket, ticket_maker
from memmap_rpc._runtime.inbox cimport Inbox
from memmap_rpc._runtime.naming cimport name_of
from memmap_rpc._runtime.owned cimport Owned, Table

cdef int SERVICE = kinds.SERVICE, REMOTE = kinds.REMOTE, FETCH = kinds.FETCH, AWAIT = kinds.AWAIT
cdef int STORE = kinds.STORE, FILL = kinds.FILL, FORK = kinds.FORK, AUDIT = kinds.AUDIT
cdef int VOID = kinds.VOID, RESULT = kinds.RESULT, CREATED = kinds.CREATED
# Dropping one of these runs none of the program's code.
cdef set INERT = {type(None), bool, int, float, str, bytes, torch.Tensor, SharedTensor, Context}
cdef object is_grad_enabled = torch.is_grad_enabled, is_profiling = private.is_profiling


cpdef execute(Delivery request, carried=(), relay=None, bint takes_tickets=False):
    """The result, a Later or a Ticket. With `relay`, the call is `relay(func, args, kwargs)`."""
    try:
        try:
            call = <tuple?>request.load(carried)
        except Exception as error:
            raise _unpickling_failure(error) from error
        func, args, kwargs = call[0], call[1], call[2]
        request.function = name_of(func, args)
        if len(call) > 3:
            relay = request.scope = Scope(*call[3:])
        if takes_tickets and type(func) is FunctionType and func.__dict__:
            func = ticket_maker(func) or func
        result = func(*args, **kwargs) if relay is None else relay(func, args, kwargs)
        if request.shared:
            request.check_shared()
        if request.copies and (reason := request.written_copy()):
            # In a context, such a write is an in-place layer, whose gradient does go back.
            if request.scope is None or reason is not Reason.GRADIENT:
                diagnostics.warn_of_write(reason, func, args)
    finally:
        request.copies = request.shared = ()
    if type(result) is Ticket or getattr(func, ASYNC_MARK, None) is None:
        return result
    return later(result)


def write_back_error(done):
    """Why a call fails, given the future of its `write_back`. A lender that is gone needs none."""
    try:
        problem = done.wait()
    except PeerError:
        return None
    except Exception as error:
        problem = f"Cannot write back a lent tensor: {error}"
    return None if problem is None else SharingError(problem)


def _unpickling_failure(error):
    if isinstance(error, AttributeError):
        return AttributeError(
            f"{error}. The RPC pickler does not serialize function code, so a function or class "
            "must be defined under the same name in both workers."
        )
    return RuntimeError(f"Cannot unpickle the call: {type(error).__name__}: {text_of(error)}")


cdef class Server:
    cdef object _runtime, _frontend
    cdef readonly str where
    cdef Table _table
    cdef list _freed
    cdef readonly set inboxes

    def __init__(self, runtime):
        self._runtime, self._frontend, self._table = runtime, runtime.frontend, runtime.table
        self.where, self._freed, self.inboxes = self._frontend.where, [], set()

    def activity(self):
        """The calls that have been read and not yet answered, as `stats` lists them."""
        cdef Inbox inbox
        for inbox in list(self.inboxes):
            for request in list(inbox.requests):
                if request.kind != SERVICE:
                    function = request.function or request.function_name() or "?"
                    state = "queued" if request.is_queued else "running"
                    yield state, function, self._sender(inbox).name, request.arrived_at

    def on_closed(self, Inbox inbox):
        self.inboxes.discard(inbox)

    def admit(self, Inbox inbox, Delivery request):
        """Do the bookkeeping of a request's refs. Returns whether `run` has more to do."""
        cdef int kind = request.kind
        cdef Table table = self._table
        items, drops = _decoded(request.note) if request.note else ((), ())
        if kind == FETCH or kind == AWAIT:
            request.target = table.get(items[0])
        elif kind == FORK:
            ref_id, token, address, name = items
            holder = self._runtime.peer(address, name)
            table.grant(table.get(ref_id), token, holder, self._sender(inbox))
        elif kind == VOID:
            self._freed += table.drop(items, True)
        elif kind == AUDIT:
            self._runtime.executor.submit(self._audit, (self._sender(inbox), *items))
        elif not SERVICE <= kind <= FILL:
            raise PeerError("Refused a request of an unknown kind.")
        elif items:
            try:
                request.refs = handover.receive(items, self._runtime)
            except Exception as error:  # That fails this request, and not the connection.
                request.refs = Failure.of(error)
        if kind == REMOTE or kind == STORE:
            sender = inbox.sender or self._sender(inbox)
            request.target = table.get(request.id)
            table.grant(request.target, request.id, sender, sender)
        if drops:
            self._freed += table.drop(drops)
        if kind <= AWAIT:
            if self._freed:
                self._free()
            return True
        if kind <= FILL and (owned := table.find(request.id)) is not None:
            request.target = None
            request.hold()
            owned.set(request)
        elif request.refs:
            self._freed.append(Owned(request.id, request))
        if self._freed:
            self._free()
        return False

    cdef _free(self):
        """A value whose destructor might block is dropped in a task of its own."""
        freed, self._freed = self._freed, []
        if not INERT.issuperset([type(owned.value) for owned in freed]):
            self._runtime.executor.submit(freed.clear)

    def run(self, Inbox inbox, Delivery request):
        cdef int kind = request.kind
        if kind >= FETCH:
            return self._fetch(inbox, request)
        if self._runtime.is_closed:
            return None
        cdef uint64_t before = inbox.begin(request)
        if not is_grad_enabled():  # An earlier call left it so on this thread.
            torch.set_grad_enabled(True)
        try:
            if request.refs:
                if type(request.refs) is Failure:
                    raise request.refs.exception()
                self._frontend.await_refs(request.refs)
            relay = None if kind == SERVICE else self._frontend.relay
            if kind != SERVICE and is_profiling():
                result = _execute_profiled(request, relay)
            else:
                result = execute(request, (), relay, True)
            if type(result) is CoroutineType:
                result = Later(coroutines.start(result, request.scope, self.where))
        except BaseException as error:
            result = Failure.reported(error, self.where)
        if type(result) is Ticket:
            inbox.put_off(request, before)
            return self._hand_in(inbox, request, result)
        if type(result) is Later:
            if type(result.future) is BatchFuture:  # As through the proxy of torch's RRef.
                inbox.enqueue(request)
            result.future.add_done_callback(functools.partial(self._finish, inbox, request))
            return None
        if kind == REMOTE:
            value, result = [result], None
            return self._conclude(inbox, request, value, (), True)
        reply, refs = self._reply(inbox, request, result)
        result = None  # Dropping it may take long, and may be what frees a lent tensor.
        return self._conclude(inbox, request, reply, refs, not refs)

    def _finish(self, Inbox inbox, Delivery request, done):
        """Answer for an `async_execution` function, in the thread that completes its future."""
        if request.is_queued:
            inbox.dequeue(request)
        result = Later.outcome(done, keep_type=request.kind == REMOTE, where=self.where)
        if request.kind == REMOTE:
            return self._conclude(inbox, request, [result], (), False)
        reply, refs = self._reply(inbox, request, result)
        return self._conclude(inbox, request, reply, refs, False)

    cdef _hand_in(self, Inbox inbox, Delivery request, Ticket ticket):
        ticket.server, ticket.inbox, ticket.request = self, inbox, request
        ticket.hand_in(inbox.executor, inbox.lane if inbox.lane.limit == 1 else None)

    def finish_quietly(self, Inbox inbox, Delivery request, result):
        """Answer one call of a batch. Its caller is woken only once, after the last answer."""
        cdef Message reply
        if request.kind == REMOTE:
            return self._conclude(inbox, request, [result], (), False)
        reply, refs = self._reply(inbox, request, result)
        inbox.quiet_reply = reply
        try:
            self._conclude(inbox, request, reply, refs, False)
        finally:
            inbox.quiet_reply = None

    cdef _conclude(self, Inbox inbox, Delivery request, answer, refs, bint is_last):
        """End the call's loans, and then give its answer: a reply, or a list of a ref's value."""
        cdef bint has_loans = request.borrowed
        try:
            if has_loans and (changes := request.end_loans()):
                future = self._sender(inbox).serve(write_back, (changes,), 0)
                resume = functools.partial(self._on_written_back, inbox, request, answer, refs)
                return future.add_done_callback(resume)
        except Exception as error:
            answer, refs = self._answer_with(inbox, request, error), ()
        self._answer(inbox, request, answer, refs, is_last, has_loans)

    def _on_written_back(self, Inbox inbox, Delivery request, answer, refs, done):
        if (error := write_back_error(done)) is not None:
            answer, refs = self._answer_with(inbox, request, error), ()
        self._answer(inbox, request, answer, refs, False, True)

    cdef _answer_with(self, Inbox inbox, Delivery request, error):
        failure = Failure.kept(error, self.where)
        return [failure] if request.kind == REMOTE else self._reply(inbox, request, failure)[0]

    cdef _answer(self, Inbox inbox, Delivery request, answer, refs, bint is_last, bint had_loans):
        inbox.requests.discard(request)
        if request.kind != REMOTE:
            return self._send(inbox, answer, refs, is_last)
        cdef Owned owned = request.target
        if had_loans:  # They end for the caller with this reply, which must overtake any fetch's.
            self._send(inbox, _created(request), (), False)
            inbox.connection.wake()
        owned.set(answer.pop())
        request.target = owned = None
        if not had_loans:
            self._send(inbox, _created(request), (), is_last)

    def _fetch(self, Inbox inbox, Delivery request):
        cdef Owned owned = request.target
        if not owned.is_ready:
            submit = self._runtime.executor.submit
            return owned.when_ready(functools.partial(submit, self._fetch, (inbox, request)))
        reply, refs = self._reply(
            inbox, request, owned.value if request.kind == FETCH else None
        )
        request.target = None
        owned = None
        return self._send(inbox, reply, refs, not refs)

    cdef _reply(self, Inbox inbox, Delivery request, result):
        cdef Encoded encoded
        cdef Message reply
        cdef int kind = RESULT
        frontend, settings = self._frontend, choice.settings
        policy = settings.for_far_results if inbox.is_far else settings.for_results
        dialect = frontend.dialect
        try:
            is_plain = type(result) in INERT
            encoded = encode(result, dialect) if is_plain else frontend.encode_result(result)
            if request.scope is not None and (encoded.entries or encoded.others):
                encoded, kind = request.scope.encode(result, encoded, dialect), kinds.TRACED
            try:
                reply = pack(encoded, policy)
            except CarrierNeededError:
                if not frontend.has_carrier:
                    raise
                encoded, kind = frontend.encode_result(self._runtime.own(result)), kinds.ELSEWHERE
                reply = pack(encoded, policy)
        except OutOfMemoryError as error:
            encoded, kind = encode(Failure.kept(error, self.where)), RESULT
            reply = pack(encoded, policy)
        except BaseException as error:
            encoded, kind = encode(Failure.of(error, where=self.where)), RESULT
            reply = pack(encoded, policy)
        reply.kind, reply.id = kind, request.id
        return reply, encoded.refs

    cdef _send(self, Inbox inbox, Message reply, refs, bint is_last):
        """A caller that does not read its replies may hold up only the threads of its own calls."""
        items = ()
        try:
            if refs:
                items = handover.hand_over(refs, self._sender(inbox), None)
                reply.note = encode(items).payload
            if is_last and inbox.lane.limit > 1 and not inbox.outbox.running:
                inbox.answer(reply, True)
            elif not inbox.try_answer(reply, is_last):
                inbox.executor.submit(self._send_late, (inbox, reply, items), inbox.outbox)
                while is_last and inbox.lane.limit > 1 and inbox.outbox.running:
                    time.sleep(0.001)
        except Exception as error:
            failure = Failure.of(error, where=self.where)
            inbox.executor.submit(self._refuse, (inbox, reply, items, failure))

    def _send_late(self, Inbox inbox, Message reply, items):
        try:
            inbox.answer(reply, False)
        except Exception as error:
            self._refuse(inbox, reply, items, Failure.of(error, where=self.where))

    def _refuse(self, Inbox inbox, Message reply, items, failure):
        handover.take_back(items, self._runtime)
        refusal = pack(encode(failure), Policy(far=inbox.is_far))
        refusal.kind, refusal.id = RESULT, reply.id
        with contextlib.suppress(*net.ENDED):  # The caller is gone.
            inbox.answer(refusal, False)

    cdef _sender(self, Inbox inbox):
        if inbox.sender is None:
            inbox.sender = self._runtime.labelled((inbox.label or b" ").decode())
        return inbox.sender

    def _audit(self, owner, address, name, given):
        """A worker died while passing refs to us. Tell their owner which ones never arrived."""
        giver = self._runtime.peer(address, name)
        if giver.is_far:
            giver.declare_dead()
        self._runtime.catch_up(giver)
        giver.drain()
        # In this order: a token leaves the first only after it has entered the second.
        unopened = [handover.tokens_in(_decoded(note)) for note in list(giver.unopened.values())]
        arrived = set().union(*unopened, owner.held)
        owner.tell(VOID, [each for each in given if each[1] not in arrived], deadlines.NEVER)


cdef _execute_profiled(Delivery request, relay):
    with torch.profiler.record_function(f"memmap_rpc::serve#{request.function_name() or 'call'}"):
        return execute(request, (), relay, True)


cdef Message _created(Delivery request):
    cdef Message reply = Message.__new__(Message)
    reply.kind, reply.id = CREATED, request.id
    return reply


cdef _decoded(bytes note):
    return decode_at(note, len(note), (), ())
