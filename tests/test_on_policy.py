"""What on-policy agents need of the buffer: every row once, and every episode however short."""

import contextlib
import os
import signal

import numpy as np
import pytest
import torch
from harness import DEADLINE, MIB, processes, succeed, suspend
from tensordict import TensorDict

from memmap_rpc.replay import NStep, ReplayBuffer, Stack

ROLLOUTS, STEPS = 400, 8


def next_pass(buffer, since, timeout=DEADLINE):
    """The ids of its rows, and the `since` of the one after it."""
    samples = list(buffer.batches(64, since=since, timeout=timeout))
    ids = [each for sample in samples for each in sample.data["id"].tolist()]
    return ids, max(sample.key.max().item() for sample in samples) + 1


def write_rollouts(buffer, writer):
    frames = np.zeros((STEPS, 4096), np.uint8)
    for rollout in range(writer * ROLLOUTS, (writer + 1) * ROLLOUTS):
        buffer.extend({"id": np.arange(STEPS) + STEPS * rollout, "frame": frames})


def test_passes_give_every_row_of_several_writers_once():
    buffer = ReplayBuffer(20_000, {"id": 0, "frame": np.zeros(4096, np.uint8)})
    seen, since = [], 0
    with processes() as start:
        writers = [start(write_rollouts, buffer, writer) for writer in range(3)]
        while len(seen) < 3 * ROLLOUTS * STEPS:
            ids, since = next_pass(buffer, since, 20)
            seen += ids
        succeed(*writers)
    assert sorted(seen) == [*range(3 * ROLLOUTS * STEPS)]


def write_until_stopped(buffer, count):
    frame = np.zeros(4 * MIB, np.uint8)
    for number in range(count):
        buffer.add({"id": number, "frame": frame})


def is_in_mid_copy(buffer):
    slots = buffer._table.slots
    return (slots.layout.views(slots.region).stamps & np.uint64(7) == 1).any()


@pytest.mark.parametrize("alpha", [None, 1])
def test_row_of_a_stopped_writer_blocks_nobody_and_comes_in_a_later_pass(alpha):
    frame = np.zeros(4 * MIB, np.uint8)
    for _ in range(20):  # Until the writer is caught in the middle of a row.
        buffer = ReplayBuffer(48, {"id": 0, "frame": frame}, alpha=alpha)
        with processes() as start:
            writer = start(write_until_stopped, buffer, 40)
            next_pass(buffer, 0)
            with contextlib.suppress(ProcessLookupError, AssertionError):
                suspend(writer.pid) if len(buffer) < 30 else None
            if not is_in_mid_copy(buffer) or len(buffer) >= 30:
                continue
            buffer.add({"id": 40, "frame": frame})
            seen, since = next_pass(buffer, 0)
            assert 40 in seen
            os.kill(writer.pid, signal.SIGCONT)
            succeed(writer)
            assert sorted(seen + next_pass(buffer, since)[0]) == [*range(41)]
            assert len(buffer) == 41 == len({*buffer.sample(41, replace=False).key.tolist()})
            return
    pytest.fail("the writer was never caught")


def test_pass_waits_for_a_row_that_is_new():
    buffer = ReplayBuffer(8, {"id": 0})
    buffer.add({"id": 0})
    with pytest.raises(TimeoutError, match="no row with a key of 1 or more"):
        buffer.batches(4, since=1, timeout=0.05)
    with processes() as start:
        start(ReplayBuffer.add, buffer, {"id": 7})
        assert next_pass(buffer, 1) == ([7], 2)


def test_step_that_had_to_wait_for_later_ones_is_not_left_behind():
    buffer = ReplayBuffer(64, {"id": 0}, derived={"sum": NStep("id", 3, 1.0)})
    slow, fast = buffer.writer(), buffer.writer()
    slow.add({"id": 0})
    fast.add({"id": 1}, terminated=True)
    first, since = next_pass(buffer, 0)
    slow.add({"id": 2}, terminated=True)
    for _epoch in range(2):
        second, after = next_pass(buffer, since)
        assert (first, sorted(second)) == ([1], [0, 2])
    fast.add({"id": 3}, terminated=True)
    assert next_pass(buffer, after)[0] == [3]


@pytest.mark.parametrize("options", [{}, {"by_priority": True}, {"replace": False}])
def test_padded_windows_start_at_every_row_of_an_episode_that_is_over(options):
    derived = {"both": Stack("id", 2), "sum": NStep("id", 2, 1.0)}
    buffer = ReplayBuffer(64, {"id": 0}, derived=derived, alpha=1)
    writer = buffer.writer()
    for number in range(1, 10):  # Episodes of two and of five, and one that goes on.
        writer.add({"id": number}, terminated=number == 2, truncated=number == 7)
    size = 7 if "replace" in options else 500
    sample = buffer.sample(size, slice_len=4, pad=True, **options)
    for data, key, _ in (sample, buffer.sample(size, slice_len=4, pad=True, out=sample, **options)):
        assert {*map(tuple, data["id"].tolist())} == {
            (1, 2, 0, 0), (2, 0, 0, 0), (3, 4, 5, 6), (4, 5, 6, 7), (5, 6, 7, 0), (6, 7, 0, 0),
            (7, 0, 0, 0),
        }  # fmt: skip
        assert torch.equal(key, data["id"] - 1) and torch.equal(data["both"][..., 1], data["id"])
        assert not any(each[key < 0].any() for each in (data["both"], *data["sum"].values()))
    if "by_priority" in options:
        assert buffer.update_priority(key, torch.ones(key.shape)) == (key >= 0).sum()
    with pytest.raises(TypeError, match="without slice_len"):
        buffer.sample(1, pad=True)


@pytest.mark.parametrize("value", [{"a": False}, [False, False], torch.zeros(2), "no", None])
def test_flag_that_is_not_one_bool_is_refused(value):
    writer = (buffer := ReplayBuffer(8, {"id": 0})).writer()
    for name in ("terminated", "truncated"):
        with pytest.raises((ValueError, TypeError), match=name):
            writer.add({"id": 0}, **{name: value})
    for false in (np.False_, 0, [False], torch.tensor(False)):
        writer.add({"id": 0}, terminated=false)
    assert len(buffer) == 4 and buffer.sample(1, slice_len=4, timeout=0)


def test_number_of_envs_needs_a_mode():
    with pytest.raises(ValueError, match="as autoreset"):
        ReplayBuffer(8, {"id": 0}).writer(8)


@pytest.mark.parametrize("key", [("collector", "traj_ids"), ("next", "done")])
def test_window_never_spans_two_trajectories_of_a_collector(key):
    ids = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2])
    marks = ids if key[0] == "collector" else (ids != ids.roll(-1))[:, None]
    batch = TensorDict({"id": ids, key: marks}, [8])
    buffer = ReplayBuffer(32, batch[0])
    buffer.as_torchrl().extend(batch)
    data, keys, _ = buffer.sample(300, slice_len=2)
    assert (data["id"][:, 0] == data["id"][:, 1]).all() and {*keys[:, 0].tolist()} == {
        0,
        1,
        3,
        5,
        6,
    }
