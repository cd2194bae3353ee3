"""The arguments of `enable`, checked, and what they mean for each kind of message."""

from __future__ import annotations

import dataclasses
import functools
import json
import os

from memmap_rpc._codec import DEFAULT_THRESHOLD, Policy

MODES = ("reference", "copy")


@dataclasses.dataclass(frozen=True)
class Settings:
    threshold: int | None = DEFAULT_THRESHOLD
    mode: str = "reference"
    direct: bool = True
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        for name in ("threshold", "max_bytes"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | None):
                raise TypeError(f"{name} must be a whole number of bytes or None, not {value!r}.")
            if value is not None and value < 0:
                raise ValueError(f"{name} cannot be negative: {value}.")
        if self.mode not in MODES:
            raise ValueError(f"mode must be 'reference' or 'copy', not {self.mode!r}.")
        if not isinstance(self.direct, bool):
            raise TypeError(f"direct must be True or False, not {self.direct!r}.")

    @functools.cached_property
    def for_results(self) -> Policy:
        threshold = DEFAULT_THRESHOLD if self.threshold is None else self.threshold
        return Policy(snapshot_from=min(threshold, DEFAULT_THRESHOLD))

    @functools.cached_property
    def for_arguments(self) -> Policy:
        adopt_from = self.threshold if self.mode == "reference" else None
        return self.for_results._replace(adopt_from=adopt_from)

    @functools.cached_property
    def for_far_results(self) -> Policy:
        return Policy(far=True)

    @functools.cached_property
    def for_far_arguments(self) -> Policy:
        return Policy(self.for_arguments.adopt_from, far=True)


class _Choice:
    """The settings of this process. They outlast `disable`, for those who still call it."""

    settings = Settings()
    is_made = False  # `enable` is in force.


choice = _Choice()


def choose_as_run_says() -> None:
    """Take the settings of `memmap-rpc run`, or the defaults, unless the program has chosen."""
    if not choice.is_made:
        choice.settings = Settings(**json.loads(os.environ.get("MEMMAP_RPC_RUN_SETTINGS", "{}")))
