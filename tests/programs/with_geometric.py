"""PyTorch Geometric: two partitions of a graph's features, each of which looks up both."""

import sys

import torch
import torch.multiprocessing as mp
from torch_geometric.distributed import DistContext, LocalFeatureStore, rpc

FEATURES = torch.arange(8.0 * 100_000).view(8, -1)
OWNERS = torch.tensor([0, 1] * 4)


def main(rank, port):
    context = DistContext(rank, rank, 2, 2, "graph")
    rpc.init_rpc(context, "127.0.0.1", port)
    store, ids = LocalFeatureStore(), (rank == OWNERS).nonzero().flatten()
    store.put_global_id(ids, group_name=None)
    store.put_tensor(FEATURES[ids], group_name=None, attr_name="x")
    store.num_partitions, store.partition_idx, store.node_feat_pb = 2, rank, OWNERS
    store.meta, store.local_only = {"is_hetero": False}, False
    store.set_rpc_router(rpc.RPCRouter(rpc.rpc_partition_to_workers(context, 2, rank)))
    rpc.global_barrier()
    found = store.lookup_features(torch.arange(8).roll(rank)).wait()
    everyones = rpc.global_all_gather(found[:, -1].tolist())
    if rank == 0:
        print(sorted(everyones.items()))
    rpc.shutdown_rpc()
    assert not rpc.rpc_is_initialized()


if __name__ == "__main__":
    mp.spawn(main, (int(sys.argv[1]),), 2)
