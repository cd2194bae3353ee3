"""Shared memory: segments, the pool, leases, and tensors that live in them.

The layers above use only the names exported here.
"""

from memmap_rpc._memory import adoption, libc
from memmap_rpc._memory.adoption import CAN_MOVE, adopt, obstacle
from memmap_rpc._memory.arena import LEASE_SPAN
from memmap_rpc._memory.handle import Handle, Portable, check_backing, claim, handle_of
from memmap_rpc._memory.limits import describe, headroom
from memmap_rpc._memory.locks import LOCKS_PER_REGION, Locks
from memmap_rpc._memory.pool import pool
from memmap_rpc._memory.segment import Region, Segment, name_of
from memmap_rpc._memory.segments import map_file
from memmap_rpc._memory.sharing import (
    bytes_of,
    empty,
    is_over_shared,
    is_shared,
    locate,
    region_of,
    share,
    zeros,
)
from memmap_rpc._memory.storage import Role, array_over, storage_over
from memmap_rpc._memory.tensor import (
    SharedTensor,
    as_shared,
    extent,
    is_dense,
    prototypes,
    reach,
    repeats_elements,
    view_of,
)
from memmap_rpc._memory.usage import settle, stats, totals
from memmap_rpc._memory.waits import Futex, compare_exchange, fence

__all__ = [
    "CAN_MOVE",
    "LEASE_SPAN",
    "LOCKS_PER_REGION",
    "Futex",
    "Handle",
    "Locks",
    "Portable",
    "Region",
    "Role",
    "Segment",
    "SharedTensor",
    "adopt",
    "adoption",
    "array_over",
    "as_shared",
    "bytes_of",
    "check_backing",
    "claim",
    "compare_exchange",
    "describe",
    "empty",
    "extent",
    "fence",
    "handle_of",
    "headroom",
    "is_dense",
    "is_over_shared",
    "is_shared",
    "libc",
    "locate",
    "map_file",
    "name_of",
    "obstacle",
    "pool",
    "prototypes",
    "reach",
    "region_of",
    "repeats_elements",
    "settle",
    "share",
    "stats",
    "storage_over",
    "totals",
    "view_of",
    "zeros",
]
