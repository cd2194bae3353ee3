"""A program cannot tell the routes apart, except by the clock and by `stats`."""

import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from harness import (
    CALLS,
    DEADLINE,
    ON_THE_RUNTIME,
    TORCHS,
    eventually,
    fragile_world,
    identity,
    kept,
    rpc,
    suspend,
    via_async,
    via_remote,
    via_sync,
    world,
)

import memmap_rpc
from memmap_rpc import _substitutes as substitutes

gate = threading.Event()


def wait_at_gate():
    assert gate.wait(DEADLINE)


def open_gate():
    gate.set()


def routes_of(action):
    before = memmap_rpc.stats()
    action()
    after = memmap_rpc.stats()
    return (
        after.direct_calls - before.direct_calls,
        after.tensorpipe_calls - before.tensorpipe_calls,
    )


def in_context():
    with rpc.autograd.context():
        via_sync(1, int)


def profiled():
    with torch.autograd.profiler_legacy.profile():
        via_sync(1, int)


@world()
def test_stats_count_each_route(route):
    rref = rpc.remote(1, list)
    rref.rpc_sync().copy()  # The first use of a proxy also asks for the type.
    for action in (
        lambda: via_sync(1, int),
        lambda: via_async("worker1", int),
        lambda: via_sync(rpc.get_worker_info(), int),
        lambda: via_sync(1, torch.add, torch.ones(1), 1),
        lambda: via_sync(1, identity, rref),
        lambda: rref.rpc_sync().copy(),
        lambda: rref.rpc_async().copy().wait(),
        lambda: rref.remote().copy().to_here(),
        lambda: via_remote(1, int),
        lambda: via_sync(1, identity, rpc.RRef(1)),
    ):
        assert routes_of(action) == ((1, 0) if route != "tensorpipe" else (0, 1))
    assert routes_of(profiled) == routes_of(in_context) == ((1, 0) if route == "own" else (0, 1))


def raise_it(kind):
    raise kind("as planned")


@world(noisy=True)
def test_futures_are_real_and_chain():
    futures = [rpc.rpc_async(1, identity, (i,)) for i in range(5)]
    assert all(isinstance(future, torch._C.Future) for future in futures)
    assert torch.futures.wait_all(futures) == list(range(5))
    assert [f.wait() for f in torch.futures.collect_all(futures).wait()] == list(range(5))
    # A callback may block on another call to the same worker.
    chained = rpc.rpc_async(1, time.sleep, (0.05,)).then(lambda _: via_async(1, identity, 7))
    assert chained.wait() == 7
    failing = rpc.rpc_async(1, raise_it, (ValueError,))
    with pytest.raises(RuntimeError, match="as planned"):
        failing.then(lambda future: future.wait()).wait()
    with pytest.raises(ValueError, match="as planned"):  # While the first call is still running.
        torch.futures.wait_all([rpc.rpc_async(1, wait_at_gate), failing])
    via_sync(1, open_gate)


class Special(ValueError):
    pass


def exception_of(call, kind):
    with pytest.raises(Exception, match="as planned") as caught:
        call(1, raise_it, kind)
    return caught.type, "in raise_it" in str(caught.value)


@world(noisy=True)
def test_exceptions_have_the_types_that_stock_rpc_gives():
    cases = [(c, k) for c in CALLS for k in (ValueError, TypeError, KeyError, Special, OSError)]
    ours = [exception_of(*case) for case in cases]
    with pytest.raises(RuntimeError, match="SystemExit"):
        via_sync(1, sys.exit)
    via_sync(1, memmap_rpc.disable)
    memmap_rpc.disable()
    assert ours == [exception_of(*case) for case in cases]


@rpc.functions.async_execution
def fail_later():
    future = torch.futures.Future()
    future.set_exception(ValueError("as planned \\n é"))
    return future


@rpc.functions.async_execution
def return_no_future():
    return 1


@world(noisy=True)
def test_failure_of_an_async_function_is_raised_and_never_returned():
    for call in CALLS:
        with pytest.raises((RuntimeError, ValueError), match=r"as planned \\n é"):
            call(1, fail_later)
        with pytest.raises(RuntimeError, match="must return a torch.futures.Future"):
            call(1, return_no_future)


@rpc.functions.async_execution
def relay_a_failure():
    return rpc.rpc_async(1, raise_it, (ValueError,))


@world(noisy=True, routes=TORCHS)
def test_relayed_failure_is_raised_in_a_caller_that_is_not_enabled():
    memmap_rpc.disable()
    for call in CALLS:
        with pytest.raises(ValueError, match="raise_it"):
            call(1, relay_a_failure)


def set_default_timeout(seconds):
    (substitutes if rpc.is_own else rpc)._set_rpc_timeout(seconds)


@world(noisy=True)
def test_default_and_per_call_timeouts():
    via_sync(1, int)
    set_default_timeout(0.2)
    try:
        for call in (via_sync, via_async):
            with pytest.raises(RuntimeError, match=r"timeout \(200 ms\)"):
                call(1, wait_at_gate)
        assert rpc.rpc_sync(1, time.sleep, (0.3,), timeout=0) is None
        assert rpc.rpc_async(1, time.sleep, (0.3,), timeout=DEADLINE).wait() is None
    finally:
        set_default_timeout(DEADLINE)
    via_sync(1, open_gate)
    assert [via_sync(1, identity, i) for i in range(5)] == list(range(5))  # No late reply.


def interrupt(pid):
    os.kill(pid, signal.SIGINT)
    assert gate.wait(DEADLINE)


@fragile_world(routes=ON_THE_RUNTIME)
def test_ctrl_c_ends_a_wait_and_the_next_call_works():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for call in (via_sync, via_async, via_remote):
        with pytest.raises(KeyboardInterrupt):
            call(1, interrupt, os.getpid())
    via_sync(1, open_gate)
    assert via_sync(1, identity, 1) == 1


def bounce(depth):
    return 0 if depth == 0 else 1 + via_sync(1 - rpc.get_worker_info().id, bounce, depth - 1)


@world(routes=ON_THE_RUNTIME)
def test_calls_nest_deeply_through_a_waiting_caller():
    assert bounce(200) == 200


def resources():
    return threading.active_count(), len(os.listdir("/proc/self/fd"))


def after_gate(value):
    wait_at_gate()
    return value


@world(routes=ON_THE_RUNTIME)
def test_ten_thousand_calls_in_flight_use_few_threads_and_descriptors():
    tensor = memmap_rpc.zeros(1)
    before = [resources(), via_sync(1, resources)]
    futures = [rpc.rpc_async(1, after_gate, ((i, tensor),)) for i in range(10_000)]
    during = [resources(), via_sync(1, resources)]
    via_sync(1, open_gate)
    assert [future.wait()[0] for future in futures] == list(range(10_000))
    for (threads, descriptors), (more_threads, more_descriptors) in zip(
        before, during, strict=True
    ):
        assert more_threads - threads <= 20 and more_descriptors - descriptors <= 8


@world()
def test_slow_calls_hold_up_no_other():
    slow = [rpc.rpc_async(1, wait_at_gate) for _ in range(8)]
    assert via_async(1, identity, 1) == via_sync(1, identity, 1) == 1
    assert not any(future.done() for future in slow)
    via_async(1, open_gate)
    torch.futures.wait_all(slow)


@fragile_world(routes=ON_THE_RUNTIME)
def test_rpc_async_does_not_block_on_a_stopped_callee():
    pid = via_async(1, os.getpid)
    suspend(pid)
    futures = [rpc.rpc_async(1, len, (bytes(50_000),)) for _ in range(200)]
    os.kill(pid, signal.SIGCONT)
    assert torch.futures.wait_all(futures) == [50_000] * 200


def append(value):
    kept.setdefault("order", []).append(value)
    time.sleep(0.002)
    kept["order"].append(value)
    return kept["order"]


@fragile_world(num_worker_threads=1, routes=ON_THE_RUNTIME)
def test_worker_with_one_thread_runs_calls_one_at_a_time_and_in_order():
    for value in range(10):
        rpc.rpc_async(1, append, (value,))
    assert via_sync(1, append, 10) == [value // 2 for value in range(22)]


def chain(folder, hops):
    time.sleep(0.1)
    (folder / f"hop{hops}").touch()
    if hops:
        rpc.rpc_async(1 - rpc.get_worker_info().id, chain, (folder, hops - 1))


def start_and_leave(rank, folder, direct):
    memmap_rpc.enable(direct=direct)
    if rank == 0:
        rpc.rpc_async(1, chain, (folder, 3)).then(lambda _: chain(folder / "then", 0))


@pytest.mark.parametrize("direct", [True, False])
def test_graceful_shutdown_waits_for_calls_in_flight(tmp_path, direct, capfd):
    (tmp_path / "then").mkdir()
    memmap_rpc.spawn(start_and_leave, 2, (tmp_path, direct), timeout=DEADLINE)
    assert len(list(tmp_path.rglob("hop*"))) == 5
    assert capfd.readouterr().err == ""


def ends_of(data):
    return len(data), data[:2], data[-2:], data.count(0)


@world(routes=["direct"])
def test_a_gigabyte_of_plain_bytes():
    size, before = 10**9, memmap_rpc.stats().direct_calls
    data = bytes(size - 4).join([b"ab", b"yz"])
    for api in (rpc, memmap_rpc.rpc):  # In one world, the second finds its memory ready.
        assert api.rpc_sync(1, ends_of, (data,)) == (size, b"ab", b"yz", size - 4)
        assert api.rpc_async(1, bytes, (10**7,)).wait() == bytes(10**7)
    assert memmap_rpc.stats().direct_calls == before + 4


def threads_that_a_product_starts():
    matrix, before = torch.from_numpy(np.ones((64, 64), np.float32)), psutil.Process().num_threads()
    torch.mm(matrix, matrix)
    return psutil.Process().num_threads() - before


@world(routes=ON_THE_RUNTIME)
def test_callee_keeps_to_its_workers_number_of_threads():
    via_sync(1, time.sleep, 0.05)
    assert via_sync(1, threads_that_a_product_starts) <= 0


def switch_off_gradients():
    was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    return was_enabled


@world(routes=ON_THE_RUNTIME)
def test_one_call_cannot_switch_off_gradients_for_the_next():
    assert all(call(1, switch_off_gradients) for call in (via_sync, via_async) for _ in range(3))


class Noted:
    def __del__(self):
        kept["freed"] = True


def was_freed():
    return "freed" in kept


@world()
def test_value_of_a_dropped_rref_is_freed():
    rpc.remote(1, Noted)
    eventually(lambda: via_sync(1, was_freed))
