"""Calls that wait, without a thread, until they can run as one batch.

The thread that reads a call makes a ticket for it, and goes on reading. Once nothing is left to
read, it runs the batch and answers each call. So a lone call changes threads no more than any
other. The GIL is the only lock.
"""

import atexit
import os
from types import MethodType

from cpython.pythread cimport PyThread_get_thread_ident

import torch

from memmap_rpc._runtime import autograd
from memmap_rpc._runtime.execution import ABRUPT_SECONDS
from memmap_rpc._runtime.failures import Failure
from memmap_rpc._runtime.futures import CallFuture, fail
from memmap_rpc._util import deadlines, timer
from memmap_rpc.errors import ClosedError, MemmapRpcError

from memmap_rpc._memory.libc cimport PyGC_Disable, PyGC_Enable
from memmap_rpc._memory.waits cimport now
from memmap_rpc._runtime.inbox cimport Inbox
from memmap_rpc._runtime.naming cimport name_of
from memmap_rpc._runtime.stacking cimport Flattener, copy_of, joined, rows_of

BATCHER = "_memmap_rpc_batcher"  # The attribute of a batched function.

cdef object current_context = autograd.current.get, is_grad_enabled = torch.is_grad_enabled
cdef double RETRY_SECONDS = 1e-3
# A *function* here is a batcher's name and the id of an owner. Each call of a notebook's function
# brings a copy of the batcher, and yet those calls belong in one batch.
cdef dict queues = {}  # By function and lane, for as long as they have calls.
cdef dict running = {}  # By thread, the function that it is in.
cdef dict called = {}  # For each of those, the functions that it has called and may wait for.
cdef Executor spare = None  # For calls that come through no server.


class BatchFuture(CallFuture):
    """The future of a call that waits for its batch."""


cdef class Ticket:
    """One call of a batched function."""

    cdef hand_in(self, Executor executor, Lane lane):
        cdef bint was_collecting = PyGC_Disable()
        try:
            self.executor, function = executor, (self.batcher.name, id(self.owner))
            if self.future is not None and (caller := running.get(PyThread_get_thread_ident())):
                if _may_wait_for(function, caller):
                    raise MemmapRpcError(
                        f"The batched function {name_of(self.batcher.func, ())} was called from "
                        "inside its own batch, which must end before that call can run. Move the "
                        "work that both need into a plain function."
                    )
                called[caller].add(function)
            if (queue := queues.get((function, lane))) is None:
                queue = queues[function, lane] = _Queue(function, lane, self.batcher, self.owner)
            (<_Queue>queue).add(self)
        finally:
            if was_collecting:
                PyGC_Enable()

    cdef bint refuse(self) except -1:
        """Returns whether it did so, which is once the executor is closed."""
        if self.executor.is_closed and self.future is not None:
            self.answer(Failure("The interpreter is exiting.", ClosedError))
        return self.executor.is_closed

    cdef answer(self, result):
        if self.future is None:
            self.server.finish_quietly(self.inbox, self.request, result)
        else:  # In a task of its own, since a callback may wait for another call of the function.
            self.executor.submit(_complete, (self.future, result))


cdef bint _may_wait_for(function, other) except -1:
    return function == other or any([_may_wait_for(f, other) for f in called.get(function, ())])


def _complete(future, result):
    if type(result) is Failure:
        fail(future, result.exception())
    else:
        future.set_result(result)


cdef class Batcher:
    def __init__(self, name, func, max_size, max_wait, stacks, is_method, switches):
        self.name, self.func, self.max_size, self.max_wait = name, func, max_size, max_wait
        self.stacks, self.is_method, self.switches = stacks, is_method, switches

    def __reduce__(self):
        options = self.max_size, self.max_wait, self.stacks, self.is_method, self.switches
        return Batcher, (self.name, self.func, *options)

    def ticket(self, /, *args, **kwargs):
        """For a server, which hands it in."""
        cdef Ticket ticket = Ticket.__new__(Ticket)
        cdef Flattener flattener = Flattener(self.stacks, self.switches)
        if self.is_method:
            ticket.owner, args = args[0], args[1:]
        positional = flattener.layout_of_args(args)
        named = flattener.layout_of_kwargs(kwargs) if kwargs else None
        ticket.kind = positional, named, current_context(), is_grad_enabled()
        ticket.batcher, ticket.leaves, ticket.made_at = self, flattener.leaves, now()
        ticket.rows = 1 if flattener.rows < 0 else flattener.rows
        return ticket

    def submit(self, tuple args, dict kwargs, bint is_urgent):
        """For any other caller, which gets a future and may then reuse its arguments."""
        cdef Ticket ticket = self.ticket(*args, **kwargs)
        ticket.future, ticket.leaves = BatchFuture(), [copy_of(leaf) for leaf in ticket.leaves]
        if is_urgent:
            ticket.made_at -= self.max_wait
        ticket.hand_in(_spare_executor(), None)
        return ticket.future


cpdef ticket_maker(func):
    """For a function or a bound method that is batched: what a server calls in its place."""
    plain = func.__func__ if type(func) is MethodType else func
    cdef Batcher batcher = getattr(plain, BATCHER, None)
    # A decorator above ours has copied the attribute, and must not be skipped.
    if batcher is None or getattr(plain.__wrapped__, BATCHER, None) is batcher:
        return None
    return batcher.ticket if plain is func else MethodType(batcher.ticket, func.__self__)


cdef Executor _spare_executor():
    global spare
    if spare is None:
        spare = Executor()
        try:
            spare.start()
        except RuntimeError:
            spare = None
            raise
    return spare


@atexit.register
def _close_spare():
    """A thread that is inside torch as the interpreter ends would abort the process."""
    global spare
    executor, spare = spare, None
    if executor is not None:
        executor.close()
        deadlines.poll_until(lambda: not executor.unfinished, deadlines.after(ABRUPT_SECONDS))


def _leave_to_parent():
    global spare
    spare = None
    for table in (queues, running, called):
        table.clear()


os.register_at_fork(after_in_child=_leave_to_parent)


cdef class _Group:
    """Calls that can be in one batch, oldest first."""

    cdef list tickets
    cdef Py_ssize_t rows


cdef class _Queue:
    """The calls of one function. Those that must wait for a worker's only lane have their own."""

    cdef Batcher batcher
    cdef object function, owner
    cdef dict groups  # By kind, in the order in which they take turns.
    cdef Executor executor
    cdef Lane lane
    cdef bint is_active  # A task is running its batches, or is about to.
    cdef double alarm_at

    def __cinit__(self, function, Lane lane, Batcher batcher, owner):
        self.function, self.lane, self.batcher, self.owner = function, lane, batcher, owner
        self.groups = {}

    cdef add(self, Ticket ticket):
        cdef _Group group = self.groups.get(ticket.kind)
        if group is None:
            group = self.groups[ticket.kind] = _Group.__new__(_Group)
            group.tickets = []
        group.tickets.append(ticket)
        group.rows += ticket.rows
        self.executor = ticket.executor
        if not self.is_active and (group.rows >= self.batcher.max_size or not self.has_alarm()):
            self.is_active = True
            if ticket.future is None:
                self.executor.defer(self.run, self.lane)
            else:
                self.executor.submit(self.run)

    cdef bint has_alarm(self) noexcept:
        return self.alarm_at > now()

    def _on_alarm(self):
        if not self.is_active and self.groups:
            self.is_active = True
            self.executor.submit(self.run, (), self.lane)

    def run(self):
        tickets = None
        try:
            if self.function in called:  # Its other queue is running a batch.
                timer.call_later(RETRY_SECONDS, self._on_alarm)
            elif (tickets := self.next_batch()) is not None:
                if wanted := [ticket for ticket in tickets if not (<Ticket>ticket).refuse()]:
                    self.run_batch(wanted)
        finally:
            if not self.groups:
                del queues[self.function, self.lane]
            elif tickets is None:
                self.is_active = False
            else:
                self.executor.defer(self.run, self.lane)
                if not self.executor.owns_this_thread():
                    self.executor.summon()

    cdef list next_batch(self):
        """That of the first group which is full or has waited enough. If none is, set an alarm."""
        cdef _Group group
        cdef Py_ssize_t count = 0, rows = 0, max_size = self.batcher.max_size
        cdef double due, time = now()
        self.alarm_at = 0
        for group in self.groups.values():
            due = (<Ticket>group.tickets[0]).made_at + self.batcher.max_wait
            if group.rows >= max_size or due <= time:
                break
            self.alarm_at = min(self.alarm_at or due, due)
        else:
            timer.call_later(self.alarm_at - time, self._on_alarm)
            return None
        self.alarm_at = 0
        for ticket in group.tickets:
            if count and rows + (<Ticket>ticket).rows > max_size:
                break
            count, rows = count + 1, rows + (<Ticket>ticket).rows
        tickets, group.rows = group.tickets[:count], group.rows - rows
        kind = (<Ticket>tickets[0]).kind
        del group.tickets[:count], self.groups[kind]
        if group.tickets:
            self.groups[kind] = group
        return tickets

    cdef run_batch(self, list tickets):
        cdef Ticket ticket = tickets[0]
        context, grad_is_on = ticket.kind[2:]
        for ticket in tickets:
            if ticket.future is None:
                (<Inbox>ticket.inbox).begin(ticket.request)
        outer, thread = autograd.current.set(context), PyThread_get_thread_ident()
        running[thread], called[self.function] = self.function, set()
        try:
            if grad_is_on and is_grad_enabled():
                results = self.results_of(tickets)
            else:
                with torch.set_grad_enabled(grad_is_on):
                    results = self.results_of(tickets)
        except BaseException as error:
            where = "a batch" if ticket.server is None else ticket.server.where
            results = [Failure.reported(error, where)] * len(tickets)
        del running[thread], called[self.function]
        autograd.current.reset(outer)
        for ticket, result in zip(tickets, results):
            ticket.leaves = None
            ticket.answer(result)
        for inbox in {ticket.inbox for ticket in tickets if ticket.future is None}:
            inbox.wake_caller()

    cdef results_of(self, list tickets):
        cdef Batcher batcher = (<Ticket>tickets[-1]).batcher  # The newest copy of the function.
        positional, named = (<Ticket>tickets[0]).kind[:2]
        columns = zip(*[(<Ticket>ticket).leaves for ticket in tickets])
        args = joined(positional, columns, batcher.stacks)
        kwargs = {} if named is None else joined(named, columns, batcher.stacks)
        result = batcher.func(*((self.owner, *args) if batcher.is_method else args), **kwargs)
        sizes = None if batcher.stacks else [(<Ticket>ticket).rows for ticket in tickets]
        return rows_of(result, len(tickets), sizes, 0)
