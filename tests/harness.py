"""Runs a test's body as rank 0 of a real RPC group, once for each route that a call can take."""

import collections
import contextlib
import datetime
import functools
import gc
import inspect
import multiprocessing
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import types
import warnings
from multiprocessing import connection
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from startup import warm_server
from torch.distributed import autograd
from torch.distributed import rpc as torch_rpc

import memmap_rpc
from memmap_rpc import parallel
from memmap_rpc._launch import rendezvous_file
from memmap_rpc._launch.processes import Inherited
from memmap_rpc._memory import CAN_MOVE
from memmap_rpc._torch_rpc.lifetime import join_locally

gc.freeze()  # Or each collection in a forked worker would visit, and so copy, all of torch.

DEADLINE = 90
EXAMPLES = Path(__file__).parent.parent / "examples"
QUICK_START = Path(__file__).parent / "startup" / "sitecustomize.py"
MIB = 1 << 20
ARENA_HEADER = 16 * MIB + (64 << 10)
CONTEXT = multiprocessing.get_context("forkserver")
LOOPBACK = {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
WARM_TORCHRUN = "--run-path", "--start-method=forkserver"

moving = pytest.mark.skipif(not CAN_MOVE, reason="this torch cannot move a storage")

kept = {}  # What a worker holds on to between calls.


TORCHS = "direct", "tensorpipe"  # The routes under `enable`. The third is `memmap_rpc.rpc`.
ON_THE_RUNTIME = "direct", "own"


class _EitherRpc:
    """Torch's RPC until `use_own` is called. So one test runs over both ways in."""

    _api, autograd, is_own = torch_rpc, autograd, False

    def use_own(self):
        self._api, self.autograd, self.is_own = memmap_rpc.rpc, memmap_rpc.rpc.autograd, True

    def __getattr__(self, name):
        return getattr(self._api, name)


rpc = _EitherRpc()


def world(size=2, *, noisy=False, routes=(*TORCHS, "own"), **settings):
    """The other ranks only serve. Warnings are errors, and stderr must stay empty unless noisy."""

    def run(test, arguments, route):
        args = test, arguments, {**settings, "direct": route != "tensorpipe"}, route == "own"
        memmap_rpc.spawn(_in_world, size, args, timeout=DEADLINE, torch_rpc=route != "own")

    return functools.partial(_as_test, run, routes, noisy)


def fragile_world(size=2, *, routes=(*TORCHS, "own"), setups=None, **rpc_options):
    """Like `world`, but any rank but 0 may die, and no rank shuts down.

    `setups` maps a rank to what it does instead of `enable` before `init_rpc`.
    """

    def run(test, arguments, route):
        with rendezvous_file() as meeting, processes() as start:
            ours, theirs = CONTEXT.Pipe()
            for rank in range(size):
                setup = (setups or {}).get(rank)
                place = rank, size, meeting, rpc_options
                start(_in_fragile_world, test, arguments, route, setup, place, theirs)
            theirs.close()
            assert ours.poll(DEADLINE), "rank 0 did not finish"
            failure = ours.recv()
            assert failure is None, failure

    return functools.partial(_as_test, run, routes, True)


def _as_test(run, routes, noisy, body):
    @pytest.mark.parametrize("route", routes)
    @functools.wraps(body)
    def test(capfd, route, **arguments):
        if "route" in parameters:
            arguments["route"] = route
        run(test, arguments, route)
        assert noisy or capfd.readouterr().err == ""

    parameters = inspect.signature(body).parameters
    test.__signature__ = _signature(dict.fromkeys(["capfd", "route", *parameters]))
    return test


def _signature(fixtures):
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Signature([inspect.Parameter(name, keyword) for name in fixtures])


def raise_warnings():
    """Make errors of all warnings but those that conftest.py expects."""
    warnings.simplefilter("error")
    for start in re.findall("ignore:([^,]+)", os.environ.get("PYTHONWARNINGS", "")):
        warnings.filterwarnings("ignore", start)


def _in_world(rank, test, arguments, settings, is_own):
    raise_warnings()
    memmap_rpc.enable(**settings)
    if is_own:
        rpc.use_own()
    _barrier()
    if rank == 0:
        test.__wrapped__(**arguments)


def _barrier():
    if rpc.is_own:
        parallel.barrier()
    else:  # Rank 0 is the last to leave it.
        rpc.api._barrier([w.name for w in rpc.api._get_current_rpc_agent().get_worker_infos()])


def _in_fragile_world(test, arguments, route, setup, place, pipe):
    rank, size, meeting, rpc_options = place
    if rank:
        pipe.close()
    torch.set_num_threads(1)
    if route == "own":
        rpc.use_own()
    if setup is None:
        memmap_rpc.enable(direct=route != "tensorpipe")
    else:
        setup()
    join(rank, size, meeting, **rpc_options)
    if not rpc.is_own:
        _barrier()
    if rank == 0:
        try:
            test.__wrapped__(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
    time.sleep(DEADLINE)


def join(rank, size, meeting, **options):
    url = f"file:///proc/self/fd/{meeting}"
    if not (options or rpc.is_own):
        join_locally(f"worker{rank}", rank, size, url, ["uv"])
        return
    os.environ.update(LOOPBACK)
    options = rpc.TensorPipeRpcBackendOptions(init_method=url, _transports=["uv"], **options)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=options)


@contextlib.contextmanager
def processes():
    """Gives a function that starts a process. All are killed at the end."""
    started = []

    def start(target, *args):
        process = CONTEXT.Process(target=target, args=args)
        process.start()
        started.append(process)
        return process

    try:
        yield start
    finally:
        for process in started:
            process.kill()
        for process in started:
            process.join(DEADLINE)


def succeed(*started):
    """Wait for processes, each of which must exit with 0."""
    running, deadline = {p.sentinel: p for p in started}, time.monotonic() + DEADLINE
    while running:
        ended = connection.wait(running, max(0, deadline - time.monotonic()))
        assert ended, "a process did not end"
        for process in map(running.pop, ended):
            process.join(DEADLINE)
            assert process.exitcode == 0


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def via_sync(to, func, *args, **kwargs):
    return rpc.rpc_sync(to, func, args, kwargs)


def via_async(to, func, *args, **kwargs):
    return rpc.rpc_async(to, func, args, kwargs).wait()


def via_remote(to, func, *args, **kwargs):
    return rpc.remote(to, func, args, kwargs).to_here()


def via_later_fetch(to, func, *args, **kwargs):
    """Fetches a value that is there already."""
    rref = rpc.remote(to, func, args, kwargs)
    if type(rref) is not torch_rpc.PyRRef:  # Torch's future would never end if the owner died.
        with contextlib.suppress(RuntimeError):
            rref._owner.creation_of(rref).wait()
    return rref.to_here(timeout=DEADLINE)


CALLS = (via_sync, via_async, via_remote, via_later_fetch)


def large(fill=0.0):
    """A plain tensor of the default threshold's size."""
    return torch.full((MIB // 4,), float(fill))


def identity(x):
    return x


def add_one(x):
    x += 1


def total(x):
    return float(x.sum())


def keep(x, key="x"):
    kept[key] = x


def get_kept(key="x"):
    return kept[key]


def kept_total(key="x"):
    return total(kept[key])


def drop_kept():
    kept.clear()


def live_bytes():
    gc.collect()
    return memmap_rpc.stats().bytes_live


def has_waiters(buffer):
    """Reads the flag that a waiter sets among the counters, which docs/formats.md lists."""
    slots = buffer._table.slots
    return slots.region.view()[slots.layout.counters :][:256].cast("Q")[17] != 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill(rank):
    pid = via_sync(rank, os.getpid)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))


def suspend(pid):
    """`kill` returns before the signal takes effect, and each thread stops on its own."""
    os.kill(pid, signal.SIGSTOP)

    def has_stopped():
        with contextlib.suppress(psutil.NoSuchProcess):  # A thread may end first.
            threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
            return all(thread.status() == psutil.STATUS_STOPPED for thread in threads)

    eventually(has_stopped)


def arena_files(pid="self", measure=lambda path: os.stat(path).st_blocks * 512):
    """The bytes that have pages, for each arena that a process has open."""
    found = {}
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path := f"/proc/{pid}/fd/{name}") == "/memfd:memmap_rpc (deleted)":
                found[os.stat(path).st_ino] = measure(path)
    return found


def bytes_in_blocks():
    """The same for all arenas, but without their headers, which keep a row for each past holder."""

    def measure(path):
        count, position = 0, ARENA_HEADER
        with open(path, "rb") as file, contextlib.suppress(OSError):  # There is no more data.
            while start := os.lseek(file.fileno(), position, os.SEEK_DATA):
                position = os.lseek(file.fileno(), start, os.SEEK_HOLE)
                count += position - start
        return count

    return sum(arena_files(measure=measure).values())


def in_forked_child(func):
    """Start `func` in a fork of this process. Returns a function that waits for its success."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Newer Pythons dislike threads here.
        process = multiprocessing.get_context("fork").Process(target=func)
        process.start()
    return functools.partial(succeed, process)


def group(size=2, *, survivors=None):
    """Runs a test's body, with its rank, in every process of a "memmap" process group.

    The `survivors`, by default all, must exit with 0; then the others are killed. A parameter of
    the test that is named `size` overrides the size.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            count = arguments.get("size", size)
            with rendezvous_file() as meeting, processes() as start:
                place = count, meeting
                ranks = [start(_in_group, test, arguments, rank, *place) for rank in range(count)]
                succeed(*(ranks[rank] for rank in survivors or range(count)))

        test.__signature__ = _signature(list(inspect.signature(body).parameters)[1:])
        return test

    return decorate


def _in_group(test, arguments, rank, size, meeting):
    raise_warnings()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(f"/proc/self/fd/{meeting}", size)
    limit = datetime.timedelta(seconds=DEADLINE)
    dist.init_process_group("memmap", store=store, rank=rank, world_size=size, timeout=limit)
    test.__wrapped__(rank, **arguments)


# Each of pytest's processes has its own block, below the ports that Linux hands out. Or another
# test's TensorPipe could get the port first, and the bytes meant for a store would abort it.
_PORTS = collections.deque(10_000 + os.getpid() % 190 * 100 + n for n in range(0, 100, 2))


def free_port():
    for _ in range(len(_PORTS)):
        _PORTS.rotate()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", _PORTS[0])):
            return _PORTS[0]
    raise AssertionError("no port is free")


def python(*args, timeout=DEADLINE, is_quick=True, **options):
    """What a new interpreter prints. Importing torch takes it seconds, so prefer `forked`.

    If it `is_quick`, it seldom collects garbage.
    """
    command, environment = [sys.executable, *map(str, args)], options.get("env") or os.environ
    if is_quick:
        folders = filter(None, [environment.get("PYTHONPATH"), str(QUICK_START.parent)])
        options["env"] = {**environment, "PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def forked(*args, environment=(), timeout=DEADLINE):
    """Runs a script, `-m` or `-c` as `python` would, but in a fork that has imported torch."""
    with forking_program(*args, environment=environment) as wait:
        return wait(timeout)


@contextlib.contextmanager
def forking_program(*args, environment=()):
    """Starts the same, and gives a function that waits for its success."""

    def wait(timeout=DEADLINE):
        process.join(timeout)
        done = subprocess.CompletedProcess(argv, process.exitcode, *map(Path.read_text, outputs))
        assert done.returncode == 0, done.stderr
        return done

    with tempfile.TemporaryDirectory() as folder, processes() as start:
        argv, outputs = list(map(str, args)), [Path(folder, "stdout"), Path(folder, "stderr")]
        process = start(_as_main, argv, environment, outputs)
        try:
            yield wait
        finally:
            process.terminate()  # So that torchrun ends its workers.
            process.join(10)


class Surroundings:
    """A fork server's children get its output and environment. This gives them their parent's.

    It is sent to each child with the rest of `_config`, and takes effect as it arrives.
    """

    def __init__(self, environment=(), *outputs):
        os.environ.update(environment)
        for standard, fd in enumerate(outputs, 1):
            os.dup2(fd, standard)
            os.close(fd)

    def __reduce__(self):
        return Surroundings, (dict(os.environ), Inherited(1), Inherited(2))


def _as_main(argv, environment, outputs):
    Surroundings(
        environment, *(os.open(p, os.O_WRONLY | os.O_CREAT | os.O_APPEND) for p in outputs)
    )
    warm_server.fork_from_the_warm_server()
    sys.path[:0] = [os.path.dirname(arg) for arg in argv if arg.endswith(".py")]
    if argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    elif argv[0] == "-c":
        sys.argv, sys.modules["__main__"] = ["-c", *argv[2:]], types.ModuleType("__main__")
        exec(argv[1], vars(sys.modules["__main__"]))
    else:
        sys.argv = argv
        runpy.run_path(argv[0], run_name="__main__")


def torchrun(program, *, is_warm=True):
    """What two workers print. Unless `is_warm`, each is a new interpreter."""
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {**LOOPBACK, "PYTHONPATH": str(QUICK_START.parent)}
    return forked(*command, *WARM_TORCHRUN * is_warm, program, environment=environment).stdout


def script(func):
    """Torch 2.16 has made this private, and earlier releases warn of that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit._script.script(func)
