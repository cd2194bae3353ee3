"""Shared memory: segments, the pool, leases, and tensors that live in them.

The layers above use only the names exported here.
"""

from memmap_rpc._memory import forks, libc  # noqa: F401 (forks only registers its handlers)
from memmap_rpc._memory.handle import Handle, Portable, check_backing, claim, handle_of
from memmap_rpc._memory.limits import describe, headroom
from memmap_rpc._memory.locks import LOCKS_PER_REGION, Locks
from memmap_rpc._memory.moves import CAN_MOVE, share_in_place, use
from memmap_rpc._memory.pool import can_punch_holes, pool
from memmap_rpc._memory.region import Region
from memmap_rpc._memory.segment import Segment, name_of
from memmap_rpc._memory.segments import map_file
from memmap_rpc._memory.sharing import (
    PATIENCE_SECONDS,
    bytes_of,
    empty,
    is_over_shared,
    is_shared,
    region_of,
    share,
    zeros,
)
from memmap_rpc._memory.storage import CAN_GROW, GROWN, is_lent, locate, shared_storage
from memmap_rpc._memory.tensor import (
    SharedTensor,
    as_lent,
    as_shared,
    end_loan,
    extent,
    is_dense,
    prototypes,
    reach,
    repeats_elements,
    view_of,
)
from memmap_rpc._memory.usage import call_listers, settle, stats, totals
from memmap_rpc._memory.waits import Futex, compare_exchange, fence

__all__ = [
    "CAN_GROW",
    "CAN_MOVE",
    "GROWN",
    "LOCKS_PER_REGION",
    "PATIENCE_SECONDS",
    "Futex",
    "Handle",
    "Locks",
    "Portable",
    "Region",
    "Segment",
    "SharedTensor",
    "as_lent",
    "as_shared",
    "bytes_of",
    "call_listers",
    "can_punch_holes",
    "check_backing",
    "claim",
    "compare_exchange",
    "describe",
    "empty",
    "end_loan",
    "extent",
    "fence",
    "handle_of",
    "headroom",
    "is_dense",
    "is_lent",
    "is_over_shared",
    "is_shared",
    "libc",
    "locate",
    "map_file",
    "name_of",
    "pool",
    "prototypes",
    "reach",
    "region_of",
    "repeats_elements",
    "settle",
    "share",
    "share_in_place",
    "shared_storage",
    "stats",
    "totals",
    "use",
    "view_of",
    "zeros",
]
