"""Trains a model whose two stages live in two workers, and checks it against one process.

This is a program for torch's RPC, but for its import.
"""

import copy
import tempfile

import torch
import torch.multiprocessing as mp
from torch import nn

from memmap_rpc import rpc  # In place of: from torch.distributed import rpc

MICROBATCHES = 4


class Stage:
    def __init__(self, layers):
        self.layers = layers

    def forward(self, source):
        """Each stage fetches its input straight from the one before it."""
        return self.layers(source.to_here())

    def parameters(self):
        return [rpc.RRef(parameter) for parameter in self.layers.parameters()]


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    alone = copy.deepcopy(model)
    alone_optimizer = torch.optim.Adam(alone.parameters(), lr=0.01)

    first = rpc.remote("worker1", Stage, args=(model[:2],))
    second = rpc.remote("worker2", Stage, args=(model[2:],))
    parameters = first.rpc_sync().parameters() + second.rpc_sync().parameters()
    optimizer = rpc.DistributedOptimizer(torch.optim.Adam, parameters, lr=0.01)

    for _ in range(100):
        x = torch.randn(64, 8)
        y = x.abs().sum(dim=1, keepdim=True)
        with rpc.autograd.context() as context_id:
            hidden = [first.remote().forward(rpc.RRef(part)) for part in x.chunk(MICROBATCHES)]
            outputs = torch.futures.wait_all([second.rpc_async().forward(each) for each in hidden])
            loss = nn.functional.mse_loss(torch.cat(outputs), y)
            rpc.autograd.backward(context_id, [loss])
            optimizer.step(context_id)

        alone_optimizer.zero_grad()
        nn.functional.mse_loss(alone(x), y).backward()
        alone_optimizer.step()

    trained = [parameter.to_here() for parameter in parameters]
    torch.testing.assert_close(trained, list(alone.parameters()), rtol=1e-3, atol=1e-4)
    print(f"The loss is {loss.item():.2f}, and the weights equal those of one process.")


def main(rank, rendezvous_file):
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{rendezvous_file}")
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=3, rpc_backend_options=options)
    if rank == 0:
        train()
    rpc.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(main, args=(f"{folder}/rendezvous",), nprocs=3)
