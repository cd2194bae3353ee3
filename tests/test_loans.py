"""A large plain argument is lent for the call, whichever way it travels."""

import asyncio
import functools
import io
import os
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from harness import (
    CALLS,
    DEADLINE,
    MIB,
    add_one,
    eventually,
    fragile_world,
    get_kept,
    identity,
    in_forked_child,
    keep,
    kept,
    kept_total,
    kill,
    large,
    live_bytes,
    moving,
    rpc,
    total,
    via_sync,
    world,
)
from tensordict import MemoryMappedTensor

import memmap_rpc
from memmap_rpc import is_shared
from memmap_rpc._memory import CAN_MOVE
from memmap_rpc.errors import PeerError, SharingError

WIDTH = MIB // 4  # A row of this many floats is large.


def moved(tensor):
    """Lend it often enough that, where torch can, it lies in shared memory."""

    def is_lent_without_a_copy():
        copied = memmap_rpc.stats().bytes_copied
        via_sync(1, len, tensor)
        return memmap_rpc.stats().bytes_copied == copied

    if CAN_MOVE:  # A move is put off while a thread of TensorPipe's is still busy.
        eventually(is_lent_without_a_copy)
    return tensor


def each_way(rows=1):
    """Zeros that will be mirrored, that have been moved, and that can never be moved."""
    yield torch.zeros(rows, WIDTH)
    yield moved(torch.zeros(rows, WIDTH))
    yield torch.from_numpy(np.zeros((rows, WIDTH), np.float32))


def loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def values(tensor):
    low, high = tensor.aminmax()  # Sorting them all is slow.
    return [low.item()] if low == high else tensor.flatten().unique_consecutive().unique().tolist()


def through_data(x):
    x.data.add_(1)


def through_numpy(x):
    x.numpy()[...] += 1


def through_fused_optimizer(x):
    parameter = torch.nn.Parameter(x)
    parameter.grad = -torch.ones_like(x)
    torch.optim.SGD([parameter], lr=1, fused=True).step()


def through_another_worker(x):
    via_sync(0, through_data, x[0, :5])
    via_sync(1, add_one, x[0, 5:])


async def after_an_await(x):
    await asyncio.sleep(0.001)
    x += 1


@memmap_rpc.rpc.functions.async_execution
def in_another_thread(x):
    future = torch.futures.Future()
    threading.Timer(0.001, lambda: future.set_result(add_one(x))).start()
    return future


def check_that_writes_arrive(to):
    writers = add_one, through_data, through_numpy, through_another_worker, in_another_thread
    huge = torch.zeros(80, WIDTH)
    for row, call in enumerate(CALLS, 7):
        for tensor in (*each_way(), loaded(torch.zeros(1, WIDTH)), huge[row : row + 1]):
            for count, write in enumerate(writers, 1):
                call(to, write, tensor)
                assert values(tensor) == [count], write
            assert type(tensor) is torch.Tensor and not is_shared(tensor)
    assert total(huge) == len(CALLS) * len(writers) * WIDTH


@world()
def test_write_arrives_however_it_is_made_and_wherever_the_tensor_lies():
    check_that_writes_arrive(1)
    check_that_writes_arrive(0)
    for tensor in each_way():
        via_sync(1, through_fused_optimizer, tensor)
        assert values(tensor) == [1]
    assert memmap_rpc.stats().fallbacks == {}


@world(routes=["direct", "own"])
def test_loan_lasts_until_a_coroutine_ends():
    for call in CALLS:
        for tensor in each_way():
            call(1, after_an_await, tensor)
            assert values(tensor) == [1]


@moving
@world()
def test_reused_argument_is_no_longer_copied():
    for call in CALLS:
        tensor = moved(torch.zeros(3, WIDTH))
        copied = memmap_rpc.stats().bytes_copied
        call(1, add_one, tensor)
        call(1, add_one, tensor[1])
        assert memmap_rpc.stats().bytes_copied == copied and tensor[:, 0].tolist() == [1, 2, 1]


def describe(x):
    return isinstance(x, MemoryMappedTensor), is_shared(x)


def describe_kept():
    return [describe(x) for x in kept["x"]]


def keep_with_aliases(x):
    kept["x"] = x, x.detach(), x[0]
    return describe(x)


@world()
def test_it_is_a_memory_mapped_tensor_only_during_the_call():
    for tensor in each_way():
        assert via_sync(1, keep_with_aliases, tensor) == (True, True)
        assert via_sync(1, describe_kept) == [(False, False)] * 3


def write_and_keep(x):
    x += 1
    keep(x)


def add_to_kept(amount):
    kept["x"] += amount


def check_that_kept_tensors_are_independent(to):
    for call in CALLS:
        for tensor in each_way():
            call(to, write_and_keep, tensor)
            tensor += 10
            via_sync(to, add_to_kept, 100)
            assert values(tensor) == [11] and values(via_sync(to, get_kept)) == [101]
            call(to, add_one, tensor)
            assert values(tensor) == [12] and values(via_sync(to, get_kept)) == [101]
            returned = call(to, identity, tensor)
            tensor += 1
            assert values(returned) == [12]


@world()
def test_what_the_callee_keeps_or_returns_is_its_own():
    check_that_kept_tensors_are_independent(1)
    check_that_kept_tensors_are_independent(0)


def append(x):
    kept.setdefault("all", []).append(x)


def all_kept():
    return [values(x) for x in kept.pop("all")]


@world()
def test_refilled_buffer_that_is_kept_keeps_each_filling():
    for buffer in each_way():
        for number in range(8):
            CALLS[number % len(CALLS)](1, append, buffer.fill_(number))
        assert via_sync(1, all_kept) == [[number] for number in range(8)]


def kept_state():
    return [values(x) for x in kept["x"].state_dict().values()]


@world()
def test_kept_module_stays_as_it_was_sent_while_its_sender_trains_on():
    module = torch.nn.Linear(1024, 1024, bias=False)
    module.register_buffer("statistics", moved(torch.ones(MIB)))
    torch.nn.init.ones_(module.weight)
    via_sync(1, keep, module)
    for tensor in module.state_dict().values():
        tensor += 1
    assert via_sync(1, kept_state) == [[1], [1]]


def new_optimizer():
    parameter = torch.nn.Parameter(large())
    parameter.grad = large(1)
    return torch.optim.SGD([parameter], lr=1, momentum=1)


def load_optimizer(state):
    kept["x"] = new_optimizer()
    kept["x"].load_state_dict(state)


def step(optimizer=None):
    optimizer = optimizer or kept["x"]
    optimizer.step()
    return values(optimizer.state_dict()["state"][0]["momentum_buffer"])


@world(3)
def test_each_worker_that_keeps_an_optimizers_state_has_its_own():
    for prepare in (identity, moved):
        step(optimizer := new_optimizer())
        state = optimizer.state_dict()
        prepare(state["state"][0]["momentum_buffer"])
        torch.futures.wait_all([rpc.rpc_async(to, load_optimizer, (state,)) for to in (1, 2)])
        assert [via_sync(1, step), via_sync(2, step), step(optimizer)] == [[2]] * 3


def scale_by_weight(x):
    return (x * kept.setdefault("weight", torch.ones(WIDTH, requires_grad=True))).sum()


def weights_gradient(context):
    return values(rpc.autograd.get_gradients(context)[kept["weight"]])


@world()
def test_buffer_that_is_refilled_in_an_autograd_context_gives_the_right_gradient():
    for buffer in each_way():
        with rpc.autograd.context() as context:
            first = via_sync(1, scale_by_weight, buffer.fill_(1))
            second = via_sync(1, scale_by_weight, buffer.fill_(3))
            rpc.autograd.backward(context, [first + second])
            assert via_sync(1, weights_gradient, context) == [4]


@world()
def test_callers_autograd_notices_a_write_and_only_a_write():
    for call in CALLS:
        for tensor in each_way():
            loss = (torch.ones(WIDTH, requires_grad=True) * tensor).sum()
            call(1, total, tensor)
            loss.backward(retain_graph=True)
            call(1, add_one, tensor)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def write_and_fail(x):
    x += 1
    raise ValueError("as planned")


@world(noisy=True)
def test_write_arrives_though_the_function_then_raises():
    for call in CALLS:
        for tensor in each_way():
            with pytest.raises(ValueError, match="(?s)On WorkerInfo.*as planned"):
                call(1, write_and_fail, tensor)
            assert values(tensor) == [1]


gate = threading.Event()


def write_at_gate(x, index=...):
    kept["waiting"] = kept.get("waiting", 0) + 1
    assert gate.wait(DEADLINE)
    x[index] += 1
    kept["waiting"] -= 1


def open_gate(count):
    eventually(lambda: kept.get("waiting") == count)
    gate.set()
    eventually(lambda: kept["waiting"] == 0)
    gate.clear()


def check_that_calls_in_flight_merge(to):
    for tensor in each_way(4):
        whole, column = (tensor, (0, 0)), (tensor[:, 1::4], ...)
        sends = whole, (tensor, (0, 2)), column, (tensor[:, 3::4], 1), (tensor[2], 4)
        calls = [rpc.rpc_async(to, write_at_gate, args) for args in sends]
        via_sync(to, open_gate, len(calls))
        torch.futures.wait_all(calls)
        expected = torch.zeros(4, WIDTH)
        for index in ((0, 0), (0, 2), (..., slice(1, None, 4)), (1, slice(3, None, 4)), (2, 4)):
            expected[index] += 1
        assert torch.equal(tensor, expected)


@world()
def test_calls_in_flight_with_one_storage_merge_their_writes():
    check_that_calls_in_flight_merge(1)


def write_first_at_gate(x, _):
    write_at_gate(x)


@world()
def test_callers_own_writes_between_the_lent_elements_survive():
    for tensor in each_way(3):
        for func, args in (
            (write_at_gate, (tensor[::2],)),
            (write_first_at_gate, (tensor[0], tensor[2])),
        ):
            call = rpc.rpc_async(1, func, args)
            tensor[1] += 5
            via_sync(1, open_gate, 1)
            call.wait()
        assert [values(row) for row in tensor] == [[2], [10], [1]]


@world()
def test_writes_that_cannot_be_merged_raise():
    tensor = torch.from_numpy(np.zeros((2, WIDTH), np.float32))
    calls = [rpc.rpc_async(1, write_at_gate, (view,)) for view in (tensor, tensor[0])]
    via_sync(1, open_gate, 2)
    with pytest.raises(RuntimeError, match="changed the same elements"):
        torch.futures.wait_all(calls)
    eventually(lambda: all(call.done() for call in calls))
    call = rpc.rpc_async(1, write_at_gate, (tensor,))
    tensor.fill_(7)
    via_sync(1, open_gate, 1)
    with pytest.raises(RuntimeError, match=r"shape \(2, 262144\).*changed the same elements"):
        call.wait()
    assert values(tensor) == [7]


@world()
def test_write_to_read_only_memory_raises(tmp_path):
    np.save(tmp_path / "data.npy", np.ones(WIDTH, np.float32))
    with pytest.warns(UserWarning, match="not writable"):
        tensor = torch.from_numpy(np.load(tmp_path / "data.npy", mmap_mode="r"))
    for call in CALLS:
        assert call(1, total, tensor) == WIDTH
        with pytest.raises(RuntimeError, match="read-only"):
            call(1, add_one, tensor)
    holder = rpc.rpc_async(1, write_at_gate, (tensor,))  # It keeps their common copy in use.
    with pytest.raises(RuntimeError, match="read-only"):
        via_sync(1, add_one, tensor)
    assert via_sync(1, total, tensor) == WIDTH
    via_sync(1, open_gate, 1)
    with pytest.raises(RuntimeError, match="read-only"):
        holder.wait()


def time_out(tensor, index=...):
    with pytest.raises(RuntimeError, match="timeout"):
        rpc.rpc_sync(1, write_at_gate, (tensor, index), timeout=0.2)


@world(noisy=True)
def test_nothing_is_written_after_a_timeout():
    for tensor in each_way():
        time_out(tensor)
        via_sync(1, open_gate, 1)
        via_sync(1, add_one, tensor)
        assert values(tensor) == [1]
    del tensor
    eventually(lambda: live_bytes() + via_sync(1, live_bytes) == 0)


@world(noisy=True)
def test_timeout_spares_another_call_unless_both_have_the_same_bytes():
    for tensor in each_way(2):
        other = rpc.rpc_async(1, write_at_gate, (tensor[1],))
        time_out(tensor[0])
        via_sync(1, open_gate, 2)
        other.wait()
        assert [values(row) for row in tensor] == [[0], [1]]
    for tensor in each_way():
        other = rpc.rpc_async(1, write_at_gate, (tensor, (0, 0)))
        time_out(tensor, (0, 1))
        via_sync(1, open_gate, 2)
        with pytest.raises(RuntimeError, match="timed out"):
            other.wait()
        assert values(tensor) == [0]


@fragile_world(3)
def test_tensor_is_whole_and_can_be_lent_again_when_its_callee_is_killed():
    tensors = list(each_way())
    calls = [rpc.rpc_async(2, write_at_gate, (tensor,)) for tensor in tensors]
    kill(2)
    for call, tensor in zip(calls, tensors, strict=True):
        with pytest.raises(PeerError, match="worker2"):
            call.wait()
        via_sync(1, add_one, tensor)
        assert values(tensor) == [1]


@fragile_world(3)
def test_tensor_is_freed_when_the_callee_of_its_remote_is_killed():
    for tensor in (tensors := [large(), large()]):
        rpc.remote(2, write_at_gate, (tensor,))
    references = list(map(weakref.ref, tensors))
    eventually(lambda: via_sync(2, waiting_at_gate) == 2)
    kill(2)
    del tensor, tensors
    eventually(lambda: not live_bytes() and all(each() is None for each in references))


def waiting_at_gate():
    return kept.get("waiting")


def check_fork(tensor):
    """Neither a child's writes nor its parent's later ones reach the other."""
    before, (reader, writer) = tensor.clone(), os.pipe()

    def child():
        os.read(reader, 1)
        assert torch.equal(tensor, before)
        tensor.fill_(-1)

    wait = in_forked_child(child)
    tensor += 1
    os.write(writer, b".")
    wait()
    assert torch.equal(tensor, before + 1)


def check_fork_of_kept():
    check_fork(kept["x"])


@world()
def test_forked_child_has_its_own_plain_tensors():
    check_fork(via_sync(1, large))
    for tensor in each_way():
        via_sync(1, check_fork, tensor)  # During the loan.
        check_fork(tensor)
        via_sync(1, write_and_keep, tensor)
        via_sync(1, check_fork_of_kept)
        assert values(tensor) == [3] and via_sync(1, kept_total) == 4 * WIDTH


@world()
def test_fork_during_a_call_changes_nothing_for_the_caller():
    for tensor in each_way():
        call = rpc.rpc_async(1, write_at_gate, (tensor,))
        in_forked_child(functools.partial(tensor.fill_, -1))()
        via_sync(1, open_gate, 1)
        call.wait()
        assert values(tensor) == [1]


def grow(tensor):
    """Returns whether it has grown and kept its values, and harmed no neighbour."""
    neighbours, length = [memmap_rpc.zeros(WIDTH) for _ in range(3)], tensor.numel()
    before = tensor.clone()
    tensor.resize_(3 * length)[length:].fill_(9)
    has_kept_values = torch.equal(tensor[:length], before)
    torch.ones(5 * length, out=tensor.resize_(0))
    return has_kept_values and total(tensor) == 5 * length and not any(map(torch.any, neighbours))


def grow_kept():
    return grow(kept["x"])


@world()
def test_tensor_that_was_sent_or_kept_can_grow():
    assert grow(via_sync(1, large))
    for tensor in (torch.zeros(WIDTH), moved(torch.zeros(WIDTH))):
        via_sync(1, keep, tensor)
        assert via_sync(1, grow_kept)
    tensor = moved(large(4)).resize_(2 * WIDTH)
    tensor[WIDTH:] = 4
    via_sync(1, add_one, tensor)
    assert values(tensor) == [5]


def grow_by_out(x):
    torch.ones(4 * WIDTH, out=x.resize_(0))


def grow_by_resize(x):
    x.resize_(4 * WIDTH)


@world(noisy=True)
def test_callee_that_grows_a_lent_or_shared_tensor_raises_and_overwrites_nothing():
    for tensor in (*each_way(), memmap_rpc.zeros(WIDTH)):
        neighbour = memmap_rpc.zeros(WIDTH)
        for func in (grow_by_out, grow_by_resize):
            with pytest.raises(RuntimeError, match="cannot grow|has grown|storage grow"):
                via_sync(1, func, tensor)
        assert not tensor.any() and not neighbour.any()
    grow_by_out(tensor)
    assert not is_shared(tensor) and not neighbour.any()
    with pytest.raises(SharingError, match="has left its shared memory"):
        via_sync(1, total, tensor)


@world()
def test_send_loses_no_write_of_another_thread():
    def keep_writing(row, counts, stop):
        while not stop.is_set():
            row.uniform_()
            row.fill_(len(counts))
            counts.append(values(row) == [len(counts)])

    for tensor in each_way(2):
        counts, stop = [], threading.Event()
        thread = threading.Thread(target=keep_writing, args=(tensor[1], counts, stop))
        thread.start()
        for _ in range(8):
            via_sync(1, add_one, tensor[0])
            time.sleep(0.002)
        stop.set()
        thread.join(DEADLINE)
        assert counts and all(counts) and values(tensor[0]) == [8]


class WatchedFuture(torch.futures.Future):
    def __init__(self):
        super().__init__()
        self.is_watched = threading.Event()

    def add_done_callback(self, callback):
        super().add_done_callback(callback)
        self.is_watched.set()


@memmap_rpc.rpc.functions.async_execution
def answer_and_write_on(x):
    def work():
        assert future.is_watched.wait(DEADLINE)
        future.set_result(add_one(x))
        x.mul_(100)

    future = WatchedFuture()
    threading.Thread(target=work).start()
    return future


def check_that_late_writes_stay_with_the_callee(to):
    for call in CALLS:
        for tensor in each_way(8):
            call(to, answer_and_write_on, tensor)
            assert values(tensor) == [1]


@world()
def test_write_after_the_future_has_completed_stays_with_the_callee():
    check_that_late_writes_stay_with_the_callee(1)


def read_for(x, seconds):
    time.sleep(seconds)
    return float(x[0, 0])


@world(noisy=True)
def test_reader_is_unharmed_while_another_call_with_its_tensor_times_out():
    for _ in range(3):
        tensor = moved(torch.zeros(32, WIDTH))
        late = rpc.rpc_async(1, read_for, (tensor, 0.4), timeout=0.1)
        readers = [rpc.rpc_async(1, read_for, (tensor, 0.09 + 0.005 * n)) for n in range(10)]
        assert torch.futures.wait_all(readers) == [0] * 10
        with pytest.raises(RuntimeError, match="timeout"):
            late.wait()


@world()
def test_resizing_an_argument_during_its_call_raises():
    for tensor in (large(), moved(large())):
        call = rpc.rpc_async(1, write_at_gate, (tensor,))
        eventually(lambda: via_sync(1, get_kept_count) == 1)
        tensor.resize_(2 * WIDTH)
        via_sync(1, open_gate, 1)
        with pytest.raises(RuntimeError, match="resized or moved"):
            call.wait()


def get_kept_count():
    return kept.get("waiting")


def move_and_add(x, amount):
    x.share_memory_().data.add_(amount)


@world(noisy=True)
def test_unseen_write_to_a_storage_that_the_callee_has_moved_raises():
    for tensor in each_way():
        via_sync(1, move_and_add, tensor, 0)
        with pytest.raises(RuntimeError, match="grown or moved"):
            via_sync(1, move_and_add, tensor, 1)


def share_kept():
    return is_shared(memmap_rpc.share(kept["x"])) and is_shared(kept["x"])


@moving
@world()
def test_tensor_that_was_lent_or_kept_can_still_be_shared_in_place():
    via_sync(1, keep, moved(large(2)))
    eventually(lambda: via_sync(1, share_kept))
    tensors = moved(large(2)), via_sync(1, large, 2)
    in_forked_child(int)()
    for tensor in tensors:
        eventually(lambda tensor=tensor: memmap_rpc.share(tensor).data_ptr() == tensor.data_ptr())
        via_sync(1, add_one, tensor[:3])
        assert tensor[:4].tolist() == [3, 3, 3, 2]
