"""Shared memory: segments, the pool, leases, and tensors that live in them.

The layers above use only the names imported here.
"""

from memmap_rpc._memory import forks, libc  # Importing `forks` registers its handlers.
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
