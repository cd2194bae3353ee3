"""share, empty, zeros, and the pool and leases beneath them. No RPC is involved."""

import collections
import copy
import dataclasses
import gc
import os
import pickle
import types

import numpy as np
import pytest
import torch
from harness import MIB, eventually, in_forked_child, large, moving
from tensordict import MemoryMappedTensor, TensorDict, lazy_stack

import memmap_rpc
from memmap_rpc import _memory as memory
from memmap_rpc import is_shared, share
from memmap_rpc._memory import limits
from memmap_rpc.errors import OutOfMemoryError, PeerError, SharingError


@moving
def test_share_moves_a_tensor_in_place_with_its_views():
    tensor = torch.arange(6.0)
    view = tensor[2:]
    shared = share(tensor)
    shared += 1
    assert isinstance(shared, MemoryMappedTensor) and view.tolist() == [3, 4, 5, 6]
    assert is_shared(view) and share(shared) is shared


def test_share_copies_what_cannot_move_and_keeps_aliases():
    array = np.zeros(4)
    tensor = torch.from_numpy(array)
    whole, tail = share((tensor, tensor[2:]))
    whole += 1
    assert tail.tolist() == [1, 1] and is_shared(whole)
    assert not array.any() and not is_shared(tensor)


def test_share_keeps_the_type_of_containers():
    pair = collections.namedtuple("Pair", "a b")
    batch = TensorDict({"a": {"b": torch.ones(2)}, "text": "hi"}, [2]).lock_()
    originals = [
        collections.OrderedDict(a=torch.ones(1)),
        pair(torch.ones(1), "text"),
        batch,
        lazy_stack([batch, batch]),
        torch.nn.BatchNorm1d(2),
        torch.nn.Parameter(torch.from_numpy(np.ones(2))),
    ]
    ordered, named, locked, stacked, module, parameter = shared = share(originals)
    assert list(map(type, shared)) == list(map(type, originals))
    assert module is originals[4] and parameter is originals[5] and parameter.requires_grad
    assert locked.is_locked and locked["text"] == "hi" and named.b == "text"
    leaves = ordered["a"], named.a, locked["a", "b"], stacked[1]["a", "b"], parameter
    assert all(map(is_shared, (*leaves, *module.state_dict().values())))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3)])
def test_tensors_are_born_shared_in_any_shape(shape, tmp_path):
    for tensor in (
        memmap_rpc.zeros(shape, dtype=torch.int16),
        memmap_rpc.zeros(*shape, dtype=torch.int16, path=tmp_path / "data"),
        share(torch.zeros(shape, dtype=torch.int16)),
    ):
        assert isinstance(tensor, MemoryMappedTensor) and is_shared(tensor)
        assert torch.equal(tensor, torch.zeros(shape, dtype=torch.int16))


def test_zeros_are_zero_in_a_reused_block():
    for size in (3000, 4000, 2500, 4096):
        tensor = memmap_rpc.zeros(size)
        assert not tensor.any()
        tensor.fill_(1)
        del tensor


def test_path_holds_the_data_and_is_never_overwritten(tmp_path):
    path = tmp_path / "data"
    memmap_rpc.zeros(3, dtype=torch.uint8, path=path).fill_(7)
    with pytest.raises(FileExistsError, match="data"):
        memmap_rpc.zeros(3, path=path)
    assert path.read_bytes() == b"\7\7\7"


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: share("text"), TypeError, "not str"),
        (lambda: share(np.ones(2)), TypeError, "not ndarray"),
        (lambda: share(torch.empty(2, device="meta")), SharingError, "meta"),
        (lambda: share(torch.eye(2).to_sparse()), SharingError, "dense"),
        (lambda: share(torch.nn.LazyLinear(2)), SharingError, "initialized"),
        (lambda: is_shared([]), TypeError, "not list"),
        (lambda: memmap_rpc.empty(-1), ValueError, "negative"),
        (lambda: memmap_rpc.empty(1.5), TypeError, "integers"),
        (lambda: memmap_rpc.empty(1, dtype="float"), TypeError, "dtype"),
        (lambda: memmap_rpc.empty(1 << 45), OutOfMemoryError, "128 TiB.*to spare"),
        (lambda: memmap_rpc.enable(threshold="1M"), TypeError, "threshold"),
        (lambda: memmap_rpc.enable(threshold=-1), ValueError, "threshold"),
        (lambda: memmap_rpc.enable(mode="share"), ValueError, "mode"),
        (lambda: memmap_rpc.enable(direct="no"), TypeError, "direct"),
        (lambda: memmap_rpc.enable(max_bytes=1.5), TypeError, "max_bytes"),
    ],
)
def test_bad_arguments_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_stats_is_a_frozen_record():
    gc.collect()
    before = memmap_rpc.stats()
    tensor = memmap_rpc.zeros(MIB, dtype=torch.uint8)
    after = memmap_rpc.stats()
    assert after.bytes_live - before.bytes_live >= tensor.nbytes <= after.bytes_pooled
    assert pickle.loads(pickle.dumps(after)) == after
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.bytes_live = 0


def test_block_is_reused_only_after_its_last_view_dies():
    memory.settle()
    tensor = memmap_rpc.zeros(70_000)
    address, array = tensor.data_ptr(), tensor[5:].numpy()
    del tensor
    other = memmap_rpc.empty(70_000)
    assert other.data_ptr() != address
    del array
    eventually(lambda: memmap_rpc.empty(70_000).data_ptr() == address)


def test_handle_of_a_recycled_block_is_stale():
    region = memory.pool.empty(100)
    segment, handle = region.segment, memory.handle_of(region)
    del region
    eventually(lambda: memory.settle() or segment.generation(handle[1]) > handle[2])
    with pytest.raises(PeerError, match="stale"):
        memory.claim(segment.fd, handle)


def test_forked_child_keeps_its_tensors_when_the_parent_lets_go():
    held = [memmap_rpc.empty(50_000).fill_(1)]
    reader, writer = os.pipe()

    def child():
        os.read(reader, 1)
        assert (held[0] == 1).all()
        memmap_rpc.empty(50_000).fill_(3)
        assert (held[0] == 1).all()

    wait = in_forked_child(child)
    held.clear()
    others = [memmap_rpc.empty(50_000).fill_(2) for _ in range(5)]
    memory.settle()
    os.write(writer, b".")
    wait()
    assert all((other == 2).all() for other in others)


def test_view_beyond_its_storage_is_refused():
    tensor = large()
    tensor.untyped_storage().resize_(0)
    with pytest.raises(SharingError, match="storage has 0"):
        share(tensor)


def test_tightest_cgroup_binds_and_all_its_page_cache_is_free(tmp_path, monkeypatch):
    def fill(group, limit):
        group.mkdir(parents=True, exist_ok=True)
        (group / "memory.max").write_text(f"{limit}\n")
        (group / "memory.current").write_text(f"{100 * MIB}\n")
        counters = {"anon": 5, "shmem": 7, "inactive_file": 10, "active_file": 60}
        (group / "memory.stat").write_text("".join(f"{k} {n * MIB}\n" for k, n in counters.items()))

    fill(tmp_path / "job", 300 * MIB)
    fill(tmp_path / "job/step", "max")
    (tmp_path / "membership").write_text("0::/job/step\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    assert limits.headroom() == (270 * MIB - limits._RESERVE, "the cgroup")


def test_share_refuses_to_pass_over_a_tensor_inside_another_object():
    holder = types.SimpleNamespace(tensors=[torch.zeros(2)])
    with pytest.raises(TypeError, match="SimpleNamespace.*not shared"):
        share({"holder": holder})
    holder.tensors = share(holder.tensors)
    assert share({"holder": holder, "other": np.ones(2)})["holder"] is holder


def test_deepcopy_keeps_the_gradient():
    tensor = share(torch.ones(2, requires_grad=True))
    (3 * tensor).sum().backward()
    assert copy.deepcopy(tensor).grad.tolist() == [3, 3]


def test_pool_counts_rightly_when_making_room_meets_a_block_that_was_too_large():
    pool = type(memory.pool)()
    for kib in (900, 600):
        pool.empty(kib << 10)
    pool.max_bytes = 950 << 10
    with pytest.raises(OutOfMemoryError):
        pool.empty(1000 << 10)
    pool.max_bytes, idle = None, pool.empty(40 << 10)
    pool.empty(600 << 10)
    del idle
    pool.max_bytes = 1000 << 10
    region = pool.zeros(1000 << 10)
    assert pool.committed == 1000 << 10 and not any(region.view())
    del region
    eventually(lambda: pool.trim() or pool.committed == 0)
