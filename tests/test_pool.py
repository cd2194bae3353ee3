"""Leases and the pool under signals, tight limits and sandboxes."""

import ctypes
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings

import psutil
import pytest
import torch
from harness import (
    DEADLINE,
    MIB,
    ON_THE_RUNTIME,
    add_one,
    eventually,
    fragile_world,
    identity,
    in_forked_child,
    large,
    live_bytes,
    processes,
    python,
    rpc,
    succeed,
    suspend,
    total,
    via_sync,
    world,
)

import memmap_rpc
from memmap_rpc import _memory as memory
from memmap_rpc import _net as net
from memmap_rpc._codec import Policy, encode, pack
from memmap_rpc._util import deadlines
from memmap_rpc.errors import OutOfMemoryError


def call_with_tensors():
    shared, lent = memmap_rpc.zeros(8), large()
    assert via_sync(1, identity, (shared, memmap_rpc.by_value(lent)))[1][0] == 0
    rpc.remote(1, add_one, (lent,)).to_here()
    assert lent[-1] == 1


@world(routes=ON_THE_RUNTIME)
def test_call_from_a_signal_handler_does_not_deadlock():
    handled = []

    def handler(*_):
        call_with_tensors()
        handled.append(None)
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3) * (len(handled) < 300))

    call_with_tensors()
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 1e-3)
    while len(handled) < 300:
        memmap_rpc.share(memmap_rpc.empty(100))
        via_sync(1, total, memmap_rpc.zeros(8))


@world(routes=ON_THE_RUNTIME)
def test_no_ctrl_c_vanishes_and_none_leaks_a_block():
    def interrupt(*_):
        raise KeyboardInterrupt

    call_with_tensors()
    signal.signal(signal.SIGALRM, interrupt)
    # A file that is interrupted between `open` and `with` is closed by its destructor.
    warnings.simplefilter("ignore", ResourceWarning)
    sys.unraisablehook = (swallowed := []).append
    rng = random.Random(0)

    def keep_calling():
        """On Python 3.13.0, an interrupt at a loop's jump can escape a `with` of the same frame."""
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
        while not swallowed:
            call_with_tensors()

    for _ in range(1000):
        with pytest.raises(KeyboardInterrupt):
            keep_calling()
    assert swallowed == []
    eventually(lambda: live_bytes() + via_sync(1, live_bytes) == 0)
    eventually(lambda: memory.settle() or memmap_rpc.stats().bytes_pooled == 0)


def allocate_within_limits():
    addresses = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (addresses + 400 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 * MIB,) * 2)
    tensors = [memmap_rpc.zeros(n * MIB, dtype=torch.uint8).add_(n) for n in (1, 2, 4, 8, 16, 31)]
    assert [int(tensor[-1]) for tensor in tensors] == [1, 2, 4, 8, 16, 31]
    with pytest.raises(OutOfMemoryError, match="File too large"):
        memmap_rpc.empty(200 * MIB, dtype=torch.uint8)


def test_tensors_of_many_sizes_fit_modest_limits_on_addresses_and_file_size():
    with processes() as start:
        succeed(start(allocate_within_limits))


def lose_privileges():
    """Root's capabilities lift the limit on descriptors in transit. They belong to a thread."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0


def serve_many_callers(address):
    lose_privileges()
    sizes, done = [1 << shift for shift in (12, *range(14, 21))], os.pipe()

    def call():
        connection = net.connect(address, deadlines.after(DEADLINE))
        tensors = [memmap_rpc.empty(size // 4).fill_(size) for size in sizes]
        connection.send(pack(encode(tensors), Policy()), deadlines.after(DEADLINE))
        os.read(done[0], 1)

    with net.listen(address) as listener:
        callers, held = [in_forked_child(call) for _ in range(64)], []
        before = psutil.Process().num_fds()
        while len(held) < len(callers):
            if (connection := net.accept(listener)) is not None:
                held.append((connection, connection.receive(deadlines.after(DEADLINE)).load()))
        assert all([int(tensor[-1]) for tensor in tensors] == sizes for _, tensors in held)
        assert psutil.Process().num_fds() - before <= 2 * len(callers)
        os.write(done[1], bytes(len(callers)))
    for wait in callers:
        wait()


def test_64_callers_with_eight_sizes_cost_two_descriptors_each():
    with processes() as start:
        succeed(start(serve_many_callers, f"memmap_rpc/test/{os.getpid()}"))


@fragile_world(3, routes=ON_THE_RUNTIME)
def test_descriptors_for_a_stopped_worker_do_not_block_sends_to_others():
    stopped = via_sync(2, os.getpid)
    via_sync(1, total, torch.ones(1).share_memory_())
    suspend(stopped)
    lose_privileges()
    sent = 0
    while sent < 1100:
        call = rpc.rpc_async(2, total, (torch.ones(1).share_memory_(),), timeout=2)
        if call.done():
            break
        sent += 1
    assert 16 < sent < 200
    assert rpc.rpc_sync(1, total, (torch.ones(5).share_memory_(),), timeout=20) == 5
    os.kill(stopped, signal.SIGCONT)
    assert via_sync(2, total, torch.ones(3).share_memory_()) == 3


GVISOR = """
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>
int fallocate(int fd, int mode, long at, long size) {
    return mode ? (errno = EOPNOTSUPP, -1) : syscall(SYS_fallocate, fd, mode, at, size);
}
int fallocate64(int fd, int mode, long at, long size) { return fallocate(fd, mode, at, size); }
"""
WITHOUT_HOLES = """
import memmap_rpc
from memmap_rpc import _cli, _memory

held = memmap_rpc.zeros(1000).add_(1)
for size in (5000, 100_000, 5000, 1 << 24, 100_000):
    assert not memmap_rpc.zeros(size).add_(0).any() and memmap_rpc.empty(size).fill_(1)[0] == 1
    _memory.settle()
    assert memmap_rpc.stats().bytes_pooled < 1 << 20 and held.sum() == 1000
del held
_memory.settle()
print(_memory.can_punch_holes(), memmap_rpc.stats().bytes_pooled)
assert _cli.main(["doctor"]) == 0
"""


def test_pool_works_and_doctor_says_so_where_holes_cannot_be_punched(tmp_path):
    library = tmp_path / "gvisor.so"
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compile_it, input=GVISOR, text=True, check=True, timeout=DEADLINE)
    environment = {**os.environ, "LD_PRELOAD": str(library)}
    printed = python("-c", WITHOUT_HOLES, env=environment)
    assert printed.startswith("False 0\n") and "note  hole punching: refused" in printed


def copy_in_threads():
    torch.set_num_threads(3)
    source, most, stop = torch.arange(16 * MIB + 3), [], threading.Event()

    def count_threads():
        while not stop.is_set():
            most.append(len(os.listdir("/proc/self/task")))

    usual = len(os.listdir("/proc/self/task")) + 2  # The counter and the timer.
    (counter := threading.Thread(target=count_threads)).start()
    deadline = time.monotonic() + DEADLINE / 2
    while max(most, default=0) < usual + 2 and time.monotonic() < deadline:
        region = memory.pool.copy_of(source.data_ptr(), source.nbytes)
        assert region.view() == memoryview(source.numpy()).cast("B")
        del region
    stop.set()
    counter.join(DEADLINE)
    assert max(most) == usual + 2


def test_large_copy_uses_as_many_threads_as_torch_may():
    with processes() as start:
        succeed(start(copy_in_threads))
