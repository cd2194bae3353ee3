# cython: cdivision=True, boundscheck=False, wraparound=False
"""Drawing rows from a buffer, and copying them with all that derives from their neighbours.

A draw is a guess. It is dropped if its row is not there, lacks a neighbour, or is overwritten in
mid-copy. That keeps the odds of the other rows in proportion, and costs the same at any fill.
"""

import numpy as np

from cpython.buffer cimport PyBUF_ND, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport pow
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from memmap_rpc._memory.waits cimport load64, prefetch, read_fence
from memmap_rpc.replay cimport stamps, tree
from memmap_rpc.replay.slots cimport Column, Slots
from memmap_rpc.replay.stamps cimport holds, is_row, key_of, kind_of

cdef enum:
    GATHER_WITH_GIL = 1 << 18  # So many bytes take 30 us, less than getting the GIL back may.
    GUESSES_AT_ONCE = 256
    SMALL_ROW_BYTES = 512
    PREFETCH_ROWS = 32
    PREFETCH_BYTES = 256  # The processor finds the rest of a longer row by itself.
    # Guessing stops once it visits this many rows for each that it finds, and a scan takes over.
    VISITS_PER_ROW = 128

cdef object empty = np.empty, int64 = np.dtype(np.int64), float32 = np.dtype(np.float32)


cdef struct Source:  # A row that a step needs. Its stamp is 0 if the episode has ended before it.
    uint64_t slot, stamp


cdef struct Span:  # Neighbours of a step, which lie from `first` in the list of its sources.
    int64_t first, count
    int64_t ahead  # Where a stack ends. For -1, these are the step itself and those after it.


cdef struct Output:
    const char* column  # NULL for the number of a span's steps, or 0 if they reach a termination.
    size_t nbytes
    int64_t first, count


cdef class Gatherer:
    """Knows what a sample consists of. Each output is a field's values in a span of rows."""

    cdef Slots slots
    cdef Span* spans
    cdef Output* outputs
    cdef Py_ssize_t span_count, output_count, field_count
    cdef size_t sources, step_bytes
    cdef list forms  # The shape and dtype of each output, for one step.

    def __init__(self, Slots slots, list spans, list outputs):
        """A span is (count, ahead). An output is the index of a field and of a span, or None."""
        cdef Column column
        fields = slots.description.schema.fields
        self.slots, self.forms, self.sources = slots, [], 1
        self.span_count, self.output_count, self.field_count = len(spans), len(outputs), len(fields)
        self.spans = <Span*>_zeros(len(spans) * sizeof(Span))
        self.outputs = <Output*>_zeros(len(outputs) * sizeof(Output))
        for index, (count, ahead) in enumerate(spans):
            self.spans[index] = Span(self.sources, count, ahead)
            self.sources += count
        for index, (field, span) in enumerate(outputs):
            first, count = (0, 1) if span is None else (self.spans[span].first, spans[span][0])
            if field is None:
                self.outputs[index] = Output(NULL, 8, first, count)
                self.forms.append(((), int64))
                continue
            column = slots.columns[field]
            self.outputs[index] = Output(column.data, column.nbytes, first, count)
            self.step_bytes += count * column.nbytes
            lead = () if span is None else (count,)
            self.forms.append((lead + fields[field].shape, fields[field].stored))

    def __dealloc__(self):
        free(self.spans)
        free(self.outputs)

    def starts(self, uint64_t length, bint pads=False):
        """The first key of every window of this length, by a scan of the whole buffer."""
        cdef uint64_t filled = self.slots.filled(), slot, found = 0
        keys = empty(filled + 1, int64)
        cdef int64_t[::1] room = keys
        cdef Source* sources = <Source*>_zeros(self.sources * sizeof(Source))
        cdef Source row, before
        with nogil:
            for slot in range(filled):
                row = before = Source(slot, load64(self.slots.stamps + slot))
                if not is_row(row.stamp):
                    continue
                if length == 1:
                    room[found] = key_of(row.stamp)
                    found += self.resolve(row, sources)
                elif not self.go_back(&before) or before.stamp == row.stamp:
                    found += self.starts_from(
                        row, length, pads, sources, &room[found], filled - found
                    )
        free(sources)
        return keys[:found]

    cdef uint64_t starts_from(
        self, Source row, uint64_t length, bint pads, Source* sources, int64_t* keys, uint64_t room
    ) noexcept nogil:
        """Walk through one episode. Of each run of steps that can be drawn, keep the starts."""
        cdef uint64_t kept = 0, run = 0
        while kept + run < room:
            if self.resolve(row, sources):
                keys[kept + run] = key_of(row.stamp)
                run += 1
            else:
                kept, run = kept + max(run + 1, length) - length, 0
            if kind_of(row.stamp) != stamps.STEP and pads:
                return kept + run
            if kind_of(row.stamp) != stamps.STEP or not self.go_on(&row):
                break
        return kept + max(run + 1, length) - length

    cdef bint go_to(self, Source* row, uint64_t key) noexcept nogil:
        """Follow a link that was read from `row`, which is true only if `row` is still there."""
        read_fence()
        if load64(self.slots.stamps + row.slot) != row.stamp:
            return False
        row.slot = key % self.slots.capacity
        row.stamp = load64(self.slots.stamps + row.slot)
        return holds(row.stamp, key)

    cdef bint go_on(self, Source* row) noexcept nogil:
        cdef int64_t key = load64(&self.slots.links[row.slot].next)
        return key > <int64_t>key_of(row.stamp) and self.go_to(row, key)

    cdef bint go_back(self, Source* row) noexcept nogil:
        """The first step of an episode stays where it is."""
        cdef int64_t key = self.slots.links[row.slot].previous
        return key < 0 or (key < <int64_t>key_of(row.stamp) and self.go_to(row, key))

    cdef bint resolve(self, Source step, Source* sources) noexcept nogil:
        """List the rows that a step needs. Returns whether all of them are there."""
        cdef Py_ssize_t index
        cdef int64_t i
        cdef Span span
        cdef Source row
        sources[0] = step
        for index in range(self.span_count):
            span, row = self.spans[index], step
            if span.ahead < 0:
                sources[span.first] = row
                for i in range(1, span.count):
                    if kind_of(row.stamp) != stamps.STEP:
                        row.stamp = 0
                    elif not self.go_on(&row):
                        return False
                    sources[span.first + i] = row
                continue
            for _ in range(span.ahead):
                if kind_of(row.stamp) != stamps.FINAL and not self.go_on(&row):
                    return False
            sources[span.first + span.count - 1] = row
            for i in range(span.count - 2, -1, -1):
                if not self.go_back(&row):
                    return False
                sources[span.first + i] = row
        return True

    cdef bint copy(self, const Source* sources, char** targets, uint64_t at) noexcept nogil:
        """Copy one step to a position in the targets. Returns whether the copy is whole."""
        cdef Py_ssize_t index
        cdef int64_t i, steps
        cdef const Output* output
        cdef const Source* source
        cdef char* target
        for index in range(self.output_count):
            output = self.outputs + index
            source = sources + output.first
            if output.column == NULL:
                steps = output.count
                while not source[steps - 1].stamp:
                    steps -= 1
                steps *= kind_of(source[steps - 1].stamp) != stamps.TERMINAL
                (<int64_t*>targets[index])[at] = steps
                continue
            target = targets[index] + at * output.count * output.nbytes
            for i in range(output.count):
                if source[i].stamp:
                    _copy(target, output.column + source[i].slot * output.nbytes, output.nbytes)
                else:
                    memset(target, 0, output.nbytes)
                target += output.nbytes
        read_fence()
        for i in range(<int64_t>self.sources):
            if sources[i].stamp and load64(self.slots.stamps + sources[i].slot) != sources[i].stamp:
                return False
        return True

    cdef void pad(self, char** targets, uint64_t at, uint64_t count) noexcept nogil:
        cdef Py_ssize_t index
        cdef size_t nbytes
        for index in range(self.output_count):
            nbytes = self.outputs[index].nbytes
            nbytes *= 1 if self.outputs[index].column == NULL else self.outputs[index].count
            memset(targets[index] + at * nbytes, 0, count * nbytes)

    cdef void prefetch_row(self, uint64_t slot) noexcept nogil:
        cdef Py_ssize_t index
        cdef size_t line, start
        cdef Column column
        if slot >= self.slots.capacity:
            return
        prefetch(self.slots.stamps + slot)
        for index in range(self.field_count):
            column = self.slots.columns[index]
            start = <size_t>column.data + slot * column.nbytes
            line = start & ~<size_t>63
            while line < start + min(column.nbytes, <size_t>PREFETCH_BYTES):
                prefetch(<void*>line)
                line += 64


cdef class Batch:
    """One sample, while it is being filled: `count` windows, or single rows if `length` is 0."""

    cdef readonly list arrays
    cdef readonly object keys, weights
    cdef readonly uint64_t filled
    cdef Gatherer gatherer
    cdef Slots slots
    cdef uint64_t count, length, random
    cdef double beta  # Negative if rows are drawn evenly.
    cdef bint pads  # A window may run past the end of its episode.
    cdef bint by_column
    cdef char** targets
    cdef Source* sources
    cdef Source* window
    cdef int64_t* key_data
    cdef float* weight_data
    cdef uint64_t* taken  # Without replacement: a hash table of the first keys, each plus 1.
    cdef uint64_t taken_mask

    def __cinit__(
        self, Gatherer gatherer, uint64_t count, uint64_t length, list targets, double beta,
        bint is_distinct, bint pads=False,
    ):
        """`targets` may have arrays to fill in place of new ones."""
        cdef Py_ssize_t index
        cdef tuple batch = (<object>count, <object>length)[: 2 if length else 1]
        self.gatherer, self.slots, self.arrays = gatherer, gatherer.slots, []
        self.count, self.length, self.beta, self.pads = count, length or 1, beta, pads
        self.by_column = self.length == 1 and not (gatherer.span_count or is_distinct)
        self.by_column &= gatherer.step_bytes <= SMALL_ROW_BYTES
        self.keys, self.weights = empty(batch, int64), empty(count, float32)
        self.key_data = <int64_t*>_address(self.keys)
        self.weight_data = <float*>_address(self.weights)
        self.targets = <char**>_zeros(gatherer.output_count * sizeof(char*))
        self.sources = <Source*>_zeros((gatherer.sources + self.length) * sizeof(Source))
        self.window = self.sources + gatherer.sources
        for index in range(gatherer.output_count):
            shape, dtype = <tuple>gatherer.forms[index]
            array = None if targets is None else targets[index]
            if array is None:
                array = empty(batch + <tuple>shape, dtype)
            self.arrays.append(array)
            self.targets[index] = _address(array)
        if is_distinct:
            self.taken_mask = (1 << (2 * <object>count).bit_length()) - 1
            self.taken = <uint64_t*>_zeros(8 * (self.taken_mask + 1))

    def __dealloc__(self):
        free(self.targets)
        free(self.sources)
        free(self.taken)

    def guess(self, uint64_t seed):
        """Fill the batch by guessing, unless a scan costs less. Returns whether it did."""
        self.random = seed
        if self.count * self.length * self.gatherer.step_bytes < GATHER_WITH_GIL:
            self.keep_guessing()
        else:
            with nogil:
                self.keep_guessing()
        return self.filled == self.count

    def take(self, const int64_t[::1] keys):
        """Add the windows that start at these keys, leaving out any that are not there."""
        cdef Py_ssize_t i, count = len(keys)
        cdef Source row
        cdef int64_t visits = 0
        with nogil:
            for i in range(count):
                if i + PREFETCH_ROWS < count:
                    self.gatherer.prefetch_row(keys[i + PREFETCH_ROWS] % self.slots.capacity)
                row.slot = <uint64_t>keys[i] % self.slots.capacity
                row.stamp = load64(self.slots.stamps + row.slot)
                if self.filled < self.count and holds(row.stamp, keys[i]):
                    self.add(row, &visits)

    cdef void keep_guessing(self) noexcept nogil:
        cdef uint64_t indices[GUESSES_AT_ONCE]
        cdef uint64_t stamp
        cdef double uniform[GUESSES_AT_ONCE]
        cdef uint64_t filled = self.slots.filled(), i, count
        cdef int64_t earned = VISITS_PER_ROW * self.length, visits = 0
        cdef int64_t allowed = filled // 16 + 4 * earned
        while filled and self.filled < self.count and visits < allowed:
            count = min(self.count - self.filled, <uint64_t>GUESSES_AT_ONCE)
            for i in range(count):
                uniform[i] = _uniform(&self.random)
                indices[i] = <uint64_t>(uniform[i] * filled)
            if self.beta >= 0:
                tree.descend(&self.slots.sums, uniform, indices, count)
            visits += count
            if self.by_column:
                allowed += earned * self.add_by_column(indices, count)
                continue
            for i in range(min(count, <uint64_t>PREFETCH_ROWS)):
                self.gatherer.prefetch_row(indices[i])
            for i in range(count):
                if i + PREFETCH_ROWS < count:
                    self.gatherer.prefetch_row(indices[i + PREFETCH_ROWS])
                if indices[i] < self.slots.capacity:
                    stamp = load64(self.slots.stamps + indices[i])
                    if self.add(Source(indices[i], stamp), &visits):
                        allowed += earned

    cdef uint64_t add_by_column(self, uint64_t* indices, uint64_t count) noexcept nogil:
        """Add many small rows, and return how many. In short loops, misses of the cache overlap."""
        cdef uint64_t seen[GUESSES_AT_ONCE]
        cdef uint64_t* live = self.slots.stamps
        cdef uint64_t i, found = 0, whole = 0, at = self.filled, capacity = self.slots.capacity
        cdef Output output
        cdef Py_ssize_t index
        for i in range(count):
            seen[i] = load64(live + indices[i]) if indices[i] < capacity else stamps.EMPTY
        for i in range(count):
            if is_row(seen[i]) and self.weigh(indices[i], self.weight_data + at + found):
                indices[found], seen[found] = indices[i], seen[i]
                found += 1
        for index in range(self.gatherer.output_count):
            output = self.gatherer.outputs[index]
            _take(self.targets[index] + at * output.nbytes, output, indices, found)
        read_fence()
        while whole < found and load64(live + indices[whole]) == seen[whole]:
            self.key_data[at + whole] = key_of(seen[whole])
            whole += 1
        self.filled += whole
        return whole

    cdef inline bint weigh(self, uint64_t slot, float* weight) noexcept nogil:
        """Find a row's importance weight. Returns False if it has no priority."""
        cdef double leaf, least
        weight[0] = 1
        if self.beta < 0:
            return True
        leaf = tree.as_double(load64(self.slots.leaves + slot) & tree.mask_of(0))
        least = tree.as_double(tree.root(&self.slots.minima))
        if 0 < least < leaf:
            weight[0] = pow(least / leaf, self.beta)
        return leaf > 0

    cdef bint add(self, Source row, int64_t* visits) noexcept nogil:
        cdef uint64_t at = self.filled * self.length, i, key = key_of(row.stamp)
        cdef uint64_t* entry = NULL
        cdef uint64_t steps = self.length
        if not is_row(row.stamp):
            return False
        if self.taken != NULL:
            i = key * <uint64_t>0x9E3779B97F4A7C15ULL >> 24
            while self.taken[i & self.taken_mask]:
                if self.taken[i & self.taken_mask] == key + 1:
                    return False
                i += 1
            entry = self.taken + (i & self.taken_mask)
        if not self.weigh(row.slot, self.weight_data + self.filled):
            return False
        self.window[0] = row
        for i in range(1, self.length):
            visits[0] += 1
            if kind_of(row.stamp) != stamps.STEP and self.pads:
                steps = i
                break
            if kind_of(row.stamp) != stamps.STEP or not self.gatherer.go_on(&row):
                return False
            self.window[i] = row
            self.gatherer.prefetch_row(row.slot)
        for i in range(steps):
            if not self.gatherer.resolve(self.window[i], self.sources):
                return False
            if not self.gatherer.copy(self.sources, self.targets, at + i):
                return False
            self.key_data[at + i] = key_of(self.window[i].stamp)
        if steps < self.length:
            self.gatherer.pad(self.targets, at + steps, self.length - steps)
            memset(self.key_data + at + steps, 0xFF, 8 * (self.length - steps))  # Each is -1.
        if entry != NULL:
            entry[0] = key + 1
        self.filled += 1
        return True


cdef inline double _uniform(uint64_t* state) noexcept nogil:
    """SplitMix64, as a number in [0, 1)."""
    state[0] += <uint64_t>0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = (state[0] ^ state[0] >> 30) * <uint64_t>0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * <uint64_t>0x94D049BB133111EBULL
    return <int64_t>((bits ^ bits >> 31) >> 11) / 9007199254740992.0


cdef inline void _copy(char* target, const char* source, size_t nbytes) noexcept nogil:
    cdef size_t done = 0
    if nbytes == 4:  # A copy of a fixed size is one instruction.
        memcpy(target, source, 4)
    elif nbytes == 8:
        memcpy(target, source, 8)
    elif 16 <= nbytes <= 128:
        while done + 16 < nbytes:
            memcpy(target + done, source + done, 16)
            done += 16
        memcpy(target + nbytes - 16, source + nbytes - 16, 16)
    else:
        memcpy(target, source, nbytes)


cdef void _take(
    char* target, Output source, const uint64_t* indices, uint64_t count
) noexcept nogil:
    cdef size_t nbytes = source.nbytes
    cdef uint64_t i
    for i in range(count):
        if i + PREFETCH_ROWS < count:
            prefetch(source.column + indices[i + PREFETCH_ROWS] * nbytes)
            prefetch(source.column + (indices[i + PREFETCH_ROWS] + 1) * nbytes - 1)
        _copy(target + i * nbytes, source.column + indices[i] * nbytes, nbytes)


cdef void* _zeros(size_t nbytes) except NULL:
    cdef void* memory = calloc(1, nbytes + 1)
    if memory == NULL:
        raise MemoryError
    return memory


cdef char* _address(array) except? NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_ND | PyBUF_WRITABLE)
    PyBuffer_Release(&view)
    return <char*>view.buf
