"""The library's own threads."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


def start_thread(role: str, target: Callable[..., object], *args: Any) -> threading.Thread:
    """Raises RuntimeError if the process can have no more threads."""
    thread = threading.Thread(target=target, args=args, name=f"memmap_rpc {role}", daemon=True)
    thread.start()
    return thread
