"""Workers that are started again, and workers that serve this process."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest
from harness import (
    CONTEXT,
    DEADLINE,
    die,
    eventually,
    processes,
    succeed,
)
from startup.warm_server import fork_from_the_warm_server

import memmap_rpc
from memmap_rpc import rpc
from memmap_rpc.errors import BrokenError, PeerError


def fail_at_first(rank, starts, failures):
    starts[rank] += 1
    if starts[rank] <= failures[rank]:
        if starts[rank] % 2:
            die()
        raise ValueError("as planned")
    return int(starts[rank])


def test_worker_that_dies_or_raises_is_started_again(capfd):
    args = memmap_rpc.zeros(3), (0, 2, 1)
    results = memmap_rpc.spawn(
        fail_at_first, 3, args, torch_rpc=False, restarts=3, timeout=DEADLINE
    )
    said = capfd.readouterr().err
    assert results == [1, 3, 2] and "as planned" in said and "worker2 was killed" in said


@pytest.mark.parametrize(("failures", "name"), [((1, 0), "worker0"), ((0, 3), "worker1")])
def test_death_of_rank_0_or_of_one_too_many_ends_the_run(failures, name):
    args = memmap_rpc.zeros(2), failures
    with pytest.raises(BrokenError, match=f"{name} was killed"):
        memmap_rpc.spawn(fail_at_first, 2, args, torch_rpc=False, restarts=2, timeout=DEADLINE)
    assert multiprocessing.active_children() == []


def test_restarts_need_our_own_rpc_alone():
    with pytest.raises(ValueError, match="torch_rpc=False"):
        memmap_rpc.spawn(abs, 2, restarts=1)


def replace(name):
    old = rpc.rpc_sync(name, os.getpid)
    with pytest.raises(BrokenError):
        rpc.rpc_sync(name, die)
    assert rpc.wait_for_worker(name, timeout=DEADLINE).name == name
    assert rpc.rpc_sync(name, os.getpid) != old


def replace_one_that_only_serves(rank):
    if rank == 0:
        replace("worker1")
        with pytest.raises(RuntimeError, match="could not find destination"):
            rpc.wait_for_worker("nobody")


def test_worker_that_has_returned_and_is_serving_comes_back_too():
    memmap_rpc.spawn(replace_one_that_only_serves, 2, torch_rpc=False, restarts=1, timeout=DEADLINE)


def use_workers():
    fork_from_the_warm_server()
    with memmap_rpc.workers(2, restarts=1) as names:
        assert names == ["worker1", "worker2"] and rpc.get_worker_info().name == "worker0"
        assert rpc.rpc_sync(names[0], lambda: rpc.rpc_sync(0, os.getpid)) == os.getpid()
        replace(names[1])
    with pytest.raises(KeyError), memmap_rpc.workers(1):
        raise KeyError
    with pytest.raises(BrokenError, match="worker1 was killed"), memmap_rpc.workers(1) as names:
        with pytest.raises(PeerError):
            rpc.rpc_sync(names[0], die)
        with pytest.raises(TimeoutError, match="no worker 'worker1' is serving"):
            rpc.wait_for_worker(names[0], timeout=0.1)
    assert multiprocessing.active_children() == []


def test_workers_serve_this_process_until_the_block_ends():
    with processes() as start:
        succeed(start(use_workers))


def kill_and_return(rank):
    if rank == 0:
        os.kill(rpc.rpc_sync(1, os.getpid), signal.SIGKILL)
    return rank


def kill_at_the_end():
    fork_from_the_warm_server()
    for pause in (0, 0.002, 0.01):
        with memmap_rpc.workers(1, restarts=1):
            kill_and_return(0)
            time.sleep(pause)


def test_worker_that_is_killed_as_the_run_ends_takes_a_restart_and_no_more():
    results = memmap_rpc.spawn(kill_and_return, 2, torch_rpc=False, restarts=1, timeout=DEADLINE)
    assert results == [0, 1]
    with processes() as start:
        succeed(start(kill_at_the_end))


def lead(pipe):
    fork_from_the_warm_server()
    with memmap_rpc.workers(2) as names:
        pipe.send([rpc.rpc_sync(name, os.getpid) for name in names])
        os.kill(os.getpid(), signal.SIGKILL)


def test_no_worker_outlives_a_killed_learner():
    ours, theirs = CONTEXT.Pipe()
    with processes() as start:
        start(lead, theirs)
        assert ours.poll(DEADLINE)
        pids = ours.recv()
        eventually(lambda: not any(map(is_running, pids)))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
