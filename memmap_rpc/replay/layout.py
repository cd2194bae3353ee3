"""Where everything of a replay buffer lies in its region or file. This is a stored format.

    0       8         12       24           256
    | magic | version | length | columns_at | description |...| columns | bookkeeping |

The description is JSON of that length. There is one column for each field. The bookkeeping is the
counters, the stamps, the links and the trees. docs/formats.md has the details.
"""

from __future__ import annotations

import dataclasses
import json
import struct
from typing import Any, NamedTuple

import numpy as np

from memmap_rpc._memory import Region, libc
from memmap_rpc._util import checks
from memmap_rpc.errors import FormatError
from memmap_rpc.replay.derived import NStep, Plan, Stack, rules_from_json, rules_to_json
from memmap_rpc.replay.fields import Array
from memmap_rpc.replay.schema import Schema

MAGIC = b"mmrpc-rb"
VERSION = 2
MAX_CAPACITY = 2**32 - 1
ALIGNMENT = 4096
DESCRIPTION_AT = 256
HEADER = struct.Struct("<8sII8xQ")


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
    derived: dict[str, Stack | NStep]
    plan: Plan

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
        plan = Plan(schema, rules := given["derived"], capacity)
        return cls(capacity, schema, alpha, eps, min_size, ratio, slack, dict(rules), plan)

    def to_json(self) -> dict[str, Any]:
        plain = {key: value for key, value in vars(self).items() if key != "plan"}
        return plain | {"schema": self.schema.to_json(), "derived": rules_to_json(self.derived)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Description:
        rules = rules_from_json(data.get("derived", {}))
        return cls.checked(**{**data, "schema": Schema.from_json(data["schema"]), "derived": rules})


class Views(NamedTuple):
    """Arrays over a buffer's region, with an entry for each slot. They do not keep it alive."""

    stamps: Array
    previous: Array
    leaves: Array | None
    columns: list[Array]  # As bytes.


class Layout:
    """Its attributes are offsets."""

    def __init__(self, description: Description, text: bytes = b"", columns_at: int = 0) -> None:
        """`text` and `columns_at` are from the header, if the buffer exists."""
        self.description, capacity = description, description.capacity
        text = text or json.dumps(description.to_json()).encode()
        self.size = columns_at or libc.round_up(DESCRIPTION_AT + len(text), ALIGNMENT)
        header = HEADER.pack(MAGIC, VERSION, len(text), self.size)
        self.header = header.ljust(DESCRIPTION_AT, b"\0") + text
        self.columns = [self._place(capacity * field.nbytes) for field in description.schema.fields]
        leaves, *levels = (8 * libc.round_up(size, 8) for size in level_sizes(capacity))
        self.counters, self.stamps = self._place(256), self._place(leaves)
        self.links, self.counts = self._place(16 * capacity), self._place(sum(levels))
        if description.alpha is not None:
            self.leaves = self._place(leaves)
            self.sums, self.minima = self._place(sum(levels)), self._place(sum(levels))

    def _place(self, nbytes: int) -> int:
        offset = libc.round_up(self.size, ALIGNMENT)
        self.size = offset + nbytes
        return offset

    @classmethod
    def read(cls, region: Region, source: str) -> Layout:
        """The layout of an existing buffer. `source` names it in errors."""
        data = region.view()
        _, length, columns_at = read_header(data, source)
        text = bytes(data[DESCRIPTION_AT : DESCRIPTION_AT + length])
        layout = cls(read_description(text, source), text, columns_at)
        check_size(source, region.nbytes, layout.size)
        return layout

    def views(self, region: Region) -> Views:
        description, data = self.description, region.view()

        def array(offset: int, dtype: Any, *shape: int) -> Array:
            return np.ndarray((description.capacity, *shape), dtype, data, offset)

        columns = zip(self.columns, description.schema.fields, strict=True)
        return Views(
            array(self.stamps, np.uint64),
            array(self.links, np.int64, 2)[:, 0],
            None if description.alpha is None else array(self.leaves, np.float64),
            [array(offset, np.uint8, field.nbytes) for offset, field in columns],
        )


def level_sizes(capacity: int) -> list[int]:
    """How many entries each level of a tree has, from the leaves to the root."""
    sizes = [capacity, -(-capacity // 8)]
    while sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // 8))
    return sizes


def read_header(data: bytes | memoryview, source: str) -> tuple[int, int, int]:
    """The version, the length of the description, and where the columns start."""
    if len(data) < DESCRIPTION_AT or data[:8] != MAGIC:
        raise FormatError(f"{source} is not a replay buffer. For a checkpoint, use load().")
    _, version, length, columns_at = HEADER.unpack_from(data)
    check_version(source, version, VERSION)
    return version, length, columns_at


def read_description(text: bytes, source: str) -> Description:
    try:
        return Description.from_json(json.loads(text))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FormatError(f"{source} is damaged: {error}") from None


def check_size(source: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise FormatError(f"{source} is damaged: it has {found} of {wanted} bytes.")


def check_version(source: str, found: int, newest: int) -> None:
    if not 1 <= found <= newest:
        raise FormatError(
            f"{source} has format version {found}, and this release of memmap_rpc reads up to "
            f"version {newest}. It is damaged, or needs a newer release."
        )
