"""The warning for a write that its caller will not see, which is given once for each function."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from memmap_rpc._codec import Reason
from memmap_rpc._runtime.naming import name_of
from memmap_rpc.errors import SharingWarning

_wrote_to_copy: set[str] = set()


def warn_of_write(reason: Reason, func: Any, args: Sequence[Any]) -> None:
    if (name := _name(func, args)) not in _wrote_to_copy:
        _wrote_to_copy.add(name)
        code = getattr(func, "__code__", None)
        warnings.warn_explicit(
            f"{name} wrote to an argument that was sent as a copy, because {reason.value}: "
            "the caller will not see the change. Send memmap_rpc.share(tensor) to share "
            "it, or by_value(tensor) if a copy is intended.",
            SharingWarning,
            code.co_filename if code else name,
            code.co_firstlineno if code else 0,
            module=__name__,
        )


def _name(func: Any, args: Sequence[Any]) -> str:
    name = name_of(func, args)
    if getattr(func, "__name__", "").startswith("_local_invoke"):  # What an RRef's proxy runs.
        return f"{type(args[0].local_value()).__qualname__}.{name}"
    return name
