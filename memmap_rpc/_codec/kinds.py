"""What the numbers in a message's table stand for."""

from __future__ import annotations

import enum
import zlib

import torch


class Reason(str, enum.Enum):
    """Why an argument is a copy, when the user did not ask for one."""

    NONE = ""
    SMALL = "it is smaller than the threshold"
    GRADIENT = "it is a Parameter or requires grad"
    AUTOGRAD = "it requires grad inside a distributed autograd context"
    NOT_DENSE = "it is not a dense CPU tensor"

    __hash__ = str.__hash__  # Enum's own is a Python function, and each tensor sent is hashed.


REASONS = list(Reason)
REASON_CODES = {reason: code for code, reason in enumerate(REASONS)}

# By name, not by position in a list: releases of torch differ in their dtypes.
DTYPE_CODES = {
    dtype: zlib.crc32(str(dtype).encode())
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
