"""The runtime by itself: order, limits, shortages and endings."""

import concurrent.futures
import contextlib
import functools
import os
import queue
import resource
import signal
import socket
import threading
import time

import psutil
import pytest
import torch
from harness import (
    DEADLINE,
    add_one,
    die,
    eventually,
    identity,
    in_forked_child,
    kept,
    large,
    processes,
    succeed,
    suspend,
)
from runtimes import WAYS, call, here, remote, runtime, submit, workers
from torch.distributed import rpc

import memmap_rpc
from memmap_rpc._runtime import peer as peer_module
from memmap_rpc._util import deadlines, timer
from memmap_rpc.errors import BrokenError, ClosedError, PeerError

gate = threading.Event()


@pytest.fixture
def caller():
    with runtime("caller") as started:
        yield started


@pytest.fixture
def worker(caller):
    with workers(caller) as start:
        yield start("callee")


@pytest.fixture
def peer(worker):
    return worker[1]


def wait_at_gate(*_):
    assert gate.wait(DEADLINE)


def open_gate():
    gate.set()


def test_two_runtimes_call_each_other_in_one_process_with_torch_rpc_unused(caller):
    with runtime("other") as other:
        for count, way in enumerate(WAYS, 1):
            tensor = memmap_rpc.share(large(count))
            way(caller.peer(other.address, "other"), add_one, tensor)
            way(other.peer(caller.address, "caller"), add_one, tensor)
            assert way(caller.itself, identity, tensor)[0] == count + 2
    assert not rpc.api._is_current_rpc_agent_set()


def follow(number):
    """Ends only after the call before it."""
    turns = kept.setdefault("turns", [threading.Event() for _ in range(300)])
    assert number == 0 or turns[number - 1].wait(DEADLINE)
    turns[number].set()
    return number


def test_call_can_wait_for_any_earlier_one_though_they_outnumber_the_threads(peer):
    started = [(submit, remote)[number % 2](peer, follow, number) for number in range(299)]
    assert call(peer, follow, 299) == 299
    assert [
        each.to_here() if number % 2 else each.wait() for number, each in enumerate(started)
    ] == [*range(299)]


def slow_list():
    time.sleep(0.1)
    return [1]


def append_to(ref):
    ref.local_value().append(2)


def test_use_of_a_ref_waits_for_its_value(peer):
    ref = remote(peer, slow_list)
    call(peer, append_to, ref)
    assert ref.to_here() == [1, 2]


def test_fetch_is_not_held_up_by_a_later_slow_call(peer):
    for pause in (0, 1e-5, 1e-4, 1e-3) * 3:
        ref = remote(peer, identity, pause)
        remote(peer, wait_at_gate)
        time.sleep(pause)
        assert ref.to_here(10) == pause
    call(peer, open_gate)


@pytest.mark.parametrize("ending", ["death", "timeout"])
def test_callbacks_that_wait_for_other_calls_to_the_same_callee_all_end(worker, ending):
    process, peer = worker
    futures = [
        submit(peer, wait_at_gate, timeout=1 if ending == "timeout" else 0) for _ in range(40)
    ]
    # More than there are threads, and each waits for one that fails later.
    chained = [futures[i].then(lambda _, i=i: futures[i + 1].wait()) for i in range(39)]
    if ending == "death":
        process.kill()
    eventually(lambda: all(future.done() for future in chained))
    for future in chained:
        with pytest.raises(RuntimeError, match="died" if ending == "death" else "set timeout"):
            future.wait()


def test_waiter_never_runs_a_callback_that_blocks(peer):
    waited, future = threading.Event(), submit(peer, time.sleep, 0.05)
    chained = future.then(lambda _: waited.wait(10))
    future.wait()
    waited.set()
    assert chained.wait()


def refuse_threads(count):
    """The next `count` threads of this process cannot be started."""
    start, left = threading.Thread.start, [count]

    def refuse(thread):
        if left[0] <= 0:
            return start(thread)
        left[0] -= 1
        raise RuntimeError("can't start new thread")

    threading.Thread.start = refuse


def test_calls_are_answered_after_threads_could_not_be_started(peer):
    call(peer, refuse_threads, 12)
    slow = [submit(peer, wait_at_gate) for _ in range(8)]
    assert submit(peer, open_gate).wait() is None
    assert torch.futures.wait_all(slow) == [None] * 8


def test_calls_to_a_stopped_peer_queue_only_up_to_a_bound(worker):
    (process, peer), data, futures = worker, bytes(100_000), []
    call(peer, int)
    suspend(process.pid)
    for _ in range(167):  # As many as fit in 16 MiB.
        futures.append(submit(peer, len, data))
    for way in WAYS:
        with pytest.raises(RuntimeError, match=r"set timeout \(100 ms\)"):
            way(peer, kept.__setitem__, "late", data, timeout=0.1)
    threading.Timer(0.2, os.kill, (process.pid, signal.SIGCONT)).start()
    assert call(peer, len, data) == 100_000
    assert torch.futures.wait_all(futures) == [100_000] * 167


def test_call_that_had_to_wait_for_room_still_times_out(worker):
    process, peer = worker
    call(peer, int)
    suspend(process.pid)
    for _ in range(167):
        submit(peer, len, bytes(100_000), timeout=0.2)  # The timer runs during the next send.
    threading.Timer(0.4, os.kill, (process.pid, signal.SIGCONT)).start()
    future = submit(peer, wait_at_gate, bytes(100_000), timeout=1.5)
    eventually(future.done)
    with pytest.raises(RuntimeError, match="set timeout"):
        future.wait()


def test_call_that_fails_while_it_waits_for_room_fails_once(worker):
    process, peer = worker
    call(peer, int)
    suspend(process.pid)
    for _ in range(167):
        submit(peer, len, bytes(100_000))
    threading.Timer(0.1, process.kill).start()
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        futures = list(threads.map(lambda _: submit(peer, len, bytes(100_000)), range(8)))
    for future in futures:
        with pytest.raises(BrokenError, match="callee"):
            future.wait()


def test_queued_calls_keep_no_descriptor_each(worker):
    process, peer = worker
    tensors = [memmap_rpc.zeros(1024 << size) for size in range(12)]  # An arena for each.
    futures = [submit(peer, wait_at_gate, tensors[number % 12]) for number in range(600)]
    call(peer, int)
    assert psutil.Process(process.pid).num_fds() < 100
    call(peer, open_gate)
    assert torch.futures.wait_all(futures) == [None] * 600


class SlowToFree:
    def __del__(self):
        wait_at_gate()


def test_destructor_of_a_dropped_value_holds_up_no_call(peer):
    ref = remote(peer, SlowToFree)
    ref._owner.creation_of(ref).wait()
    del ref
    assert call(peer, open_gate, timeout=10) is None


def values_owned():
    return len(here["runtime"].table)


def run_callbacks_that_are_nearly_due():
    ran = queue.SimpleQueue()
    for number in range(5000):
        timer.call_later(number % 100 * 1e-6, functools.partial(ran.put, number))
        assert ran.get(timeout=20) == number


def test_timer_never_sleeps_through_a_callback_that_is_nearly_due():
    with processes() as start:  # Where nothing else wakes the timer.
        succeed(start(run_callbacks_that_are_nearly_due))


def test_drops_are_sent_even_if_the_timer_overtakes_the_thread_that_set_it(caller, monkeypatch):
    call_later = timer.call_later
    monkeypatch.setattr(timer, "call_later", lambda *job: (call_later(*job), time.sleep(0.05)))
    with workers(caller) as start, runtime("onlooker") as onlooker:
        _, peer = start("callee")
        for _ in range(3):
            assert remote(peer, int).to_here() == 0
            eventually(lambda: not call(onlooker.peer(peer.address, "callee"), values_owned))


def early_drops():
    return sum(len(owned.early or ()) for owned in list(here["runtime"].table.owned.values()))


def test_owner_keeps_up_with_a_ref_that_is_forwarded_again_and_again(caller):
    with workers(caller) as start, runtime("onlooker") as onlooker:
        (_, owner), (_, user) = start("owner"), start("user")
        ref = remote(owner, int)
        for _ in range(5000):
            call(user, bool, ref)
        eventually(lambda: call(onlooker.peer(owner.address, "owner"), early_drops) < 500)
        assert ref.to_here() == 0


def test_ref_of_a_closed_runtime_is_refused_and_the_callee_is_not_blamed(peer):
    with runtime("earlier") as earlier:
        ref = earlier.own(1)
    with pytest.raises(ClosedError, match="a group that has been shut down"):
        call(peer, identity, ref)


def shrink_backlog():
    here["runtime"]._listener.listen(1)


def test_full_listen_backlog_does_not_make_a_live_peer_dead(caller, worker):
    process, peer = worker
    call(peer, shrink_backlog)
    suspend(process.pid)
    with contextlib.ExitStack() as stack, runtime("late") as late:
        with pytest.raises(BlockingIOError):
            for _ in range(10):
                sock = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                sock.setblocking(False)
                sock.connect("\0" + peer.address)
        target = late.peer(peer.address, "callee")
        with pytest.raises(RuntimeError, match="set timeout"):
            call(target, int, timeout=0.1)
        assert target.is_alive()
        threading.Timer(0.2, os.kill, (process.pid, signal.SIGCONT)).start()
        assert call(target, int) == 0


def test_idle_connection_closes_and_the_next_call_opens_another(monkeypatch):
    monkeypatch.setattr(peer_module, "_IDLE_SECONDS", 0.05)
    with runtime("caller") as caller, workers(caller) as start:
        process, peer = start("callee")
        callee = psutil.Process(process.pid)
        before = callee.num_fds()
        slow = submit(peer, time.sleep, 0.3)
        assert slow.wait() is None  # A call in flight keeps it open.
        eventually(lambda: not peer.is_connected and callee.num_fds() <= before)
        ref = remote(peer, identity, 7)
        eventually(lambda: not peer.is_connected)
        assert ref.to_here() == 7


def use_up_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    threading.Timer(0.3, resource.setrlimit, (resource.RLIMIT_NOFILE, limits)).start()


def test_connection_is_accepted_once_the_callee_has_descriptors_again(peer):
    call(peer, use_up_descriptors)
    with runtime("late") as late:
        assert call(late.peer(peer.address, "callee"), int) == 0


def test_own_shutdown_and_a_peers_death_raise_different_errors(caller):
    with workers(caller) as start:
        (_, doomed), (_, healthy) = start("doomed"), start("healthy")
        for way in WAYS:
            with pytest.raises(BrokenError, match="doomed") as caught:
                way(doomed, die)
            assert not isinstance(caught.value, ClosedError)
        ref, future = remote(healthy, int), submit(healthy, wait_at_gate)
        caller.close(deadlines.after(DEADLINE))
        for use in (future.wait, ref.to_here, *(lambda w=w: w(healthy, int) for w in WAYS)):
            with pytest.raises(ClosedError, match="healthy.*this process shut down") as caught:
                use()
            assert isinstance(caught.value, PeerError) and not isinstance(caught.value, BrokenError)


def test_forked_child_neither_takes_its_parents_replies_nor_drops_its_refs(peer):
    refs, future = [remote(peer, identity, 7)], submit(peer, wait_at_gate)

    def child():
        for use in (future.wait, refs[0].to_here, lambda: call(peer, int)):
            with pytest.raises(ClosedError):
                use()
        refs.clear()
        time.sleep(0.1)

    in_forked_child(child)()
    call(peer, open_gate)
    assert future.wait() is None and refs[0].to_here(10) == 7


class Interrupt(BaseException):
    pass


def interrupt_again_and_again(address):
    """A signal handler raises anywhere in a call, while another thread's calls must all end."""
    stop, checked, armed = threading.Event(), [], [False]

    def interrupt(*_):
        if armed[0]:
            armed[0] = False
            raise Interrupt

    def bystander():
        while not stop.is_set():
            checked.append(all(way(peer, identity, 5, timeout=10) == 5 for way in WAYS))

    with runtime("interrupted") as caller:
        peer, interrupts = caller.peer(address, "callee"), 0
        call(peer, int)
        (thread := threading.Thread(target=bystander)).start()
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 1e-3, 3.1e-4)
        for number in range(10**9):
            try:
                armed[0] = True
                result = WAYS[number % 3](peer, identity, number, timeout=10)
                armed[0] = False
                assert result == number
            except Interrupt:
                if (interrupts := interrupts + 1) == 2000:
                    break
        signal.setitimer(signal.ITIMER_REAL, 0)
        stop.set()
        thread.join(DEADLINE)
        assert checked and all(checked) and not thread.is_alive()
        eventually(lambda: not caller.is_waiting())


def test_ctrl_c_anywhere_in_a_call_harms_no_other_call(peer):
    with processes() as start:
        succeed(start(interrupt_again_and_again, peer.address))
