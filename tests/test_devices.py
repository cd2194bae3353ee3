"""`memmap_rpc.rpc` copies tensors to the right accelerator. These run on a make-believe one."""

import functools
import os

import accelerator
import pytest
import torch
import torch.distributed as dist
from accelerator import DEVICE, KIND, index_of
from harness import (
    CALLS,
    MIB,
    fragile_world,
    identity,
    join,
    processes,
    rpc,
    succeed,
    via_sync,
)
from torch import nn

import memmap_rpc
from memmap_rpc._codec import devices
from memmap_rpc._launch import rendezvous_file


def with_devices(*uuids):
    accelerator.plug_in()
    accelerator.uuids[:] = uuids or accelerator.uuids
    memmap_rpc.enable()


def on_devices(*theirs, **options):
    """Worker 1 sees the devices with these UUIDs, or the same as worker 0."""
    setups = {0: with_devices, 1: functools.partial(with_devices, *theirs)}
    return fragile_world(routes=["own"], setups=setups, **options)


def where(tensor):
    return "cpu" if tensor.is_cpu else index_of(tensor)


def check_copies(to):
    for call in CALLS:
        for length in (3, MIB):
            values = torch.rand(2, length)
            sent = {"x": values.to(DEVICE), "t": values.to(DEVICE).t(), "cpu": values[0, :2]}
            back = call(to, identity, sent)
            assert [where(each) for each in back.values()] == [0, 0, "cpu"]
            assert all(torch.equal(back[key].cpu(), sent[key].cpu()) for key in sent)
            call(to, torch.Tensor.zero_, sent["x"])
            assert torch.equal(sent["x"].cpu(), values)
    assert via_sync(to, rpc.RRef, torch.ones(2).to(DEVICE)).to_here().cpu().tolist() == [1, 1]


@on_devices()
def test_arguments_results_and_rrefs_arrive_as_copies_on_the_same_device():
    check_copies(1)


@on_devices()
def test_views_of_one_tensor_stay_views():
    matrix = torch.arange(12.0).view(3, 4).to(DEVICE)
    rows, column = via_sync(1, identity, (matrix[1:], matrix[:, 2]))
    column.zero_()
    assert rows.cpu().tolist() == [[4, 5, 0, 7], [8, 9, 0, 11]] and matrix.sum().item() == 66


@on_devices("other", "first")
def test_without_a_map_a_device_is_found_by_its_uuid():
    assert via_sync(1, where, torch.ones(2).to(DEVICE)) == 1


@on_devices("other")
def test_device_that_the_receiver_lacks_is_an_error_that_gives_the_cure():
    with pytest.raises(
        RuntimeError, match="does not have that device. Give the caller a device map"
    ):
        via_sync(1, where, torch.ones(2).to(DEVICE))


def made_on_device():
    return torch.ones(2).to(DEVICE)


@on_devices("third", "fourth", device_maps={"worker1": {0: 1, 1: 0}})
def test_map_applies_to_requests_and_backwards_to_replies():
    for call in CALLS:
        assert call(1, where, made_on_device()) == where(call(1, made_on_device)) == 1


def squared_there(x):
    assert where(x) == 0
    return x * x


@on_devices(device_maps={"worker1": {"cpu": DEVICE}})
def test_map_can_move_cpu_tensors_and_their_gradients_come_back_to_the_cpu():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with rpc.autograd.context() as context_id:
        y = via_sync(1, squared_there, x)
        assert y.is_cpu
        rpc.autograd.backward(context_id, [y.sum()])
        assert rpc.autograd.get_gradients(context_id)[x].tolist() == [2, 4]
    for call in CALLS:
        assert call(1, where, torch.ones(MIB)) == 0 and call(1, where, memmap_rpc.zeros(1)) == "cpu"
        assert call(1, torch.ones, 2).device.type == "cpu"


@on_devices()
def test_gradients_reach_tensors_and_parameters_on_their_own_devices():
    x, weight = made_on_device().requires_grad_(), nn.Parameter(made_on_device() * 3)
    for call in CALLS:
        with rpc.autograd.context() as context_id:
            rpc.autograd.backward(context_id, [call(1, torch.mul, x, weight).sum()])
            found = rpc.autograd.get_gradients(context_id)
            assert [where(found[x]), where(found[weight])] == [0, 0]
            assert (found[x].cpu().tolist(), found[weight].cpu().tolist()) == ([3, 3], [1, 1])


@on_devices()
def test_remote_module_returns_to_the_cpu_without_a_map():
    result = rpc.RemoteModule(f"worker1/{DEVICE}", nn.ReLU)(torch.tensor([-1.0, 1]))
    assert result.is_cpu and result.tolist() == [0, 1]


@on_devices(device_maps={"worker1": {DEVICE: DEVICE}})
def test_remote_module_leaves_devices_to_a_map():
    assert where(rpc.RemoteModule(f"worker1/{DEVICE}", nn.ReLU)(made_on_device())) == 0


@on_devices(devices=[f"{KIND}:1"])
def test_device_that_is_not_listed_is_refused():
    with pytest.raises(RuntimeError, match="not in the option devices"):
        via_sync(1, where, made_on_device())


def join_wrongly(rank, meeting, options, message):
    with_devices()
    rpc.use_own()
    with pytest.raises(ValueError, match=message):
        join(rank, 2, meeting, **({} if rank else options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_maps": {"worker7": {0: 0}}}, "invalid target node names"),
        ({"device_maps": {"worker1": {0: 2}}}, "target devices with invalid indices"),
        ({"device_maps": {"worker1": {0: 0}}, "devices": [1]}, "unexpected source devices"),
    ],
)
def test_wrong_map_fails_every_workers_init(options, message):
    with rendezvous_file() as meeting, processes() as start:
        succeed(*(start(join_wrongly, rank, meeting, options, message) for rank in range(2)))


def test_map_must_be_one_to_one():
    options = memmap_rpc.rpc.TensorPipeRpcBackendOptions(device_maps={"a": {0: 1}})
    for clash in ({0: 0}, {2: 1}):
        with pytest.raises(ValueError, match="only supports 1-to-1 mapping"):
            options.set_device_map("a", clash)


class Negating(dist.ProcessGroup):
    def allreduce(self, tensors, opts):
        tensors[0].neg_()


def use_mixed_groups(rank, meeting):
    accelerator.plug_in()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.Backend.register_backend("negating", lambda _, *place: Negating(*place[:2]), devices=KIND)
    store = dist.FileStore(f"/proc/self/fd/{meeting}", 2)
    dist.init_process_group(f"cpu:memmap,{KIND}:negating", store=store, rank=rank, world_size=2)
    tensors = torch.ones(2), made_on_device()
    for tensor in tensors:
        dist.all_reduce(tensor)
    assert [tensor[0].item() for tensor in tensors] == [2, -1]
    for backends in ("cpu:memmap,cuda:gloo", "cuda:gloo,cpu:memmap"):
        group = dist.new_group(backend=backends)
        dist.all_reduce(tensor := torch.ones(1), group=group)
        group._get_backend(torch.device("cuda")).allreduce([tensor]).wait()  # Gloo takes this too.
        assert tensor == 4 and {device.type for device in group._device_types} == {"cpu", "cuda"}
    dist.destroy_process_group()


def test_process_group_has_another_backend_for_another_device():
    with rendezvous_file() as meeting, processes() as start:
        succeed(*(start(use_mixed_groups, rank, meeting) for rank in range(2)))


def test_build_of_torch_for_a_gpu_works_on_a_host_without_one(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    devices.finish_side_stream()
    assert devices.count() == torch.cuda.device_count()
