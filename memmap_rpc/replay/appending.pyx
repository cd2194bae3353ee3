# cython: cdivision=True, boundscheck=False, wraparound=False
"""Writing rows into a buffer, in the order that `slots.pyx` describes."""

import time

import numpy as np
import torch

from cpython.buffer cimport PyBUF_ND, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.float cimport FLT_MAX
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from memmap_rpc._codec.entries cimport Entry
from memmap_rpc._memory.waits cimport add64, load64, now, replace64, store64, write_fence
from memmap_rpc.replay cimport stamps, tree
from memmap_rpc.replay.slots cimport Column, Links, Slots
from memmap_rpc.replay.stamps cimport kind_of, stamp_of, writer_of

from memmap_rpc._memory import SharedTensor
from memmap_rpc._util import deadlines

STEP, LAST, TERMINAL, FINAL = stamps.STEP, stamps.LAST, stamps.TERMINAL, stamps.FINAL

cdef enum:
    COPY_WITH_GIL = 1 << 16
    ONE_ROW = -1
    ANY_COUNT = -2
    ROW_BEFORE = -2  # In place of the key of a row's previous one, if that is in the same call.

cdef object Tensor = torch.Tensor, ndarray = np.ndarray, float64 = np.float64


cdef struct Input:
    const char* data  # NULL for a field that is left as it is.
    bint repeats  # The same value stands for every row.
    uint64_t number  # Room for a Python number.


cdef struct Append:
    Input* inputs
    uint64_t count, done
    const double* leaves  # NULL for the highest so far.
    # Without these two, the rows follow each other, and the last ends them.
    const int64_t* previous
    const uint8_t* kinds
    int64_t* keys


cdef class Intake:
    """Finds the bytes of one field's value. Only the commonest forms are read here."""

    cdef object field, array_dtype, scalar_type, tensor_dtype
    cdef bytes default
    cdef tuple shape
    cdef int64_t[::1] sizes
    cdef int ndim
    cdef Entry entry
    cdef char number  # NumPy's letter for the dtype, if the field is a single number.

    def __init__(self, field):
        self.field, self.shape, self.default = field, field.shape, field.default
        self.sizes, self.ndim = np.array([*field.shape, 0], np.int64), len(field.shape)
        self.entry, self.tensor_dtype = Entry.__new__(Entry), field.native_dtype
        if field.is_native:
            self.array_dtype, self.scalar_type = field.stored, field.stored.type
            self.number = 0 if field.shape else ord(field.stored.char)

    cdef int take(self, list values, Py_ssize_t index, Input* found, int64_t* rows) except -1:
        """`values` keeps the bytes alive. `rows` is the number of rows, or one of two marks."""
        value = values[index]
        kind = type(value)
        found.repeats = False
        if kind is ndarray:
            if value.dtype is self.array_dtype and self.from_buffer(value, found, rows):
                return 0
        elif kind is Tensor or kind is SharedTensor:
            if value.dtype is self.tensor_dtype and self.from_tensor(value, found, rows):
                return 0
        elif value is None and self.default is not None:
            found.data, found.repeats = self.default, True
            return 0
        elif rows[0] == ONE_ROW:
            if self.from_number(value, found):
                return 0
            if kind is self.scalar_type and self.from_buffer(value, found, rows):
                return 0
        value = values[index] = self.field.convert(value)
        if not self.from_buffer(value, found, rows):
            batch = () if rows[0] == ONE_ROW else ("rows" if rows[0] == ANY_COUNT else rows[0],)
            raise self.field.wrong_shape(value.shape, batch)
        return 0

    cdef bint fits(self, int ndim, const int64_t* shape, int64_t* rows) noexcept:
        cdef int dim, lead = rows[0] != ONE_ROW
        if ndim != self.ndim + lead or (rows[0] >= 0 and shape[0] != rows[0]):
            return False
        for dim in range(self.ndim):
            if shape[lead + dim] != self.sizes[dim]:
                return False
        if lead:
            rows[0] = shape[0]
        return True

    cdef bint from_buffer(self, array, Input* found, int64_t* rows) except -1:
        cdef Py_buffer view
        try:
            PyObject_GetBuffer(array, &view, PyBUF_ND)
        except ValueError:  # It is not contiguous.
            return False
        found.data = <const char*>view.buf
        cdef bint fits = self.fits(view.ndim, <int64_t*>view.shape, rows)
        PyBuffer_Release(&view)
        return fits

    cdef bint from_tensor(self, tensor, Input* found, int64_t* rows) except -1:
        if tensor.is_neg() or tensor.is_conj():
            return False
        cdef Entry entry = self.entry
        entry.tensor = tensor
        cdef bint is_simple = entry.fill_from_dlpack()
        entry.tensor, found.data = None, <const char*>entry.address
        return is_simple and entry.address != 0 and self.fits(entry.ndim, entry.geometry, rows)

    cdef bint from_number(self, value, Input* found) except -1:
        cdef void* room = &found.number
        cdef int overflows = 0
        kind = type(value)
        found.data = <const char*>room
        if self.number == b"f" and (kind is float or kind is float64):
            (<float*>room)[0] = <double>value
            return fabs(<double>value) <= FLT_MAX
        if self.number == b"d" and kind is float:
            (<double*>room)[0] = value
        elif self.number == b"l" and kind is int:
            (<int64_t*>room)[0] = PyLong_AsLongLongAndOverflow(value, &overflows)
        elif self.number == b"?" and kind is bool:
            (<uint8_t*>room)[0] = value is True
        else:
            return False
        return not overflows


cdef class Appender:
    """Takes the values of rows, in the order of the fields. It checks all before it writes any."""

    cdef Slots slots
    cdef list intakes
    cdef Py_ssize_t fields
    cdef size_t row_bytes
    # So many slots are claimed at once, and are out of use for as long as this process is stopped.
    cdef uint64_t max_claim

    def __init__(self, Slots slots):
        schema = slots.description.schema
        self.slots, self.intakes = slots, [Intake(field) for field in schema.fields]
        self.fields, self.row_bytes = len(schema.fields), schema.row_bytes
        self.max_claim = min(max(<int64_t>slots.capacity // 16, 1), 1024)

    def one(self, list values, leaf, timeout, int64_t previous=-1, uint8_t kind=stamps.LAST):
        """Write one row, and return its key. Of a FINAL one, fields that are None are left out."""
        cdef int64_t key, rows = ONE_ROW
        cdef double given = 0 if leaf is None else leaf
        cdef Append append = Append(NULL, 1, 0, NULL, &previous, &kind, &key)
        if leaf is not None:
            append.leaves = &given
        try:
            self.gather_inputs(&append, values, &rows, kind == stamps.FINAL)
            self.run(&append, kind != stamps.FINAL, timeout)
        finally:
            PyMem_Free(append.inputs)
        return key

    def runs(self, list values, leaves_for, timeout, ends):
        """As `many`, but each row for which `ends` is true is the last of a run."""
        ends = np.append(ends[: len(ends) - 1], True)
        previous = np.where(np.roll(ends, 1), -1, <int>ROW_BEFORE)
        kinds = np.where(ends, LAST, STEP).astype(np.uint8)
        return self.many(values, leaves_for, timeout, previous, kinds)

    def many(self, list values, leaves_for, timeout, previous=None, kinds=None):
        """Write stacked rows, and return their keys. `leaves_for` takes their number."""
        cdef int64_t rows = ANY_COUNT if kinds is None else len(kinds)
        cdef Append append = Append(NULL, 0, 0, NULL, NULL, NULL, NULL)
        try:
            self.gather_inputs(&append, values, &rows, False)
            if rows == ANY_COUNT:
                raise ValueError("The batch has none of the fields, and so no number of rows.")
            keys, leaves = np.empty(rows, np.int64), leaves_for and leaves_for(rows)
            append.count, append.keys = rows, <int64_t*>_address(keys)
            append.leaves, append.kinds = <double*>_address(leaves), <uint8_t*>_address(kinds)
            append.previous = <int64_t*>_address(previous)
            self.run(&append, rows, timeout)
        finally:
            PyMem_Free(append.inputs)
        return keys

    cdef int gather_inputs(
        self, Append* append, list values, int64_t* rows, bint is_partial
    ) except -1:
        cdef Py_ssize_t index
        append.inputs = <Input*>PyMem_Malloc(self.fields * sizeof(Input))
        if append.inputs == NULL:
            raise MemoryError
        for index in range(self.fields):
            if is_partial and values[index] is None:
                append.inputs[index].data = NULL
            else:
                (<Intake>self.intakes[index]).take(values, index, append.inputs + index, rows)
        return 0

    cdef int run(self, Append* append, uint64_t rows, timeout) except -1:
        cdef Slots slots = self.slots
        cdef uint64_t first, before, i, in_vain = 0
        slots.admit(rows, timeout)
        if append.leaves != NULL:
            for i in range(append.count):
                slots.raise_highest(append.leaves[i])
        elif slots.has_priorities and rows:
            replace64(&slots.counters.highest, 0, tree.as_bits(1))
        try:
            while append.done < append.count:
                before = append.done
                first = add64(&slots.counters.next_key, append.count - append.done)
                slots.reserve(first + append.count - append.done)
                if append.count * self.row_bytes < COPY_WITH_GIL:
                    self.fill(append, first, first + append.count - append.done)
                else:
                    with nogil:
                        self.fill(append, first, first + append.count - append.done)
                in_vain = in_vain + append.count - append.done if append.done == before else 0
                if in_vain >= slots.capacity:
                    self.wait_for_slot(timeout)
                    in_vain = 0
        finally:
            if rows:
                add64(&slots.counters.inserted, append.done)
                if append.done < rows:
                    add64(&slots.counters.admitted, append.done - rows)
            slots.wake()
        return 0

    cdef wait_for_slot(self, timeout):
        """Every slot is being written, which takes a tiny buffer or sixteen other writers."""
        cdef Slots slots = self.slots
        cdef double deadline = deadlines.after(timeout) + 1, pause = 20e-6
        cdef uint64_t slot, stamp
        while now() < deadline:
            slots.check_open()
            for slot in range(slots.capacity):
                stamp = load64(slots.stamps + slot)
                if kind_of(stamp) != stamps.WRITING or not slots.is_alive(writer_of(stamp)):
                    return
            time.sleep(pause := min(2 * pause, 0.01))
        raise TimeoutError(f"After {timeout:g} s, suspended writers still have every slot.")

    cdef void fill(self, Append* append, uint64_t key, uint64_t end) noexcept nogil:
        """Write as many rows as can be under these keys."""
        cdef uint64_t capacity = self.slots.capacity, slot, limit, claimed
        cdef uint64_t known[2]  # The last writer that was found to be dead, and alive.
        known[0] = known[1] = <uint64_t>-1
        while end - key > capacity:  # Later rows of this call would overwrite these.
            append.keys[append.done] = key
            append.done, key = append.done + 1, key + 1
        while key < end:
            slot, claimed = key % capacity, 0
            limit = min(end - key, capacity - slot, self.max_claim)
            while claimed < limit and self.claim(slot + claimed, key + claimed, known):
                claimed += 1
            if claimed:
                self.write(append, slot, key, claimed)
            key += claimed + (claimed < limit)

    cdef bint claim(self, uint64_t slot, uint64_t key, uint64_t* known) noexcept nogil:
        cdef uint64_t stamp = load64(self.slots.stamps + slot), other = writer_of(stamp)
        if key < load64(&self.slots.counters.horizon):
            return False
        if kind_of(stamp) == stamps.WRITING:
            if other != known[0] and other != known[1]:
                known[self.slots.is_alive(other)] = other
            if other != known[0]:
                return False
        elif other > key:  # This process was so slow that the keys have come round again.
            return False
        cdef uint64_t own = stamp_of(self.slots.writer, stamps.WRITING)
        return replace64(self.slots.stamps + slot, stamp, own)

    cdef void write(
        self, Append* append, uint64_t slot, uint64_t key, uint64_t count
    ) noexcept nogil:
        """Fill slots that this process has claimed, and give them up."""
        cdef uint64_t first = append.done, i, lap = self.slots.leaf_bits(key, 0)
        cdef double leaf = tree.as_double(load64(&self.slots.counters.highest))
        cdef Links* links = self.slots.links + slot
        cdef Py_ssize_t index
        cdef int64_t previous
        cdef int kind
        cdef uint64_t claim = stamp_of(self.slots.writer, stamps.WRITING)
        if key < load64(&self.slots.counters.horizon):
            self.give_up(slot, count)
            return
        write_fence()
        if self.slots.has_priorities:  # No sampler should be led here while the copy lasts.
            for i in range(count):
                store64(self.slots.leaves + slot + i, lap)
        for index in range(self.fields):
            _copy(self.slots.columns[index], slot, append.inputs[index], first, count)
        for i in range(count):
            append.keys[first + i] = key + i
            if append.kinds != NULL:
                previous, kind = append.previous[first + i], append.kinds[first + i]
                previous = append.keys[first + i - 1] if previous == ROW_BEFORE else previous
            else:
                previous = append.keys[first + i - 1] if first + i else -1
                kind = stamps.LAST if first + i + 1 == append.count else stamps.STEP
            links[i] = Links(previous, ~(key + i))
            if append.kinds == NULL and i + 1 < count:
                links[i].next = key + i + 1
            if self.slots.has_priorities and kind != stamps.FINAL:
                leaf = leaf if append.leaves == NULL else append.leaves[first + i]
                store64(self.slots.leaves + slot + i, tree.as_bits(leaf) & tree.mask_of(0) | lap)
            if not replace64(self.slots.stamps + slot + i, claim, stamp_of(key + i, kind)):
                if append.kinds == NULL and i:
                    store64(&links[i - 1].next, ~(key + i - 1))
                self.give_up(slot + i, count - i)
                count = i
                break
            if previous >= 0 and (append.kinds != NULL or i == 0):  # That row may be gone.
                links_before = self.slots.links + <uint64_t>previous % self.slots.capacity
                replace64(&links_before.next, ~<uint64_t>previous, key + i)
        append.done += count
        if count:
            self.slots.refresh_trees(slot, slot + count - 1)

    cdef void give_up(self, uint64_t slot, uint64_t count) noexcept nogil:
        """Empty slots that this process has claimed under keys that have been sealed."""
        cdef uint64_t each
        for each in range(slot, slot + count):
            if self.slots.has_priorities:
                store64(self.slots.leaves + each, 0)
            store64(self.slots.stamps + each, stamps.EMPTY)
        self.slots.refresh_trees(slot, slot + count - 1)


cdef inline void _copy(
    Column column, uint64_t slot, Input source, uint64_t first, uint64_t count
) noexcept nogil:
    cdef char* target = column.data + slot * column.nbytes
    cdef uint64_t i
    if source.data == NULL:
        return
    if not source.repeats:
        memcpy(target, source.data + first * column.nbytes, count * column.nbytes)
        return
    for i in range(count):
        memcpy(target + i * column.nbytes, source.data, column.nbytes)


cdef void* _address(array) except? NULL:
    """Of a contiguous array, which the caller keeps alive."""
    cdef Py_buffer view
    if array is None:
        return NULL
    PyObject_GetBuffer(array, &view, PyBUF_ND)
    PyBuffer_Release(&view)
    return view.buf
