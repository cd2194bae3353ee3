"""A storage is moved into shared memory only where no write to it can be lost."""

import _thread
import contextlib
import ctypes
import gc
import hashlib
import queue
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import (
    DEADLINE,
    MIB,
    eventually,
    group,
    moving,
    processes,
    succeed,
    total,
    via_sync,
    world,
)

import memmap_rpc
from memmap_rpc import is_shared, share
from memmap_rpc._memory import use
from memmap_rpc._util.threads import resting
from memmap_rpc.errors import SharingWarning

WRITERS = (
    lambda tensor: tensor.add_(1),  # The others first let go of the GIL for something else.
    lambda tensor: tensor[1].add_(1),
    lambda tensor: torch.add(tensor[1], 1, out=tensor[1]),
    lambda tensor: tensor.data[1].add_(1),
    lambda tensor: tensor[1].add_(torch.empty(MIB).uniform_().ceil_().clamp_(1, 1)),
)


@contextlib.contextmanager
def in_threads(func, *args, count=1):
    """Calls `func` again and again. Gives a list that gets an item for each call."""
    calls, stop = [], threading.Event()

    def repeat():
        while not stop.is_set():
            func(*args)
            calls.append(None)
            time.sleep(0.001)

    threads = [threading.Thread(target=repeat) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: calls)
        yield calls
    finally:
        stop.set()
        for thread in threads:
            thread.join(DEADLINE)


@pytest.mark.parametrize("write", WRITERS)
def test_share_loses_no_write_of_another_thread(write):
    for _ in range(5):
        tensor = torch.zeros(2, MIB)
        with in_threads(write, tensor) as calls:
            assert is_shared(share(tensor[0]))
        assert tensor[1].unique().tolist() == [len(calls)]


def share_beside_a_watcher():
    """The collector is off for just that time. A thread that waits takes any GIL that is let go."""
    stop, seen, events = threading.Event(), set(), set()

    def share_each_way():
        for tensor in (torch.zeros(50_000), torch.from_numpy(np.zeros(50_000))):
            assert is_shared(share(torch.nn.ParameterList([tensor]))[0])

    def watch():
        resting.add(threading.get_ident())
        while not stop.is_set():
            seen.add(gc.isenabled())

    share_each_way()  # The first move also runs Python code, after its swap.
    _uses = [use(0, 0) for _ in range(200_000)]  # The proof is then long enough for it to ask.
    sys.setswitchinterval(1e-6)
    (thread := threading.Thread(target=watch, daemon=True)).start()
    for _ in range(20):
        share_each_way()
    stop.set()
    thread.join(DEADLINE)
    assert seen == {True}
    resting.clear()
    threading.Thread(target=lambda: time.sleep(DEADLINE), daemon=True).start()
    sys.addaudithook(lambda event, _: gc.isenabled() or events.add(event))
    share_each_way()
    assert events == {"sys._current_frames"}


def test_no_thread_runs_between_the_proof_and_the_end_of_a_move():
    with processes() as start:
        succeed(start(share_beside_a_watcher))


def test_share_loses_no_write_behind_the_generators_mutex():
    for _ in range(5):
        tensor, blocker = torch.full((2, MIB), -1.0), torch.empty(4 * MIB)
        threads = [threading.Thread(target=x.uniform_) for x in (blocker, tensor[1])]
        for thread in threads:
            thread.start()
        share(tensor[0])
        for thread in threads:
            thread.join(DEADLINE)
        assert tensor[1].min() >= 0


@pytest.mark.filterwarnings("ignore:share.. returned a copy")
def test_share_loses_no_step_of_a_fused_optimizer():
    for _ in range(5):
        parameter = torch.nn.Parameter(torch.zeros(4 * MIB))
        parameter.grad = -torch.ones(4 * MIB)
        with in_threads(torch.optim.Adam([parameter], lr=1, fused=True).step) as steps:
            assert is_shared(share(parameter))
        assert parameter.detach().round().unique().tolist() == [len(steps)]


@contextlib.contextmanager
def busy_thread():
    """One long operation that has let go of the GIL."""
    thread = threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha512", b"", b"", 2_000_000))
    thread.start()
    yield
    assert thread.is_alive()
    thread.join(DEADLINE)


def test_share_returns_a_copy_while_another_thread_is_busy():
    tensor, module = torch.ones(5), torch.nn.Linear(2, 2)
    module.tied = module.weight
    with busy_thread():
        shared = share(tensor)
        with pytest.warns(SharingWarning, match="returned a copy of this Linear"):
            duplicate = share(module)
    assert is_shared(shared) and not is_shared(tensor) and torch.equal(shared, tensor)
    assert is_shared(duplicate.weight) and not is_shared(module.weight)
    assert duplicate.tied is duplicate.weight and torch.equal(duplicate.weight, module.weight)


@moving
def test_threads_that_only_wait_keep_nothing_from_moving():
    event, inbox, tensor = threading.Event(), queue.SimpleQueue(), torch.zeros(5)
    threads = [threading.Thread(target=wait) for wait in (event.wait, lambda: inbox.get())]
    for thread in threads:
        thread.start()
    eventually(lambda: share(tensor) is not None and is_shared(tensor))
    event.set()
    inbox.put(None)
    for thread in threads:
        thread.join(DEADLINE)


def move_if_possible(row):
    for _ in range(4):
        assert via_sync(1, total, row) == 0
    share(row)


@world(routes=["own"])
def test_result_of_a_sample_that_is_waiting_is_not_lost():
    buffer, out = memmap_rpc.ReplayBuffer(4, {"x": torch.zeros(MIB)}), torch.zeros(2, 1, MIB)
    thread = threading.Thread(target=lambda: buffer.sample(1, out={"x": out[1]}, timeout=DEADLINE))
    thread.start()
    time.sleep(0.05)
    move_if_possible(out[0])
    buffer.add({"x": torch.ones(MIB)})
    thread.join(DEADLINE)
    assert out[1].unique().tolist() == [1]


@pytest.mark.parametrize("backend", ["memmap", "gloo"])
@world(routes=["own"])
def test_result_of_an_all_reduce_in_flight_is_not_lost_to_a_send(backend, tmp_path):
    joined = memmap_rpc.rpc.rpc_async(1, join_group, (1, backend, tmp_path))
    join_group(0, backend, tmp_path)
    joined.wait()
    buffer = torch.zeros(2, MIB)
    work = dist.all_reduce(buffer[1], async_op=True)
    for _ in range(4):
        assert via_sync(1, total, buffer[0]) == 0
    via_sync(1, add_ones)
    work.wait()
    assert buffer[1].unique().tolist() == [1]
    for rank in (1, 0):
        via_sync(rank, dist.destroy_process_group)


@world(routes=["own"])
def test_result_of_gloos_all_reduce_in_flight_is_not_lost_to_share(tmp_path):
    joined = memmap_rpc.rpc.rpc_async(1, join_group, (1, "gloo", tmp_path))
    join_group(0, "gloo", tmp_path)
    joined.wait()
    buffer, idle = torch.zeros(2, MIB), torch.zeros(2, 3)
    work, rows = dist.all_reduce(buffer[1], async_op=True), [idle[0], idle[1]]
    assert is_shared(share(buffer[0])) and not is_shared(buffer)
    assert is_shared(share(rows[0])) and is_shared(rows[1]) == memmap_rpc._memory.CAN_MOVE
    via_sync(1, add_ones)
    work.wait()
    assert buffer[1].unique().tolist() == [1]
    for rank in (1, 0):
        via_sync(rank, dist.destroy_process_group)


def join_group(rank, backend, folder):
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)


def add_ones():
    dist.all_reduce(torch.ones(MIB))


@group()
def test_result_of_an_all_reduce_in_flight_is_not_lost_to_share(rank):
    buffer = torch.ones(2, MIB)
    time.sleep(0.3 * rank)
    work = dist.all_reduce(buffer[1], async_op=True)
    assert is_shared(share(buffer[0]))
    work.wait()
    assert buffer[1].unique().tolist() == [2]


@moving
def test_reader_of_a_moved_storages_old_buffer_still_reads_true_data():
    def private_bytes():
        return psutil.Process().memory_full_info().uss - memmap_rpc.stats().bytes_pooled

    tensor = torch.arange(16 * MIB, dtype=torch.int32)
    old = (ctypes.c_int32 * len(tensor)).from_address(tensor.data_ptr())
    before = private_bytes()
    eventually(lambda: share(tensor) is not None and is_shared(tensor))
    assert private_bytes() < before - 48 * MIB
    assert np.array_equal(np.frombuffer(old, np.int32), np.arange(16 * MIB))


def share_while_collections_start_threads():
    def start_a_thread(*_):
        if threading.current_thread() is threading.main_thread():
            _thread.start_new_thread(int, ())

    done = threading.Event()
    for _ in range(30):  # Listing their frames makes enough objects to set off a collection.
        threading.Thread(target=done.wait, args=(DEADLINE,)).start()
    gc.callbacks.append(start_a_thread)
    gc.set_threshold(10)
    assert share(torch.ones(4)).sum() == 4
    gc.callbacks.clear()
    done.set()


@moving
def test_collection_during_the_look_at_other_threads_does_not_deadlock():
    """A thread that starts needs the lock that Python holds while it lists the threads' frames."""
    with processes() as start:
        succeed(start(share_while_collections_start_threads))
