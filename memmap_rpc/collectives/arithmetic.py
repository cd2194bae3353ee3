"""Combining the ranks' values. It is always done in the order of the ranks, so bits never vary."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from memmap_rpc._memory import libc
from memmap_rpc.collectives.flat import tensor_at

# Each operation, and the kinds of NumPy type that it takes: bool, integer, float and complex.
_OPERATIONS = {
    "SUM": (np.add, "biufc"),
    "AVG": (np.add, "fc"),
    "PRODUCT": (np.multiply, "biuf"),
    "MIN": (np.minimum, "biuf"),
    "MAX": (np.maximum, "biuf"),
    "BAND": (np.bitwise_and, "biu"),
    "BOR": (np.bitwise_or, "biu"),
    "BXOR": (np.bitwise_xor, "biu"),
}


class Reduction:
    """One operation on one dtype."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name, self.dtype = name, dtype
        self.real_dtype = dtype.to_real()
        self.is_narrow = self.real_dtype.is_floating_point and self.real_dtype.itemsize < 4
        self.wide_dtype = torch.float32 if self.is_narrow else self.real_dtype
        self._ufunc, kinds = _OPERATIONS.get(name, (np.add, ""))
        try:
            tensor = torch.zeros(1, dtype=self.real_dtype, device="cpu")
            self._type = tensor.to(self.wide_dtype).numpy().dtype
        except (TypeError, RuntimeError):  # A type that holds only bits.
            kinds = ""
        if not kinds or ("c" if dtype.is_complex else self._type.kind) not in kinds:
            raise TypeError(f"The memmap backend cannot reduce {dtype} with {name}.")

    def combine(self, sources: Sequence[int], nbytes: int, target: int) -> None:
        """Reduce the bytes at each source into those at `target`, which is none of them."""
        if not self.is_narrow:
            *operands, total = [_array_at(at, nbytes, self._type) for at in (*sources, target)]
            self._fold(operands, total, len(sources))
        elif nbytes:
            wide = (tensor_at(at, nbytes, self.real_dtype).float().numpy() for at in sources)
            result = tensor_at(target, nbytes, self.real_dtype)
            total = np.empty(len(result), np.float32)
            self._fold(wide, total, len(sources))
            with torch.inference_mode():
                result.copy_(torch.from_numpy(total))

    def _fold(self, operands: Any, result: np.ndarray, count: int) -> None:
        operands = iter(operands)
        total = next(operands)
        with np.errstate(all="ignore"):  # An overflow is an infinity, as in torch, and no warning.
            for operand in operands:
                total = self._ufunc(total, operand, out=result)
            if count == 1:
                result[:] = total
            elif self.name == "AVG":
                result /= count


reduction = functools.cache(Reduction)


@functools.lru_cache(maxsize=1024)
def _array_at(address: int, nbytes: int, kind: np.dtype[Any]) -> np.ndarray:
    return np.frombuffer(libc.view(address, nbytes), kind)  # It holds no memory, so may be cached.
