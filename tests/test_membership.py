"""Forming, joining and leaving a group of `memmap_rpc.rpc`, while workers die and are replaced."""

import functools
import os
import time

import psutil
import pytest
from harness import (
    CONTEXT,
    DEADLINE,
    LOOPBACK,
    WARM_TORCHRUN,
    add_one,
    die,
    eventually,
    forking_program,
    free_port,
    keep,
    kept,
    processes,
    rpc,
    suspend,
    via_sync,
)
from test_refs import Value, labels_alive

import memmap_rpc
from memmap_rpc import parallel
from memmap_rpc.errors import BrokenError, MemmapRpcError, MismatchError


def join(url, rank, size=3, name=None, **options):
    rpc.use_own()
    options = rpc.TensorPipeRpcBackendOptions(init_method=url, **options)
    rpc.init_rpc(name or f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=options)


def obey(orders, environment):
    os.environ.update(environment)
    while True:
        func, args, kwargs = orders.recv()
        try:
            orders.send((True, func(*args, **kwargs)))
        except Exception as error:
            orders.send((False, error))


class Puppet:
    """A process that runs whatever the test tells it to."""

    def __init__(self, start, *container, **environment):
        self.orders, theirs = CONTEXT.Pipe()
        self.process = start(*container, obey, theirs, environment)

    def begin(self, func, *args, **kwargs):
        self.orders.send((func, args, kwargs))
        return self

    def result(self):
        assert self.orders.poll(DEADLINE)
        succeeded, value = self.orders.recv()
        if not succeeded:
            raise value
        return value

    def do(self, func, *args, **kwargs):
        return self.begin(func, *args, **kwargs).result()

    def kill(self):
        self.process.kill()
        self.process.join(DEADLINE)


def all_do(puppets, func, *args, **kwargs):
    begun = [puppet.begin(func, *args, **kwargs) for puppet in puppets]
    return [puppet.result() for puppet in begun]


def new_group(start, url, size=3):
    puppets = [Puppet(start).begin(join, url, rank, size) for rank in range(size)]
    for puppet in puppets:
        puppet.result()
    return puppets


@pytest.fixture
def start():
    with processes() as starter:
        yield starter


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/store"


def shutdown(*args, **kwargs):
    rpc.shutdown(*args, **kwargs)


def pids():
    return [via_sync(f"worker{rank}", os.getpid) for rank in range(3)]


def count_and_wait(counter):
    counter += 1
    time.sleep(DEADLINE)


def entangle(victim, owner):
    via_sync(victim, keep, rpc.remote(owner, Value, ("held by the victim",)))
    kept.update(owned=rpc.remote(victim, Value), runs=memmap_rpc.zeros(1))
    kept["call"] = rpc.rpc_async(victim, count_and_wait, (kept["runs"],))
    eventually(lambda: kept["runs"] == 1)


def check_disentangled(victim, owner):
    for use in (kept["call"].wait, kept["owned"].to_here, kept["owned"].rpc_sync().label):
        with pytest.raises(BrokenError, match=f"worker{victim}"):
            use()
    via_sync(victim, add_one, kept["runs"])
    assert kept["runs"] == 2  # The call in flight did not run again.
    eventually(lambda: not via_sync(owner, labels_alive))


@pytest.mark.parametrize(("scheme", "victim"), [("file", 0), ("file", 2), ("tcp", 2)])
def test_killed_worker_is_replaced_and_the_group_goes_on(start, url, scheme, victim):
    url = url if scheme == "file" else f"tcp://127.0.0.1:{free_port()}"
    puppets, owner = new_group(start, url), 2 - victim
    for _ in range(2):
        puppets[1].do(entangle, victim, owner)
        puppets[victim].kill()
        puppets[victim] = Puppet(start)
        puppets[victim].do(join, url, victim)
        puppets[1].do(check_disentangled, victim, owner)
        assert all_do(puppets, pids) == [[puppet.process.pid for puppet in puppets]] * 3
        all_do(puppets, parallel.barrier, timeout=20)  # The newcomer has been at no earlier one.
    all_do(puppets, shutdown)


def test_workers_that_are_replaced_at_once_find_each_other(start, url):
    puppets = new_group(start, url)
    puppets[0].begin(shutdown)  # It only serves, as a parameter server does.
    puppets[1].kill()
    puppets[1] = Puppet(start)
    puppets[1].do(join, url, 1)
    puppets[2].begin(shutdown)
    assert puppets[1].do(pids) == [puppet.process.pid for puppet in puppets]
    puppets[1].begin(shutdown)
    assert [puppet.result() for puppet in puppets] == [None] * 3
    puppets = new_group(start, url)  # The store is used again.
    for _ in range(3):
        for rank in (0, 2):
            puppets[rank].kill()
        puppets[::2] = [Puppet(start).begin(join, url, rank) for rank in (0, 2)]
        assert [puppet.result() for puppet in puppets[::2]] == [None] * 2
        assert all_do(puppets, pids) == [[puppet.process.pid for puppet in puppets]] * 3


def test_group_outlives_the_rank_that_hosts_its_store(start):
    first, *others = new_group(start, f"tcp://127.0.0.1:{free_port()}")
    first.kill()
    assert all_do(others, via_sync, 2, abs, -1) == [1, 1]
    all_do(others, shutdown)


def test_joiner_that_does_not_fit_is_told_why_and_harms_nobody(start, url):
    puppets, joiner = new_group(start, url), Puppet(start)
    puppets[2].kill()
    for args, error, text in (
        ((1,), MemmapRpcError, "not unique: worker1 lives"),
        ((2, 3, "worker0"), MemmapRpcError, "not unique: worker0 lives"),
        ((2, 3, "other"), MismatchError, "Rank 2 is named worker2"),
        ((2, 4), MismatchError, "3 workers, not 4"),
        ((2, None), MismatchError, "mixes statically and dynamically"),
        ((3,), ValueError, "below world_size"),
        ((2, 3, "no spaces"), RuntimeError, "Worker name must match"),
    ):
        with pytest.raises(error, match=text):
            joiner.do(join, url, *args)
    with pytest.raises(MismatchError, match="another key.*same MEMMAP_RPC_KEY"):
        Puppet(start, MEMMAP_RPC_KEY="wrong").do(join, url, 2)
    joiner.do(join, url, 2)
    assert joiner.do(pids)[:2] == [puppet.process.pid for puppet in puppets[:2]]


def test_new_group_with_two_keys_fails_in_every_worker(start, url):
    puppets = [
        Puppet(start, MEMMAP_RPC_KEY=key).begin(join, url, r, 2) for r, key in enumerate("ab")
    ]
    for puppet in puppets:
        with pytest.raises(MismatchError, match="another key.*same MEMMAP_RPC_KEY"):
            puppet.result()


def start_slow_call(to):
    kept["call"] = rpc.rpc_async(to, time.sleep, (0.3,))


def finish_call():
    return kept["call"].wait()


def test_workers_come_and_go_in_a_dynamic_group(start, url):
    first, second = Puppet(start), Puppet(start)
    first.do(join, url, 0, None, "first")
    for name in ("second", "renamed"):
        second.do(join, url, 5, None, name)
        assert first.do(via_sync, name, os.getpid) == second.do(via_sync, 5, os.getpid)
        first.do(start_slow_call, name)
        second.do(shutdown)
        assert first.do(finish_call) is None
        with pytest.raises(RuntimeError, match="could not find destination"):
            first.do(via_sync, name, int)
    first.do(shutdown)


@pytest.mark.parametrize("victim", [0, 1])
def test_graceful_shutdown_ends_though_a_worker_dies_during_it(start, url, victim):
    puppets = new_group(start, url)
    for puppet in puppets[:2]:
        puppet.begin(shutdown)
    with pytest.raises(BrokenError):
        puppets[2].do(via_sync, victim, die)
    assert puppets[2].do(via_sync, 1 - victim, abs, -1) == 1
    assert puppets[2].do(shutdown) is None and puppets[1 - victim].result() is None


def test_shutdown_with_a_timeout_names_a_stopped_worker_and_leaves(start, url):
    first, second = new_group(start, url, 2)
    suspend(second.process.pid)
    with pytest.raises(MemmapRpcError, match="gave up waiting for worker1"):
        first.do(shutdown, timeout=0.2)
    with pytest.raises(MemmapRpcError, match="not been initialized"):
        first.do(pids)


def test_group_of_one_host_opens_no_port(start, url):
    for puppet in new_group(start, url, 2):
        assert not psutil.Process(puppet.process.pid).net_connections()


# The worker of agent 0 fails once, after the group has formed. Only that agent counts a restart.
RESTARTED = """
import os, pathlib, sys, time
import memmap_rpc

folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
if sys.argv[2] == "init":
    from torch.distributed import rpc
    joined = memmap_rpc.init(timeout=60)
    joined.__enter__()
else:
    from memmap_rpc import rpc
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
if not (folder / "failed").exists():
    rpc.rpc_sync(1 - rank, abs, (-1,))
    (folder / f"first {rank}").touch()
    while rank or not (folder / "first 1").exists():
        time.sleep(0.01)
    (folder / "failed").touch()
    os._exit(1)
theirs = rpc.rpc_sync(1 - rank, os.getenv, ("TORCHELASTIC_RESTART_COUNT",))
print("restarts", sorted([os.environ["TORCHELASTIC_RESTART_COUNT"], theirs]))
joined.__exit__(None, None, None) if sys.argv[2] == "init" else rpc.shutdown()
"""


@pytest.mark.parametrize("way", ["init", "init_rpc"])
def test_ranks_find_each_other_after_one_of_two_torchrun_agents_restarts(tmp_path, way):
    (tmp_path / "program.py").write_text(RESTARTED)
    command = ["-m", "torch.distributed.run", *WARM_TORCHRUN, "--nnodes=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=job"]
    command += ["--local-addr=127.0.0.1", tmp_path / "program.py", tmp_path, way]
    agent = functools.partial(forking_program, *command, environment=LOOPBACK)
    with agent() as first, agent() as second:
        assert first().stdout == second().stdout == "restarts ['0', '1']\n"
