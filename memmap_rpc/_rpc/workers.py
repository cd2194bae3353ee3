"""How a worker is named."""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple


@dataclasses.dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name and rank. Its replacement has the same."""

    name: str
    id: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"A worker's name must be a string, not {self.name!r}.")
        if not re.fullmatch(r"[A-Za-z0-9_:-]{1,127}", self.name):
            raise RuntimeError(
                "Worker name must match ^[A-Za-z0-9-_:]*$, and must be non-empty and shorter than "
                f"128 chars, but got {self.name!r}."
            )

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


class Member(NamedTuple):
    """One incarnation of a worker."""

    rank: int
    name: str
    address: str
