"""Where everything of a replay buffer lies in its region or file. This is a stored format.

    0       8         12       16       64         256
    | magic | version | length | signal | counters | description |...| left | tree | columns |

The description is JSON of that length. Each array starts on a multiple of 4096 bytes: `left`, the
levels of the sum tree if there is one, and then one column for each field. docs/formats.md has the
details.
"""

from __future__ import annotations

import dataclasses
import json
import struct
from typing import Any

import numpy as np

from memmap_rpc._memory import Region
from memmap_rpc._util import checks
from memmap_rpc.errors import FormatError
from memmap_rpc.replay import priorities
from memmap_rpc.replay.schema import Array, Schema

MAGIC = b"mmrpc-rb"
VERSION = 1
SIGNAL_AT, COUNTERS_AT = 16, 64
MAX_CAPACITY = 2**32 - 1

_HEADER = struct.Struct("<8sII")
_DESCRIPTION_AT = 256
_ALIGNMENT = 4096


@dataclasses.dataclass(frozen=True)
class Description:
    """All about a buffer that never changes."""

    capacity: int
    schema: Schema
    alpha: float | None
    eps: float
    min_size: int
    samples_per_insert: float | None
    slack: float | None

    @classmethod
    def checked(cls, capacity: Any, schema: Schema, **given: Any) -> Description:
        capacity = checks.whole("capacity", capacity, 1, MAX_CAPACITY)
        min_size = checks.whole("min_size", given["min_size"], 1, capacity)
        alpha, ratio, slack = (
            None if given[key] is None else checks.real(key, given[key])
            for key in ("alpha", "samples_per_insert", "slack")
        )
        if ratio == 0:
            raise ValueError("samples_per_insert must be above 0; None sets no limit.")
        if ratio is None and slack is not None:
            raise ValueError("slack has no meaning without samples_per_insert.")
        if ratio is not None and slack is None:
            slack = ratio * min_size
        eps = checks.real("eps", given["eps"])
        return cls(capacity, schema, alpha, eps, min_size, ratio, slack)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "schema": self.schema.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Description:
        return cls.checked(**{**data, "schema": Schema.from_json(data["schema"])})


class Layout:
    def __init__(self, description: Description, text: bytes | None = None) -> None:
        """`text` is the description as it was stored, if it was."""
        self.description = description
        text = text or json.dumps(description.to_json()).encode()
        self.header = _HEADER.pack(MAGIC, VERSION, len(text)).ljust(_DESCRIPTION_AT, b"\0") + text
        capacity = description.capacity
        self.size = len(self.header)
        self.left = self._place(np.dtype(np.uint32), (capacity,))
        sizes = [] if description.alpha is None else priorities.level_sizes(capacity)
        # The leaves, each level of sums, and then each level of minima.
        self.tree = [self._place(np.dtype(np.float64), (size,)) for size in sizes + sizes[1:]]
        self.bookkeeping_size = self.size
        fields = description.schema.fields
        self.columns = [self._place(field.stored, (capacity, *field.shape)) for field in fields]

    def _place(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Place:
        offset = -(-self.size // _ALIGNMENT) * _ALIGNMENT
        self.size = offset + dtype.itemsize * int(np.prod(shape, dtype=object))
        return Place(offset, dtype, shape)

    @classmethod
    def read(cls, region: Region, source: str) -> Layout:
        """The layout of an existing buffer. `source` names it in errors."""
        data = region.view()
        if region.nbytes < _DESCRIPTION_AT or data[:8] != MAGIC:
            raise FormatError(f"{source} is not a replay buffer. For a checkpoint, use load().")
        _, version, length = _HEADER.unpack_from(data)
        check_version(source, version, VERSION)
        text = bytes(data[_DESCRIPTION_AT : _DESCRIPTION_AT + length])
        try:
            layout = cls(Description.from_json(json.loads(text)), text)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise FormatError(f"{source} is damaged: {error}") from None
        if layout.size != region.nbytes:
            raise FormatError(
                f"{source} is damaged: it has {region.nbytes} of {layout.size} bytes."
            )
        return layout


@dataclasses.dataclass(frozen=True)
class Place:
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def array_in(self, region: Region) -> Array:
        """Valid for as long as `region` lives."""
        return np.ndarray(self.shape, self.dtype, region.view(), self.offset)


def check_version(source: str, found: int, known: int) -> None:
    if found != known:
        raise FormatError(
            f"{source} has format version {found}, and this release of memmap_rpc reads version "
            f"{known}. It is damaged, or needs a newer release."
        )
