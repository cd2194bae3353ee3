"""spawn, init, and the life of a group."""

import contextlib
import datetime
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from harness import (
    CONTEXT,
    DEADLINE,
    EXAMPLES,
    add_one,
    die,
    eventually,
    fragile_world,
    free_port,
    join,
    large,
    processes,
    python,
    succeed,
    torchrun,
    via_async,
    via_sync,
    world,
)
from startup.warm_server import fork_from_the_warm_server
from torch.distributed import rpc
from torch.nn.parallel import DistributedDataParallel

import memmap_rpc
from memmap_rpc._launch import environment, rendezvous_file
from memmap_rpc._rpc import lifetime
from memmap_rpc._runtime import collect_all_hook
from memmap_rpc._torch_rpc import internals
from memmap_rpc._torch_rpc.group import state
from memmap_rpc._torch_rpc.lifetime import join_locally
from memmap_rpc.errors import MemmapRpcError, PeerError, UnsupportedError


def introduce(rank, shared, plain, queue):
    shared[rank] = rank + 1
    plain += 1
    queue.put(rank)
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::1"}
    assert os.environ["SET_LATE"] == "yes" and "TP_SOCKET_IFNAME" not in os.environ
    if rank == 0:
        time.sleep(0.2)
        assert via_sync("b", abs, -1) == 1  # Its function has long returned.
    return rpc.get_worker_info().name, torch.get_num_threads(), torch.rand(1).item(), large(rank)


def test_spawn_returns_each_result_and_shares_only_what_is_shared(monkeypatch, capfd):
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.delenv("TP_SOCKET_IFNAME", raising=False)
    args = shared, plain, queue = memmap_rpc.zeros(2), large(), CONTEXT.Queue()
    a, b = memmap_rpc.spawn(introduce, 2, args, names=["a", "b"], threads=2, timeout=DEADLINE)
    assert (a[:2], b[:2]) == (("a", 2), ("b", 2)) and a[2] != b[2] and (b[3] == 1).all()
    assert shared.tolist() == [1, 2] and not plain.any()
    assert {queue.get(timeout=DEADLINE), queue.get(timeout=DEADLINE)} == {0, 1}
    assert capfd.readouterr().err == ""


def misbehave(rank, how):
    if rank == 0:
        via_sync(1, time.sleep, DEADLINE)
    elif how == "raise":
        print("last words")
        raise KeyError("as planned")
    elif how == "die":
        die()
    elif how == "exit":
        os._exit(0)
    elif how == "unpicklable":
        return threading.Lock()
    return None


@pytest.mark.parametrize(
    ("how", "error", "text"),
    [
        ("raise", PeerError, "(?s)worker1 failed.*in misbehave.*KeyError: 'as planned'"),
        ("die", PeerError, "worker1 was killed by SIGKILL"),
        ("exit", PeerError, "worker1 exited too early"),
        ("unpicklable", PeerError, "(?s)worker1 failed.*cannot pickle"),
        ("hang", TimeoutError, "worker0.* did not finish within 2 s"),
    ],
)
def test_first_failure_ends_every_worker(how, error, text, capfd):
    with pytest.raises(error, match=text):
        memmap_rpc.spawn(misbehave, 2, (how,), timeout=2 if how == "hang" else DEADLINE)
    assert multiprocessing.active_children() == []
    assert how != "raise" or "last words" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"fn": None}, TypeError, "fn"),
        ({"world_size": 0}, ValueError, "world_size"),
        ({"args": torch.ones(1)}, TypeError, "args"),
        ({"names": ["a", "a"]}, ValueError, "names"),
        ({"names": "ab"}, TypeError, "names"),
        ({"threads": 1.5}, TypeError, "threads"),
        ({"threads": True}, TypeError, "threads"),
        ({"world_size": True}, TypeError, "world_size"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"args": [threading.Lock()]}, Exception, "(?i)pickle"),
    ],
)
def test_spawn_names_a_bad_argument(arguments, error, text):
    with pytest.raises(error, match=text):
        memmap_rpc.spawn(**{"fn": abs, "world_size": 2, **arguments})


def busy_forever(rank, folder):
    held = via_sync(1 - rank, large, 1)
    (folder / str(os.getpid())).touch()
    while held is not None:
        via_sync(1 - rank, add_one, large())


def launcher(folder, ending):
    if ending != signal.SIGKILL:  # Its own server would be left only by a kill.
        fork_from_the_warm_server()
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        memmap_rpc.spawn(busy_forever, 2, (folder,))
        sys.exit(1)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_their_parent_and_leave_no_file(ending, tmp_path):
    files = set(os.listdir("/dev/shm"))
    with processes() as start:
        parent = start(launcher, tmp_path, ending)
        eventually(lambda: len(list(tmp_path.iterdir())) == 2, DEADLINE)
        workers = [psutil.Process(int(path.name)) for path in tmp_path.iterdir()]
        os.kill(parent.pid, ending)
        if ending is signal.SIGINT:
            succeed(parent)
        eventually(lambda: not any(is_alive(worker) for worker in workers))
    new = set(os.listdir("/dev/shm")) - files  # Those of tests that run beside this one go again.
    eventually(lambda: not new & set(os.listdir("/dev/shm")), DEADLINE)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def check_sharing_with(other):
    for call in (via_sync, via_async):
        tensor = large()
        call(other, add_one, tensor)
        assert tensor[0] == 1


def join_three_times(rank, meeting, direct):
    for attempt in range(3):
        if attempt == 0:
            memmap_rpc.enable(direct=direct)
        join(rank, 2, meeting)
        if attempt == 2:
            time.sleep(0.3 * rank)  # The first call must wait for this.
            memmap_rpc.enable(direct=direct)
        check_sharing_with(1 - rank)
        rpc.shutdown()
        if attempt == 1:
            memmap_rpc.disable()
    assert memmap_rpc.stats().direct_calls == 6 * direct


@pytest.mark.parametrize("direct", [True, False])
def test_init_rpc_again_after_shutdown_with_enable_before_or_after(direct):
    with rendezvous_file() as meeting, processes() as start:
        succeed(*(start(join_three_times, rank, meeting, direct) for rank in range(2)))


def dynamic_member(rank, meeting, direct, joined, may_leave):
    memmap_rpc.enable(direct=direct)
    join(rank, None, meeting)
    joined.set()
    if rank:
        check_sharing_with("worker0")
        via_sync("worker0", check_sharing_with, "worker1")
    else:
        assert may_leave.wait(DEADLINE)
    rpc.shutdown()


@pytest.mark.parametrize("direct", [True, False])
def test_worker_joins_a_dynamic_group(direct):
    joined, may_leave = CONTEXT.Event(), CONTEXT.Event()
    with rendezvous_file() as meeting, processes() as start:
        first = start(dynamic_member, 0, meeting, direct, joined, may_leave)
        assert joined.wait(DEADLINE)
        succeed(start(dynamic_member, 1, meeting, direct, joined, may_leave))
        may_leave.set()
        succeed(first)


LOOPBACK = {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}


def slurm_task(rank, port, victim, direct, joined):
    os.environ.update(LOOPBACK, SLURM_PROCID=str(rank), SLURM_NTASKS="3", MASTER_PORT=str(port))
    os.environ["SLURM_STEP_NODELIST"] = "127.0.0.1"
    memmap_rpc.enable(direct=direct)
    with memmap_rpc.init("task{rank}") as me:
        assert me.name == f"task{rank}"
        joined[rank] = 1  # A death during init_rpc would be another test.
        eventually(joined.all)
        if victim is None:
            check_sharing_with((rank + 1) % 3)
        elif rank == 1:
            with pytest.raises(PeerError, match=f"task{victim}"):
                via_sync(victim, die)
            check_sharing_with(2 - victim)


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("victim", [None, 0, 2])
def test_init_shuts_down_even_if_a_worker_died(victim, direct):
    port, joined = free_port(), memmap_rpc.zeros(3)
    with processes() as start:
        tasks = [start(slurm_task, rank, port, victim, direct, joined) for rank in range(3)]
        succeed(*(task for rank, task in enumerate(tasks) if rank != victim))


def step_of_this_task():
    return int(os.environ["SLURM_STEP_ID"])


def task_of_a_step(step, rank, port, done):
    os.environ.update(LOOPBACK, SLURM_PROCID=str(rank), SLURM_NTASKS="4", SLURM_STEP_NUM_TASKS="2")
    os.environ.update(SLURM_JOB_ID="7", SLURM_STEP_ID=str(step), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with memmap_rpc.init():
        for api in (rpc, memmap_rpc.rpc):
            assert api.rpc_sync(1 - rank, step_of_this_task) == step
        done[step, rank] = 1
        eventually(done.all, DEADLINE)


def test_two_steps_of_one_job_form_two_groups():
    port, done = free_port(), memmap_rpc.zeros(2, 2)
    with processes() as start:
        order = (0, 0), (1, 1), (0, 1), (1, 0)
        succeed(*(start(task_of_a_step, *place, port, done) for place in order))


def short_task(step, rank, port):
    os.environ.update(LOOPBACK, SLURM_PROCID=str(rank), SLURM_NTASKS="2", SLURM_JOB_ID="7")
    os.environ.update(SLURM_STEP_ID=str(step), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with memmap_rpc.init(torch_rpc=False):
        assert memmap_rpc.rpc.rpc_sync(1 - rank, step_of_this_task) == step


def test_step_meets_though_the_one_that_had_the_port_has_ended():
    port = free_port()
    with processes() as start:
        first = start(short_task, 0, 0, port)
        limit = datetime.timedelta(seconds=DEADLINE)
        directory = torch.distributed.TCPStore("127.0.0.1", port, timeout=limit)
        second = start(short_task, 1, 0, port)
        directory.wait(["memmap_rpc/step/7.1"])
        succeed(first, start(short_task, 0, 1, port))
        succeed(second, start(short_task, 1, 1, port))


def lonely_task(port):
    os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with pytest.raises(TimeoutError, match="2 workers did not meet"), memmap_rpc.init(timeout=1):
        pass


def test_init_gives_up_on_a_worker_that_never_starts():
    with processes() as start:
        succeed(start(lonely_task, free_port()))


def test_init_under_torchrun():
    assert "[0.0, 1.0]" in torchrun(EXAMPLES / "under_torchrun.py", is_warm=False)


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({}, "variable RANK"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "a"}, "variable MASTER_PORT"),
        ({"RANK": "x"}, "RANK must be a whole number"),
        ({"SLURM_PROCID": "0"}, "variable SLURM_NTASKS"),
        ({"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "1"}, "rank 2"),
    ],
)
def test_missing_or_bad_variable_is_named(variables, text):
    with pytest.raises(MemmapRpcError, match=text):
        environment.read_job(variables)


@pytest.mark.parametrize(
    ("nodes", "host"), [("a", "a"), ("gpu[07-09,11],cpu1", "gpu07"), ("r[1,2]-n[3-4]", "r1-n3")]
)
def test_slurm_job_meets_on_its_first_node(nodes, host):
    variables = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_JOB_ID": "1234567"}
    job = environment.read_job({**variables, "SLURM_JOB_NODELIST": nodes})
    assert job == (1, 2, f"tcp://{host}:24567", "1234567.0")


def hooked_names():
    owners = rpc.api, rpc.PyRRef, rpc.internal._internal_rpc_pickler, torch._C
    return [{key: id(value) for key, value in vars(owner).items()} for owner in owners]


def enable_and_disable():
    before = hooked_names()
    memmap_rpc.enable()
    memmap_rpc.enable(mode="copy")
    assert hooked_names() != before
    memmap_rpc.disable()
    memmap_rpc.disable()
    assert hooked_names() == before


def enable_on_a_changed_torch():
    for name in [name for name in sys.modules if name.startswith("memmap_rpc._torch_rpc")]:
        del sys.modules[name]
    del rpc.api._invoke_remote_builtin
    rpc.api._invoke_rpc = lambda to, func: None
    before = hooked_names()
    del memmap_rpc._torch_rpc
    with pytest.raises(
        UnsupportedError, match=r"_invoke_rpc takes.*_invoke_remote_builtin is gone"
    ):
        memmap_rpc.enable()
    assert hooked_names() == before


def enable_on_an_old_torch():
    memmap_rpc._memory.moves.CAN_MOVE = False
    memmap_rpc.enable()
    plain = large(1)
    assert memmap_rpc.is_shared(memmap_rpc.share(plain))
    assert not memmap_rpc.is_shared(plain)


@pytest.mark.parametrize(
    "scenario",
    [
        enable_and_disable,
        enable_on_a_changed_torch,
        enable_on_an_old_torch,
    ],
)
def test_enable_changes_torch_only_as_it_should(scenario):
    with processes() as start:
        succeed(start(scenario))


def hooks_in_place():
    hooks = [hook for hook in vars(internals).values() if isinstance(hook, internals.Hook)]
    found = {hook.path: getattr(hook._owner, hook._name) != hook.stock for hook in hooks}
    return found | {"torch._C._collect_all": torch._C._collect_all != collect_all_hook.stock}


@world(routes=["direct"])
def test_manual_lists_every_hook_and_says_which_outlast_disable():
    manual = (EXAMPLES.parent / "docs/design.md").read_text()
    listed = re.findall(r"^\| `([\w.]+)` \| (`disable`|`shutdown`) \|", manual, re.MULTILINE)
    assert all(hooks_in_place().values())
    lifetime.shutdown(graceful=False)  # That group, which `spawn` starts too, has two hooks.
    memmap_rpc.disable()
    assert {
        path.removeprefix("torch.").removeprefix("distributed.rpc."): "`shutdown`"
        if stays
        else "`disable`"
        for path, stays in hooks_in_place().items()
    } == dict(listed)


DDP_FORWARD = DistributedDataParallel.forward


def leave_no_hook(rank):
    memmap_rpc.disable()
    rpc.shutdown()
    lifetime.shutdown()
    return any(hooks_in_place().values()) or DistributedDataParallel.forward is not DDP_FORWARD


def test_no_hook_outlasts_disable_and_shutdown():
    assert memmap_rpc.spawn(leave_no_hook, 1, timeout=DEADLINE) == [False]


def polling_threads(rendezvous, transports, expected):
    memmap_rpc.enable()
    join_locally("worker0", 0, 1, f"file:///proc/self/fd/{rendezvous}", transports)
    names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    assert any("TP_SHM" in name for name in names) == expected
    rpc.shutdown()


@pytest.mark.parametrize(("transports", "polls"), [(None, False), (["shm", "uv"], True)])
def test_tensorpipe_polls_only_if_the_user_names_a_transport_that_does(transports, polls):
    with rendezvous_file() as rendezvous, processes() as start:
        succeed(start(polling_threads, rendezvous, transports, polls))


class BrokenStore:
    def check(self, keys):
        raise RuntimeError("Connection reset by peer")


def stay_stock():
    pass


@fragile_world(setups={1: stay_stock}, routes=["direct"])
def test_error_from_the_store_does_not_mark_a_near_worker_as_far_for_good():
    store, state.group._store = state.group._store, BrokenStore()
    assert state.group.member(1).peer is None
    state.group._store = store
    stock_rpc = internals.invoke_rpc.stock
    memmap_rpc.disable()
    stock_rpc(1, memmap_rpc.enable, internals.SYNC).wait()
    memmap_rpc.enable()
    check_sharing_with(1)


EXIT_DURING_CALLS = """
import sys, threading, time, memmap_rpc, torch
from torch.distributed import rpc
from memmap_rpc._torch_rpc.lifetime import join_locally

def work(tensor):
    return tensor @ tensor

def keep_calling():
    try:
        while True:
            rpc.rpc_async(0, work, (torch.ones(50, 50),))
            rpc.remote(0, time.sleep, (0.001,)).to_here()
    except memmap_rpc.errors.ClosedError:
        pass

batch_of_one = memmap_rpc.batched(max_size=1)(work)
memmap_rpc.enable()
join_locally("only", 0, 1, f"file://{sys.argv[1]}", None)
kept = rpc.remote(0, time.sleep, (1000,)), rpc.rpc_async(0, time.sleep, (1000,))
threading.Thread(target=keep_calling, daemon=True).start()
time.sleep(0.3)
pending = [batch_of_one(torch.ones(300, 300)) for _ in range(100)]
print("exits")
"""


def test_interpreter_exits_during_calls(tmp_path):
    assert python("-c", EXIT_DURING_CALLS, tmp_path / "rendezvous", is_quick=False) == "exits\n"
