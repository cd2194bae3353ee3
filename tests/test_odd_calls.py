"""Classes, coroutines, chains and errors that `memmap_rpc.rpc` must get through unharmed."""

import asyncio
import gc
import sys
import types
import weakref

import cloudpickle
import pytest
import torch
from harness import (
    CALLS,
    eventually,
    identity,
    keep,
    kept,
    python,
    rpc,
    via_async,
    via_sync,
    world,
)

on_own = world(routes=["own"], noisy=True)
scale = 1


@on_own
def test_class_that_comes_back_stays_as_it_is():
    global scale

    class Local:
        def scaled(self):
            return scale

    method, back = Local.scaled, via_sync(1, identity, Local())
    scale = 2
    assert type(back) is Local and Local.scaled is method and back.scaled() == 2
    via_sync(1, keep, back)  # So the callee goes on knowing the class.
    scale = 3
    assert via_sync(1, Local.scaled, back) == via_sync(1, lambda each: each.scaled(), back) == 3


async def leave(_):
    sys.exit(3)


async def start_a_leaver(tensor):
    kept["argument"] = weakref.ref(tensor)
    task = asyncio.create_task(leave(tensor))
    await task


async def answer():
    return 42


def argument_is_freed():
    return kept["argument"]() is None


@on_own
def test_exit_in_a_child_task_fails_only_its_call():
    via_sync(1, gc.disable)
    with pytest.raises(RuntimeError, match="SystemExit: 3"):
        via_sync(1, start_a_leaver, torch.ones(2))
    assert via_sync(1, answer) == 42
    eventually(lambda: via_sync(1, argument_is_freed))


async def wait_on_meta():
    kept["go"] = asyncio.Event()
    with torch.device("meta"):
        await kept["go"].wait()
        return torch.ones(1).device.type


async def default_device():
    while "go" not in kept:
        await asyncio.sleep(0.001)
    kept["go"].set()
    return torch.ones(1).device.type


@on_own
def test_default_device_stays_with_its_own_call():
    waiting = rpc.rpc_async(1, wait_on_meta)
    assert (via_sync(1, default_device), waiting.wait()) == ("cpu", "meta")


@on_own
def test_long_chain_of_callbacks_completes():
    future = rpc.rpc_async(1, wait_on_meta).then(lambda _: 0)
    for _ in range(2000):
        future = future.then(lambda done: done.wait() + 1)
    via_sync(1, default_device)
    eventually(future.done)
    assert future.wait() == 2000


class Unprintable(Exception):
    def __str__(self):
        raise ValueError

    __repr__ = __str__


def fail_unprintably():
    raise Unprintable


@rpc.functions.async_execution
def fail_unprintably_later():
    (future := torch.futures.Future()).set_exception(Unprintable())
    return future


class FailsToPickle:
    def __reduce__(self):
        raise Unprintable


@world(routes=["direct", "own"], noisy=True)
def test_error_without_a_text_arrives_promptly():
    for func in (fail_unprintably, fail_unprintably_later, FailsToPickle):
        for call in CALLS:
            with pytest.raises((RuntimeError, Unprintable)) as caught:
                call(1, func)
            assert "Unprintable" in caught.value.args[0]


class WithFields(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class Exiting(Exception):
    def __str__(self):
        sys.exit(1)

    __repr__ = __str__


def fail_with(kind):
    raise kind


@on_own
def test_error_that_cannot_be_inspected_arrives_promptly():
    for kind in (WithFields, Exiting):
        for call in (via_sync, via_async):
            with pytest.raises(RuntimeError, match=kind.__name__):
                call(1, fail_with, kind)


async def wait_with_hooks():
    with torch.autograd.graph.save_on_cpu():
        await asyncio.sleep(0)


@on_own
def test_hooks_on_saved_tensors_cannot_leak_into_other_calls():
    with pytest.raises(RuntimeError, match="Cannot await inside"):
        via_sync(1, wait_with_hooks)


def fail_below(depth, call, kind):
    if not depth:
        raise kind("the cause")
    try:
        call(depth % 2, fail_below, depth - 1, call, kind)
    except ValueError as error:
        raise ValueError(f"At depth {depth}: {error}") from error


@on_own
def test_text_of_an_error_grows_linearly_with_its_depth():
    for call in CALLS:
        for kind in (KeyError, ValueError):
            with pytest.raises(Exception, match="the cause") as caught:
                call(1, fail_below, 16, call, kind)
            assert len(str(caught.value)) < 16 * 5000


@on_own
def test_module_that_is_registered_with_cloudpickle_is_sent_whole():
    module = sys.modules["only_here"] = types.ModuleType("only_here")
    exec("def twice(x): return 2 * x\nclass Box: size = 3", vars(module))
    with pytest.raises(RuntimeError, match="No module named 'only_here'"):
        via_sync(1, module.twice, 2)
    cloudpickle.register_pickle_by_value(module)
    assert via_sync(1, module.twice, 2) == 4 and via_sync(1, getattr, module.Box(), "size") == 3


NOTEBOOK = """
import memmap_rpc
from memmap_rpc import parallel, rpc
import torch, warm_server

warm_server.fork_from_the_warm_server()

class Answer:
    pass

@parallel.parallelize()
def mean(x):
    return x.mean()

def main(rank):
    return rpc.rpc_sync(1 - rank, lambda: rank), mean(torch.arange(3.0)).item(), Answer()

print([(a, b, type(c) is Answer) for a, b, c in memmap_rpc.spawn(main, 2)])
"""


def test_spawn_runs_the_main_of_a_notebook():
    assert python("-", input=NOTEBOOK) == "[(0, 1.0, True), (1, 1.0, True)]\n"


PRELOADED = """
import multiprocessing, os, sys
import memmap_rpc

IMPORTED_BY = os.getpid()

def main(rank):
    return IMPORTED_BY == os.getpid() and "__main__" not in str(sys.orig_argv[-1]).split("]")[0]

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["__main__"])
    first = multiprocessing.get_context("forkserver").Process(target=int)
    first.start(), first.join()
    print(memmap_rpc.spawn(main, 2, torch_rpc=False))
"""


def test_each_worker_imports_the_main_module_itself(tmp_path):
    """The standard fork server of newer Pythons imports it once for all its children."""
    (tmp_path / "program.py").write_text(PRELOADED)
    assert python(tmp_path / "program.py") == "[True, True]\n"
