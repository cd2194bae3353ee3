"""Pass PyTorch tensors through torch.distributed.rpc as shared-memory handles."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memmap_rpc._codec import by_value
    from memmap_rpc._launch import disable, enable, init, workers
    from memmap_rpc._memory import empty, is_shared, share, stats, zeros
    from memmap_rpc._runtime import batched
    from memmap_rpc._spawning import spawn
    from memmap_rpc.replay import ReplayBuffer, Weights

from memmap_rpc import errors

__version__ = "0.2.0"
__all__ = [
    "ReplayBuffer",
    "Weights",
    "batched",
    "by_value",
    "disable",
    "empty",
    "enable",
    "errors",
    "init",
    "is_shared",
    "share",
    "spawn",
    "stats",
    "workers",
    "zeros",
]

# Each layer is imported on first use: importing torch takes seconds, and `--help` needs none of it.
_LAYERS = {
    "_memory": ("empty", "is_shared", "share", "stats", "zeros"),
    "_codec": ("by_value",),
    "_runtime": ("batched",),
    "replay": ("ReplayBuffer", "Weights"),
    "_launch": ("disable", "enable", "init", "workers"),
    "_spawning": ("spawn",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("collectives", "parallel", "replay", "rpc"):
            return importlib.import_module(f"{__name__}.{name}")
        for layer, names in _LAYERS.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{layer}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
