"""ReplayBuffer and Weights across processes, some of which are killed."""

import contextlib
import ctypes
import os
import random
import secrets
import signal
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from harness import (
    CALLS,
    DEADLINE,
    eventually,
    has_waiters,
    identity,
    in_forked_child,
    processes,
    succeed,
    world,
)

import memmap_rpc
from memmap_rpc import ReplayBuffer, Weights
from memmap_rpc.errors import Stopped

WIDTH = 3000


def batch(first, count):
    """Rows in which every element is the same, so that a torn one shows."""
    values = torch.arange(first, first + count, dtype=torch.int32)
    return {"wide": values[:, None].expand(-1, WIDTH), "n": values}


def wide_buffer(capacity=64, **options):
    return ReplayBuffer(capacity, {key: rows[0] for key, rows in batch(0, 1).items()}, **options)


def assert_whole(sample):
    assert (sample.data["wide"] == sample.data["n"][..., None]).all() and sample.data["n"].min() > 0


def add_seven(buffer):
    buffer.add({"n": 7})


def add_seven_as_rank(rank, buffer):
    add_seven(buffer)
    return buffer


def test_buffer_travels_through_spawn_multiprocessing_and_fork():
    buffer = ReplayBuffer(9, {"n": 0})
    for returned in memmap_rpc.spawn(add_seven_as_rank, 2, (buffer,), timeout=DEADLINE):
        add_seven(returned)
    with processes() as start:
        succeed(start(add_seven, buffer))
    in_forked_child(lambda: add_seven(buffer))()
    assert len(buffer) == 6


def publish_ones(weights):
    return weights.publish({"w": torch.ones(2)})


@world()
def test_both_travel_through_rpc(tmp_path):
    weights, into = Weights({"w": torch.zeros(2)}), {"w": torch.zeros(2)}
    for buffer in (ReplayBuffer(9, {"n": 0}), ReplayBuffer(9, {"n": 0}, path=tmp_path / "b")):
        for call in CALLS:
            call(1, add_seven, memmap_rpc.by_value(buffer))
            add_seven(call(1, identity, buffer))
            assert call(1, publish_ones, weights) == weights.pull(into)
        assert len(buffer) == 2 * len(CALLS) and into["w"].tolist() == [1, 1]


def draw_into(buffer, results, index):
    results[index] = buffer.sample(20).key


def test_unseeded_processes_draw_different_samples():
    buffer, results = ReplayBuffer(1000, {"n": 0}), memmap_rpc.zeros(3, 20, dtype=torch.long)
    buffer.extend({"n": torch.arange(1000)})
    buffer.sample(1)
    for index in (0, 1):
        in_forked_child(lambda index=index: draw_into(buffer, results, index))()
    draw_into(buffer, results, 2)
    assert len(results.unique(dim=0)) == 3


def hold_by_name(name):
    buffer, weights = ReplayBuffer.attach(name, timeout=DEADLINE), Weights.attach(name)
    publish_ones(weights)
    add_seven(buffer)
    time.sleep(DEADLINE)


def test_name_lasts_as_long_as_any_holder():
    name = f"réplay / {secrets.token_hex(4)}"
    with processes() as start:
        start(hold_by_name, name)  # It waits for the name to appear.
        weights = Weights({"w": torch.zeros(2)}, name=name)
        buffer = ReplayBuffer(9, {"n": 0}, name=name)
        assert buffer.sample(1, timeout=DEADLINE).data["n"] == 7
        buffer.close()
        del weights
        with pytest.raises(FileExistsError, match=name):
            ReplayBuffer(9, {"n": 0}, name=name)
        assert len(ReplayBuffer.attach(name)) == 1 and Weights.attach(name).version == 2
    with pytest.raises(TimeoutError):
        ReplayBuffer.attach(name, timeout=0)
    assert len(ReplayBuffer(9, {"n": 0}, name=name)) == 0


def work_forever(buffer, beats):
    torch.set_num_threads(1)
    with contextlib.suppress(Stopped):
        while True:
            count = random.randint(1, 40)
            keys = buffer.extend(batch(random.randint(1, 10**6), count), priority=random.random())
            buffer.update_priority(keys, torch.rand(count))
            assert_whole(buffer.sample(random.choice((4, 40))))
            beats += 1


def beat(beats):
    before = int(beats)
    eventually(lambda: beats > before + 2)


def test_holders_killed_at_any_moment_block_nobody_and_corrupt_nothing():
    buffer, rng = wide_buffer(alpha=0.6), random.Random(0)
    steady, victim = memmap_rpc.zeros(()), memmap_rpc.zeros(())
    with processes() as start:
        survivor = start(work_forever, buffer, steady)
        for _ in range(25):
            doomed = start(work_forever, buffer, victim)
            beat(victim)
            time.sleep(rng.uniform(0, 0.005))
            doomed.kill()
            beat(steady)
            assert_whole(buffer.sample(64, timeout=DEADLINE))
        buffer.stop()
        succeed(survivor)


def signal_in_mid_copy(buffer, number, folder):
    """The compiled copy faults on its source, half way through a row, and then sends the signal."""
    rows, path = batch(100, 3), folder / "source"
    data = rows["wide"].contiguous().numpy().tobytes()
    path.write_bytes(data)
    source = np.asarray(np.memmap(path, np.int32, "r", shape=(3, WIDTH)))
    os.truncate(path, 4096)

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def on_fault(_):
        os.kill(os.getpid(), number)
        path.write_bytes(data)

    ctypes.CDLL(None).signal(signal.SIGBUS, on_fault)
    buffer.extend({"wide": source, "n": rows["n"]}, priority=1000)


def test_writer_killed_in_mid_copy_leaves_no_half_written_row(tmp_path):
    buffer = wide_buffer(8, alpha=1)
    buffer.extend(batch(1, 8))
    with processes() as start:
        (writer := start(signal_in_mid_copy, buffer, signal.SIGKILL, tmp_path)).join(DEADLINE)
    assert writer.exitcode == -signal.SIGKILL
    sample = buffer.sample(200, timeout=DEADLINE)
    assert_whole(sample)
    assert sample.key.unique().tolist() == [1, 2, 3, 4, 5, 6, 7]
    keys = buffer.extend(batch(9, 8))  # The dead writer's slot is taken over.
    assert keys.tolist() == list(range(11, 19)) and len(buffer) == 8
    assert buffer.sample(8, replace=False).key.sort().values.tolist() == keys.tolist()


def test_writer_stopped_in_mid_copy_blocks_nobody_and_tears_nothing_when_it_wakes(tmp_path):
    buffer = wide_buffer(8, alpha=1)
    buffer.extend(batch(1, 8))
    with processes() as start:
        writer = start(signal_in_mid_copy, buffer, signal.SIGSTOP, tmp_path)
        eventually(lambda: psutil.Process(writer.pid).status() == "stopped")
        for first in range(200, 300, 5):  # Each slot is reused many times.
            keys = buffer.extend(batch(first, 5), priority=1, timeout=0)
            assert buffer.update_priority(keys, 2) == 5
            assert_whole(buffer.sample(50, timeout=0))
            assert_whole(buffer.sample(5, slice_len=5, timeout=0))
        buffer.save(tmp_path / "saved")
        assert len(buffer) == len(ReplayBuffer.load(tmp_path / "saved")) == 7
        os.kill(writer.pid, signal.SIGCONT)
        succeed(writer)
    [everything] = buffer.batches(8)
    assert_whole(everything)
    assert len(buffer) == 8 and {100, 101, 102, 299} <= set(everything.data["n"].tolist())


def test_holders_stopped_at_any_moment_block_nobody_and_corrupt_nothing(tmp_path):
    buffer, rng, beats = wide_buffer(alpha=0.6), random.Random(0), memmap_rpc.zeros(3)
    with processes() as start:
        workers = [start(work_forever, buffer, beats[i]) for i in range(3)]
        for each in beats:
            beat(each)
        for turn in range(60):
            for worker in workers[1:]:
                time.sleep(rng.uniform(0, 0.002))
                os.kill(worker.pid, signal.SIGSTOP)
            beat(beats[0])
            buffer.extend(batch(turn + 1, 30), timeout=0)
            assert_whole(buffer.sample(64, timeout=0))
            for worker in workers[1:]:
                os.kill(worker.pid, signal.SIGCONT)
        buffer.stop()
        succeed(*workers)
    assert len(buffer) == 64


def be_interrupted(buffer, folder):
    """Signals land all over `extend`: first handlers that use the buffer, and then Ctrl-C."""
    handled, onlooker, rng = [], ReplayBuffer.attach(str(folder)), random.Random(0)

    def use_buffer(*_):
        handled.append(len(buffer))
        buffer.extend(batch(5, 2))
        if len(handled) % 100 == 0:
            buffer.save(folder / "saved")
            assert_whole(ReplayBuffer.load(folder / "saved").sample(200))
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-4) * (len(handled) < 500))

    signal.signal(signal.SIGALRM, use_buffer)
    use_buffer()
    while len(handled) < 500:
        buffer.extend(batch(rng.randint(1, 10**6), 3))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    rows = batch(1, 1)
    for _ in range(1000 * (sys.version_info >= (3, 11))):  # Older ones take a signal anywhere.
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-4))
            while True:
                buffer.extend(rows)
        except KeyboardInterrupt:
            assert_whole(onlooker.sample(4, timeout=DEADLINE / 3))


def test_signal_handlers_and_ctrl_c_corrupt_nothing(tmp_path):
    buffer, beats = wide_buffer(alpha=0.6, name=str(tmp_path)), memmap_rpc.zeros(())
    buffer.extend(batch(1, 64))
    with processes() as start:
        rival = start(work_forever, buffer, beats)
        succeed(start(be_interrupted, buffer, tmp_path))
        beat(beats)
        buffer.stop()
        succeed(rival)


def wait_for_rows(buffer):
    with pytest.raises(Stopped):
        buffer.sample(1)


def test_waiting_uses_no_cpu_and_stop_reaches_other_processes():
    buffer = ReplayBuffer(9, {"n": 0})
    with processes() as start:
        waiter = start(wait_for_rows, buffer)
        eventually(lambda: has_waiters(buffer))

        def is_asleep():
            before = psutil.Process(waiter.pid).num_ctx_switches()
            time.sleep(0.5)
            process = psutil.Process(waiter.pid)
            return process.num_ctx_switches() == before and process.status() == "sleeping"

        eventually(is_asleep)
        buffer.stop()
        succeed(waiter)


def test_path_buffer_is_sparse_and_reopens_whole_after_all_holders_were_killed(tmp_path):
    path, beats = tmp_path / "buffer", memmap_rpc.zeros(())
    wide_buffer(10**7, path=path, alpha=0.6).close()  # 120 GB.
    for _ in range(3):
        with processes() as start:
            start(work_on_file, path, beats)
            beat(beats)
        buffer = ReplayBuffer.attach(path=path)
        assert len(buffer) == buffer.stats().inserted > 0
        assert_whole(buffer.sample(500))
        buffer.stop()  # This ends one run, and not the next.
        buffer.close()
    assert path.stat().st_blocks * 512 < 10**9 < path.stat().st_size
    with pytest.raises(FileExistsError, match="buffer"):
        wide_buffer(path=path)
    assert os.listdir(tmp_path) == ["buffer"] and len(ReplayBuffer.attach(path=path))


def work_on_file(path, beats):
    work_forever(ReplayBuffer.attach(path=path), beats)


def save_forever(buffer, path, beats):
    while True:
        buffer.save(path, extra={"beats": int(beats)})
        beats += 1


def test_checkpoints_are_whole_while_writers_run_and_savers_are_killed(tmp_path):
    buffer, path, rng = wide_buffer(1000, alpha=0.6), tmp_path / "checkpoint", random.Random(0)
    written, saved = memmap_rpc.zeros(()), memmap_rpc.zeros(())
    with processes() as start:
        start(work_forever, buffer, written)
        eventually(lambda: buffer.stats().inserted > 1000)
        for _ in range(5):
            saver = start(save_forever, buffer, path, saved)
            beat(saved)
            time.sleep(rng.uniform(0, 0.02))
            saver.kill()
            loaded = ReplayBuffer.load(path)
            assert len(loaded) == 1000 and loaded.extra["beats"] > 0
            assert_whole(loaded.sample(5000))
