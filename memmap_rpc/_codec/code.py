"""Functions and classes that another process cannot import. Cloudpickle sends their code."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from typing import Any

import cloudpickle

_MAIN = "__main__", "__mp_main__"
# For each class that was sent or received whole, whether this process defined it.
_is_original = weakref.WeakKeyDictionary[type, bool]()


@functools.cache
def is_interactive() -> bool:
    """Whether the main module has no file for other processes to load, as in a notebook."""
    return not os.path.isfile(getattr(sys.modules["__main__"], "__file__", None) or "")


def is_sent_whole(module: str | None) -> bool:
    """Whether even the importable functions and classes of a module travel as code."""
    if module in _MAIN:
        return is_interactive()
    packages = cloudpickle.list_registry_pickle_by_value()
    return bool(packages) and any(f"{module}.".startswith(f"{each}.") for each in packages)


def is_importable(obj: Any) -> bool:
    """Whether a function or a class goes by its name.

    Cloudpickle alone would copy a script's functions too, each with a copy of the globals that it
    uses. Programs that are written for RPC count on reaching the callee's own globals.
    """
    module = getattr(obj, "__module__", None)
    if module not in sys.modules or is_sent_whole(module):
        return False
    try:
        return functools.reduce(getattr, obj.__qualname__.split("."), sys.modules[module]) is obj
    except AttributeError:
        return False


def leaving_known_class(cls: type, reduced: Any) -> Any:
    """Cloudpickle finds a class that the receiver has already, but then overwrites its methods.

    Only the original may do that to a copy, which so gets the latest values of its globals.
    """
    if not isinstance(reduced, tuple) or len(reduced) < 6:
        return reduced
    return *reduced[:5], functools.partial(_fill, reduced[5], _is_original.setdefault(cls, True))


def _fill(fill: Any, is_from_original: bool, cls: type, state: Any) -> None:
    if cls not in _is_original or (is_from_original and not _is_original[cls]):
        fill(cls, state)
        _is_original[cls] = False
