"""Tells torch.distributed the name "memmap". Torch calls this as it is imported, so it is light."""

from __future__ import annotations

import sys
from typing import Any


def register_backend() -> None:
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "MEMMAP"):
        dist.Backend.register_backend("memmap", _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _: Any) -> Any:
    from memmap_rpc.collectives.mixed import create

    # Torch tells a backend nothing of the group's other backends. Its own frame has them.
    config = sys._getframe(1).f_locals.get("backend_config")
    return create(options, {} if config is None else config.get_device_backend_map())
