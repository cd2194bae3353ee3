# cython: cdivision=True
# distutils: extra_compile_args = -ftree-vectorize
# distutils: include_dirs = memmap_rpc/collectives
# distutils: depends = memmap_rpc/collectives/kernels.h
"""Combining the ranks' values. It is always done in the order of the ranks, so bits never vary."""

import torch

from libc.string cimport memmove

from memmap_rpc.collectives.flat import tensor_at


cdef extern from "kernels.h" nogil:
    Fold arithmetic_fold(int kind, int log2_bytes, int operation)
    void and_bytes(void*, const void*, const void*, size_t)
    void or_bytes(void*, const void*, const void*, size_t)
    void xor_bytes(void*, const void*, const void*, size_t)
    void divide_f32(void*, size_t, int)
    void divide_f64(void*, size_t, int)
    void widen_bfloat16(void*, const void*, size_t)
    void narrow_bfloat16(void*, const void*, size_t)
    void widen_float16(void*, const void*, size_t)
    void narrow_float16(void*, const void*, size_t)
    bint HAS_FLOAT16()


cdef enum:
    BLOCK = 1024  # Elements. Their partial results stay in the first cache.
    BLOCK_FOR_TORCH = 8 * BLOCK  # A conversion by torch costs some microseconds.

# Each operation, and the kinds of number that it takes: bool, unsigned, signed, float and complex.
OPERATIONS = {
    "SUM": "buifc",
    "PRODUCT": "buif",
    "MIN": "buif",
    "MAX": "buif",
    "AVG": "fc",
    "BAND": "bui",
    "BOR": "bui",
    "BXOR": "bui",
}
_ON_BOOLS = {"SUM": "BOR", "MAX": "BOR", "PRODUCT": "BAND", "MIN": "BAND"}
cdef dict known = {}


cdef class Reduction:
    """One operation on one dtype. Floats of under 32 bits are narrow, and combined as float32."""

    def __init__(self, str name, dtype):
        self.name, self.dtype, self.real_dtype = name, dtype, dtype.to_real()
        self.item_bytes = self.real_dtype.itemsize
        self.is_narrow = self.real_dtype.is_floating_point and self.item_bytes < 4
        self.wide_dtype = torch.float32 if self.is_narrow else self.real_dtype
        try:
            tensor = torch.zeros(1, dtype=self.real_dtype, device="cpu")
            kind = tensor.to(self.wide_dtype).numpy().dtype.kind
        except (TypeError, RuntimeError):  # A type that holds only bits.
            kind = "?"
        if ("c" if dtype.is_complex else kind) not in OPERATIONS.get(name, ""):
            raise TypeError(f"The memmap backend cannot reduce {dtype} with {name}.")
        self.number = 1 + list(OPERATIONS).index(name)
        if name == "AVG":
            self.divide = divide_f64 if self.item_bytes == 8 else divide_f32
            name = "SUM"
        name = _ON_BOOLS.get(name, name) if kind == "b" else name
        if name.startswith("B"):
            self.fold = and_bytes if name == "BAND" else or_bytes if name == "BOR" else xor_bytes
            self.item_bytes = 1
        else:
            log2_bytes = self.wide_dtype.itemsize.bit_length() - 1
            self.fold = arithmetic_fold("uif".index(kind), log2_bytes, list(OPERATIONS).index(name))
        if self.real_dtype is torch.bfloat16:
            self.widen, self.narrow = widen_bfloat16, narrow_bfloat16
        elif self.real_dtype is torch.float16 and HAS_FLOAT16():
            self.widen, self.narrow = widen_float16, narrow_float16

    cdef int combine(self, char* target, char** sources, int count, size_t nbytes) except -1 nogil:
        """Reduce the bytes at each source into those at `target`, which may be one of them."""
        cdef double total[4 * BLOCK]
        cdef double operand[4 * BLOCK]
        cdef size_t block = BLOCK_FOR_TORCH if self.is_narrow and self.widen == NULL else BLOCK
        cdef size_t at = 0, items
        cdef void* left
        cdef int rank
        if count == 1:
            memmove(target, sources[0], nbytes)
            return 0
        if count == 2 and not self.is_narrow and self.divide == NULL:
            block = nbytes
        while at < nbytes:
            items = min(block, (nbytes - at) // self.item_bytes)
            if self.is_narrow:
                self.convert(total, sources[0] + at, items, True)
                for rank in range(1, count):
                    self.convert(operand, sources[rank] + at, items, True)
                    self.fold(total, total, operand, items)
                if self.divide != NULL:
                    self.divide(total, items, count)
                self.convert(target + at, total, items, False)
            else:
                left = sources[0] + at
                for rank in range(1, count - 1):
                    self.fold(total, left, sources[rank] + at, items)
                    left = total
                self.fold(target + at, left, sources[count - 1] + at, items)
                if self.divide != NULL:
                    self.divide(target + at, items, count)
            at += items * self.item_bytes
        return 0

    cdef int convert(self, void* out, void* values, size_t count, bint widens) except -1 nogil:
        if self.widen != NULL:
            (self.widen if widens else self.narrow)(out, values, count)
            return 0
        with gil:
            dtypes = (self.wide_dtype, self.real_dtype)[:: 1 if widens else -1]
            with torch.inference_mode():
                target = tensor_at(<size_t>out, count * dtypes[0].itemsize, dtypes[0])
                target.copy_(tensor_at(<size_t>values, count * dtypes[1].itemsize, dtypes[1]))
        return 0


cpdef Reduction reduction(str name, dtype):
    if (found := known.get(key := (name, dtype))) is None:
        found = known[key] = Reduction(name, dtype)
    return found
