"""The threads of a runtime, in the pattern that is known as leader and followers.

Handing a request to another thread would cost more than most requests take. So the thread that
reads a request runs it too. Before it does, it asks the connections for their doorbells, and makes
sure that a follower sleeps in the poller. A request that comes meanwhile wakes that follower, which
takes over once the newest task is blocked or slow. Until then it is the *standby*, and sleeps
without the GIL. So a slow request holds up no other, and a run of quick ones stays on one thread,
where several would only fight for the GIL.

Between requests, one thread spins on the *hot* connections, which are those that were used since
it last slept. The GIL is the only lock.
"""

import collections
import logging
import threading

from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from posix.unistd cimport write

import torch

from memmap_rpc._util import threads, timer
from memmap_rpc._util.threads import start_thread

from memmap_rpc._memory.libc cimport fail
from memmap_rpc._memory.waits cimport add32, futex_wait, futex_wake, load32, now


cdef extern from "<sys/epoll.h>" nogil:
    ctypedef struct epoll_data_t:
        uint64_t u64
    struct epoll_event:
        uint32_t events
        epoll_data_t data
    enum: EPOLLIN, EPOLLET, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CLOEXEC
    int epoll_create1(int flags)
    int epoll_ctl(int poller, int operation, int fd, epoll_event* event)
    int epoll_wait(int poller, epoll_event* events, int count, int milliseconds)


cdef extern from "<sys/eventfd.h>" nogil:
    enum: EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned int value, int flags)


cdef enum:
    STANDING = 2  # Free threads that stay: one for the next task, and one to take over from it.
    SPARE_MILLISECONDS = 5000  # Any other ends after this long without work.
    MAX_EVENTS = 16

cdef double RETRY_SECONDS = 0.05
cdef double SLOW_SECONDS = 400e-6  # Ten times what it costs to pass the work to another thread.
# A batch is long by design. Reading beside it costs more in turns at the GIL than it gains.
cdef double SLOW_BATCH_SECONDS = 3e-3
cdef double MAX_DEFERRAL_SECONDS = 2e-3

_log = logging.getLogger("memmap_rpc")


cdef class Lane:
    """Tasks that start in order, and of which only `limit` run at once."""

    def __cinit__(self, int limit):
        self.limit, self.waiting = limit, collections.deque()

    @property
    def is_busy(self):
        return self.running > 0


cdef class Task:
    pass


cdef class Source:
    """A connection whose messages become tasks."""

    cdef Task read(self):
        """The next task that can start, if there is one."""
        raise NotImplementedError

    cdef bint has_news(self) noexcept:
        if self.is_being_read or self.connection.is_closed():
            return False
        return self.connection.has_hung_up or self.connection.has_record()


cdef struct Watched:
    PyObject** channels
    Py_ssize_t count
    uint32_t* news
    uint32_t seen


cdef bint _has_work(void* context) noexcept nogil:
    cdef Watched* watched = <Watched*>context
    cdef Py_ssize_t index
    for index in range(watched.count):
        if (<Channel>watched.channels[index]).may_have_news():
            return True
    return load32(watched.news) != watched.seen


cdef set resting = threads.resting


cdef Descriptor _opened(int fd, str call):
    return Descriptor(fd) if fd >= 0 else fail(call)


cdef class Executor:
    def __cinit__(self):
        self.watchers, self.hot, self.threads = {}, [], set()
        self.ready, self.deferred = collections.deque(), collections.deque()
        self.spinner = Spinner()
        self.poller = _opened(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")
        self.bell = _opened(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")
        self.watch(self.bell.get(), self._on_bell)

    def start(self):
        """Raises RuntimeError if no thread can be had."""
        timer.start()
        self.free += 1
        start_thread("executor", self._work)

    def close(self):
        """The threads end once no task is left. A task that comes later gets a new one."""
        self.is_closed = True
        self.watchers.clear()
        self.hot.clear()
        self.news += 1
        _ring(self.bell)

    def watch(self, int fd, callback):
        """Call `callback`, which must not block, whenever `fd` gets more to read. Returns a key."""
        cdef epoll_event event
        event.events = EPOLLIN | EPOLLET  # Each event wakes one thread.
        event.data.u64 = self.keys = self.keys + 1
        self.watchers[self.keys] = callback
        if epoll_ctl(self.poller.get(), EPOLL_CTL_ADD, fd, &event) < 0:
            del self.watchers[self.keys]
            fail("epoll_ctl")
        return self.keys

    def mute(self, uint64_t key, int fd, bint is_muted):
        """What came while `fd` was muted is reported afterwards, if it is still unread."""
        cdef epoll_event event
        event.events, event.data.u64 = EPOLLET | (0 if is_muted else EPOLLIN), key
        epoll_ctl(self.poller.get(), EPOLL_CTL_MOD, fd, &event)

    def forget(self, key):
        self.watchers.pop(key, None)

    @property
    def unfinished(self):
        return self.busy + len(self.ready) + len(self.deferred)

    def owns_this_thread(self):
        return threading.get_ident() in self.threads

    cpdef submit(self, function, tuple args=(), Lane lane=None):
        """Have `function(*args)` run. Without a lane, it waits for no other task."""
        task = self.admit(function, args, lane)
        if task is not None:
            self.ready.append(task)
            self.summon()

    cdef defer(self, function, Lane lane):
        """Have a batch run once no request is left to read. Only a task that is ending may."""
        if (task := self.admit(function, (), lane)) is not None:
            task.patience = SLOW_BATCH_SECONDS
            if not self.deferred:
                self.deferred_at = now()
            self.deferred.append(task)

    cpdef void note_blocked(self) noexcept:
        """This thread is about to wait for another worker, which may need this one to answer."""
        if self.newest == PyThread_get_thread_ident():
            self.newest = 0
            if self.has_standby:
                add32(&self.standby_calls, 1)
                futex_wake(&self.standby_calls)

    cdef Task admit(self, function, tuple args, Lane lane):
        """A task that must now be run, or None if it has been queued in its lane."""
        cdef Task task = Task.__new__(Task)
        task.function, task.args, task.lane, task.patience = function, args, lane, SLOW_SECONDS
        if lane is not None:
            if lane.running >= lane.limit:
                lane.waiting.append(task)
                return None
            lane.running += 1
        return task

    cdef void notice(self, Source source) noexcept:
        """Have the next thread that is free look at `source`."""
        if not source.is_hot:
            source.is_hot = True
            self.hot.append(source)
            self.news += 1

    cdef void summon(self) noexcept:
        """Make sure that a free thread looks for work soon."""
        if self.is_closed and not self.free:
            self.recruit()
        elif self.is_spinning:
            self.news += 1
        elif self.has_standby:
            if not self.newest:
                add32(&self.standby_calls, 1)
                futex_wake(&self.standby_calls)
        elif not (self.is_summoned or load32(&self.waking)):
            self.is_summoned = True
            _ring(self.bell)

    def _on_bell(self):
        self.is_summoned = False

    def _work(self):
        cdef Task task
        self.threads.add(thread := threading.get_ident())
        torch.init_num_threads()  # Or MKL would ignore `torch.set_num_threads` in this thread.
        try:
            resting.add(thread)
            while (task := self.next_task()) is not None:
                self.hand_over()
                resting.discard(thread)
                self.run(task)
                resting.add(thread)
        finally:
            self.free -= 1
            resting.discard(thread)
            self.threads.discard(thread)
            _ring(self.bell)  # If the executor is closed, the next thread must learn that too.

    cdef run(self, Task task):
        cdef unsigned long thread = PyThread_get_thread_ident()
        self.free -= 1
        self.busy += 1
        # Others may have taken tasks, or have ended, while this thread read its own.
        if not self.free and (self.ready or self.deferred or not self.is_closed):
            self.recruit()
        self.newest, self.slow_at = thread, now() + task.patience
        try:
            task.function(*task.args)
        except BaseException:
            _log.exception("A task of memmap_rpc failed")
        task.function = task.args = None
        if self.newest == thread:
            self.newest = 0
        self.free += 1
        self.busy -= 1
        if task.lane is not None:
            if task.lane.waiting:
                self.ready.append(task.lane.waiting.popleft())
            else:
                task.lane.running -= 1

    cdef Task next_task(self):
        """None means that this thread is to end."""
        while self.poller.get() >= 0:  # In a forked child, it is not.
            if self.free < STANDING and not self.is_closed:
                self.recruit()  # Before a task is taken, so that the new thread cannot overtake it.
            if (self.newest or self.is_spinning) and now() < self.slow_at and not self.is_closed:
                self.news += 1  # A thread that spins takes over what this one knows of.
                if not self.has_standby:
                    self.stand_by()
                elif not self.sleep():
                    break
                continue
            if (task := self.take_task()) is not None:
                return task
            if self.is_closed:
                break
            if self.hot and not self.is_spinning and (self.spin() or self.cool()):
                continue
            if not (self.ready or self.deferred or self.is_closed or self.sleep()):
                break
        return None

    cdef Task take_task(self):
        """Requests are read even while tasks are ready, or one caller would shut out the others."""
        if self.deferred and now() > self.deferred_at + MAX_DEFERRAL_SECONDS:
            self.ready.extend(self.deferred)
            self.deferred.clear()
        cdef Task task = None if self.is_closed else self.read_hot()
        if not self.ready:
            return self.deferred.popleft() if task is None and self.deferred else task
        if task is not None:
            self.ready.append(task)
        return self.ready.popleft()

    cdef stand_by(self):
        """Sleep for as long as another thread keeps starting tasks. It looks after all the work."""
        cdef uint32_t calls = self.standby_calls
        cdef double until
        self.has_standby = True
        self.free -= 1
        if not self.free:  # Some thread must sleep in the poller.
            self.recruit()
        with nogil:
            while load32(&self.standby_calls) == calls:
                if (until := self.slow_at) <= now():
                    break
                futex_wait(&self.standby_calls, calls, until)
        self.free += 1
        self.has_standby = False

    cdef Task read_hot(self):
        cdef Source source
        cdef Py_ssize_t tried = 0
        while tried < len(self.hot):
            tried += 1
            self.turn = (self.turn + 1) % len(self.hot)
            source = self.hot[self.turn]
            if source.has_news():
                task = source.read()
                if task is not None:
                    return task
        return None

    cdef bint spin(self) except -1:
        """Returns whether there may be work."""
        cdef Source source
        cdef Watched watched = Watched(NULL, 0, &self.news, self.news)
        cdef list channels = []
        cdef bint came
        if self.ready or self.deferred or self.spinner.is_resting():
            return bool(self.ready or self.deferred)
        for source in self.hot:
            if not (source.is_being_read or source.connection.is_closed()):
                source.connection.disarm()
                channels.append(source.connection)
        watched.channels, watched.count = PySequence_Fast_ITEMS(channels), len(channels)
        self.is_spinning = True
        with nogil:
            came = self.spinner.spin_until(_has_work, &watched)
        self.is_spinning = False
        for channel in channels:
            (<Channel>channel).look()
        return came or self.news != watched.seen

    cdef bint cool(self) except -1:
        """Leave the hot connections to their doorbells. Returns whether one has work after all."""
        cdef Source source
        cdef bint has_work = False
        cdef Py_ssize_t index = len(self.hot)
        while index:
            index -= 1
            source = self.hot[index]
            source.connection.arm()
            if source.has_news():
                has_work = True
            elif not source.is_being_read:
                source.is_hot = False
                del self.hot[index]
        return has_work

    cdef bint sleep(self) except -1:
        """Wait for events, and pass them on. Returns False if this thread is no longer needed."""
        cdef epoll_event events[MAX_EVENTS]
        cdef int index, count, poller = self.poller.get()
        cdef int limit = SPARE_MILLISECONDS if self.free > STANDING else -1
        with nogil:
            count = epoll_wait(poller, events, MAX_EVENTS, limit)
            add32(&self.waking, 1)
        add32(&self.waking, -1)
        for index in range(count):
            callback = self.watchers.get(events[index].data.u64)
            try:
                if callback is not None:
                    callback()
            except Exception:
                _log.exception("memmap_rpc could not handle an event")
        if count == 0 and self.free > STANDING:
            self.hand_over()  # Others may have counted on this thread.
            return False
        return True

    cdef void hand_over(self) noexcept:
        """This thread is about to be busy. See to it that no work waits for it."""
        cdef Source source
        cdef bint has_work = self.ready or self.deferred
        if self.has_standby or self.is_summoned or load32(&self.waking):
            return
        for source in self.hot:
            if self.is_spinning:
                has_work |= source.has_news()
            elif source.connection.arm() or source.connection.has_hung_up:
                has_work |= source.has_news()
        if has_work or self.is_spinning:  # The spinner may not be watching what this thread read.
            self.summon()

    cdef recruit(self):
        self.free += 1
        try:
            start_thread("executor", self._work)
        except RuntimeError:  # The process is out of threads. Go on with those that there are.
            self.free -= 1
            if not self.will_recruit:
                self.will_recruit = True
                timer.call_later(RETRY_SECONDS, self._recruit_again)

    def _recruit_again(self):
        self.will_recruit = False
        if self.free < STANDING and (self.ready or not self.is_closed):
            self.recruit()


cdef void _ring(Descriptor bell) noexcept:
    cdef uint64_t one = 1
    if write(bell.get(), &one, sizeof(one)) < 0:
        pass  # In a forked child, there is nobody to wake.
