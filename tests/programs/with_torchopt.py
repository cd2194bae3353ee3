"""TorchOpt: a loss that is split over two workers, and its gradient."""

import os
import subprocess
import sys

if "RANK" not in os.environ:  # TorchOpt reads its rank as it is imported.
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": sys.argv[1]}
    environments = ({**os.environ, **group, "RANK": rank} for rank in "01")
    workers = [subprocess.Popen([sys.executable, __file__], env=each) for each in environments]
    sys.exit(max([worker.wait() for worker in workers], key=abs))

import torch
import torchopt.distributed as todist


def loss_of(batch):
    return batch.square().mean()


@todist.auto_init_rpc()
def main():
    if todist.get_rank() == 0:
        weight = torch.tensor(2.0, requires_grad=True)
        with todist.autograd.context() as context_id:
            args = (weight * torch.arange(4.0),)
            loss = todist.remote_sync_call(loss_of, args=args, reducer=todist.mean_reducer)
            todist.autograd.backward(context_id, loss)
        print(loss.item(), weight.grad.item())
    todist.barrier()


if __name__ == "__main__":
    main()
