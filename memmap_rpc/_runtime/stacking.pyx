"""Joining the arguments of several calls into one batch, and cutting its result into rows."""

import copy
import enum
import numbers
import operator
from array import array
from collections import ChainMap, Counter, UserDict, UserList, deque
from types import FunctionType

import numpy as np
import torch
from tensordict import is_tensor_collection

from memmap_rpc.errors import MemmapRpcError

cdef object Tensor = torch.Tensor, ndarray = np.ndarray, generic = np.generic
cdef object MaskedArray = np.ma.MaskedArray
cdef object stack = torch.stack, cat = torch.cat
cdef set ATOMS = {type(None), bool, int, float, str, bytes}
cdef tuple INDEXED = (tuple, list, deque, dict)
# The others hold only what cannot change, or keep their items in an attribute.
cdef tuple CONTAINERS = (*INDEXED, set, bytearray, array, UserDict, UserList, ChainMap)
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


cdef copy_of(leaf, int depth):
    """Of an object that is neither data nor a container, the object itself."""
    if _is_batch(leaf):
        return leaf.copy() if isinstance(leaf, ndarray) else leaf.clone()
    if not isinstance(leaf, CONTAINERS):
        return leaf
    _check_depth("An argument", depth)
    items = _items_of(leaf)
    copies = [copy_of(item, depth + 1) for item in items]
    if type(leaf) is list:
        return copies
    if isinstance(leaf, tuple) and all(map(operator.is_, items, copies)):
        return leaf
    try:
        twin = _refilled(leaf, items, copies)
        if _tally(_items_of(twin)) != _tally(copies):
            raise ValueError("the copy has other items than the original")
    except Exception as error:
        raise TypeError(
            f"A batched function gets a copy of each {type(leaf).__name__}, but this one cannot be "
            f"copied: {error}. Pass a plain tuple, list or dict."
        ) from error
    for name, value in list(getattr(leaf, "__dict__", {}).items()):
        vars(twin)[name] = copy_of(value, depth + 1)
    return twin


cdef list _items_of(container):
    if not isinstance(container, INDEXED):
        return []
    return list(container.values() if isinstance(container, dict) else container)


cdef _refilled(container, list items, list copies):
    """A shallow copy of a container, in which `copies` take the place of its `items`."""
    if isinstance(container, tuple):
        return _sequence(type(container), copies)
    twin = copy.copy(container)
    keys = container if isinstance(container, dict) else range(len(items))
    for key, item, its_copy in zip(keys, items, copies):
        if its_copy is not item:
            twin[key] = its_copy
    return twin


cdef _tally(list items):
    """A container counts by its type, since some subclasses wrap those that they are given anew."""
    return Counter([type(item) if isinstance(item, CONTAINERS) else id(item) for item in items])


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
    """A tuple's own `__new__`, like a namedtuple's, may take its items in any way."""
    if kind is not tuple and issubclass(kind, tuple) and type(kind.__new__) is FunctionType:
        return tuple.__new__(kind, items)
    return kind(items)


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
