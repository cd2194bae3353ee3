"""Moving a storage into shared memory loses no write that another thread makes to it."""

import hashlib
import threading
import time

import pytest
import torch
from harness import DEADLINE, MIB, ON_THE_RUNTIME, add_one, adopting, total, via_sync, world

import memmap_rpc
from memmap_rpc import is_shared, share
from memmap_rpc._memory import adoption

pytestmark = adopting

WRITERS = {
    "a new view each time": lambda tensor, row, _: tensor[row].add_(1),
    "a lasting view": lambda _, __, view: view.add_(1),
    "out=": lambda _, __, view: torch.add(view, 1, out=view),
    "through .data": lambda _, __, view: view.data.add_(1),
}


def count_while(move, write, rows=4, length=MIB):
    """Threads keep adding to their own rows while `move` gets one more. Returns the tensor."""
    tensor, counts, stop = torch.zeros(rows + 1, length), [0] * rows, threading.Event()

    def keep_adding(row, view):
        while not stop.is_set():
            write(tensor, row, view)
            counts[row] += 1

    threads = [threading.Thread(target=keep_adding, args=(r, tensor[r])) for r in range(rows)]
    for thread in threads:
        thread.start()
    time.sleep(0.01)
    move(tensor[rows])
    stop.set()
    for thread in threads:
        thread.join(DEADLINE)
    assert [row.unique().tolist() for row in tensor[:rows]] == [[count] for count in counts]
    return tensor


@world(routes=ON_THE_RUNTIME)
def test_sending_one_row_loses_no_write_to_the_others_and_shares_it():
    for write in WRITERS.values():
        for _ in range(3):
            tensor = count_while(lambda row: via_sync(1, add_one, row), write)
            assert (tensor[-1] == 1).all() and is_shared(tensor)
            assert is_shared(count_while(share, write))


@world(routes=ON_THE_RUNTIME)
def test_no_write_is_lost_when_the_writer_sleeps_while_its_helper_threads_work():
    torch.set_num_threads(8)  # With more helpers than cores, OpenMP sleeps at its barriers.
    for _ in range(10):
        assert is_shared(count_while(share, WRITERS["a lasting view"], rows=1, length=4 * MIB))


def keep_adding_through_data(tensor, counts, stop):
    while not stop.is_set():
        tensor.data[:16].add_(1)
        counts.append(1)
        time.sleep(1e-4)


def test_no_write_is_lost_that_leaves_neither_a_view_nor_a_version_behind():
    for _ in range(10):
        tensor, counts, stop = torch.empty(4 * MIB).mul(0).nan_to_num(), [], threading.Event()
        thread = threading.Thread(target=keep_adding_through_data, args=(tensor, counts, stop))
        thread.start()
        time.sleep(0.005)
        assert is_shared(share(tensor))
        stop.set()
        thread.join(DEADLINE)
        assert tensor[0] == len(counts)


@world(routes=ON_THE_RUNTIME, noisy=True)
def test_storage_is_copied_and_counted_if_another_thread_stays_busy():
    adoption._PATIENCE_SECONDS = 0.02
    tensor = torch.ones(2, MIB)
    # One long operation that has let go of the GIL.
    busy = threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha512", b"", b"", 3_000_000))
    busy.start()
    time.sleep(0.02)
    assert via_sync(1, total, tensor[0]) == MIB and not is_shared(tensor)
    assert memmap_rpc.stats().fallbacks == {adoption.BUSY: 1}
    with pytest.raises(RuntimeError, match="another thread was computing"):  # As a warning.
        via_sync(1, add_one, tensor[0])
    via_sync(1, add_one, fresh := torch.empty(MIB).mul(0).nan_to_num())  # No thread can have it.
    assert is_shared(fresh) and busy.is_alive()
    busy.join(DEADLINE)
    via_sync(1, add_one, tensor[0])
    assert tensor[:, 0].tolist() == [2, 1]
