cdef class Flattener:
    cdef list leaves
    cdef bint stacks
    cdef Py_ssize_t rows  # -1 until a leaf has told.
    cdef dict switches

    cdef tuple layout_of_args(self, tuple args)
    cdef tuple layout_of_kwargs(self, dict kwargs)
    cdef tuple layout_of_argument(self, key, value)
    cdef tuple layout_of(self, value, int depth)
    cdef row_shape(self, shape)


cdef copy_of(leaf)
cdef joined(tuple layout, columns, bint stacks)
cdef rows_of(result, Py_ssize_t calls, list sizes, int depth)
