"""The arguments of `enable`, checked, and what they mean for each kind of message."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from typing import Any

from memmap_rpc._codec import DEFAULT_THRESHOLD, Policy

MODES = ("inplace", "copy", "reference")


@dataclasses.dataclass(frozen=True)
class Settings:
    threshold: int | None = DEFAULT_THRESHOLD
    mode: str | None = None  # None until `enable`, which shares only what was asked for by name.
    direct: bool = True
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        for name in ("threshold", "max_bytes"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | None):
                raise TypeError(f"{name} must be a whole number of bytes or None, not {value!r}.")
            if value is not None and value < 0:
                raise ValueError(f"{name} cannot be negative: {value}.")
        if not isinstance(self.direct, bool):
            raise TypeError(f"direct must be True or False, not {self.direct!r}.")

    @functools.cached_property
    def for_results(self) -> Policy:
        return self._policy()

    @functools.cached_property
    def for_arguments(self) -> Policy:
        threshold = self.threshold if self.mode in ("inplace", "reference") else None
        return self._policy(
            is_call=True, threshold=threshold, by_reference=self.mode == "reference"
        )

    @functools.cached_property
    def for_far_results(self) -> Policy:
        return self.for_results.on_route(far=True)

    @functools.cached_property
    def for_far_arguments(self) -> Policy:
        return self.for_arguments.on_route(far=True)

    def _policy(self, **rule: Any) -> Policy:
        threshold = DEFAULT_THRESHOLD if self.threshold is None else self.threshold
        snapshot_from = min(threshold, DEFAULT_THRESHOLD)
        return Policy(snapshot_from=snapshot_from, is_enabled=self.mode is not None, **rule)


class _Choice:
    """The settings of this process."""

    settings = Settings()
    is_made = False  # By `enable`, or by `memmap-rpc run` for torch's RPC.


choice = _Choice()


def choose_as_run_says() -> None:
    """Take the settings of `memmap-rpc run`, or the defaults, unless the program has chosen."""
    if not choice.is_made:
        choice.settings = Settings(**json.loads(os.environ.get("MEMMAP_RPC_RUN_SETTINGS", "{}")))
