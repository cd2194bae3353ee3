"""What `memmap_rpc.rpc` adds to torch's API, and how it stands beside torch's RPC or without it."""

import asyncio
import os
import signal
import sys
import threading
import time

import pytest
import torch
from harness import (
    CALLS,
    DEADLINE,
    MIB,
    QUICK_START,
    add_one,
    forked,
    fragile_world,
    identity,
    keep,
    kept,
    large,
    processes,
    python,
    rpc,
    succeed,
    via_sync,
    world,
)

import memmap_rpc
from memmap_rpc.errors import OutOfMemoryError

OWN = {"routes": ["own"]}


async def meet(count):
    """Ends only once `count` such calls are running at the same time."""
    kept.setdefault("waiting", []).append(threading.get_ident())
    while len(kept["waiting"]) < count:
        await asyncio.sleep(0.001)
    return len(set(kept["waiting"]))


async def fail_later():
    await asyncio.sleep(0)
    raise KeyError("late")


class Counter:
    count = 0

    async def add(self, amount):
        self.count += await rpc.rpc_async(0, abs, (amount,))
        return self.count


@world(noisy=True, **OWN)
def test_futures_and_rrefs_can_be_awaited_and_coroutines_overlap_on_one_loop():
    async def main():
        calls = [(rpc.rpc_async, rpc.remote)[n % 2](1, meet, (100,)) for n in range(100)]
        assert await asyncio.gather(*calls) == [1] * 100
        counter = rpc.remote(1, Counter)
        assert await counter.rpc_async().add(-2).then(lambda done: 10 * done.wait()) == 20
        assert await counter.remote().add(1) == 3
        assert await rpc.RRef(tensor := torch.ones(1)) is tensor
        assert await rpc.remote(0, time.sleep, (0.01,)) is None
        assert len(await torch.futures.collect_all([rpc.rpc_async(1, int)])) == 1
        with pytest.raises(KeyError, match="late"):
            await rpc.remote(1, fail_later)
        slow = rpc.rpc_async(1, time.sleep, (0.2,))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(slow, 0.01)
        assert await slow is None

    asyncio.run(asyncio.wait_for(main(), DEADLINE))


def raise_deep():
    raise KeyError("deep")


@rpc.functions.async_execution
def raise_in_a_future():
    return rpc.rpc_async(1, raise_deep)


@world(noisy=True, **OWN)
def test_every_remote_exception_has_the_workers_name_and_its_traceback():
    for call in CALLS:
        for func in (raise_deep, raise_in_a_future, fail_later, threading.Lock):
            with pytest.raises(Exception, match=r'(?s)name=worker1.*File ".*", line \d+, in '):
                call(1, func)


@world(**OWN)
def test_lambdas_closures_and_local_classes_are_sent_under_the_sharing_rule():
    tensor, offset = large(), 5

    class Local:
        def twice(self, number):
            return 2 * number

    for count, call in enumerate(CALLS, 1):
        assert call(1, lambda number: number + offset, 1) == 6
        call(1, lambda: add_one(tensor))
        assert tensor[0] == count
        assert call(1, lambda: lambda: offset)() == 5
    assert rpc.remote(1, Local).rpc_sync().twice(4) == 8
    via_sync(1, lambda: keep("there"))  # An importable function uses the callee's own globals.
    assert not kept and via_sync(1, get_all_kept) == {"x": "there"}


def get_all_kept():
    return kept


NOTEBOOK = """
import sys, torch
from memmap_rpc import parallel, rpc

options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{sys.argv[1]}")
rpc.init_rpc("notebook", rank=0, world_size=2, rpc_backend_options=options)
scale = 2

def scaled(x):
    return scale * x

class Model:
    def apply(self, x):
        return scaled(x)

@parallel.parallelize(reducer=parallel.sum_reducer)
def total(batch):
    return scaled(batch).sum()

print(rpc.rpc_sync(1, scaled, (3,)), rpc.remote(1, Model).rpc_sync().apply(4), total(torch.ones(5)))
scale = 10
print(rpc.rpc_sync(1, scaled, (3,)), type(rpc.rpc_sync(1, Model)) is Model)
rpc.shutdown()
"""


def serve(path):
    options = memmap_rpc.rpc.TensorPipeRpcBackendOptions(init_method=f"file://{path}")
    memmap_rpc.rpc.init_rpc("server", rank=1, world_size=2, rpc_backend_options=options)
    memmap_rpc.rpc.shutdown()


def test_functions_of_a_notebook_run_in_a_worker_that_never_saw_them(tmp_path):
    with processes() as start:
        server = start(serve, tmp_path / "store")
        printed = forked("-c", NOTEBOOK, tmp_path / "store").stdout
        assert printed == "6 8 tensor(10.)\n30 True\n"
        succeed(server)


@world(noisy=True, **OWN)
def test_bad_arguments_are_named():
    for arguments, error, text in (
        (("nobody", int), RuntimeError, r"could not find destination 'nobody'.*worker1"),
        ((2, int), RuntimeError, "could not find destination 2"),
        ((0.5, int), ValueError, "0.5"),
        ((1, None), TypeError, "callable"),
        ((1, len, torch.ones(1)), TypeError, r"args=\(x,\)"),
        ((1, int, (), None, "1"), TypeError, "timeout must be a number"),
        ((1, int, (), None, -2), ValueError, "timeout"),
    ):
        for call in (rpc.rpc_sync, rpc.rpc_async, rpc.remote):
            with pytest.raises(error, match=text):
                call(*arguments)


@world(max_bytes=4 * MIB, noisy=True, **OWN)
def test_copy_that_finds_no_shared_memory_raises_and_loses_nothing():
    with pytest.raises(OutOfMemoryError, match="max_bytes is 4 MiB"):
        via_sync(1, len, memmap_rpc.by_value(torch.ones(2 * MIB)))
    with pytest.raises(OutOfMemoryError, match="max_bytes is 4 MiB"):
        via_sync(1, len, torch.ones(2 * MIB))
    rref = rpc.remote(1, torch.ones, (2 * MIB,))
    with pytest.raises(OutOfMemoryError, match="max_bytes is 4 MiB"):
        rref.to_here()
    assert rref.rpc_sync().sum() == 2 * MIB


@fragile_world(**OWN)
def test_ctrl_c_ends_every_kind_of_wait():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    call = rpc.rpc_async(1, time.sleep, (DEADLINE,))
    for wait in (call.then(id).wait, lambda: torch.futures.wait_all([call])):
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()


def use_both(rank):
    from torch.distributed import rpc as theirs

    from memmap_rpc import parallel
    from memmap_rpc import rpc as ours

    for api in (theirs, ours):
        api.remote(1 - rank, add_one, (tensor := memmap_rpc.zeros(1),)).to_here()
        assert tensor == 1
    assert ours.rpc_sync(theirs.get_worker_info(1 - rank), identity, (rank,)) == rank
    [rref] = parallel.remote_sync_call(identity, args=(ours.RRef(rank),), partitioner=1 - rank)
    return rref.to_here()


def test_spawn_starts_both_kinds_of_rpc():
    assert memmap_rpc.spawn(use_both, 2, timeout=DEADLINE) == [0, 1]


# Python runs this in every process of a job. Torch loads its RPC as it starts, so that goes after.
REMOVAL = """
import sys
import torch

del torch._C._rpc_init, torch._C._dist_autograd_init
torch.distributed.rpc.is_available = torch.distributed.autograd.is_available = lambda: False
import torch._dynamo, torch.distributed.optim, torch.distributed.nn, tensordict, torch.jit._builtins

for name in list(sys.modules):
    if name.startswith(("torch.distributed.rpc", "torch.distributed.autograd")):
        sys.modules[name] = None
del torch._C._distributed_rpc, torch.distributed.rpc, torch.distributed.autograd
"""

WITHOUT = """
import os, sys, torch
import memmap_rpc
from memmap_rpc import parallel, rpc
from memmap_rpc._cli import main

def work(rank):
    rpc.rpc_sync(1 - rank, torch.Tensor.add_, (tensor := torch.zeros(4), 1))
    x = torch.ones(2, requires_grad=True)
    parallel.parallelize()(torch.mean)(x).backward()
    with parallel.autograd.context() as context_id:
        parallel.autograd.backward(context_id, parallel.parallelize()(torch.mean)(x))
    return tensor.sum().item(), x.grad.tolist()

if __name__ == "__main__":
    memmap_rpc.enable(threshold=0)
    print(memmap_rpc.spawn(work, 2))
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    with memmap_rpc.init() as me:
        print(me)
    assert main(["doctor"]) == 0
    assert main(["bench", "call", "train", "--sizes=1K", "--seconds=0.001"]) == 0
    assert sys.modules["torch.distributed.rpc"] is None
"""


@pytest.fixture
def without_torch_rpc(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(QUICK_START.read_text() + REMOVAL)
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}


def test_all_works_once_torch_has_removed_its_rpc(tmp_path, without_torch_rpc):
    (tmp_path / "job.py").write_text(WITHOUT)
    lines = python(tmp_path / "job.py", env=without_torch_rpc).splitlines()
    assert lines[:2] == [str([(4.0, [1.0, 1.0])] * 2), "WorkerInfo(id=0, name=worker0)"]
    assert [line for line in lines if line.startswith("train") and "memmap_rpc.rpc" in line]


UNMODIFIED = """
import sys, torch
import torch.distributed.autograd as dist_autograd
import torch.distributed.rpc as rpc
import torch.multiprocessing as mp
from torch.distributed.nn.api.remote_module import RemoteModule
from torch.distributed.optim import DistributedOptimizer
from torch.distributed.rpc import RRef, TensorPipeRpcBackendOptions

def main(rank, path):
    options = TensorPipeRpcBackendOptions(init_method=f"file://{path}")
    rpc.init_rpc(f"worker{rank}", rpc.BackendType.TENSORPIPE, rank, 2, options)
    rpc.api._barrier(["worker0", "worker1"])
    if rank == 0:
        layer = RemoteModule("worker1/cpu", torch.nn.Linear, (1, 1))
        bias = torch.zeros(1, requires_grad=True)
        weights = [*layer.remote_parameters(), RRef(bias)]
        optimizer = DistributedOptimizer(torch.optim.SGD, weights, lr=0.1)
        for _ in range(50):
            with dist_autograd.context() as context_id:
                loss = (layer(torch.ones(1)) + bias - 3).square().sum()
                dist_autograd.backward(context_id, [loss])
                optimizer.step(context_id)
        print(round(loss.item(), 4), type(layer.module_rref).__module__.split(".")[0])
    rpc.shutdown()

if __name__ == "__main__":
    child = mp.start_processes(main, (sys.argv[1],), 1, join=False, start_method=sys.argv[2])
    main(1, sys.argv[1])
    assert child.join()
"""


@pytest.mark.parametrize("is_removed", [False, True])
def test_unmodified_program_runs_on_it(tmp_path, is_removed, request):
    (tmp_path / "train.py").write_text(UNMODIFIED)
    environment = request.getfixturevalue("without_torch_rpc") if is_removed else None
    command = "run", "--replace-rpc", tmp_path / "train.py", tmp_path / "store"
    method = "fork" if is_removed else "spawn"
    assert python("-m", "memmap_rpc", *command, method, env=environment) == "0.0 memmap_rpc\n"
