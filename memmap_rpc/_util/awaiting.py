"""Awaiting a future that another thread completes."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any


async def until_done(future: Any) -> None:
    """Unlike `asyncio.wrap_future`, this leaves the future alone when it is cancelled."""
    loop, over = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(over.set)

    future.add_done_callback(wake)
    await over.wait()
