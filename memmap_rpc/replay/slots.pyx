# cython: cdivision=True, boundscheck=False, wraparound=False
"""The shared state of a replay buffer. It has no lock, so no holder can block another.

The row with key k lies in slot k % capacity, and the slot's stamp says whether it is still there.

A writer takes keys from a counter. It claims their slots by swapping its own number into their
stamps, copies the rows, and then stamps each with its key. It passes over a slot that another
living writer has claimed, and takes a further key instead. So a writer that was stopped in the
middle of a copy wakes up in slots that are still its own. A dead writer's slots are taken over.

A reader reads a stamp, copies the row, and reads the stamp again. Keys never repeat, so the copy is
whole if the stamp is unchanged.

Rows may appear out of the order of their keys. A reader that goes through the keys in order *seals*
those that it has passed. It raises the horizon, and then marks the slots that are being written. A
writer claims a slot, and then reads the horizon. So a late writer finds either the horizon or the
mark, and writes its row again under a new key.
"""

import os
import time

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.math cimport NAN

from memmap_rpc._memory.libc cimport F_OFD_GETLK, F_UNLCK, F_WRLCK, set_lock
from memmap_rpc._memory.waits cimport (
    add32, add64, futex_wait, futex_wake, load32, load64, now, prefetch, replace64, store64,
)
from memmap_rpc.replay cimport tree
from memmap_rpc.replay.stamps cimport WRITING, holds, is_row, key_of, kind_of, too_late, writer_of

from memmap_rpc._memory import LOCKS_PER_REGION, Locks
from memmap_rpc._util import checks, deadlines
from memmap_rpc.errors import ClosedError, FormatError, Stopped
from memmap_rpc.replay import files
from memmap_rpc.replay.layout import level_sizes

HOLDERS = 0  # A lock that every holder shares, so that the first can tell that it is alone.

cdef uint64_t LAST_LOCK = LOCKS_PER_REGION - 1
# A holder that is killed just after a change wakes nobody, so sleepers look this often.
cdef double LOOK_SECONDS = 1.0
cdef double PAUSE_SECONDS = 0.1
cdef uint64_t epoch = 1  # It changes in a forked child.


def _count_fork():
    global epoch
    epoch += 1


os.register_at_fork(after_in_child=_count_fork)


class BufferClosedError(Stopped, ClosedError):
    """This holder closed the buffer, as opposed to some holder having stopped it."""


cdef class Slots:
    """One holder's view. Any thread may call any method, and so may a signal handler."""

    def __init__(self, region, layout):
        cdef char* base = <char*><size_t>region.address
        self.region, self.layout, self.description = region, layout, layout.description
        description = layout.description
        self.capacity, self.min_size = description.capacity, description.min_size
        self.has_limit = description.slack is not None
        self.ratio, self.slack = description.samples_per_insert or 0, description.slack or 0
        self.counters = <Counters*>(base + <size_t>layout.counters)
        self.stamps = <uint64_t*>(base + <size_t>layout.stamps)
        self.links = <Links*>(base + <size_t>layout.links)
        _plant(&self.counts, tree.COUNT, self.stamps, base + <size_t>layout.counts, self.capacity)
        self.has_priorities = description.alpha is not None
        if self.has_priorities:
            self.leaves = <uint64_t*>(base + <size_t>layout.leaves)
            _plant(&self.sums, tree.SUM, self.leaves, base + <size_t>layout.sums, self.capacity)
            nodes = base + <size_t>layout.minima
            _plant(&self.minima, tree.LEAST, self.leaves, nodes, self.capacity)
        self.columns = <Column*>PyMem_Malloc(len(layout.columns) * sizeof(Column))
        if self.columns == NULL:
            raise MemoryError
        for index, field in enumerate(description.schema.fields):
            self.columns[index] = Column(base + <size_t>layout.columns[index], field.nbytes)
        self.locks = Locks(region)

    def __dealloc__(self):
        PyMem_Free(self.columns)

    def hold(self, timeout=None, opened=None):
        """Become a holder. `opened` is the name of a file that was found on disk."""
        cdef Counters* counters = self.counters
        is_first = opened is not None and self.locks.try_exclusive(HOLDERS)
        if is_first:  # The last run's stop is over. A sparse copy has lost its reserved space.
            counters.stopped = counters.reserved = counters.pausing = 0
            counters.admitted = counters.inserted
        deadline = deadlines.after(timeout)
        if not deadlines.poll_until(
            lambda: self.locks.try_share(HOLDERS, across_forks=True), deadline + LOOK_SECONDS
        ):
            raise TimeoutError(f"Another process is opening {opened}, and seems to be suspended.")
        if is_first:
            files.reserve_bookkeeping(self.region.segment.fd, self.layout)
            self._recover(opened)

    def _recover(self, source):
        """Check the stamps, and finish what killed holders left half done."""
        cdef uint64_t slot, stamp, inserted = load64(&self.counters.inserted)
        cdef bint is_damaged = inserted > load64(&self.counters.next_key)
        is_damaged |= self.counters.next_key >> 60 != 0
        for slot in range(self.filled()):
            stamp = load64(self.stamps + slot)
            if kind_of(stamp) > WRITING:
                is_damaged |= key_of(stamp) >= load64(&self.counters.next_key)
                is_damaged |= key_of(stamp) % self.capacity != slot
        if is_damaged:
            raise FormatError(f"{source} is damaged: its keys and counters make no sense.")
        if self.filled():
            self.refresh_trees(0, self.filled() - 1)
        if inserted == self.counters.admitted and inserted < <uint64_t>len(self):
            if replace64(&self.counters.admitted, inserted, len(self)):
                add64(&self.counters.inserted, len(self) - inserted)

    def restore(self, source, stamps, previous, leaves, totals):
        """Fill in the bookkeeping of a buffer that nobody uses yet, given for its first slots."""
        cdef const uint64_t[::1] stamp = stamps
        cdef const int64_t[::1] before = previous
        cdef const double[::1] leaf = leaves
        cdef uint64_t slot, key, count = len(stamp)
        if count > self.capacity or count != min(totals["next"], self.capacity):
            raise FormatError(f"{source} is damaged: its keys and counters make no sense.")
        for slot in range(count):
            key = key_of(stamp[slot])
            self.stamps[slot], self.links[slot] = stamp[slot], Links(before[slot], ~key)
            if self.has_priorities and is_row(stamp[slot]):
                self.leaves[slot] = self.leaf_bits(key, leaf[slot])
        for slot in range(count):
            key = before[slot]
            if stamp[slot] and before[slot] >= 0 and holds(self.stamps[key % self.capacity], key):
                self.links[key % self.capacity].next = key_of(stamp[slot])
        self.counters.next_key, self.counters.sampled = totals["next"], totals["sampled"]
        self.counters.admitted = self.counters.inserted = totals["inserted"]
        self.counters.highest = tree.as_bits(totals["highest"])
        self._recover(source)

    def close(self):
        """Make this holder's own waiters give up."""
        self.is_closed = True
        self.wake()
        self.locks.release(HOLDERS)

    def __len__(self):
        return tree.root(&self.counts)

    cdef uint64_t filled(self) noexcept nogil:
        """How many slots have ever been given out."""
        return min(load64(&self.counters.next_key), self.capacity)

    def totals(self):
        return {
            "inserted": load64(&self.counters.inserted),  # First, since it never exceeds the next.
            "next": load64(&self.counters.next_key),
            "sampled": load64(&self.counters.sampled),
            "highest": tree.as_double(load64(&self.counters.highest)),
        }

    @property
    def is_stopped(self):
        return load64(&self.counters.stopped) != 0

    # Waiting.

    cpdef check_open(self):
        if self.is_closed:
            raise BufferClosedError("The replay buffer was closed.")
        if load64(&self.counters.stopped):
            raise Stopped("The replay buffer was stopped.")

    def stop(self):
        add64(&self.counters.stopped, 1)
        self.wake()

    def wait(self, obstacle, timeout):
        """Call `obstacle` after each change, until it no longer gives a reason to wait."""
        cdef double deadline = deadlines.after(timeout)
        cdef uint32_t seen
        cdef bint may_sleep = False  # The first look is made without asking for a wake-up.
        while True:
            seen = load32(&self.counters.signal)
            if may_sleep:
                add64(&self.counters.waiting, 1)
            self.check_open()
            if (reason := obstacle()) is None:
                return
            if now() >= deadline:
                raise TimeoutError(f"After {timeout:g} s, {reason}.")
            if may_sleep:
                with nogil:
                    futex_wait(&self.counters.signal, seen, min(deadline, now() + LOOK_SECONDS))
            may_sleep = True
            PyErr_CheckSignals()

    cdef void wake(self) noexcept nogil:
        """Call this after an atomic change. The flag is cleared last, so no wake-up is lost."""
        cdef uint64_t waiting = load64(&self.counters.waiting)
        if waiting or self.is_closed:
            add32(&self.counters.signal, 1)
            futex_wake(&self.counters.signal)
            replace64(&self.counters.waiting, waiting, 0)

    def ask_for_pause(self, bint is_wanted):
        """A reader that writers keep overtaking may delay them, each time by 0.1 s at most."""
        store64(&self.counters.pausing, is_wanted)

    def seal(self, uint64_t start, uint64_t end):
        """Let no further row appear under these keys. Writers that are at work get a moment."""
        cdef uint64_t key, stamp, horizon = load64(&self.counters.horizon)
        cdef uint64_t* word
        cdef double patience_ends = now() + PAUSE_SECONDS
        while horizon < end and not replace64(&self.counters.horizon, horizon, end):
            horizon = load64(&self.counters.horizon)
        for key in range(max(start, max(end, self.capacity) - self.capacity), end):
            word = self.stamps + key % self.capacity
            while kind_of(stamp := load64(word)) == WRITING and not stamp & too_late():
                if now() < patience_ends and self.is_alive(writer_of(stamp)):
                    time.sleep(20e-6)
                else:
                    replace64(word, stamp, stamp | too_late())

    # The rate limit. The lead is how many sampled rows the writers are ahead.

    cdef bint holds_back_writers(self, uint64_t admitted) noexcept:
        if not self.has_limit or load64(&self.counters.inserted) < self.min_size:
            return False
        return admitted * self.ratio - load64(&self.counters.sampled) > self.slack

    cdef bint holds_back_samplers(self, uint64_t sampled) noexcept:
        if not self.has_limit:
            return False
        return load64(&self.counters.admitted) * self.ratio - sampled < -self.slack

    def why_not_write(self):
        if self.holds_back_writers(load64(&self.counters.admitted)):
            return "the writers are still too far ahead of samples_per_insert"
        return None

    def why_too_small(self):
        if load64(&self.counters.inserted) < self.min_size:
            return f"the replay buffer has {len(self)} rows, and min_size is {self.min_size}"
        return None

    def why_not_sample(self):
        if load64(&self.counters.inserted) < self.min_size:
            return self.why_too_small()
        if self.holds_back_samplers(load64(&self.counters.sampled)):
            return "the samplers are still too far ahead of samples_per_insert"
        return None

    cdef int admit(self, uint64_t rows, timeout) except -1:
        """Wait until this process may write so many rows, and count them."""
        cdef uint64_t admitted
        cdef double pause_ends
        if timeout is not None:
            timeout = checks.seconds(timeout)
        if self.writer_epoch != epoch:
            _take_number(self)
        if load64(&self.counters.pausing):
            pause_ends = now() + PAUSE_SECONDS
            while load64(&self.counters.pausing) and now() < pause_ends:
                time.sleep(100e-6)
            store64(&self.counters.pausing, 0)
        while True:
            self.check_open()
            self.reserve(load64(&self.counters.next_key) + rows)
            admitted = load64(&self.counters.admitted)
            if rows and self.holds_back_writers(admitted):
                self.wait(self.why_not_write, timeout)
            elif replace64(&self.counters.admitted, admitted, admitted + rows):
                return 0

    def count_sampled(self, uint64_t rows, bint is_limited=True):
        """Returns False, and counts nothing, if the rate limit holds samplers back."""
        cdef uint64_t sampled = load64(&self.counters.sampled)
        while not (is_limited and self.holds_back_samplers(sampled)):
            if replace64(&self.counters.sampled, sampled, sampled + rows):
                if self.has_limit:
                    self.wake()
                return True
            sampled = load64(&self.counters.sampled)
        return False

    # What writers need.

    cdef bint is_alive(self, uint64_t writer) noexcept nogil:
        cdef int64_t lock = self.first_lock + 1 + writer % LAST_LOCK
        if writer == self.writer:
            return True
        return set_lock(self.lock_fd, F_OFD_GETLK, F_WRLCK, lock, 1) != F_UNLCK

    cpdef reserve(self, uint64_t count):
        """Take disk space ahead of the rows, so that a full disk is an error and not a SIGBUS."""
        cdef uint64_t have = load64(&self.counters.reserved), wanted
        if have < min(count, self.capacity):
            wanted = files.reserve_rows(self.region, self.layout, have, min(count, self.capacity))
            while have < wanted and not replace64(&self.counters.reserved, have, wanted):
                have = load64(&self.counters.reserved)

    def reserve_nothing(self):
        """The buffer is in memory, all of which is there already."""
        self.counters.reserved = self.capacity

    # Priorities.

    cdef void raise_highest(self, double leaf) noexcept nogil:
        cdef uint64_t highest = load64(&self.counters.highest), bits = tree.as_bits(leaf)
        while highest < bits and not replace64(&self.counters.highest, highest, bits):
            highest = load64(&self.counters.highest)

    cdef uint64_t leaf_bits(self, uint64_t key, double leaf) noexcept nogil:
        return tree.as_bits(leaf) & tree.mask_of(0) | key // self.capacity & tree.LAP_BITS

    cdef void refresh_trees(self, uint64_t first, uint64_t last) noexcept nogil:
        tree.refresh(&self.counts, first, last)
        if self.has_priorities:
            tree.refresh(&self.sums, first, last)
            tree.refresh(&self.minima, first, last)

    def leaves_of(self, const int64_t[::1] keys):
        """The leaves of rows that were there a moment ago, or NaN for those that have gone."""
        cdef double[::1] leaves = np.empty(len(keys))
        cdef uint64_t slot
        for i in range(len(keys)):
            slot = <uint64_t>keys[i] % self.capacity
            leaves[i] = tree.as_double(load64(self.leaves + slot) & tree.mask_of(0))
            if not holds(load64(self.stamps + slot), keys[i]):
                leaves[i] = NAN
        return np.asarray(leaves)

    def set_leaves(self, const int64_t[::1] keys, const double[::1] leaves):
        """Returns how many of the keys were live. The key of padding, -1, never is."""
        cdef uint64_t[::1] indices = np.empty(len(keys), np.uint64)
        cdef uint64_t end = load64(&self.counters.next_key), slot, stamp, old
        cdef Py_ssize_t i, live = 0
        for i in range(len(keys)):
            if <uint64_t>keys[i] >= end and keys[i] != -1:
                raise ValueError(f"Keys run from 0 to {<int64_t>end - 1}, not {keys[i]}.")
            slot = indices[i] = <uint64_t>keys[i] % self.capacity
            prefetch(self.stamps + slot)
            prefetch(self.leaves + slot)
        for i in range(len(keys)):
            slot = indices[i]
            while True:
                old, stamp = load64(self.leaves + slot), load64(self.stamps + slot)
                if not (is_row(stamp) and holds(stamp, keys[i])):
                    break
                if replace64(self.leaves + slot, old, self.leaf_bits(keys[i], leaves[i])):
                    self.raise_highest(leaves[i])
                    indices[live] = slot
                    live += 1
                    break
        if live:
            tree.refresh_each(&self.sums, &indices[0], live)
            tree.refresh_each(&self.minima, &indices[0], live)
            self.wake()
        return live


cdef _take_number(Slots slots):
    cdef uint64_t writer = add64(&slots.counters.writers, 1)
    while not slots.locks.try_exclusive(1 + writer % LAST_LOCK):
        writer = add64(&slots.counters.writers, 1)
    slots.lock_fd, slots.first_lock = slots.locks.fd, slots.locks.first
    slots.writer, slots.writer_epoch = writer, epoch


cdef _plant(Tree* new, tree.Fold fold, uint64_t* leaves, char* nodes, uint64_t capacity):
    sizes = level_sizes(capacity)
    new.fold, new.depth, new.levels[0], new.sizes[0] = fold, len(sizes) - 1, leaves, capacity
    for level in range(1, len(sizes)):
        new.levels[level], new.sizes[level] = <uint64_t*>nodes, sizes[level]
        nodes += 64 * <size_t>((sizes[level] + 7) // 8)
