"""What the tests' fork server imports, so that a worker starts in a twentieth of a second."""

import ctypes
from pathlib import Path

import memmap_rpc._util.preload

# isort: split
import harness  # noqa: F401
import hypothesis.strategies  # noqa: F401
import torch.distributed.launcher as _launcher  # noqa: F401
import torch.distributed.optim as _optim  # noqa: F401
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

import memmap_rpc._bench.runner
import memmap_rpc.collectives  # noqa: F401

MADV_COLLAPSE = 25

# Torchrun names each event of its log through `inspect.stack`, which searches every module.
dynamic_rendezvous.get_method_name = str

# With its heap in huge pages, a fork has far fewer page tables to copy and to free.
for mapping in Path("/proc/self/maps").read_text().splitlines():
    span, mode, _, _, _, *name = mapping.split()
    if mode == "rw-p" and name in ([], ["[heap]"]):
        start, end = (int(address, 16) for address in span.split("-"))
        ctypes.CDLL(None).madvise(*map(ctypes.c_size_t, (start, end - start)), MADV_COLLAPSE)
