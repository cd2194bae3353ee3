"""TorchRL: a replay buffer that lives in another worker."""

import logging
import os
import sys

import torch
import torch.multiprocessing as mp
from tensordict import TensorDict
from torch.distributed import rpc
from torchrl.data import LazyTensorStorage, RemoteTensorDictReplayBuffer, SamplerWithoutReplacement


def new_buffer():
    logging.getLogger("torchrl").setLevel(logging.WARNING)  # Its lines have the time in them.
    sampler = SamplerWithoutReplacement(shuffle=False)
    return RemoteTensorDictReplayBuffer(storage=LazyTensorStorage(8), sampler=sampler)


def main(rank):
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
    if rank == 0:
        buffer, frames = rpc.remote("worker1", new_buffer), torch.zeros(4, 100_000)
        for value in (1, 2):
            rows = TensorDict({"frame": frames.fill_(value), "step": torch.arange(4)}, [4])
            rpc.rpc_sync("worker1", RemoteTensorDictReplayBuffer.extend, (buffer, rows))
        batch = rpc.rpc_sync("worker1", RemoteTensorDictReplayBuffer.sample, (buffer, 8))
        print(batch["frame"].mean(1).tolist(), batch["step"].tolist())
    rpc.shutdown()


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1])
    mp.spawn(main, (), 2)
