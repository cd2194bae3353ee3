"""A replay buffer and a weight channel that every process reads and writes directly."""

from memmap_rpc.replay.buffer import ReplayBuffer, Stats
from memmap_rpc.replay.derived import NStep, Stack
from memmap_rpc.replay.fields import Default, Text
from memmap_rpc.replay.sampling import Sample
from memmap_rpc.replay.weights import Weights
from memmap_rpc.replay.writer import Writer

__all__ = [
    "Default",
    "NStep",
    "ReplayBuffer",
    "Sample",
    "Stack",
    "Stats",
    "Text",
    "Weights",
    "Writer",
]
