"""Split a batch over RPC workers without copying it. The API is that of `torchopt.distributed`."""

from memmap_rpc.parallel import autograd
from memmap_rpc.parallel.barriers import barrier
from memmap_rpc.parallel.calls import remote_async_call, remote_sync_call
from memmap_rpc.parallel.decorators import parallelize, parallelize_async, parallelize_sync
from memmap_rpc.parallel.partitioners import (
    TensorDimensionPartitioner,
    batch_partitioner,
    broadcast,
    dim_partitioner,
    exclusive_batch_partitioner,
)
from memmap_rpc.parallel.reducers import mean_reducer, sum_reducer
from memmap_rpc.parallel.world import (
    auto_init_rpc,
    get_local_rank,
    get_local_world_size,
    get_rank,
    get_worker_id,
    get_world_info,
    get_world_rank,
    get_world_size,
    is_available,
    not_on_rank,
    on_rank,
    rank_non_zero_only,
    rank_zero_only,
)

__all__ = [
    "TensorDimensionPartitioner",
    "auto_init_rpc",
    "autograd",
    "barrier",
    "batch_partitioner",
    "broadcast",
    "dim_partitioner",
    "exclusive_batch_partitioner",
    "get_local_rank",
    "get_local_world_size",
    "get_rank",
    "get_worker_id",
    "get_world_info",
    "get_world_rank",
    "get_world_size",
    "is_available",
    "mean_reducer",
    "not_on_rank",
    "on_rank",
    "parallelize",
    "parallelize_async",
    "parallelize_sync",
    "rank_non_zero_only",
    "rank_zero_only",
    "remote_async_call",
    "remote_sync_call",
    "sum_reducer",
]
