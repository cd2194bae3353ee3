"""The `replay` case: a ReplayBuffer beside bare NumPy arrays, which nothing shares or locks."""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

import memmap_rpc
from memmap_rpc import _memory as memory
from memmap_rpc._bench import progress, timing
from memmap_rpc._bench.plan import Plan, Row
from memmap_rpc._bench.timing import Step
from memmap_rpc.replay import Stack

Rows = dict[str, np.ndarray]
Fields = Mapping[str, tuple[tuple[int, ...], Any]]

VECTORS: Fields = {
    name: (shape, np.float32)
    for name, shape in {"obs": (18,), "act": (4,), "rew": (), "next": (18,), "done": ()}.items()
}
CAPACITY, FRAME_CAPACITY = 1_000_000, 20_000
BATCH = 256
_EXTEND, _SLICE, _EPISODE = 64, 8, 250
_PROCESSES = multiprocessing.get_context("spawn")


def rows(fields: Fields, count: int) -> Rows:
    """All the elements of a row are equal, so that a sample can be checked."""
    values = np.arange(count) % 251 + 1
    return {
        name: np.broadcast_to(values.astype(dtype), (*shape[::-1], count)).T.copy()
        for name, (shape, dtype) in fields.items()
    }


def whole_rows(sample: Any) -> int:
    """How many rows or windows of a sample start and end as one row of `rows` does."""
    first, last = (np.asarray(sample[key]).reshape(BATCH, -1) for key in ("obs", "next"))
    return int(
        ((first[:, 0] == last[:, 0]) & (first[:, -1] == last[:, -1]) & (last[:, 0] > 0)).sum()
    )


class Subject:
    """A ReplayBuffer. A subclass puts another buffer through the same steps."""

    has_priorities = True
    writes_only = False  # It samples as another contender does.

    def __init__(self, fields: Fields, capacity: int, alpha: float | None) -> None:
        example = {name: column[0] for name, column in rows(fields, 1).items()}
        self.buffer: Any = memmap_rpc.ReplayBuffer(capacity, example, alpha=alpha)

    def native(self, data: Rows, batch: tuple[int, ...]) -> Any:
        """`data` in the form that this buffer takes fastest. This is not timed."""
        return data

    def add(self, row: Any) -> None:
        self.buffer.add(row)

    def extend(self, batch: Any) -> None:
        self.buffer.extend(batch)

    def sample(self) -> Any:
        return self.buffer.sample(BATCH).data

    def sample_and_update(self, priorities: np.ndarray) -> Any:
        data, keys, _ = self.buffer.sample(BATCH)
        self.buffer.update_priority(keys, priorities)
        return data

    def inserted(self) -> int:
        """How many rows it has taken, modulo its capacity."""
        stats = self.buffer.stats()
        return int(stats.inserted % stats.capacity)


class FromTensors(Subject):
    writes_only = True

    def native(self, data: Rows, batch: tuple[int, ...]) -> Any:
        return {name: torch.tensor(value) for name, value in data.items()}


class Bare(Subject):
    has_priorities = False

    def __init__(self, fields: Fields, capacity: int, alpha: float | None) -> None:
        self.buffer = {name: np.zeros((capacity, *s), dtype) for name, (s, dtype) in fields.items()}
        self._capacity, self._next, self._random = capacity, 0, np.random.default_rng(0)

    def add(self, row: Any) -> None:
        for name, column in self.buffer.items():
            column[self._next] = row[name]
        self._next = (self._next + 1) % self._capacity

    def extend(self, batch: Any) -> None:
        slots = np.arange(self._next, self._next + len(batch["obs"])) % self._capacity
        for name, column in self.buffer.items():
            column[slots] = batch[name]
        self._next = (self._next + len(slots)) % self._capacity

    def sample(self) -> Any:
        slots = self._random.integers(self._capacity, size=BATCH)
        return {name: column.take(slots, axis=0) for name, column in self.buffer.items()}

    def inserted(self) -> int:
        return self._next


def filled(kind: type[Subject], fields: Fields, capacity: int, alpha: float | None = None) -> Any:
    subject = kind(fields, capacity, alpha)
    batch = subject.native(rows(fields, 1000), (1000,))
    for _ in range(capacity // 1000):
        subject.extend(batch)
    return subject


def _writing(count: int, capacity: int, subject: Subject) -> Step:
    data = rows(VECTORS, count)
    write: Callable[[Any], None]
    if count == 1:
        write, data = subject.add, subject.native({key: x[0] for key, x in data.items()}, ())
    else:
        write, data = subject.extend, subject.native(data, (count,))

    def run(_: int, before: int) -> int:
        for _ in range(10):  # Ten at a time, so that the check does not set the pace.
            write(data)
        return before

    return Step(
        run,
        expected=lambda _: 10 * count,
        prepare=lambda _: subject.inserted(),
        observe=lambda before: (subject.inserted() - before) % capacity,
        calls=10,
    )


def sampling(sample: Callable[[], Any]) -> Step:
    return Step(lambda *_: sample(), lambda _: BATCH, observe=whole_rows)


def compare(
    kinds: Mapping[str, type[Subject]], seconds: float, capacity: int = CAPACITY
) -> Iterator[Row]:
    """The work on rows of 42 floats."""
    case = f"replay of {capacity:,}"
    subjects = {name: filled(kind, VECTORS, capacity) for name, kind in kinds.items()}
    for work, count in (("add", 1), (f"extend {_EXTEND}", _EXTEND)):
        build = functools.partial(_writing, count, capacity)
        builders = {name: functools.partial(build, each) for name, each in subjects.items()}
        yield from timing.in_turns(case, work, 0, builders, seconds)
    kinds = {name: kind for name, kind in kinds.items() if not kind.writes_only}
    builders = {name: functools.partial(sampling, subjects[name].sample) for name in kinds}
    yield from timing.in_turns(case, f"sample {BATCH}", 0, builders, seconds)
    priorities, builders = np.random.default_rng(0).random(BATCH), {}
    for name in [name for name, kind in kinds.items() if kind.has_priorities]:
        subjects[name] = filled(kinds[name], VECTORS, capacity, alpha=0.6)
        draw = functools.partial(subjects[name].sample_and_update, priorities)
        builders[name] = functools.partial(sampling, draw)
    yield from timing.in_turns(case, "prioritized", 0, builders, seconds)


def episode() -> tuple[np.ndarray, np.ndarray]:
    """The stacks of four frames before and after each step. Frame t is t in every pixel."""
    numbers = (np.arange(_EPISODE + 1)[:, None] + np.arange(-3, 1)).clip(0).astype(np.uint8)
    stacks = np.broadcast_to(numbers[..., None, None], (*numbers.shape, 84, 84)).copy()
    return stacks[:-1], stacks[1:]


def stacking() -> Callable[[], Any]:
    """Fill a buffer that stores each frame once. Returns a function that samples it."""
    before, after = episode()
    derived = {"obs": Stack("frame", 4), "next": Stack("frame", 4, ahead=1)}
    buffer = memmap_rpc.ReplayBuffer(FRAME_CAPACITY, {"frame": before[0, -1]}, derived=derived)
    writer, final = buffer.writer(), {"frame": after[-1, -1]}
    for step in range(FRAME_CAPACITY):
        is_last = step % _EPISODE == _EPISODE - 1
        writer.add({"frame": before[step % _EPISODE, -1]}, truncated=is_last, final=final)
    return lambda: buffer.sample(BATCH).data


def storing_stacks(kind: type[Subject]) -> Callable[[], Any]:
    """As `stacking`, for a buffer that stores both stacks of each step."""
    steps = dict(zip(("obs", "next"), episode(), strict=True))
    subject = kind(dict.fromkeys(steps, ((4, 84, 84), np.uint8)), FRAME_CAPACITY, None)
    for _ in range(FRAME_CAPACITY // _EPISODE):
        subject.extend(subject.native(steps, (_EPISODE,)))
    return subject.sample


def _true_stacks(sample: Any) -> int:
    before, after = (np.asarray(sample[key])[..., -1, -1] for key in ("obs", "next"))
    follows = (before[:, 1:] == after[:, :-1]).all(1) & (before[:, -1] + 1 == after[:, -1])
    return int(follows.sum())


def compare_frames(samplers: Mapping[str, Callable[[], Any]], seconds: float) -> Iterator[Row]:
    def build(sample: Callable[[], Any]) -> Step:
        return Step(lambda *_: sample(), lambda _: BATCH, observe=_true_stacks)

    builders = {name: functools.partial(build, sample) for name, sample in samplers.items()}
    yield from timing.in_turns("replay of frames", f"sample {BATCH}", 0, builders, seconds)


def _frames(seconds: float) -> Iterator[Row]:
    samplers = {"bare NumPy": storing_stacks(Bare), "memmap_rpc": stacking()}
    yield from compare_frames(samplers, seconds)


def _slices(seconds: float, capacity: int) -> Iterator[Row]:
    """Also weighs a prioritized buffer."""
    before = memmap_rpc.stats().bytes_live
    buffer = filled(Subject, VECTORS, capacity, alpha=0.6).buffer
    weight = memmap_rpc.stats().bytes_live - before
    build = functools.partial(sampling, lambda: buffer.sample(BATCH, slice_len=_SLICE).data)
    case, work = f"replay of {capacity:,}", f"slices of {_SLICE}"
    for row in timing.in_turns(case, work, 0, {"memmap_rpc": build}, seconds):
        yield dataclasses.replace(row, memory=weight)


def _add_rows(rank: int, buffer: Any, together: Any, seconds: float) -> list[int]:
    """How many rows this worker adds in each turn. In every other one, only the first writes."""
    row, counts = {name: column[0] for name, column in rows(VECTORS, 1).items()}, []

    def add_many() -> None:
        for _ in range(100):
            buffer.add(row)

    for turn in range(2 * timing.TURNS):
        together.wait()
        counts.append(100 * len(timing.repeat(add_many, seconds if turn % 2 or not rank else 0)))
    return counts


def _writers(seconds: float, writers: int) -> Iterator[Row]:
    buffer, together = filled(Subject, VECTORS, 100_000).buffer, _PROCESSES.Barrier(writers)
    before, args = buffer.stats().inserted, (buffer, together, seconds)
    counts = np.sum(memmap_rpc.spawn(_add_rows, writers, args, torch_rpc=False), axis=0).tolist()
    if buffer.stats().inserted - before != sum(counts):
        raise timing.WrongResultError("The buffer has not counted every row.")
    for turn, count in enumerate(counts):
        contender = f"{writers} writers" if turn % 2 else "one writer"
        yield timing.rate("replay of 100,000", "add at once", contender, count, seconds)


def run(plan: Plan) -> list[Row]:
    torch.set_num_threads(1)
    kinds = {"bare NumPy": Bare, "memmap_rpc": Subject}
    stages = [_frames(plan.seconds), _writers(plan.seconds, plan.world_size)]
    for capacity in plan.capacities:
        stages += [compare(kinds, plan.seconds, capacity), _slices(plan.seconds, capacity)]
    results: list[Row] = []
    for stage in progress.shown(stages, lambda _: "replay"):
        results += stage
        memory.settle()
    return results
