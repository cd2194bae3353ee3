"""The same rows in memmap_rpc's, cpprb's and TorchRL's multi-process replay buffers."""

import functools
import warnings

import cpprb
import numpy as np
import torch
from tensordict import TensorDict
from torch.distributed import rpc

from memmap_rpc._bench import replay, timing
from memmap_rpc._bench.replay import BATCH, CAPACITY, VECTORS, Bare, FromTensors, Subject
from memmap_rpc._launch import launch, rendezvous_file
from memmap_rpc._torch_rpc.lifetime import join_locally

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # That its C++ extension was built for another torch.
    from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer


class Cpprb(Subject):
    def __init__(self, fields, capacity, alpha):
        spec = {
            key: {"shape": shape or 1, "dtype": dtype} for key, (shape, dtype) in fields.items()
        }
        if alpha is None:
            self.buffer = cpprb.MPReplayBuffer(capacity, spec)
        else:
            self.buffer = cpprb.MPPrioritizedReplayBuffer(capacity, spec, alpha=alpha)

    def add(self, row):
        self.buffer.add(**row)

    extend = add

    def sample(self):
        return self.buffer.sample(BATCH)

    def sample_and_update(self, priorities):
        data = self.buffer.sample(BATCH)
        self.buffer.update_priorities(data["indexes"], priorities)
        return data

    def inserted(self):
        return self.buffer.get_next_index()


class CpprbFromTensors(Cpprb, FromTensors):
    def add(self, row):
        self.buffer.add(**{key: value.numpy() for key, value in row.items()})

    extend = add


def cpprb_stacking():
    """Only its buffer for one process compresses stacks, and those lie along the last axis."""
    spec = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}}
    buffer = cpprb.ReplayBuffer(replay.FRAME_CAPACITY, spec, next_of="obs", stack_compress="obs")
    before, after = (np.moveaxis(stacks, 1, -1) for stacks in replay.episode())
    for _ in range(replay.FRAME_CAPACITY // len(before)):
        buffer.add(obs=before, next_obs=after)
        buffer.on_episode_end()

    def sample():
        data = buffer.sample(BATCH)
        return {
            "obs": np.moveaxis(data["obs"], -1, 1),
            "next": np.moveaxis(data["next_obs"], -1, 1),
        }

    return sample


class TorchRL(Subject):
    has_priorities = False  # They need its C++ extension.

    def __init__(self, fields, capacity, alpha):
        self.buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(capacity), batch_size=BATCH)
        self.capacity = capacity

    def native(self, data, batch):
        return TensorDict({key: torch.as_tensor(value) for key, value in data.items()}, batch)

    def sample(self):
        return self.buffer.sample()

    def inserted(self):
        return self.buffer.write_count % self.capacity


@functools.cache
def served():
    return replay.filled(TorchRL, VECTORS, CAPACITY)


def sample_served():
    return served().sample()


def from_another_process(report, rank, meeting, transports, buffer, seconds):
    torch.set_num_threads(1)
    join_locally(f"worker{rank}", rank, 2, f"file:///proc/self/fd/{meeting}", transports)
    rows = []
    if rank == 0:
        samplers = {
            "memmap_rpc": lambda: buffer.sample(BATCH).data,
            "TorchRL over stock RPC": lambda: rpc.rpc_sync(1, sample_served),
        }
        builders = {name: functools.partial(replay.sampling, f) for name, f in samplers.items()}
        rows = list(timing.in_turns("replay of another process", "sample", 0, builders, seconds))
    rpc.shutdown()
    report(rows)


def run(seconds):
    kinds = {"memmap_rpc": Subject, "cpprb": Cpprb, "TorchRL": TorchRL, "limit: NumPy": Bare}
    from_tensors = {"memmap_rpc, tensors": FromTensors, "cpprb, tensors": CpprbFromTensors}
    rows = list(replay.compare(kinds | from_tensors, seconds))
    samplers = {name: replay.storing_stacks(kinds[name]) for name in list(kinds)[1:]}
    samplers |= {"memmap_rpc": replay.stacking(), "cpprb, stack_compress": cpprb_stacking()}
    rows += replay.compare_frames(samplers, seconds)
    buffer = replay.filled(Subject, VECTORS, CAPACITY).buffer
    for transports in (["uv"], None):
        with rendezvous_file() as meeting:
            args = meeting, transports, buffer, seconds
            rows += launch(from_another_process, ["sampler", "server"], args, None)[0]
    return rows
