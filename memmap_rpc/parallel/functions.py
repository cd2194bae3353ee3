"""Sending a function whose name has come to stand for its parallelized wrapper."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from memmap_rpc._codec import is_sent_whole

Name = tuple[str, str]  # A module, and a qualified name.


class Undecorated:
    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)

    def portable(self, can_send_code: bool) -> Name | Callable[..., Any]:
        """What `find` takes in another worker, or else the function itself."""
        try:
            name = self.func.__module__, self.func.__qualname__
            goes_by_name = not (can_send_code and is_sent_whole(name[0]))
            if goes_by_name and _within(sys.modules[name[0]], name[1]) is self.func:
                return name
        except (AttributeError, KeyError):
            pass  # Pickle knows another way, or says why there is none.
        return self.func


def find(name: Name) -> Any:
    return _within(importlib.import_module(name[0]), name[1])


def _within(module: Any, qualified_name: str) -> Any:
    found = functools.reduce(getattr, qualified_name.split("."), module)
    return getattr(found, "_parallelized", found)
