"""The three kinds of call, and fetching, from their arguments to their results."""

import functools

import torch

from libc.math cimport INFINITY

from memmap_rpc._memory import totals
from memmap_rpc._runtime import failures, handover, kinds, tracing
from memmap_rpc._runtime.failures import Failure
from memmap_rpc._runtime.futures import fail
from memmap_rpc._runtime.refs import UNSET_TIMEOUT
from memmap_rpc._runtime.settings import choice
from memmap_rpc._util import private
from memmap_rpc.errors import PeerError

from memmap_rpc._codec.entries cimport Encoded
from memmap_rpc._codec.packing cimport Message, pack
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._codec.values cimport encode
from memmap_rpc._memory.waits cimport now
from memmap_rpc._runtime.client cimport Call, Client, Token
from memmap_rpc._runtime.naming cimport name_of
from memmap_rpc._runtime.refs cimport Ref, new_ref

cdef int CALL = kinds.CALL, ASYNC_CALL = kinds.ASYNC_CALL, REMOTE = kinds.REMOTE
cdef int FETCH = kinds.FETCH, TRACED = kinds.TRACED, ELSEWHERE = kinds.ELSEWHERE
# The profiler's event for `rpc_async` covers only the sending. Torch's, under that name, would last
# until the reply.
cdef dict EVENTS = {CALL: "rpc_sync", ASYNC_CALL: "send", REMOTE: "remote"}
cdef object is_profiling = private.is_profiling
cdef double UNSET = UNSET_TIMEOUT


cdef enum Manner:
    POST, POST_QUIETLY, START, REQUEST


cdef inline double _deadline(double timeout) noexcept:
    return now() + timeout if timeout else INFINITY


cdef class Caller(Client):
    """A timeout of 0 sets no limit. `refs` are those that were set aside from a message."""

    cdef readonly object runtime
    cdef readonly bint is_far
    cdef readonly object device_map
    cdef readonly long long calls_made
    cdef object frontend, ids, device_map_back

    def __init__(self, runtime, bint is_far):
        super().__init__(runtime.executor, runtime.callbacks)
        self.runtime, self.frontend, self.ids = runtime, runtime.frontend, runtime.ids
        self.is_far = is_far

    def map_devices(self, device_map):
        self.device_map = device_map
        self.device_map_back = {theirs: ours for ours, theirs in device_map.items()}

    @property
    def for_arguments(self):
        return choice.settings.for_far_arguments if self.is_far else choice.settings.for_arguments

    def invoke(self, int kind, tuple call, double timeout):
        """Make a CALL, an ASYNC_CALL or a REMOTE of a function, its args and its kwargs."""
        cdef Encoded encoded = encode(call, self.frontend.dialect)
        cdef Message message = pack(encoded, self.for_arguments, self.device_map)
        message.function = name_of(call[0], call[1])
        totals.direct_calls += 1
        return self.dispatch(kind, message, encoded.refs, timeout)

    cpdef dispatch(self, int kind, Message message, refs, double timeout):
        self.calls_made += 1
        if not is_profiling():
            return self.send_as(kind, message, refs, timeout)
        event = f"memmap_rpc::{EVENTS[kind]}#{message.function}({self.runtime.name} -> {self.name})"
        with torch.profiler.record_function(event):
            return self.send_as(kind, message, refs, timeout)

    cdef send_as(self, int kind, Message message, refs, double timeout):
        if kind == CALL:
            return self.call(message, refs, timeout)
        if kind == REMOTE:
            return self.remote(message, refs, timeout)
        return self.submit(message, refs, timeout)

    cpdef call(self, Message message, refs, double timeout):
        """Run a function there, and return its result."""
        message.kind, message.id = message.kind or CALL, next(self.ids)
        return self.result(self.attempt(REQUEST, message, refs, timeout, None), timeout, False)

    cpdef submit(self, Message message, refs, double timeout):
        """Start a function there, and return a future. This waits only if it is far behind."""
        message.kind, message.id = message.kind or ASYNC_CALL, next(self.ids)
        future = self.frontend.future_class()
        settle = functools.partial(self._settle, future, timeout, False)
        call = self.attempt(START, message, refs, timeout, settle)
        if type(call) is Call:
            future.call = call
        else:
            settle(call)
        return future

    cpdef Ref remote(self, Message message, refs, double timeout):
        """Start a function there, and leave its result there."""
        ref_id = next(self.ids)
        message.kind, message.id = REMOTE, ref_id
        try:
            creation = self.attempt(START, message, refs, timeout, None)
        finally:
            token = Token.__new__(Token, self, ref_id, ref_id) if message.is_sent else None
        if type(creation) is not Call:
            if not self.is_dead:
                raise self._error(creation, timeout)
            creation = None  # Its death is reported when the ref is used.
        owned = self.runtime.table.get(ref_id) if self is self.runtime.itself else None
        cdef Ref ref = new_ref(self, ref_id, token, owned)
        ref._creation, ref._timeout = creation, timeout
        return ref

    def fetch(self, Ref ref, double timeout):
        cdef Message message = Message.__new__(Message)
        if timeout == UNSET:
            timeout = self.frontend.default_timeout()
        message.kind, message.id, message.function = FETCH, next(self.ids), "to_here"
        try:
            outcome = self.request(message, (ref._id,), _deadline(timeout), ref._creation)
        except (PeerError, TimeoutError) as error:
            outcome = self._explained(error)
        return self.result(outcome, timeout, True)

    def tell_of(self, Message message, refs, double timeout, bint is_quiet):
        """Send a request that has no reply."""
        error = self.attempt(POST_QUIETLY if is_quiet else POST, message, refs, timeout, None)
        if error is not None:
            raise self._error(error, timeout)

    cdef attempt(self, Manner manner, Message message, refs, double timeout, callback):
        """What the manner gives or, if the peer is gone or too far behind, an exception."""
        cdef double deadline = _deadline(timeout)
        items = ()
        try:
            if refs:
                items = handover.hand_over(refs, self, deadline)
            if manner == REQUEST:
                return self.request(message, items, deadline, None)
            if manner == START:
                return self.start(message, items, deadline, callback)
            return self.post(message, items, deadline, manner == POST_QUIETLY)
        except TimeoutError:
            return TimeoutError(message.function, False)
        except PeerError as error:
            return self._explained(error)
        finally:
            if items and not message.is_sent:
                handover.take_back(items, self.runtime)

    def _settle(self, future, double timeout, bint keep_type, outcome):
        try:
            value = self.result(outcome, timeout, keep_type)
        except Exception as error:
            if not future.done():
                fail(future, error)
        else:
            future.set_result(value)

    cdef result(self, outcome, double timeout, bint keep_type):
        if type(outcome) is not Delivery:
            raise self._error(outcome, timeout)
        cdef Delivery reply = outcome
        try:
            if reply.note:
                self._receive_refs(reply)
            reply.device_map = self.device_map_back
            value = reply.load()
        except Exception as error:
            if keep_type:
                raise
            raise failures.as_stock(error) from error
        if reply.kind == TRACED:
            value = tracing.open_result(*value)
        elif reply.kind == ELSEWHERE:
            value = self.frontend.fetch_elsewhere(value, timeout)
        if type(value) is Failure:
            keep_type |= value.keeps_type
            raise value.exception() if keep_type else failures.as_stock(value.exception())
        return value
