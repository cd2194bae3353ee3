"""Joining the arguments of several calls into one batch, and cutting its result into rows."""

import copy
import enum
import gc
import numbers
import operator
from array import array
from collections import ChainMap, Counter, UserDict, UserList, deque

import numpy as np
import torch
from tensordict import is_tensor_collection

from memmap_rpc.errors import MemmapRpcError

cdef object Tensor = torch.Tensor, ndarray = np.ndarray, generic = np.generic
cdef object MaskedArray = np.ma.MaskedArray
cdef object stack = torch.stack, cat = torch.cat
cdef set ATOMS = {type(None), bool, int, float, str, bytes}
cdef tuple CONTAINERS = (
    tuple, list, deque, dict, set, bytearray, array, UserDict, UserList, ChainMap
)
# A result of another type could hold the whole batch, as a Distribution does.
cdef tuple FOR_EVERY_CALLER = (numbers.Number, generic, enum.Enum, type, torch.dtype, torch.device)
cdef int MAX_DEPTH = 200

cdef enum:  # The first item of each node of a layout.
    TENSOR, ARRAY, TENSORDICT, OTHER, SWITCH, SEQUENCE, MAPPING


cdef class Flattener:
    """Lists the leaves of one call's arguments. Calls with equal layouts can be in one batch."""

    def __cinit__(self, bint stacks, dict switches):
        self.leaves, self.stacks, self.rows = [], stacks, 1 if stacks else -1
        self.switches = switches

    cdef tuple layout_of_args(self, tuple args):
        return SEQUENCE, tuple, tuple([self.layout_of_argument(i, x) for i, x in enumerate(args)])

    cdef tuple layout_of_kwargs(self, dict kwargs):
        parts = [self.layout_of_argument(name, value) for name, value in kwargs.items()]
        return MAPPING, tuple(kwargs), tuple(parts)

    cdef tuple layout_of_argument(self, key, value):
        if self.switches and type(value) in self.switches.get(key, ()):
            return SWITCH, value, type(value)
        return self.layout_of(value, 1)

    cdef tuple layout_of(self, value, int depth):
        kind = type(value)
        _check_depth("An argument", depth)
        if isinstance(value, Tensor):
            self.leaves.append(value)
            return TENSOR, self.row_shape(value.shape), value.dtype, value.device, value.layout
        # A container without tensors, such as a list of tokens, is one value.
        if isinstance(value, (tuple, list, dict)) and _has_rows(value, depth):
            if isinstance(value, dict):
                parts = [self.layout_of(item, depth + 1) for item in value.values()]
                return MAPPING, tuple(value), tuple(parts)
            return SEQUENCE, kind, tuple([self.layout_of(item, depth + 1) for item in value])
        self.leaves.append(value)
        if isinstance(value, ndarray) or self.stacks and isinstance(value, generic):
            return ARRAY, self.row_shape(value.shape), value.dtype, kind is MaskedArray
        if kind in ATOMS or isinstance(value, type) or not is_tensor_collection(value):
            return (OTHER,)
        skip = not self.stacks
        fields = [
            (key, each.shape[skip:], each.device, isinstance(each, Tensor) and each.dtype)
            for key, each in value.items(True)
        ]
        return TENSORDICT, self.row_shape(value.batch_size), kind, frozenset(fields)

    cdef row_shape(self, shape):
        if self.stacks:
            return shape
        if not shape or self.rows not in (-1, shape[0]):
            raise ValueError(
                "With stack=False, all tensors and arrays of a call must have the same number of "
                f"rows, and one has the shape {tuple(shape)}."
            )
        self.rows = shape[0]
        return shape[1:]


cdef copy_of(leaf):
    """Of an object that is neither data nor a container, the object itself."""
    if type(leaf) in ATOMS:
        return leaf
    if _is_batch(leaf):
        return leaf.copy() if isinstance(leaf, ndarray) else leaf.clone()
    if not isinstance(leaf, CONTAINERS):
        return leaf
    cdef dict memo = {}, containers = {}
    _seed(leaf, memo, containers, 0)
    try:
        twin = copy.deepcopy(leaf, memo)
        for each in containers.values():  # A subclass may take its items in a way of its own.
            if type(each) not in CONTAINERS and isinstance(each, (tuple, list, deque, dict)):
                if _tally(memo.get(id(each), each), {}) != _tally(each, memo):
                    raise ValueError(f"a copy of its {type(each).__name__} has other items")
    except Exception as error:
        raise TypeError(
            f"A batched function gets a copy of each {type(leaf).__name__}, but this one cannot be "
            f"copied: {error}. Pass a plain tuple, list or dict."
        ) from error
    return twin


cdef _seed(value, dict memo, dict containers, int depth):
    """Give deepcopy's memo all that `value` holds, except the containers, which it is to copy."""
    if type(value) in ATOMS or id(value) in memo or id(value) in containers:
        return
    if not isinstance(value, CONTAINERS):
        memo[id(value)] = copy_of(value)
        return
    _check_depth("An argument", depth)
    containers[id(value)] = value
    for key in value if isinstance(value, (dict, set)) else ():
        memo.setdefault(id(key), key)  # A tensor is a key by its identity.
    parts = gc.get_referents(value)  # Its items and its attributes.
    for part in parts:
        _seed(part, memo, containers, depth + 1)
    if isinstance(value, tuple) and all([type(x) in ATOMS or memo.get(id(x)) is x for x in parts]):
        memo[id(value)] = value


cdef _tally(container, dict memo):
    """An inner container counts by its type, since some subclasses wrap those anew."""
    items = container.values() if isinstance(container, dict) else container
    copies = [memo.get(id(item), item) for item in items]
    return Counter([type(each) if isinstance(each, CONTAINERS) else id(each) for each in copies])


cdef joined(tuple layout, columns, bint stacks):
    """`columns` is an iterator that gives, for each leaf, its value in every call."""
    cdef int kind = layout[0]
    if kind == SEQUENCE:
        return _sequence(layout[1], [joined(part, columns, stacks) for part in layout[2]])
    if kind == MAPPING:
        return {key: joined(part, columns, stacks) for key, part in zip(layout[1], layout[2])}
    if kind == SWITCH:
        return layout[1]
    column = list(next(columns))
    if kind == OTHER:
        return column
    if kind == ARRAY:
        library = np.ma if layout[3] else np
        return library.stack(column) if stacks else library.concatenate(column)
    return stack(column) if stacks else cat(column)


cdef rows_of(result, Py_ssize_t calls, list sizes, int depth):
    """Each call's part of a result. `sizes` has their numbers of rows, unless they were stacked.

    The parts are cut from a copy, since the function may reuse its result for the next batch.
    """
    kind = type(result)
    if kind in ATOMS:
        return [result] * calls
    _check_depth("The result", depth)
    if isinstance(result, dict):
        keys = list(result)
        parts = [rows_of(result[key], calls, sizes, depth + 1) for key in keys]
        return [dict(zip(keys, [part[call] for part in parts])) for call in range(calls)]
    if kind is list and not _has_rows(result, depth):
        if len(result) != calls:
            raise MemmapRpcError(
                f"A batched function got {calls} calls, and returned a list of {len(result)} "
                "entries. A list without tensors or arrays must have one entry for each call."
            )
        return result
    if isinstance(result, (tuple, list)):
        parts = [rows_of(item, calls, sizes, depth + 1) for item in result]
        return [_sequence(kind, [part[call] for part in parts]) for call in range(calls)]
    if isinstance(result, FOR_EVERY_CALLER):
        return [result] * calls
    if not _is_batch(result):
        raise TypeError(
            f"A batched function returned a {kind.__name__}, which cannot be cut into rows. Return "
            "tensors in a tuple, a dict or a TensorDict, or a list with an entry for each call."
        )
    _check_length(kind.__name__, result.shape, calls if sizes is None else sum(sizes))
    if isinstance(result, ndarray):
        rows = result.copy()
        return list(rows) if sizes is None else np.split(rows, np.cumsum(sizes[:-1]))
    return result.clone().unbind(0) if sizes is None else result.clone().split(sizes)


cdef _sequence(kind, list items):
    if kind is tuple or kind is list:
        return kind(items)
    made = getattr(kind, "_make", kind)(items)
    if len(made) != len(items) or not all(map(operator.is_, made, items)):
        raise TypeError(
            f"A batched function cannot take or return a {kind.__name__} with tensors in it, since "
            f"{kind.__name__}(items) holds other items. Use a plain tuple or list, or a namedtuple."
        )
    return made


cdef bint _is_batch(value) except -1:
    if isinstance(value, (Tensor, ndarray)):
        return True
    return type(value) not in ATOMS and not isinstance(value, type) and is_tensor_collection(value)


cdef bint _has_rows(value, int depth) except -1:
    if not isinstance(value, (tuple, list, dict)):
        return _is_batch(value)
    if depth > MAX_DEPTH:
        return True  # So the caller goes on down, and raises.
    for item in value.values() if isinstance(value, dict) else value:
        if _has_rows(item, depth + 1):
            return True
    return False


cdef _check_depth(str what, int depth):
    if depth > MAX_DEPTH:
        raise ValueError(f"{what} contains itself, or is over {MAX_DEPTH} deep.")


cdef _check_length(str what, shape, Py_ssize_t rows):
    if not shape or shape[0] != rows:
        raise MemmapRpcError(
            f"A batched function got {rows} rows, and returned a {what} of shape {tuple(shape)}. "
            "Its first dimension must have one entry for each row."
        )
