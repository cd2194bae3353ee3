"""Values to bytes and back: tags for the commonest types, and the pickler for all the others.

A tag goes by exact type. Any other value, or a container that appears twice, sends the whole
value through the pickler, which keeps identities. A function or a class travels as its name, and is
looked up anew each time, as pickle does.
"""

import importlib
import itertools
import sys
from types import BuiltinFunctionType

from cpython.buffer cimport PyBUF_READ
from cpython.function cimport PyFunction_Check
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.ref cimport PyObject
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t

import cloudpickle
from tensordict import MemoryMappedTensor
from torch import Tensor

from memmap_rpc._codec import code, pickler
from memmap_rpc._memory import SharedTensor

from memmap_rpc._codec.buffers cimport Reader, Writer, free_writer, malformed, read, skip, write
from memmap_rpc._codec.entries cimport Entry


cdef enum:
    # The tags from INT on are followed by a number: a value, a length or a position.
    NONE, TRUE, FALSE, INT, FLOAT, STR, BYTES, TUPLE, LIST, DICT, GLOBAL, TENSOR, REF
    PICKLE = 0x80  # The first byte of every pickle.
    MAX_DEPTH = 32
    FEW = 8  # Containers that are remembered without a dict.
    MAX_NAMES = 4096
    MAX_REPEATED = 256  # A longer string that appears twice is worth sending once.
    MAX_BYTES = 1 << 20  # The pickler copies a bytes object once, where we copy it twice.


cdef dict modules = sys.modules
# For each function's name: its module, which was wholly imported, and the two parts of the name.
cdef dict names = {}
cdef object plain_tensor = Tensor, shared_tensor = SharedTensor
cdef object mapped_tensor = MemoryMappedTensor, builtin_function = BuiltinFunctionType
cdef object plain_dialect = pickler.PLAIN, is_sent_whole = code.is_sent_whole
cdef set by_value = cloudpickle.cloudpickle._PICKLE_BY_VALUE_MODULES  # Nearly always empty.


cpdef Encoded encode(value, dialect=None):
    cdef _Encoder encoder = _Encoder.__new__(_Encoder)
    encoder.dialect = plain_dialect if dialect is None else dialect
    if not encoder.put(value, 0):
        return pickler.dumps(value, encoder.dialect)
    cdef Encoded encoded = Encoded.__new__(Encoded)
    encoded.payload = encoder.out.data[: encoder.out.size]
    encoded.entries, encoded.refs = encoder.entries or (), encoder.refs or ()
    encoded.others = encoded.modules = ()
    return encoded


def decode(bytes payload, tensors=(), refs=()):
    return decode_at(payload, len(payload), tensors, refs)


cdef object decode_at(const char* data, size_t nbytes, tensors, refs):
    cdef Reader reader = Reader(data, nbytes)
    if nbytes and <uint8_t>data[0] == PICKLE:
        pickled = PyMemoryView_FromMemory(<char*>data, nbytes, PyBUF_READ)
        return pickler.loads(pickled, tensors, refs)
    value = _get(&reader, tensors, refs, 0)
    if reader.left:
        malformed("it goes on after its value")
    return value


cdef str first_name(const char* data, size_t nbytes):
    """The name of the function that an encoded tuple starts with, or None."""
    cdef Reader reader = Reader(data + 10, nbytes - 10)
    cdef int64_t length
    if nbytes < 18 or data[0] != TUPLE or data[9] != GLOBAL:
        return None
    read(&reader, &length, 8)
    return skip(&reader, length)[:length].decode().partition("\0")[2]


cdef class _Encoder:
    cdef Writer out
    cdef object dialect
    cdef list entries, refs
    cdef PyObject* first_seen[FEW]
    cdef int seen
    cdef dict positions  # By id: where a tensor or a ref was set aside, or None for a container.

    def __dealloc__(self):
        free_writer(&self.out)

    cdef bint put(self, value, int depth) except -1:
        """Returns False if the value needs the pickler."""
        cdef int overflow
        cdef int64_t number
        cdef double real
        kind = type(value)
        if value is None or kind is bool:
            return self.tag(NONE if value is None else TRUE if value is True else FALSE)
        if kind is int:
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
            return not overflow and self.numbered(INT, number)
        if kind is float:
            real = value
            return self.tag(FLOAT) and write(&self.out, &real, 8) == 0
        if kind is str or kind is bytes:
            if kind is bytes and len(value) > MAX_BYTES:
                return False
            return (len(value) <= MAX_REPEATED or self.is_new(value)) and self.put_string(value)
        if kind is tuple or kind is list or kind is dict:
            if kind is tuple and not value:
                return self.numbered(TUPLE, 0)
            return depth < MAX_DEPTH and self.is_new(value) and self.put_items(value, depth + 1)
        if PyFunction_Check(value) or kind is type or kind is builtin_function:
            return self.put_global(value)
        if kind is plain_tensor or kind is shared_tensor or kind is mapped_tensor:
            return kind not in self.dialect.overrides and self.set_aside(TENSOR, value)
        return kind in self.dialect.ref_types and self.set_aside(REF, value)

    cdef inline bint tag(self, uint8_t tag) except -1:
        write(&self.out, &tag, 1)
        return True

    cdef inline bint numbered(self, uint8_t tag, int64_t number) except -1:
        write(&self.out, &tag, 1)
        write(&self.out, &number, 8)
        return True

    cdef bint is_new(self, value) except -1:
        cdef int index
        for index in range(self.seen):
            if self.first_seen[index] == <PyObject*>value:
                return False
        if self.seen < FEW:
            self.first_seen[self.seen] = <PyObject*>value
            self.seen += 1
            return True
        if self.positions is None:
            self.positions = {}
        cdef Py_ssize_t before = len(self.positions)
        self.positions[<size_t><PyObject*>value] = None
        return len(self.positions) > before

    cdef bint put_string(self, value) except -1:
        cdef Py_ssize_t length
        cdef const char* data
        if type(value) is bytes:
            data, length = <bytes>value, len(<bytes>value)
        else:
            try:
                data = PyUnicode_AsUTF8AndSize(value, &length)
            except UnicodeEncodeError:  # A lone surrogate.
                return False
        self.numbered(BYTES if type(value) is bytes else STR, length)
        write(&self.out, data, length)
        return True

    cdef bint put_items(self, value, int depth) except -1:
        cdef Py_ssize_t count = len(value), done = 0
        if type(value) is dict:
            self.numbered(DICT, count)
            for key, item in (<dict>value).items():
                if not (self.put(key, depth) and self.put(item, depth)):
                    return False
                done += 1
        else:
            self.numbered(TUPLE if type(value) is tuple else LIST, count)
            for item in value:
                if not self.put(item, depth):
                    return False
                done += 1
        return done == count  # Unless another thread has changed it.

    cdef bint put_global(self, value) except -1:
        module, name = getattr(value, "__module__", None), value.__qualname__
        if type(module) is not str or type(name) is not str:
            return False
        if (by_value or module == "__main__") and is_sent_whole(module) and self.dialect.sends_code:
            return False
        try:
            if _find(modules[module], name) is not value:
                return False
        except (KeyError, AttributeError):
            return False
        cdef Py_ssize_t first, second
        cdef const char* module_text = PyUnicode_AsUTF8AndSize(module, &first)
        cdef const char* name_text = PyUnicode_AsUTF8AndSize(name, &second)
        self.numbered(GLOBAL, first + 1 + second)
        write(&self.out, module_text, first + 1)  # With the zero that ends it.
        write(&self.out, name_text, second)
        return True

    cdef bint set_aside(self, uint8_t tag, value) except -1:
        cdef Entry entry
        if self.positions is None:
            self.positions = {}
        if self.entries is None:
            self.entries, self.refs = [], []
        key = <size_t><PyObject*>value
        position = self.positions.get(key)
        if position is None and tag == REF:
            position = self.positions[key] = len(self.refs)
            self.refs.append(value)
        elif position is None:
            entry = Entry.__new__(Entry)
            entry.fill(value, None, None)
            if not entry.dense:
                return False
            position = self.positions[key] = len(self.entries)
            self.entries.append(entry)
        return self.numbered(tag, position)


cdef object _find(module, str name):
    if "." not in name:
        return getattr(module, name)
    for part in name.split("."):
        module = getattr(module, part)
    return module


cdef object _get(Reader* reader, tensors, refs, int depth):
    cdef uint8_t tag
    cdef int64_t number
    cdef double real
    cdef const char* data
    read(reader, &tag, 1)
    if tag < INT:
        return None if tag == NONE else tag == TRUE
    if tag == FLOAT:
        read(reader, &real, 8)
        return real
    if depth > MAX_DEPTH:
        malformed("it is nested too deeply")
    read(reader, &number, 8)
    if tag == INT:
        return number
    if tag == TENSOR or tag == REF:
        aside = tensors if tag == TENSOR else refs
        if not 0 <= number < len(aside):
            malformed("it names a tensor or a ref that did not come with it")
        return aside[number]
    if tag == GLOBAL:
        return _get_global(skip(reader, number)[:number])
    if tag == BYTES or tag == STR:
        data = skip(reader, number)
        return data[:number] if tag == BYTES else PyUnicode_DecodeUTF8(data, number, NULL)
    if tag > REF or <size_t>number > reader.left:
        malformed("it has an unknown tag, or more items than bytes")
    if tag == DICT:
        result = {}
        for _ in range(number):
            key = _get(reader, tensors, refs, depth + 1)
            result[key] = _get(reader, tensors, refs, depth + 1)
        return result
    items = [_get(reader, tensors, refs, depth + 1) for _ in range(number)]
    return items if tag == LIST else tuple(items)


cdef object _get_global(bytes text):
    known = names.get(text)
    if known is not None and modules.get((<tuple>known)[1]) is (<tuple>known)[0]:
        module, _, name = <tuple>known
    else:
        module_name, _, name = map(sys.intern, text.decode().partition("\0"))
        if module_name not in modules:
            # Packages first, or two threads that import them might each hold what the other needs.
            for package in itertools.accumulate(module_name.split(".")[:-1], "{}.{}".format):
                importlib.import_module(package)
        # Unlike a look at sys.modules, this waits while another thread is still importing it.
        module = importlib.import_module(module_name)
        if len(names) >= MAX_NAMES:
            names.clear()
        names[text] = module, module_name, name
    try:
        return _find(module, name)
    except AttributeError:
        raise AttributeError(f"Can't get attribute {name!r} on {module!r}") from None
