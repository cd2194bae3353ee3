"""The caller's end of a connection: requests out, and each reply to whoever waits for it.

A thread that waits for a reply reads the ring itself, as the *leader*, and passes on the replies
that are not its own. Other waiters sleep. When there is no leader, the doorbell brings a thread of
the executor. Reading runs no Python code, so Ctrl-C cannot land between a reply and its call.
"""

import time

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.stdint cimport uint32_t

from memmap_rpc._runtime import kinds
from memmap_rpc._util import threads, timer
from memmap_rpc.errors import MemmapRpcError, PeerError

from memmap_rpc._codec.packing cimport Message
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._codec.values cimport encode
from memmap_rpc._memory.waits cimport (
    Spinner, exchange32, full_fence, futex_wait, futex_wake, load32, now, store32,
)
from memmap_rpc._net cimport ring
from memmap_rpc._net.channel cimport Channel
from memmap_rpc._net.ring cimport Ring
from memmap_rpc._runtime.executor cimport Executor, Lane

cdef enum:
    MAX_BLIND_BYTES = 64 << 10
    MAX_SPINS = 4  # For one call. Each ends with a reply, which may be another call's.
    MAX_LED = 64  # Calls that one spin watches.
    MAX_QUIET = 256  # Requests that may wait unread for a later one to wake the callee.

cdef int SERVICE = kinds.SERVICE, CALL = kinds.CALL, ASYNC_CALL = kinds.ASYNC_CALL
cdef int REMOTE = kinds.REMOTE, PAUSE = kinds.PAUSE
cdef double FLUSH_SECONDS = 0.02  # How long the end of a token waits for a request to ride on.
cdef double CLAIM_SECONDS = 4e-3  # How long a reply waits for a thread to ask for it.
cdef set resting = threads.resting
cdef bint a_thread_spins = False  # Several would only take each other's cores.
# For waits that span several clients. Those go on through callbacks, which cost 0.2 ms when cold.
cdef Spinner common_spinner = Spinner(4e-3)


cdef class Call:
    """A request whose outcome, a Delivery or an exception, is yet to come.

    If it has a callback, that gets the outcome exactly once: in a thread of the executor or,
    unless the call has been observed, in a thread that asks for it first.
    """

    @property
    def is_done(self):
        return self.done != 0

    def wait(self):
        """Wait until the callback has been given the outcome, or another thread is about to."""
        self.waiters += 1
        try:
            self.client.wait(self)
            # A thread of the executor cannot leave it to the others, which may all be waiting.
            if not self.observed or self.client.executor.owns_this_thread():
                self._complete()
        finally:
            self.waiters -= 1
            if self.done:
                self.leave_to_executor()

    def observe(self):
        """Say that the callback leads to others. Those may block, so no waiter must run it."""
        if not self.observed:
            self.observed = True
            if self.done:
                self.leave_to_executor()

    def poll(self):
        """Give the callback an outcome that has come, if a waiter may."""
        if self.done and not self.observed:
            self._complete()

    def _complete(self):
        callback, self.callback = self.callback, None
        if callback is None:
            return
        outcome, self.outcome = self.outcome, None
        try:
            callback(outcome)
        except BaseException as error:
            callback(MemmapRpcError(f"The result of the call was lost to {error!r}."))
            raise

    cdef finish(self, outcome):
        if self.loans is not None:
            self.loans.close(type(outcome) is Delivery)
        self.outcome = outcome
        store32(&self.done, 1)
        if self.sleepers:
            futex_wake(&self.done)
        if self is self.client.leader and self.client.led is not None:
            full_fence()
            if exchange32(&self.client.led.control.reader, ring.AWAKE) == ring.FUTEX:
                futex_wake(&self.client.led.control.reader)
        if self.observed:
            self.leave_to_executor()
        elif self.callback is not None and not self.waiters:
            self.client.set_aside(self)

    cdef leave_to_executor(self):
        if self.callback is not None:
            lane = None if self.kind == SERVICE else self.client.callbacks
            self.client.executor.submit(self._complete, (), lane)


@cython.no_gc_clear
cdef class Token:
    """This process's hold on a ref. When it dies, the next request tells the ref's owner."""

    def __cinit__(self, Client owner, ref, number):
        self.owner, self.ref, self.number = owner, ref, number
        owner.held.add(number)

    def __dealloc__(self):
        if self.owner is not None and self.owner.dropped is not None:
            self.owner.dropped.append((self.ref, self.number))
            if not self.owner.will_flush:
                self.owner.flush_soon()


cdef struct Awaited:
    void* channel
    uint32_t* done


cdef bint _has_news(void* context) noexcept nogil:
    cdef Awaited* awaited = <Awaited*>context
    return (<Channel>awaited.channel).may_have_news() or load32(awaited.done)


cdef struct Several:
    Awaited each[MAX_LED]
    int count


cdef bint _all_have_news(void* context) noexcept nogil:
    """Reading each reply as it came would take the GIL from a call to this worker itself."""
    cdef Several* several = <Several*>context
    cdef int index
    for index in range(several.count):
        if not _has_news(&several.each[index]):
            return False
    return True


def wait_briefly(list calls):
    """Lead the connections of several calls at once, until all have ended or a spin is over.

    Callbacks of the calls that end meanwhile run in this thread, unless they are observed.
    """
    global a_thread_spins
    cdef Call call
    cdef dict led = {}
    cdef double deadline = now() + common_spinner.seconds
    cdef bint spins = not a_thread_spins and not common_spinner.is_resting()
    for call in calls:
        call.waiters += 1
    a_thread_spins |= spins
    try:
        while spins and _spin_for_any(calls, led) and now() < deadline:
            PyErr_CheckSignals()
    finally:
        a_thread_spins &= not spins
        for client in led:
            (<Client>client).leader = None
        for call in calls:
            call.waiters -= 1
        try:
            for client in led:
                (<Client>client).drain()
            for call in calls:
                if call.done and not call.observed:
                    call._complete()
        finally:
            for call in calls:
                if call.done:
                    call.leave_to_executor()


cdef bint _spin_for_any(list calls, dict led) except -1:
    """Returns whether a call has ended. `led` gets each client that this thread comes to lead."""
    cdef Several several
    cdef Call call
    cdef Channel channel
    cdef list awaited = []
    several.count = 0
    for call in calls:
        if call.done or several.count == MAX_LED:
            continue
        channel = call.client.connection
        if channel is None or channel.is_far or channel.is_closed():
            return False
        if call.client.leader is None:
            call.client.leader, led[call.client] = call, channel
            channel.disarm()
        elif led.get(call.client) is not channel:
            return False
        several.each[several.count] = Awaited(<void*>channel, &call.done)
        several.count += 1
        awaited.append(call)
    for _ in range(MAX_SPINS if awaited else 0):
        with nogil:
            if not common_spinner.spin_until(_all_have_news, &several):
                break
        for client in led:
            (<Client>client).drain()
        for call in awaited:
            if call.done:
                return True
    return False


cdef inline double _wake_by(double deadline) noexcept nogil:
    """A signal that comes just before a sleep does not end it, so no sleep is long."""
    return min(deadline, now() + 1)


cdef class Client:
    """The calls to one worker. Safe to use from any thread.

    A subclass makes the connections and does all that is rare: see `Caller` and `Peer`.
    """

    def __init__(self, Executor executor, Lane callbacks):
        self.executor, self.callbacks, self.spinner = executor, callbacks, Spinner()
        self.abandoned = set()
        self.pending, self.unopened, self.held, self.dropped = {}, {}, set(), []
        self.unclaimed, self.next_check = [], INFINITY

    @property
    def is_connected(self):
        return self.connection is not None

    def attach(self, Channel connection):
        if self.connection is not None:  # Another thread was quicker.
            connection.close()
        else:
            self.connection = connection
            self.key = connection.watch(self.executor, self._on_event)

    # Sending.

    cpdef post(self, Message message, items, double deadline, bint is_quiet=False):
        """Send a request that has no reply. A quiet one may stay unread until the next request."""
        connection = self.send(message, items, deadline, None, is_quiet)
        self.quiet_posts += is_quiet
        if not is_quiet or self.quiet_posts % MAX_QUIET == 0:
            connection.wake()

    cpdef Call start(self, Message message, items, double deadline, callback=None):
        """Send a request, and return its Call."""
        cdef Call call = self.new_call(message, deadline)
        call.callback = callback
        self.look_for_pause(message)
        try:
            self.send(message, items, deadline, call, False).wake()
        except (PeerError, TimeoutError):
            if callback is None or not call.done:  # Or it failed while it waited to be sent.
                raise
        if deadline < self.next_check:
            self._check_at(deadline)
        if callback is None:
            self.drain()  # Quiet replies wait for this.
        return call

    cdef request(self, Message message, items, double deadline, Call after):
        """Send a request, wait, and return the outcome.

        `after` is a call that must end before this one can. Until it has, the callee is left alone.
        """
        cdef Call call = self.new_call(message, deadline)
        connection = self.send(message, items, deadline, call, False)
        if after is not None and not after.done:
            full_fence()
            self.drain()
        if after is None or after.done:
            connection.wake()
        try:
            self.wait(call)
        except BaseException:
            if not call.done:
                self.give_up(call)
            elif type(call.outcome) is Delivery:
                self.discard(call.outcome)
            raise
        return call.outcome

    cdef Call new_call(self, Message message, double deadline):
        cdef Call call = Call.__new__(Call)
        call.client, call.id, call.deadline = self, message.id, deadline
        call.kind, call.loans = message.kind, message.loans
        call.function, call.made_at = message.function, now()
        return call

    cdef Channel send(self, Message message, items, double deadline, Call call, bint is_quiet):
        cdef list drops = None
        self.senders += 1
        try:
            while self.connection is None:
                self._connect(deadline)
            connection, self.is_used = self.connection, True
            if self.is_paused and self.must_pause(message):
                self.await_resumption(connection, deadline)
            if self.dropped and not is_quiet:  # Or their values would stay until it is read.
                drops = self.dropped[:10_000]
                del self.dropped[:10_000]
            if items or drops:
                message.note = encode((items, drops or ())).payload
            if call is not None:
                self.pending[call.id] = call
            if message.loans is not None:
                message.loans.is_out = True
            connection.put(message, deadline)
            if drops:
                for _, number in drops:
                    self.held.discard(number)
            return connection
        except BaseException:
            if call is not None and not message.is_sent:
                self.pending.pop(call.id, None)
            if drops and not message.is_sent:
                self.dropped.extend(drops)
                self.flush_soon()
            if message.loans is not None:
                message.loans.close(not message.is_sent)
            raise
        finally:
            self.senders -= 1

    cdef look_for_pause(self, Message message):
        """The executor would find the callee's notice too, but it may have to wait for a core."""
        self.sent_blindly += len(message.body) + message.weight
        if self.connection is not None and (self.sent_blindly > MAX_BLIND_BYTES or message.carried):
            self.sent_blindly = 0
            self.connection.look()
            self.drain()

    cdef bint must_pause(self, Message message) except -1:
        """A blocking call goes through, unless it repeats one that has timed out in the queue."""
        if message.kind == CALL:
            return message.function in self.abandoned
        return ASYNC_CALL <= message.kind <= REMOTE

    cdef await_resumption(self, Channel connection, double deadline):
        self.executor.note_blocked()
        while self.is_paused and not connection.is_closed():
            if now() >= deadline:
                raise TimeoutError
            time.sleep(0.001)
            self.drain()

    cdef flush_soon(self):
        """A destructor calls this, so it runs no Python code, where a Ctrl-C would be lost."""
        self.will_flush = True
        if not self.executor.is_closed:
            timer.call_later(FLUSH_SECONDS, self._flush)

    def _flush_soon(self):
        self.flush_soon()

    # Receiving.

    cdef wait(self, Call call):
        cdef bint may_spin = True, spins
        if not call.done:
            self.executor.note_blocked()
        while not call.done:
            if self.connection is None or self.connection.is_closed():  # As in a forked child.
                self.abort(call, None)
            elif self.leader is None and (may_spin or not self.connection.is_far):
                spins = may_spin and not a_thread_spins and not self.spinner.is_resting()
                if spins or not self.connection.is_far:
                    self.lead(call, spins)
                may_spin = False
            else:
                call.sleepers += 1
                resting.add(thread := PyThread_get_thread_ident())
                with nogil:
                    futex_wait(&call.done, 0, _wake_by(call.deadline))
                resting.discard(thread)
                call.sleepers -= 1
            if not call.done:
                PyErr_CheckSignals()
                if now() >= call.deadline:
                    self.expire()

    cdef lead(self, Call call, bint spins):
        """Read replies during a spin, or else after one sleep."""
        global a_thread_spins
        cdef Channel channel = self.connection
        cdef Ring replies = channel.incoming
        cdef Awaited awaited = Awaited(<void*>channel, &call.done)
        cdef bint came = False
        cdef object thread = PyThread_get_thread_ident()
        self.leader, self.led = call, replies
        a_thread_spins |= spins
        try:
            if spins:
                channel.disarm()
            else:
                replies.ask_for(ring.FUTEX)
            for _ in range(MAX_SPINS):
                if not (came := _has_news(&awaited)):
                    resting.add(thread)
                    with nogil:
                        if spins:
                            came = self.spinner.spin_until(_has_news, &awaited)
                        else:
                            futex_wait(&replies.control.reader, ring.FUTEX, _wake_by(call.deadline))
                    resting.discard(thread)
                channel.look()
                self.drain()
                if call.done or not (spins and came):
                    break
        finally:
            a_thread_spins &= not spins
            self.leader = self.led = None
            self.drain()

    cpdef drain(self):
        """Pass on the replies that have come. Unless there is a leader, ask for the doorbell."""
        cdef Channel connection = self.connection
        cdef Delivery reply
        cdef Call call
        if connection is None:
            return
        while True:
            try:
                reply = connection.take()
            except PeerError as error:
                return self.lose(connection, error)
            if reply is not None and reply.kind >= PAUSE:
                self.is_paused = reply.kind == PAUSE
                self.abandoned.clear()
            elif reply is not None:
                if reply.note:
                    self.unopened[reply.id] = reply.note
                call = self.pending.pop(reply.id, None)
                if call is None:
                    self.discard(reply)
                else:
                    call.finish(reply)
            elif connection.has_hung_up and not connection.is_closed():
                if not connection.has_record():
                    return self.lose(connection, connection.refusal)
            elif self.leader is not None or not connection.arm():
                return

    cdef set_aside(self, Call call):
        """A program with many calls in flight is about to wait for this one, and to complete it.

        A thread of the executor that did so meanwhile would only fight with it for the GIL.
        """
        if not self.unclaimed:
            timer.call_later(CLAIM_SECONDS, self._leave_unclaimed)
        self.unclaimed.append(call)

    def _leave_unclaimed(self):
        calls, self.unclaimed = self.unclaimed, []
        for call in calls:
            (<Call>call).leave_to_executor()

    cdef discard(self, Delivery reply):
        if reply.note:
            self.executor.submit(self._receive_refs, (reply,), None)

    def _on_event(self):
        connection = self.connection
        if connection is not None:
            try:
                connection.pump()
            except PeerError as error:
                self.lose(connection, error)
            self.drain()

    # Ending.

    cdef give_up(self, Call call):
        if not call.done:
            self.pending[call.id] = None
            if self.is_paused:
                self.abandoned.add(call.function)
            call.finish(TimeoutError(call.function, self.has_started(call)))

    cdef has_started(self, Call call):
        """None if that is not known."""
        if self.connection is None or not CALL <= call.kind <= REMOTE:
            return None
        return self.connection.has_started(call.id, call.kind != CALL)

    def calls_in_flight(self):
        """The name of each one's function, and when it was made."""
        self.drain()
        calls = [call for call in list(self.pending.values()) if call is not None]
        return [((<Call>c).function, (<Call>c).made_at) for c in calls if (<Call>c).function]

    def expire(self):
        """Fail the calls that are overdue, and return the next deadline."""
        cdef Call call
        cdef double moment = now(), earliest = INFINITY
        self.drain()
        for call in list(self.pending.values()):
            if call is not None and call.deadline <= moment:
                self.give_up(call)
            elif call is not None:
                earliest = min(earliest, call.deadline)
        return earliest

    def _check_at(self, double deadline):
        # Not more often than this: each check looks at every call in flight.
        self.next_check = min(self.next_check, deadline)
        timer.call_later(max(deadline - now(), 0.005), self._check)

    def _check(self):
        if now() >= self.next_check:
            self.next_check = INFINITY
            if (deadline := self.expire()) < self.next_check:
                self._check_at(deadline)

    def is_waiting(self):
        """Whether a call of the program's is unanswered, and has not been given up."""
        cdef Call call
        self.drain()
        calls = [call for call in list(self.pending.values()) if call is not None]
        return self.senders > 0 or any([call.kind != SERVICE for call in calls])

    def close_if_idle(self):
        """Close the connection if nothing would be lost by that."""
        self.drain()
        connection = self.connection
        if connection is not None and not (self.senders or self.pending or connection.is_closed()):
            if connection.is_drained():
                self.detach()
            else:
                connection.wake()

    def disconnect(self):
        if self.connection is not None:
            self.lose(self.connection, None)
        self._leave_unclaimed()

    cdef detach(self):
        connection, self.connection, self.is_paused = self.connection, None, False
        self.executor.forget(self.key)
        connection.close()

    cdef lose(self, Channel connection, cause):
        cdef Call call
        if connection is not self.connection:
            return
        pending, self.pending = self.pending, {}
        self.detach()
        self._on_lost(cause)
        for call in pending.values():
            if call is not None:
                self.abort(call, cause)

    cdef abort(self, Call call, cause):
        error = self._failure(cause)
        if not call.done:
            call.finish(error)
