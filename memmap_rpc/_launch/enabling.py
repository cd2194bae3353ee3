"""`enable` and `disable`: this process's settings, and the hooks in torch's RPC if it has one."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
from typing import Any, Literal

from memmap_rpc import _memory as memory
from memmap_rpc._codec import DEFAULT_THRESHOLD
from memmap_rpc._runtime import MODES, Settings, choice, choose_as_run_says
from memmap_rpc.errors import UnsupportedError


def has_torch_rpc() -> bool:
    """False if torch has removed its RPC or was built without, and under `run --replace-rpc`."""
    with contextlib.suppress(ImportError):
        init_rpc = getattr(importlib.import_module("torch.distributed.rpc"), "init_rpc", None)
        return init_rpc is not None and not init_rpc.__module__.startswith("memmap_rpc.")
    return False


def enable(
    threshold: int | None = DEFAULT_THRESHOLD,
    mode: Literal["inplace", "copy", "reference"] = "inplace",
    direct: bool = True,
    *,
    max_bytes: int | None = None,
) -> None:
    """Pass tensors through `torch.distributed.rpc` as shared memory. Call it in every worker.

    Call it before `init_rpc` or just after; call it again to change the settings. Those also apply
    to `memmap_rpc.rpc`, which without this call shares only what was shared by name.

    Args:
        threshold: Plain arguments of at least this many bytes are large. With None, none is.
        mode: What happens to a large plain argument. "inplace" lends it for the call, "copy"
            copies it, and "reference" shares it for good, as `share` would.
        direct: Send torch's calls within this host over memmap_rpc's own connections.
        max_bytes: The most shared memory that this process may allocate.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be 'inplace', 'copy' or 'reference', not {mode!r}.")
    _apply(Settings(threshold, mode, direct, max_bytes))


def _apply(settings: Settings) -> None:
    if not os.path.isdir("/proc/self/fd"):
        raise UnsupportedError("memmap_rpc needs a mounted /proc. Run `memmap-rpc doctor`.")
    check_torch_rpc()
    choice.settings = settings
    if has_torch_rpc():
        from memmap_rpc._torch_rpc import hooks

        hooks.install()
    choice.is_made, memory.pool.max_bytes = True, settings.max_bytes


def disable() -> None:
    """Make this worker's calls through torch's RPC stock calls again. Shared tensors stay shared.

    Until `shutdown`, it goes on answering the workers that are still enabled.
    """
    choice.is_made, memory.pool.max_bytes = False, None
    choice.settings = dataclasses.replace(choice.settings, mode=None)
    if has_torch_rpc():
        from memmap_rpc._torch_rpc import hooks

        hooks.remove()


def ensure_enabled() -> None:
    """Enable, with the settings of `memmap-rpc run` if there are any, unless the user has."""
    if not choice.is_made or choice.settings.mode is None:
        choose_as_run_says()
        mode: Any = choice.settings.mode or "inplace"
        enable(choice.settings.threshold, mode)


def hook_as_run_says() -> None:
    """Speed up torch's RPC. Unless `memmap-rpc run` has a mode, its copies stay copies."""
    if not choice.is_made:
        choose_as_run_says()
        _apply(choice.settings)


def check_torch_rpc() -> None:
    if has_torch_rpc():
        from memmap_rpc._torch_rpc import internals

        internals.check()
