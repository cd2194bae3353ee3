"""The "memmap" backend when ranks disagree, die, stop or leave."""

import datetime
import gc
import os
import signal
import sys
import threading
import time
import types

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import DEADLINE, MIB, bytes_in_blocks, die, eventually, group, in_forked_child
from torch import nn

import memmap_rpc
from memmap_rpc import _memory as memory
from memmap_rpc._memory import libc
from memmap_rpc.collectives import backend, flat, mixed
from memmap_rpc.errors import BrokenError, ClosedError, MismatchError, PeerError, UnsupportedError


@group(3)
def test_ranks_that_disagree_all_raise_and_can_go_on(rank):
    odd, ones, op = rank == 2, torch.ones(4), dist.ReduceOp
    large = memmap_rpc.zeros(MIB)  # It is lent before the mismatch shows.
    for call, text in (
        (lambda: dist.barrier() if odd else dist.all_reduce(ones), "all_reduce.*2 called barrier"),
        (lambda: dist.all_reduce(large if odd else ones), f"0, 1 called.*size=4.*size={MIB}"),
        (lambda: dist.all_reduce(ones.int() if odd else ones), "float32.*int32"),
        (lambda: dist.all_reduce(ones, op.MAX if odd else op.SUM), "op=SUM.*op=MAX"),
        (lambda: dist.group.WORLD.allreduce([ones, torch.ones(1 + odd)]).wait(), "2 coalesced"),
        (lambda: dist.all_reduce(ones.to_sparse() if odd else ones), "2 called sparse_all_reduce"),
        (lambda: dist.all_reduce(torch.ones(4 + odd).to_sparse()), r"2 has the shape \(5,\)"),
        (lambda: dist.broadcast(ones, int(odd)), "root=0.*root=1"),
        (lambda: dist.reduce(ones, int(odd)), "root=0.*root=1"),
        (
            lambda: dist.all_gather([ones] * 3, torch.zeros(4 + odd)),
            "rank 2 sends 5 elements to rank 0, which expects 4",
        ),
        (
            lambda: dist.all_to_all_single(
                ones, torch.zeros(4), [1, 1, 2], [1, 1, 2], async_op=True
            ).wait(),
            "rank 0 sends 2 elements to rank 2, which expects 1",
        ),
    ):
        with pytest.raises(MismatchError, match=text):
            call()
        assert (ones == 1).all()
    if rank < 2:
        with pytest.raises(MismatchError, match="0 sends 4 elements of torch.float32.*int32"):
            dist.recv(ones.int(), 0) if rank else dist.send(ones, 1)
    dist.all_reduce(large.add_(1))
    assert (large == 3).all()


@group(1)
def test_bad_arguments_are_named(rank):
    ones = torch.ones(4)
    for call, error, text in (
        (lambda: dist.all_reduce(torch.ones(2, device="meta")), UnsupportedError, "NCCL"),
        (lambda: dist.broadcast(ones.to_sparse(), 0), UnsupportedError, "sparse"),
        (lambda: dist.all_reduce(ones.to_sparse(), dist.ReduceOp.MAX), TypeError, "sparse.*MAX"),
        (lambda: dist.all_reduce(ones, dist.ReduceOp.BAND), TypeError, "float32 with BAND"),
        (lambda: dist.all_reduce(ones.int(), dist.ReduceOp.AVG), TypeError, "int32 with AVG"),
        (lambda: dist.all_reduce(ones.expand(2, 4)), ValueError, "expanded"),
        (lambda: dist.all_gather([ones, ones], ones), ValueError, "not 2"),
        (lambda: dist.all_to_all_single(ones, ones, [3], [4]), ValueError, "4 rows"),
        (
            lambda: dist.group.WORLD.alltoall([ones], [ones.int()]),
            TypeError,
            "float32 and torch.int32",
        ),
        (lambda: dist.irecv(ones), ValueError, "nobody"),
    ):
        with pytest.raises(error, match=text):
            call()
    dist.all_reduce(ones)
    assert (ones == 1).all()


def forever(call):
    while True:
        call()


def train():
    model = nn.parallel.DistributedDataParallel(nn.Linear(300, 300))
    forever(lambda: model(torch.ones(300)).sum().backward())


WAYS_TO_WAIT = {
    "small": lambda: forever(lambda: dist.all_reduce(torch.ones(2))),
    "lent": lambda: forever(lambda: dist.all_reduce(memmap_rpc.zeros(MIB), async_op=True).wait()),
    "recv": lambda: dist.recv(torch.ones(1)),
    "ddp": train,
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
@pytest.mark.parametrize("victim", [0, 2])
@group(3, survivors=[1])
def test_dead_rank_is_named_long_before_the_timeout(rank, victim, way):
    dist.barrier()
    if rank == victim:
        threading.Timer(0.2, die).start()
    with pytest.raises(RuntimeError, match=f"rank {victim} died"):
        WAYS_TO_WAIT[way]()
    with pytest.raises(BrokenError, match=f"rank {victim} died"):
        dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("call", ["barrier", "send"])
@group(3, survivors=[0, 1])
def test_stopped_rank_is_named_at_the_timeout_and_teardown_ends(rank, call):
    hasty = dist.new_group(timeout=datetime.timedelta(seconds=DEADLINE))
    assert hasty.group.mesh.timeout == DEADLINE
    dist.all_gather_object(pids := [None] * 3, os.getpid())
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    eventually(lambda: psutil.Process(pids[2]).status() == "stopped")
    hasty.set_timeout(datetime.timedelta(seconds=0.3))  # Not from the start, which may take longer.
    with pytest.raises(PeerError, match=r"timed out after 0.3 s of waiting for ranks? (\d, )?2"):
        dist.barrier(hasty) if call == "barrier" else dist.send(torch.ones(1), 2, hasty)
    dist.destroy_process_group(hasty)
    dist.group.WORLD.abort()


@group(3)
def test_rank_that_ends_in_good_order_fails_only_those_who_wait_for_it(rank):
    dist.all_reduce(tensor := torch.ones(MIB))
    if rank == 2:
        return
    eventually(lambda: dist.group.WORLD.group.mesh.left)
    dist.recv(tensor.zero_(), 0) if rank else dist.send(tensor, 1)
    assert (tensor == 3).all()
    with pytest.raises(BrokenError, match="2 left the group"):
        dist.barrier()


@group()
def test_closing_a_group_is_told_from_losing_a_rank(rank):
    other = dist.new_group()
    dist.barrier(other)
    if rank:
        dist.destroy_process_group(other)
    with pytest.raises(PeerError) as caught:
        other.allreduce([torch.ones(1)]).wait()
    assert isinstance(caught.value, ClosedError) == (rank == 1)
    assert isinstance(caught.value, BrokenError) == (rank == 0)
    dist.barrier()


def is_asleep_in(thread, function):
    is_there = sys._current_frames()[thread.ident].f_code.co_name == function
    return is_there and psutil.Process(thread.native_id).status() == psutil.STATUS_SLEEPING


@group()
def test_ctrl_c_ends_a_wait_and_breaks_the_group(rank):
    if rank:
        with pytest.raises(PeerError, match="rank 0 raised KeyboardInterrupt"):
            dist.recv(torch.ones(1), 0)
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        eventually(lambda: is_asleep_in(threading.main_thread(), "barrier"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        dist.barrier()


@group()
def test_waiting_burns_no_core(rank):
    dist.all_gather_object(pids := [None] * 2, os.getpid())
    if rank:
        waiter = psutil.Process(pids[0])

        def is_asleep():
            before = waiter.num_ctx_switches()
            time.sleep(0.3)
            return waiter.num_ctx_switches() == before and waiter.status() == "sleeping"

        eventually(is_asleep)
    dist.barrier()


@group(3)
def test_teardown_leaves_nothing(rank):
    def footprint():
        gc.collect()
        memory.settle()
        threads = [t for t in threading.enumerate() if "timer" not in t.name]
        return len(threads), psutil.Process().num_fds(), bytes_in_blocks()

    dist.barrier()
    before = footprint()
    for _ in range(3):
        others = dist.new_group()
        dist.all_reduce(memmap_rpc.zeros(MIB), group=others, async_op=True).wait()
        dist.destroy_process_group(others)
    eventually(lambda: footprint() == before)
    dist.barrier()


@group()
def test_receive_fails_if_the_sender_gave_up_while_its_tensor_was_being_read(rank):
    tensor, mesh = memmap_rpc.zeros(MIB), dist.group.WORLD.group.mesh
    if rank:
        whole = flat.as_target(tensor)

        def slowly(*args):  # The reader's thread does not see the news until this is over.
            mesh.connections[0].send(["failure", "the sender gave up"])
            eventually(lambda: torch.frombuffer(libc.view(args[2], 4), dtype=torch.float32) == 7)
            whole.write(*args)

        target = types.SimpleNamespace(nbytes=whole.nbytes, dtype=whole.dtype, write=slowly)
        backend.as_target = lambda _: target
        with pytest.raises(PeerError):
            dist.recv(tensor, 0)
    else:
        with pytest.raises(PeerError, match="gave up"):
            dist.send(tensor, 1)
        tensor.fill_(7)


@group()
def test_forked_child_cannot_act_as_its_parent(rank):
    def meddle():
        for call in (dist.barrier, lambda: dist.send(torch.ones(1), 1 - rank)):
            with pytest.raises(PeerError, match="forked"):
                call()

    in_forked_child(meddle)()
    dist.barrier()


@group(3)
def test_store_serves_again_after_other_groups_and_failed_attempts(rank, tmp_path):
    def join(size, seconds=DEADLINE):
        store, limit = (
            dist.FileStore(str(tmp_path / "store"), -1),
            datetime.timedelta(seconds=seconds),
        )
        options = {"group_rank": rank, "group_size": size, "global_ranks_in_group": []}
        return mixed.create(types.SimpleNamespace(store=store, timeout=limit, **options), {})

    if rank < 2:
        join(2).shutdown()
    if rank == 0:
        with pytest.raises(TimeoutError, match=r"ranks \[1, 2\]"):
            join(3, seconds=0.1)
    dist.barrier()
    join(3).allreduce(tensor := torch.ones(1)).wait()
    assert tensor == 3
