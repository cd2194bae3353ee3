"""Runs the RPC tests that ship in the torch wheel, on stock torch and then under memmap_rpc.

Whatever passes on stock must pass in every other setting. In "replaced", `memmap_rpc.rpc` replaces
torch's RPC, and `exceptions.py` lists the tests that cannot apply to it. Without `-k`, it also
runs `libraries.py`. Usage: `make conformance`, or
`make conformance ARGS="-k timeout --settings default"`.
"""

import argparse
import collections
import concurrent.futures
import gc
import multiprocessing
import os
import re
import sys
import tempfile
import time
from multiprocessing import connection
from pathlib import Path

import libraries
import torch
from exceptions import NOT_FOR_DIRECT_CALLS, reason_not_to_replace
from torch.distributed import rpc
from torch.testing._internal import common_distributed
from torch.testing._internal.distributed import rpc_utils
from torch.testing._internal.distributed.rpc.tensorpipe_rpc_agent_test_fixture import (
    TensorPipeRpcAgentTestFixture,
)

import memmap_rpc._torch_rpc.lifetime
from memmap_rpc import _substitutes as substitutes
from memmap_rpc._util import deadlines

SETTINGS = {
    "default": {},
    "all-copies": {"threshold": 0, "mode": "copy"},
    "tensorpipe": {"direct": False},
    "all-copies-tensorpipe": {"threshold": 0, "mode": "copy", "direct": False},
    "replaced": "replaced",
}

SECONDS_PER_TEST = 120
SKIP_CODES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
LOG_PREFIX = re.compile(r"^.*common_distributed\.py:\d+\] ", re.MULTILINE)
CONTEXT = multiprocessing.get_context("fork")  # Loading torch's tests takes seconds.


class Fixture(TensorPipeRpcAgentTestFixture):
    @property
    def rpc_backend_options(self):
        # The default transports spin, and four spinning workers starve a small machine.
        return rpc.TensorPipeRpcBackendOptions(init_method=self.init_method, _transports=["uv"])


SUITES = rpc_utils.generate_tests(
    "", Fixture, rpc_utils.GENERIC_TESTS + rpc_utils.TENSORPIPE_TESTS, __name__
)
globals().update(SUITES)


def replace_rpc():
    """As `run --replace-rpc` does. The tests need torch's RPC to load, so they come first."""
    theirs = {name: sys.modules[f"torch.distributed.{name}"] for name in ("rpc", "autograd")}
    substitutes.install()
    ours = {id(module): sys.modules[module.__name__] for module in theirs.values()}
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing._internal") or name == __name__:
            for key, value in list(vars(module).items()):
                if id(value) in ours:
                    setattr(module, key, ours[id(value)])
                elif key in memmap_rpc.rpc.__all__ and callable(value):
                    setattr(module, key, getattr(memmap_rpc.rpc, key))
    tests = sys.modules["torch.testing._internal.distributed.rpc.rpc_test"]
    tests.FooBackendOptions = lambda url: memmap_rpc.rpc.RpcBackendOptions(init_method=url)
    # Through these private names, the tests see that a `remote` or a context has ended.
    memmap_rpc.rpc.RRef._get_future = lambda rref: rref._owner.creation_of(rref)
    torch.distributed.autograd._retrieve_context = torch.distributed.autograd.get_gradients
    # And they try each RemoteModule a second time under TorchScript.
    modules = sys.modules["torch.testing._internal.distributed.nn.api.remote_module_test"]
    make, plain = (
        modules.CommonRemoteModuleTest._create_remote_module_iter,
        modules.ModuleCreationMode.MODULE_CTOR,
    )
    modules.CommonRemoteModuleTest._create_remote_module_iter = staticmethod(
        lambda device, modes=(plain,): make(device, modes)
    )


def run_rank(test, rank, folder, pipe, settings):
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    if settings == "replaced":
        replace_rpc()
    elif settings is not None:
        memmap_rpc.enable(**settings)
    suite, name = test.split(".")
    SUITES[suite]._run(rank, name, f"{folder}/store", pipe)
    if name == "test_dynamic_and_static_init_rpc_together":
        # Its last rank must be refused by a group whose members would otherwise exit at once.
        Path(folder, f"rank{rank}").touch()
        deadlines.poll_until(Path(folder, "rank3").exists, deadlines.after(SECONDS_PER_TEST))


def run_test(test, settings):
    """Returns "passed", "skipped" or "failed", and what the workers printed."""
    suite, name = test.split(".")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [CONTEXT.Pipe() for _ in range(SUITES[suite](name).world_size)]
        workers = [
            CONTEXT.Process(target=run_rank, args=(test, rank, folder, pipe[1], settings))
            for rank, pipe in enumerate(pipes)
        ]
        for worker in workers:
            worker.start()
        running = {worker.sentinel: worker for worker in workers}
        codes, deadline = [], time.monotonic() + SECONDS_PER_TEST
        while running and not set(codes) - {0} - SKIP_CODES:
            ended = connection.wait(running, max(0, deadline - time.monotonic()))
            for sentinel in ended:
                running[sentinel].join()
                codes.append(running.pop(sentinel).exitcode)
            if not ended:
                codes.append("timed out")
        for worker in running.values():
            worker.kill()
            worker.join()
        with open(f"{folder}/log", errors="replace") as log:
            output = f"{LOG_PREFIX.sub('', log.read())[-3000:]}\nExit codes: {codes}"
    if set(codes) - {0} - SKIP_CODES:
        return "failed", output
    return "skipped" if set(codes) & SKIP_CODES else "passed", output


def run_all(label, tests, settings, jobs):
    start = time.monotonic()
    with concurrent.futures.ProcessPoolExecutor(jobs, CONTEXT) as pool:
        outcomes = pool.map(run_test, tests, [settings] * len(tests))
        results = dict(zip(tests, outcomes, strict=True))
    counts = collections.Counter(outcome for outcome, _ in results.values())
    summary = ", ".join(f"{counts[key]} {key}" for key in ("passed", "failed", "skipped"))
    print(f"{label}: {summary} in {time.monotonic() - start:.0f} s", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only tests that match this regular expression")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--jobs", type=int, default=2 * len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["MEMMAP_RPC_KEY"] = "conformance"  # Or a dynamic group would make a file for one.
    # Some tests call a worker as soon as their own init_process_group returns, and expect its too.
    os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
    gc.freeze()  # Or each collection in a worker would visit, and so copy, all of torch.
    tests = [
        f"{suite}.{name}"
        for suite, cls in SUITES.items()
        for name in dir(cls)
        if name.startswith("test") and re.search(options.k, f"{suite}.{name}")
    ]
    stock = run_all("stock", tests, None, options.jobs)
    required = [test for test in tests if stock[test][0] == "passed"]
    for test in tests:
        if stock[test][0] == "failed":
            print(f"  fails on stock: {test}")
    broken = 0 if options.k else libraries.compare_all()
    for label in options.settings:
        settings = SETTINGS[label]
        if settings == "replaced":
            excluded = {test: why for test in required if (why := reason_not_to_replace(test))}
            for why, count in collections.Counter(excluded.values()).most_common():
                print(f"  left out: {count} for {why}")
        else:
            excluded = NOT_FOR_DIRECT_CALLS if settings.get("direct", True) else {}
        selected = [test for test in required if test not in excluded]
        for test, (outcome, output) in run_all(label, selected, settings, options.jobs).items():
            if outcome != "passed":
                broken += 1
                print(f"\n=== {test} {outcome} under {label} ===\n{output}", flush=True)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
