"""Groups that span hosts and containers. Ranks 0 and 1 share a network; rank 2 is far."""

import asyncio
import errno
import os
import time

import numpy as np
import psutil
import pytest
import test_loans
import torch
import torch.distributed as dist
from containers import ADDRESSES, INTERFACE, contain, mount_tmpfs, two_hosts
from harness import (
    CALLS,
    MIB,
    add_one,
    get_kept,
    identity,
    join,
    keep,
    kept_total,
    large,
    processes,
    rpc,
    succeed,
    total,
    via_sync,
)
from test_collectives import check_random_cases, check_sparse

import memmap_rpc
from memmap_rpc import by_value, is_shared, parallel
from memmap_rpc._codec import packing
from memmap_rpc._launch import rendezvous_file
from memmap_rpc.collectives import WorldManager
from memmap_rpc.errors import MismatchError, PeerError, SharingError

NEAR, FAR = 1, 2


@pytest.fixture(scope="session")
def hosts():
    with two_hosts() as names:
        yield names


def member(rank, route, folder, scenario):
    os.environ.update(TP_SOCKET_IFNAME=INTERFACE, GLOO_SOCKET_IFNAME=INTERFACE)
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR=ADDRESSES[0], MASTER_PORT="29500")
    torch.set_num_threads(1)
    memmap_rpc.enable(direct=route == "direct")
    if route == "own":
        rpc.use_own()
    with memmap_rpc.init(torch_rpc=route != "own"):
        if rank == 0:
            scenario(folder)


def forward_to_far(tensor):
    return via_sync(FAR, total, tensor)


def near_workers_share_and_far_ones_copy(folder):
    def sent():
        return psutil.net_io_counters(pernic=True)[INTERFACE].bytes_sent

    for call in CALLS:
        tensor, before = torch.ones(8 * MIB), sent()
        call(NEAR, add_one, tensor)
        assert is_shared(call(NEAR, memmap_rpc.zeros, 3)) and tensor[0] == 2
        assert sent() - before < MIB
        back = call(FAR, identity, tensor)
        assert sent() - before > 32 * MIB
        assert type(back) is torch.Tensor and torch.equal(back, tensor) and not is_shared(back)
        assert call(NEAR, forward_to_far, large(1)) == MIB // 4
        assert call(FAR, torch.sum, large(1)) == MIB // 4
        with rpc.autograd.context() as context:
            x = large(1).requires_grad_()
            rpc.autograd.backward(context, [call(FAR, torch.Tensor.neg, x).sum()])
            assert torch.equal(rpc.autograd.get_gradients(context)[x], large(-1))
    if not rpc.is_own:  # The results went over TensorPipe.
        assert via_sync(FAR, memmap_rpc.stats).fallbacks[packing.FAR] >= len(CALLS)


def lent_tensor_is_written_back_from_another_host(folder):
    def received():
        return psutil.net_io_counters(pernic=True)[INTERFACE].bytes_recv

    test_loans.check_that_writes_arrive(FAR)
    test_loans.check_that_kept_tensors_are_independent(FAR)
    test_loans.check_that_calls_in_flight_merge(FAR)
    test_loans.check_that_late_writes_stay_with_the_callee(FAR)
    array = np.zeros(MIB)  # Unlike a tensor, it may be refilled as soon as it has been sent.
    calls = [rpc.rpc_async(FAR, np.unique, (np.add(array, 1, out=array),)) for _ in range(10)]
    assert [call.wait().tolist() for call in calls] == [[n] for n in range(1, 11)]
    tensor, before = torch.zeros(8 * MIB), received()
    via_sync(FAR, total, tensor)
    via_sync(FAR, torch.Tensor.__setitem__, tensor, MIB, 1)
    assert total(tensor) == tensor[MIB] == 1 and received() - before < MIB
    if rpc.is_own:  # What TensorPipe has carried cannot grow, with or without us.
        assert test_loans.grow(via_sync(FAR, large))


def fetch_total(rref):
    value = rref.to_here()
    return is_shared(value), total(value)


def shared_memory_is_refused_to_another_host(folder):
    shared = memmap_rpc.zeros(3).add_(1)
    for call in CALLS:
        with pytest.raises(SharingError, match="another host.*by_value"):
            call(FAR, total, shared)
        with pytest.raises(RuntimeError, match="another host.*by_value"):
            call(FAR, memmap_rpc.zeros, 3)
        assert call(FAR, total, by_value(shared)) == 3
    rref = rpc.RRef(shared)
    assert via_sync(NEAR, fetch_total, rref) == (True, 3)
    with pytest.raises(RuntimeError, match="another host"):
        via_sync(FAR, fetch_total, rref)
    assert via_sync(FAR, fetch_total, rpc.RRef(large(1))) == (False, MIB // 4)


def make_file(path):
    memmap_rpc.zeros(3, path=path)


def named_file_goes_by_path_only_if_it_is_the_same_file(folder):
    common = memmap_rpc.zeros(2, 3, path=folder / "common")
    private = memmap_rpc.zeros(3, path="/dev/shm/private")
    for count, call in enumerate(CALLS, 1):
        call(FAR, keep, common[1])
        call(FAR, get_kept).add_(1)
        assert common.tolist() == [[0] * 3, [count] * 3]
        assert via_sync(FAR, kept_total) == 3 * count
    via_sync(NEAR, add_one, private)  # Its container cannot see the file, but gets a descriptor.
    assert total(private) == 3
    with pytest.raises(RuntimeError, match="/dev/shm/private.*No such file"):
        via_sync(FAR, total, private)
    via_sync(FAR, make_file, "/dev/shm/private")
    with pytest.raises(RuntimeError, match="/dev/shm/private.*another one"):
        via_sync(FAR, total, private)


def add_through(rref):
    return rref.rpc_sync().add({"n": 1}), rref.rpc_sync().sample(2).data["n"].tolist()


def replay_buffer_goes_far_only_behind_an_rref(folder):
    buffer = memmap_rpc.ReplayBuffer(9, {"n": 0})
    on_disk = memmap_rpc.ReplayBuffer(9, {"n": 0}, path=folder / "buffer")
    for shared in (buffer, on_disk, memmap_rpc.Weights({"w": torch.ones(1)})):
        with pytest.raises(SharingError, match=r"another host.*rpc\.RRef"):
            via_sync(FAR, identity, shared)
    assert via_sync(FAR, add_through, rpc.RRef(buffer)) == (0, [1, 1])
    assert via_sync(NEAR, memmap_rpc.ReplayBuffer.add, buffer, {"n": 2}) == 1


def size_of_storage(part):
    return part.untyped_storage().nbytes(), is_shared(part)


def far_worker_gets_only_the_bytes_of_its_part(folder):
    def sent():
        return psutil.net_io_counters(pernic=True)[INTERFACE].bytes_sent

    batch, before = torch.ones(3, MIB), sent()
    split = parallel.dim_partitioner(workers=[FAR, NEAR])
    found = parallel.remote_sync_call(size_of_storage, args=(batch,), partitioner=split)
    assert found == [(8 * MIB, True), (4 * MIB, True)] and sent() - before < 9 * MIB
    assert parallel.get_world_info() == (0, 3, 0, 2)
    assert via_sync(FAR, parallel.get_world_info) == (2, 3, 0, 1)
    x = torch.ones(5, requires_grad=True)
    parallel.parallelize()(torch.mean)(x).backward()
    assert torch.allclose(x.grad, torch.tensor(0.2))
    with pytest.raises(SharingError, match="another host"):
        parallel.remote_sync_call(total, args=(memmap_rpc.zeros(3),))


def far_death_is_named_and_init_ends(folder):
    for call in CALLS:
        with pytest.raises(PeerError, match="worker2"):
            call(FAR, os._exit, 0)
    assert via_sync(NEAR, total, large(1)) == MIB // 4


@pytest.mark.parametrize("route", ["direct", "tensorpipe", "own"])
@pytest.mark.parametrize(
    "scenario",
    [
        near_workers_share_and_far_ones_copy,
        lent_tensor_is_written_back_from_another_host,
        shared_memory_is_refused_to_another_host,
        named_file_goes_by_path_only_if_it_is_the_same_file,
        replay_buffer_goes_far_only_behind_an_rref,
        far_worker_gets_only_the_bytes_of_its_part,
        far_death_is_named_and_init_ends,
    ],
)
def test_across_hosts(hosts, scenario, route, tmp_path):
    with processes() as start:
        members = [
            start(contain, hosts[rank == FAR], member, rank, route, tmp_path, scenario)
            for rank in range(3)
        ]
        succeed(*members)


def collective_member(rank, scenario):
    os.environ.update(GLOO_SOCKET_IFNAME=INTERFACE, MASTER_ADDR=ADDRESSES[0], MASTER_PORT="29500")
    torch.set_num_threads(1)
    dist.init_process_group("memmap", rank=rank, world_size=4)
    scenario(rank)
    dist.destroy_process_group()


def collectives_match_local_arithmetic_and_reduce_within_hosts_first(rank):
    def sent():
        return psutil.net_io_counters(pernic=True)[INTERFACE].bytes_sent

    check_random_cases(rank, 4, count=40)
    check_sparse(rank, 4)
    tensor, before = torch.full((4 * MIB,), rank + 1.0), sent()
    dist.all_reduce(tensor)
    dist.barrier()
    assert (tensor == 10).all() and 15 * MIB < sent() - before < 19 * MIB
    with pytest.raises(MismatchError, match=r"rank 3 called all_reduce.*size=3\b"):
        dist.all_reduce(torch.ones(3 if rank == 3 else MIB))


def far_death_is_named_by_every_survivor(rank):
    dist.barrier()
    if rank == 3:
        time.sleep(0.1)
        os._exit(0)
    with pytest.raises(PeerError, match="rank 3 died"):
        dist.all_reduce(torch.ones(MIB))


async def use_a_world(rank):
    async with WorldManager() as manager:
        await manager.initialize_world("far", rank, 4, addr=ADDRESSES[0], port=29501)
        await manager.communicator.all_reduce(tensor := torch.tensor(rank), world_name="far")
        assert tensor == 6


def world_spans_hosts(rank):
    del os.environ["GLOO_SOCKET_IFNAME"]
    asyncio.run(use_a_world(rank))


@pytest.mark.parametrize(
    "scenario",
    [
        collectives_match_local_arithmetic_and_reduce_within_hosts_first,
        far_death_is_named_by_every_survivor,
        world_spans_hosts,
    ],
)
def test_collectives_across_hosts(hosts, scenario):
    with processes() as start:
        succeed(*(start(contain, hosts[r % 2], collective_member, r, scenario) for r in range(4)))


def share_more_than_dev_shm_holds(rank, meeting, hide_dev_shm):
    if hide_dev_shm:
        mount_tmpfs("/dev", "1m")
    memmap_rpc.enable()
    join(rank, 2, meeting)
    if rank == 0:
        for call in CALLS:
            tensor = torch.zeros(25 * MIB)
            call(1, add_one, tensor)
            assert tensor[-1] == 1 and call(1, torch.Tensor.neg, tensor)[-1] == -1
    rpc.shutdown()


@pytest.mark.parametrize("hide_dev_shm", [False, True])
def test_dev_shm_may_be_small_or_absent(hosts, hide_dev_shm):
    with rendezvous_file() as meeting, processes() as start:
        scenario = share_more_than_dev_shm_holds
        succeed(*(start(contain, hosts[0], scenario, r, meeting, hide_dev_shm) for r in range(2)))


def fill_the_disk():
    with pytest.raises(OSError, match="/dev/shm/huge") as caught:
        memmap_rpc.zeros(100 * MIB, path="/dev/shm/huge")
    assert caught.value.errno == errno.ENOSPC and os.listdir("/dev/shm") == []
    assert memmap_rpc.zeros(MIB, path="/dev/shm/huge").add_(1).sum() == MIB


def test_full_disk_is_an_error_that_names_the_file(hosts):
    with processes() as start:
        succeed(start(contain, hosts[0], fill_the_disk))


def fill_the_disk_with_rows():
    rows = {"x": torch.ones(4, MIB // 4)}
    buffer = memmap_rpc.ReplayBuffer(100, {"x": rows["x"][0]}, path="/dev/shm/buffer")
    buffer.extend(rows)
    buffer.save("/dev/shm/checkpoint")
    with pytest.raises(OSError, match="No space.*/dev/shm/buffer"):
        for _ in range(100):
            buffer.extend(rows)
    with pytest.raises(OSError, match="No space.*/dev/shm/checkpoint"):
        buffer.save("/dev/shm/checkpoint")
    assert len(buffer) > 40 and (buffer.sample(100).data["x"] == 1).all()
    assert len(memmap_rpc.ReplayBuffer.load("/dev/shm/checkpoint")) == 4
    assert sorted(os.listdir("/dev/shm")) == ["buffer", "checkpoint"]


def test_full_disk_spoils_neither_a_buffer_nor_its_last_checkpoint(hosts):
    with processes() as start:
        succeed(start(contain, hosts[0], fill_the_disk_with_rows))
