"""The callee's end of a connection: requests in, in order, and replies out."""

import contextlib

from libc.math cimport INFINITY
from posix.unistd cimport usleep

from memmap_rpc._runtime import kinds
from memmap_rpc.errors import PeerError

from memmap_rpc._codec.packing cimport Message
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._memory.waits cimport full_fence, load64, now, store64
from memmap_rpc._net.channel cimport Channel
from memmap_rpc._runtime.executor cimport Executor, Lane, Source, Task

cdef int CALL = kinds.CALL, ASYNC_CALL = kinds.ASYNC_CALL, REMOTE = kinds.REMOTE
cdef int SERVICE = kinds.SERVICE, CREATED = kinds.CREATED
cdef int PAUSE = kinds.PAUSE, RESUME = kinds.RESUME
# As much as a ring holds. A small request takes a cache line or two there.
cdef uint64_t MAX_QUEUED_BYTES = 16 << 20, MAX_QUEUED_WEIGHT = 1 << 30, BYTES_BESIDE_BODY = 64


cdef class Inbox(Source):
    """Feeds the requests of one caller to a server.

    A request that has to do with refs first goes to `server.admit`, which sees requests one at a
    time and in order, must not block, and says whether there is more to do. Then it goes to
    `server.run`, as a task. Asynchronous calls wait in `lane`, and so do all others if that has
    room for only one. While too many wait, the caller is asked to pause. Reading goes on, so that
    no blocking call is held up.
    """

    def __cinit__(self, Channel connection, Executor executor, server, Lane lane):
        self.connection, self.executor, self.lane = connection, executor, lane
        self.server, self.admit, self.run = server, server.admit, server.run
        self.is_far, self.requests, self.outbox = connection.is_far, set(), Lane(1)
        self.key = connection.watch(executor, self._on_event)

    @property
    def label(self):
        return self.connection.label

    def _on_event(self):
        try:
            self.connection.pump()
        except PeerError as error:
            self.close(error)
        else:
            self.executor.notice(self)

    cdef Task read(self):
        cdef Delivery request
        cdef Task task = None
        self.is_being_read = True
        try:
            while task is None and (request := self.connection.take()) is not None:
                if request.note or not SERVICE <= request.kind <= ASYNC_CALL:
                    if not self.admit(self, request):
                        continue
                if request.kind <= REMOTE:
                    request.arrived_at = now()
                    self.requests.add(request)
                queues = (CALL if self.lane.limit == 1 else ASYNC_CALL) <= request.kind <= REMOTE
                task = self.executor.admit(self.run, (self, request), self.lane if queues else None)
                if task is None:
                    request.hold()
                    self.enqueue(request)
            # It may have hung up after the ring was last looked at.
            if task is None and self.connection.has_hung_up and not self.connection.has_record():
                self.close()
        except Exception as error:
            self.close(error)
        finally:
            self.is_being_read = False
        return task

    cdef enqueue(self, Delivery request):
        request.is_queued = True
        self.queued_bytes += len(request.body) + BYTES_BESIDE_BODY
        self.queued_weight += request.weight
        if not self.is_paused and (
            self.queued_bytes > MAX_QUEUED_BYTES or self.queued_weight > MAX_QUEUED_WEIGHT
        ):
            self.set_paused(True)

    cdef dequeue(self, Delivery request):
        request.is_queued = False
        self.queued_bytes -= len(request.body) + BYTES_BESIDE_BODY
        self.queued_weight -= request.weight
        if self.is_paused and 2 * self.queued_bytes < MAX_QUEUED_BYTES:
            if 2 * self.queued_weight < MAX_QUEUED_WEIGHT:
                self.set_paused(False)

    cdef set_paused(self, bint is_paused):
        cdef Message notice = Message.__new__(Message)
        notice.kind, self.is_paused = PAUSE if is_paused else RESUME, is_paused
        with contextlib.suppress(PeerError):  # The caller is gone.
            if not self.try_answer(notice, False):
                self.executor.submit(self._answer_later, (notice,), self.outbox)

    def _answer_later(self, Message notice):
        with contextlib.suppress(PeerError):
            self.answer(notice, False)

    cdef uint64_t begin(self, Delivery request) except? 0:
        """Note that a call starts to run. Returns what `put_off` needs to take that back."""
        cdef uint64_t* started = self.latest_started(request)
        cdef uint64_t before = 0
        if request.is_queued:
            self.dequeue(request)
        if started != NULL:
            before = started[0]
            store64(started, max(before, request.id))
        return before

    cdef put_off(self, Delivery request, uint64_t before):
        """A call that has begun turns out to wait for its batch."""
        cdef uint64_t* started = self.latest_started(request)
        if started != NULL and started[0] == request.id:
            store64(started, before)
        self.enqueue(request)

    cdef uint64_t* latest_started(self, Delivery request) noexcept:
        """Where the caller looks when a call times out."""
        if self.connection.incoming is None or request.kind == SERVICE:
            return NULL
        return &self.connection.incoming.control.started[request.kind != CALL]

    def open(self):
        """Learn the caller's label, if that has come."""
        self._on_event()
        self.executor.summon()

    def catch_up(self):
        """Admit every request that has been sent so far."""
        ring = self.connection.incoming
        cdef unsigned long long head = 0 if ring is None else load64(&ring.control.head)
        while self.is_being_read or (self.has_news() and (ring is None or ring.position < head)):
            if self.is_being_read:
                with nogil:
                    usleep(20)
            elif (task := self.read()) is not None:
                self.executor.ready.append(task)
        self.executor.notice(self)
        self.executor.summon()

    cdef answer(self, Message reply, bint is_last):
        """Send a reply. With `is_last`, this thread is just about to look for its next task."""
        self.connection.put(reply, INFINITY)
        self.announce(reply, is_last)

    cdef bint try_answer(self, Message reply, bint is_last) except -1:
        """The same, unless that would mean waiting for the caller."""
        if self.outbox.running or not self.connection.try_put(reply):
            return False
        self.announce(reply, is_last)
        return True

    cdef announce(self, Message reply, bint is_last):
        cdef Channel connection = self.connection
        if is_last:  # The caller's next request then needs no doorbell.
            self.executor.notice(self)
            connection.disarm()
        if reply.kind != CREATED:
            if reply is not self.quiet_reply:
                connection.wake()
            return
        # The caller does not wake us for a FETCH that it sends before it has seen this reply.
        full_fence()
        if not is_last and connection.has_record():
            self.executor.notice(self)
            self.executor.summon()

    def wake_caller(self):
        self.connection.wake()

    def close(self, error=None):
        self.executor.forget(self.key)
        if error is None:
            self.connection.close()
        else:
            self.connection.refuse(error)
        self.server.on_closed(self)
