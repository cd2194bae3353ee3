"""Functions and classes that another process cannot import. Cloudpickle sends their code."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

_MAIN = "__main__", "__mp_main__"


@functools.cache
def is_interactive() -> bool:
    """Whether the main module has no file for other processes to load, as in a notebook."""
    return not os.path.isfile(getattr(sys.modules["__main__"], "__file__", None) or "")


def is_importable(obj: Any) -> bool:
    """Whether a function or a class goes by its name.

    Cloudpickle alone would copy a script's functions too, each with a copy of the globals that it
    uses. Programs that are written for RPC count on reaching the callee's own globals.
    """
    module = getattr(obj, "__module__", None)
    if module not in sys.modules or (module in _MAIN and is_interactive()):
        return False
    try:
        return functools.reduce(getattr, obj.__qualname__.split("."), sys.modules[module]) is obj
    except AttributeError:
        return False
