"""A deadline is a time on the monotonic clock. NEVER stands for a wait without a limit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

NEVER = math.inf


def after(timeout: float | None) -> float:
    return NEVER if timeout is None else time.monotonic() + timeout


def left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.0)


def has_passed(deadline: float) -> bool:
    return time.monotonic() >= deadline


def poll_until(condition: Callable[[], object], deadline: float) -> bool:
    """Wait for something rare, which has no event to sleep on. Returns whether it came."""
    pause = 50e-6
    while not condition():
        if has_passed(deadline):
            return False
        time.sleep(min(pause := min(1.5 * pause, 0.02), left(deadline)))
    return True
