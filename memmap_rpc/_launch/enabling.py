"""`enable` and `disable`: this process's settings, and the hooks in torch's RPC if it has one."""

from __future__ import annotations

import contextlib
import importlib
import os
import warnings
from typing import Literal

from memmap_rpc import _memory as memory
from memmap_rpc._codec import DEFAULT_THRESHOLD
from memmap_rpc._runtime import Settings, choice, choose_as_run_says
from memmap_rpc.errors import SharingWarning, UnsupportedError

_warned_of_old_torch = False


def has_torch_rpc() -> bool:
    """False if torch has removed its RPC or was built without, and under `run --replace-rpc`."""
    with contextlib.suppress(ImportError):
        init_rpc = getattr(importlib.import_module("torch.distributed.rpc"), "init_rpc", None)
        return init_rpc is not None and not init_rpc.__module__.startswith("memmap_rpc.")
    return False


def enable(
    threshold: int | None = DEFAULT_THRESHOLD,
    mode: Literal["reference", "copy"] = "reference",
    direct: bool = True,
    *,
    max_bytes: int | None = None,
) -> None:
    """Pass tensors through `torch.distributed.rpc` as shared memory. Call it in every worker.

    Call it before `init_rpc` or just after; call it again to change the settings. Those also apply
    to `memmap_rpc.rpc`, which needs no such call.

    Args:
        threshold: Plain arguments of at least this many bytes are passed as the same memory.
            None shares only what is explicitly shared.
        mode: "copy" sends large plain arguments as private snapshots instead.
        direct: Send torch's calls within this host over memmap_rpc's own connections.
        max_bytes: The most shared memory that this process may allocate.
    """
    settings = Settings(threshold, mode, direct, max_bytes)
    if not os.path.isdir("/proc/self/fd"):
        raise UnsupportedError("memmap_rpc needs a mounted /proc. Run `memmap-rpc doctor`.")
    check_torch_rpc()
    _warn_of_old_torch(settings)
    choice.settings = settings
    if has_torch_rpc():
        from memmap_rpc._torch_rpc import hooks

        hooks.install()
    choice.is_made, memory.pool.max_bytes = True, max_bytes


def disable() -> None:
    """Make this worker's calls through torch's RPC stock calls again. Shared tensors stay shared.

    Until `shutdown`, it goes on answering the workers that are still enabled.
    """
    choice.is_made, memory.pool.max_bytes = False, None
    if has_torch_rpc():
        from memmap_rpc._torch_rpc import hooks

        hooks.remove()


def ensure_enabled() -> None:
    """Enable, with the settings of `memmap-rpc run` if there are any, unless the user has."""
    if not choice.is_made:
        choose_as_run_says()
        enable(choice.settings.threshold, choice.settings.mode)  # type: ignore[arg-type]


def check_torch_rpc() -> None:
    if has_torch_rpc():
        from memmap_rpc._torch_rpc import internals

        internals.check()


def _warn_of_old_torch(settings: Settings) -> None:
    global _warned_of_old_torch
    if not (memory.CAN_MOVE or _warned_of_old_torch or settings.for_arguments.adopt_from is None):
        _warned_of_old_torch = True
        warnings.warn(
            "This release of torch cannot move a storage, so large plain arguments are sent as "
            "copies. Only explicit sharing works: use the result of memmap_rpc.share().",
            SharingWarning,
            stacklevel=3,
        )
