"""One callee with many callers: its threads, its limits, its errors and what it shows."""

import concurrent.futures
import os
import signal
import threading
import time

import pytest
import torch
from harness import (
    CALLS,
    DEADLINE,
    MIB,
    ON_THE_RUNTIME,
    eventually,
    fragile_world,
    kept,
    rpc,
    suspend,
    via_sync,
    world,
)

import memmap_rpc
from memmap_rpc import by_value, errors, parallel
from memmap_rpc._rpc.group import state

gate = threading.Event()


def wait_at_gate(*_):
    assert gate.wait(DEADLINE)


def open_gate():
    gate.set()


def fill_the_threads():
    return [rpc.rpc_async(1, wait_at_gate) for _ in range(16)]


@pytest.mark.parametrize(("nbytes", "limit"), [(64 * MIB, 17), (100_000, 168)])
@world(routes=["own"])
def test_slow_callee_makes_its_caller_wait_at_the_documented_limit(nbytes, limit):
    running, argument = fill_the_threads(), by_value(torch.zeros(nbytes, dtype=torch.uint8))
    running += [rpc.rpc_async(1, len, (argument,)) for _ in range(limit)]
    via_sync(1, int)  # A blocking call still gets through, and its reply follows the callee's word.
    with pytest.raises(RuntimeError, match="timeout.*len on worker1 was still queued"):
        rpc.remote(1, len, (argument,), timeout=0.05)
    via_sync(1, open_gate)
    assert rpc.rpc_async(1, len, (argument,)).wait() == nbytes
    assert torch.futures.wait_all(running)[16:] == [nbytes] * (len(running) - 16)


def large_reply(length):
    assert gate.wait(DEADLINE)
    kept["answered"] = kept.get("answered", 0) + 1
    return bytes(length)


async def large_reply_later(length):
    return large_reply(length)


@rpc.functions.async_execution
def large_reply_by_future(length):
    future = torch.futures.Future()
    thread = kept.setdefault("thread", concurrent.futures.ThreadPoolExecutor(1))
    thread.submit(lambda: future.set_result(large_reply(length)))
    return future


def request_replies(to, func, count, length):
    kept["calls"] = [rpc.rpc_async(to, func, (length,)) for _ in range(count)]


def lengths_of_replies():
    return {len(each) for each in torch.futures.wait_all(kept["calls"])}


def stop_a_caller(func, pid, count=250, length=100_000):
    via_sync(2, request_replies, 0, func, count, length)
    suspend(pid)
    gate.set()
    try:
        eventually(lambda: kept.get("answered") == count)
        assert via_sync(1, via_sync, 0, func, 3) == bytes(3)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert via_sync(2, lengths_of_replies) == {length}


@pytest.mark.parametrize("func", [large_reply_later, large_reply_by_future])
@world(3, routes=["own"])
def test_stopped_caller_with_unread_replies_delays_only_itself(func):
    stop_a_caller(func, via_sync(2, os.getpid))


@fragile_world(3, routes=["own"], num_worker_threads=1)
def test_stopped_caller_does_not_stall_a_worker_with_one_thread():
    stop_a_caller(large_reply, via_sync(2, os.getpid))


@rpc.functions.async_execution
def answered_by_hand():
    return kept.setdefault("future", torch.futures.Future())


@fragile_world(routes=["own"])
def test_work_that_comes_after_the_threads_have_ended_is_done():
    runtime, call = state.group.runtime, rpc.rpc_async(0, answered_by_hand)
    eventually(lambda: "future" in kept)
    rpc.shutdown(graceful=False)
    eventually(lambda: not any("executor" in each.name for each in threading.enumerate()))
    kept["future"].set_result(None)
    eventually(lambda: not runtime.executor.unfinished)  # A graceful shutdown waits for that.
    eventually(call.then(id).done)
    for task in (*[gate.wait] * 4, gate.set):
        runtime.executor.submit(task)
    eventually(lambda: not runtime.executor.unfinished)


def meet():
    parallel.barrier(timeout=DEADLINE / 2)


@world(routes=ON_THE_RUNTIME)
def test_barrier_does_not_queue_behind_the_programs_calls():
    calls = [*fill_the_threads(), rpc.rpc_async(1, int)]
    (other := threading.Thread(target=via_sync, args=(1, meet))).start()
    meet()
    other.join(DEADLINE)
    via_sync(1, open_gate)
    torch.futures.wait_all(calls)


class Holder:
    def linger(self):
        wait_at_gate()


@world(routes=ON_THE_RUNTIME)
def test_timeout_says_what_ran_where_and_whether_it_had_started():
    with pytest.raises(RuntimeError, match="timeout.*wait_at_gate on worker1 was still running"):
        rpc.rpc_sync(1, wait_at_gate, timeout=0.5)
    holder = rpc.remote(1, Holder)
    with pytest.raises(RuntimeError, match="timeout.*linger on worker1"):
        holder.rpc_sync(timeout=0.5).linger()
    calls = fill_the_threads()
    with pytest.raises(RuntimeError, match="timeout.*open_gate on worker1 was still queued"):
        rpc.rpc_async(1, open_gate, timeout=0.05).wait()
    via_sync(1, open_gate)
    torch.futures.wait_all(calls)


@world(routes=["tensorpipe"], noisy=True)
def test_timeout_over_tensorpipe_names_the_call_too():
    for wait in (rpc.rpc_sync, lambda *args, **options: rpc.rpc_async(*args, **options).wait()):
        with pytest.raises(RuntimeError, match="timeout.*wait_at_gate on worker1"):
            wait(1, wait_at_gate, timeout=0.05)
    via_sync(1, open_gate)


def fail_with(kind):
    raise kind("as planned")


@rpc.functions.async_execution
def fail_later(kind):
    (future := torch.futures.Future()).set_exception(kind("as planned"))
    return future


@world(noisy=True)
def test_errors_of_the_library_arrive_as_their_class():
    for kind in (errors.Stopped, errors.FormatError, errors.OutOfMemoryError):
        for call in CALLS:
            for func in (fail_with, fail_later):
                with pytest.raises(kind, match="as planned"):
                    call(1, func, kind)


def calls_of(stats):
    return [(call.state, call.function, call.worker) for call in stats.calls]


@world(routes=ON_THE_RUNTIME)
def test_stats_list_the_calls_that_have_not_ended():
    calls = [*fill_the_threads(), rpc.rpc_async(1, open_gate)]
    expected = [("running", "wait_at_gate", "worker0")] * 16
    expected += [("queued", "open_gate", "worker0"), ("running", "stats", "worker0")]
    eventually(lambda: calls_of(via_sync(1, memmap_rpc.stats)) == expected)
    time.sleep(0.01)
    assert calls_of(own := memmap_rpc.stats())[-1] == ("waiting", "open_gate", "worker1")
    assert len(own.calls) == 17 and DEADLINE > own.calls[0].age >= own.calls[-1].age > 0.01
    via_sync(1, open_gate)
    torch.futures.wait_all(calls)
    assert memmap_rpc.stats().calls == () and len(via_sync(1, memmap_rpc.stats).calls) == 1


@world(routes=ON_THE_RUNTIME, noisy=True)
def test_profiler_has_an_event_for_each_call():
    with torch.profiler.profile(acc_events=True) as profile:
        via_sync(1, open_gate)
        rpc.rpc_async(1, open_gate).wait()
        rpc.remote(1, open_gate).to_here()
    assert [event.name for event in profile.events() if event.name.startswith("memmap_rpc")] == [
        f"memmap_rpc::{how}#open_gate(worker0 -> worker1)" for how in ("rpc_sync", "send", "remote")
    ]


def note_thread():
    kept.setdefault("order", []).append(threading.get_ident())


def call_many(count):
    torch.futures.wait_all([rpc.rpc_async(0, note_thread) for _ in range(count)])


@fragile_world(5, routes=["own"])
def test_quick_calls_of_many_callers_need_few_threads():
    torch.futures.wait_all([rpc.rpc_async(rank, call_many, (2000,)) for rank in range(1, 5)])
    assert len(kept["order"]) == 8000 and len({*kept["order"]}) < 16
