"""The results of the "memmap" backend, against local arithmetic on distinct values."""

import copy
import functools
import itertools
import random
import warnings

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import DEADLINE, MIB, arena_files, group, torchrun
from torch import nn

import memmap_rpc
from memmap_rpc import _memory as memory
from memmap_rpc.collectives import flat, staging

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
INTEGERS = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint16,
]
FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


PERIOD = 65_521  # A prime, so that no step of a collective is a multiple of it.


@functools.cache
def random_values(dtype):
    """The same in every rank. Drawing each case's values would take longer than its collective."""
    generator, size = torch.Generator().manual_seed(0), (2 * PERIOD,)
    if dtype in INTEGERS:
        return torch.randint(2 if dtype is torch.bool else 100, size, generator=generator).to(dtype)
    wide = dtype if dtype.itemsize >= 4 else torch.float32
    return torch.rand(size, generator=generator, dtype=wide).to(dtype)


class Case:
    """One random call. Every rank draws the same one, and knows every rank's values."""

    def __init__(self, seed, rank, size):
        self.seed, self.rank, self.ranks = seed, rank, range(size)
        self.rng, self.own_rng = random.Random(seed), random.Random(f"{seed} {rank}")
        self.dtype = self.rng.choice([*FLOATS, *INTEGERS, torch.float32, torch.cfloat])
        # The largest takes several steps, and is lent if it is shared.
        self.rows = self.rng.choice([0, 1, 7, 7, 20_011, 2 * MIB // 3 // self.dtype.itemsize + 9])
        self.root = self.rng.randrange(size)
        names = list(FOLDS)[:5] if self.dtype in FLOATS else ["SUM", *list(FOLDS)[2:]]
        self.op_name = self.rng.choice(names[:1] if self.dtype.is_complex else names)
        self.op = getattr(dist.ReduceOp, self.op_name)

    def values(self, *owner, rows=None):
        start, rows = hash((self.seed, *owner)) % PERIOD, self.rows if rows is None else rows
        period = random_values(self.dtype)[start : start + min(3 * rows, PERIOD)]
        return period.repeat(3 * rows // PERIOD + 1)[: 3 * rows].view(rows, 3)

    def laid_out(self, values):
        """The same values in a layout of this rank's own choice."""
        layout = self.own_rng.choice(["plain", "shared", "shared", "transposed", "gaps"])
        if layout == "shared":
            return memmap_rpc.empty(len(values) + 1, 3, dtype=self.dtype)[1:].copy_(values)
        if layout == "transposed":
            return values.t().clone(memory_format=torch.contiguous_format).t()
        if layout == "gaps":
            return torch.empty(2 * len(values), 5, dtype=self.dtype)[::2, 1:4].copy_(values)
        return values.clone()

    def given(self, *owner, rows=None):
        return self.laid_out(self.values(*owner, rows=rows))

    def blank(self, rows=None):
        return self.given(-5, rows=rows)

    def uneven(self, *owner):
        return max(0, self.rows - hash(owner) % 3)

    def reduced(self, *part, rows=None):
        values = [self.values(rank, *part, rows=rows) for rank in self.ranks]
        if self.dtype.itemsize < 4 and self.dtype is not torch.bool:
            values = [x.float() if self.dtype in FLOATS else x.long() for x in values]
        total = functools.reduce(FOLDS[self.op_name], values)
        return (total / len(values) if self.op_name == "AVG" else total).to(self.dtype)

    def call(self, function, *args, **kwargs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Torch is renaming the single forms.
            if work := function(*args, **kwargs, async_op=self.own_rng.random() < 0.3):
                assert work.wait() and work.is_completed()


def all_reduce(c):
    c.call(dist.all_reduce, tensor := c.given(c.rank), c.op)
    return [tensor], [c.reduced()]


def reduce(c):
    c.call(dist.reduce, tensor := c.given(c.rank), c.root, c.op)
    return [tensor], [c.reduced() if c.rank == c.root else c.values(c.rank)]


def broadcast(c):
    c.call(dist.broadcast, tensor := c.given(c.rank), c.root)
    return [tensor], [c.values(c.root)]


def all_gather(c):
    outputs = [c.blank(c.uneven(rank)) for rank in c.ranks]
    c.call(dist.all_gather, outputs, c.given(c.rank, rows=c.uneven(c.rank)))
    return outputs, [c.values(rank, rows=c.uneven(rank)) for rank in c.ranks]


def all_gather_in_place(c):
    output = c.blank(c.rows * len(c.ranks))
    own = output[c.rank * c.rows :][: c.rows].copy_(c.values(c.rank))
    c.call(dist.all_gather_into_tensor, output, own)
    return [output], [torch.cat([c.values(rank) for rank in c.ranks])]


def gather(c):
    outputs = [c.blank() for _ in c.ranks if c.rank == c.root]
    c.call(dist.gather, c.given(c.rank), outputs or None, c.root)
    return outputs, [c.values(rank) for rank in c.ranks if outputs]


def scatter(c):
    inputs = [c.given(rank) for rank in c.ranks if c.rank == c.root]
    c.call(dist.scatter, output := c.blank(), inputs or None, c.root)
    return [output], [c.values(c.rank)]


def reduce_scatter(c):
    inputs = [c.given(c.rank, part, rows=c.uneven(part)) for part in c.ranks]
    c.call(dist.reduce_scatter, output := c.blank(c.uneven(c.rank)), inputs, c.op)
    return [output], [c.reduced(c.rank, rows=c.uneven(c.rank))]


def reduce_scatter_in_place(c):
    whole = c.laid_out(torch.cat([c.values(c.rank, part) for part in c.ranks]))
    output = whole[c.rng.choice([0, c.rank * c.rows]) :][: c.rows]
    c.call(dist.reduce_scatter_tensor, output, whole, c.op)
    return [output], [c.reduced(c.rank)]


def all_to_all(c):
    inputs = [c.given(c.rank, to, rows=c.uneven(c.rank, to)) for to in c.ranks]
    outputs = [c.blank(c.uneven(rank, c.rank)) for rank in c.ranks]
    c.call(dist.all_to_all, outputs, inputs)
    return outputs, [c.values(rank, c.rank, rows=c.uneven(rank, c.rank)) for rank in c.ranks]


def all_to_all_in_place(c):
    sent = [c.values(c.rank, to, rows=c.uneven(c.rank, to)) for to in c.ranks]
    wanted = [c.values(rank, c.rank, rows=c.uneven(rank, c.rank)) for rank in c.ranks]
    input_rows, output_rows = list(map(len, sent)), list(map(len, wanted))
    whole = c.blank(c.rows * len(c.ranks))
    source, output = whole[: sum(input_rows)].copy_(torch.cat(sent)), whole[: sum(output_rows)]
    c.call(dist.all_to_all_single, output, source, output_rows, input_rows)
    return [output], [torch.cat(wanted)]


def ring(c):
    if len(c.ranks) == 1:
        return [], []
    before, after, output = c.ranks[c.rank - 1], (c.rank + 1) % len(c.ranks), c.blank()
    for work in (dist.isend(c.given(c.rank), after), dist.irecv(output, before)):
        work.wait()
    return [output], [c.values(before)]


CHECKS = [all_reduce, reduce, broadcast, all_gather, all_gather_in_place, gather, scatter, ring]
CHECKS += [all_reduce, reduce_scatter, reduce_scatter_in_place, all_to_all, all_to_all_in_place]


def check_random_cases(rank, size, count):
    spans_hosts = isinstance(dist.group.WORLD.group.plan.staging, staging.FarStagingBuffer)
    for seed in range(count):
        case, check = Case(1000 * size + seed, rank, size), CHECKS[seed % len(CHECKS)]
        found, expected = check(case)
        if spans_hosts and check is all_reduce and case.dtype not in INTEGERS:
            torch.testing.assert_close(found, expected)  # It sums each host's values first.
            continue
        for tensor, wanted in zip(found, expected, strict=True):
            bits = [x.flatten().clone().view(torch.uint8) for x in (tensor, wanted) if len(x)]
            assert not bits or np.array_equal(*bits), (check.__name__, vars(case))


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@group()
def test_every_operation_gives_the_bits_of_local_arithmetic(rank, size):
    check_random_cases(rank, size, count=390 // size)


def test_any_range_of_any_view_is_read_and_written_in_order():
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
        tensor = torch.randn(shape, dtype=torch.cfloat).permute(
            rng.sample(range(len(shape)), len(shape))
        )
        tensor = tensor.conj() if rng.random() < 0.5 else tensor
        first, end = sorted(rng.sample(range(tensor.numel() + 1), 2))
        window, expected = (
            flat.as_source(tensor).window(8 * first, 8 * (end - first)),
            tensor.flatten().clone(),
        )
        part = window.private_copy().tensor
        assert torch.equal(part, expected[first:end])
        expected[first:end] = part.neg_()
        window.write(0, window.nbytes, part.data_ptr())
        assert torch.equal(tensor.flatten(), expected)


@group(3)
def test_half_types_are_summed_in_float32_and_overflow_is_quiet(rank):
    for count in (1, MIB):
        tensor = torch.full((count,), [2048.0, 1, 1][rank], dtype=torch.float16)
        dist.all_reduce(tensor)
        assert (tensor == 2050).all()
    dist.all_reduce(leaf := torch.full((2, 2), 3e38).t().requires_grad_())
    assert leaf.isinf().all()


@pytest.mark.parametrize("size", [2, 3])
@group()
def test_every_half_precision_value_is_combined_and_rounded_as_torch_does(rank, size):
    every = torch.arange(-(2**15), 2**15 + 3).short()  # With a tail that fills no vector.
    for dtype, name in itertools.product((torch.float16, torch.bfloat16), list(FOLDS)[:5]):
        values = [every.roll(997 * other * (1 + other)).view(dtype) for other in range(size)]
        dist.all_reduce(tensor := values[rank].clone(), getattr(dist.ReduceOp, name))
        total = functools.reduce(FOLDS[name], [value.float() for value in values])
        expected = (total / size if name == "AVG" else total).to(dtype)
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True)


@group()
def test_integers_keep_their_sign_and_wrap_around(rank):
    for kind, bits in itertools.product(("int", "uint"), (8, 16, 32, 64)):
        limits = np.iinfo(f"{kind}{bits}")
        values = np.array([[limits.min, limits.max, 3], [1, limits.max, limits.min]], limits.dtype)
        values = values.repeat(99, axis=1)
        for name, fold in (
            ("SUM", np.add),
            ("PRODUCT", np.multiply),
            ("MIN", np.minimum),
            ("MAX", np.maximum),
        ):
            dist.all_reduce(tensor := torch.tensor(values[rank]), getattr(dist.ReduceOp, name))
            assert tensor.tolist() == fold(*values).tolist()


def sparse_of(rank, dtype, sparse_dim):
    """Uncoalesced, and empty on rank 1."""
    generator, count = torch.Generator().manual_seed(rank), 40 * abs(rank - 1)
    indices = torch.randint(5, (sparse_dim, count), generator=generator)
    values = torch.randint(200, (count, *[5] * (3 - sparse_dim)), generator=generator).to(dtype)
    return torch.sparse_coo_tensor(indices, values, (5, 5, 5), check_invariants=True)


def check_sparse(rank, size):
    for dtype, sparse_dim in ((torch.float32, 1), (torch.bfloat16, 2), (torch.int64, 3)):
        total = sum(
            sparse_of(other, dtype, sparse_dim).double().to_dense() for other in range(size)
        )
        dist.all_reduce(tensor := sparse_of(rank, dtype, sparse_dim))
        assert tensor.is_coalesced() and torch.equal(tensor.to_dense(), total.to(dtype))
    work = dist.all_reduce(tensor := tensor.double(), dist.ReduceOp.AVG, async_op=True)
    assert torch.equal(work.get_future().wait()[0].to_dense(), total)


@group(3)
def test_sparse_tensors_are_summed(rank):
    check_sparse(rank, 3)


@group()
def test_ddp_trains_a_sparse_embedding_as_on_gloo(rank):
    def trained(process_group):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 1))
        together = nn.parallel.DistributedDataParallel(model, process_group=process_group)
        for batch in torch.randint(50, (5, 2, 12)):
            model.zero_grad()
            together(batch[rank]).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert model[0].weight.grad.is_sparse
        return list(model.parameters())

    torch.testing.assert_close(trained(None), trained(dist.new_group(backend="gloo")))


@group()
def test_handle_of_a_blocking_call_is_a_finished_work(rank):
    (options := dist.AllreduceOptions()).asyncOp = False
    work = dist.group.WORLD.allreduce([torch.ones(1)], options)
    assert work.wait() and work.is_completed() and work.get_future().wait() == [2]
    dist.ProcessGroup.allreduce(dist.group.WORLD, [tensor := torch.ones(1)], options).wait()  # C++.
    assert isinstance(work, dist.Work) and tensor == 2


@group()
def test_sparse_tensor_of_an_unusual_dtype_is_summed_or_refused(rank):
    dist.all_reduce(tensor := (1j * torch.eye(2)[rank]).to_sparse())
    assert tensor.to_dense().tolist() == [1j, 1j]
    for dtype in (torch.uint16, torch.float8_e4m3fn):
        with pytest.raises(TypeError, match="cannot reduce sparse"):
            dist.all_reduce(torch.ones(1).to_sparse().to(dtype))
    dist.barrier()


@group(3)
def test_all_reduce_can_be_composed_by_hand(rank):
    tensor = torch.arange(3.0 * MIB) % 1000 * (rank + 1)
    shards = list(torch.split(tensor, MIB))
    dist.all_to_all(received := [torch.empty(MIB) for _ in shards], shards)
    dist.all_gather(shards, sum(received))
    assert torch.equal(tensor, torch.arange(3.0 * MIB) % 1000 * 6)


@group()
def test_large_outputs_at_odd_addresses_get_every_byte_and_no_more(rank):
    count = 17 * MIB + 13
    expected = torch.arange(count + 1).remainder_(251).byte()
    for offset in (0, 1, 63):
        room = torch.full((offset + 2 * count + 1,), 255, dtype=torch.uint8)
        outputs = room[offset:-1].chunk(2)
        dist.all_gather(list(outputs), expected[rank:][:count])
        assert torch.equal(outputs[0], expected[:-1]) and torch.equal(outputs[1], expected[1:])
        assert (room[:offset] == 255).all() and room[-1] == 255


@group()
def test_staging_is_bounded_and_shared_tensors_skip_it(rank):
    shared, strided = memmap_rpc.zeros(16 * MIB).add_(1), torch.ones(4096, 4096).t()
    outputs = torch.zeros(32 * MIB).add_(1).chunk(2)
    region = dist.group.WORLD.group.plan.staging.region
    outboxes = memory.bytes_of(region)[memory.libc.PAGE :].view(torch.float32)
    assert region.nbytes <= 2 * 2 * MIB + memory.libc.PAGE
    dist.all_gather(list(outputs), shared)
    assert (outputs[1 - rank] == 1).all() and not outboxes.any()
    dist.barrier()
    dist.all_reduce(shared)
    assert (shared == 2).all() and not (outboxes == 1).any()  # Only the sums pass through them.
    dist.barrier()
    before = psutil.Process().memory_info().rss
    dist.all_reduce(strided)
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)
    assert peak < before + 32 * MIB and (strided == 2).all()


@group()
def test_owner_may_change_a_shared_tensor_as_soon_as_its_call_returns(rank):
    tensor = memmap_rpc.zeros(4 * MIB)
    for value in range(1, 11):
        if rank == 0:
            dist.broadcast(tensor.fill_(value), 0)
            tensor[-1] = -1  # The other rank reads this element last.
        else:
            dist.broadcast(tensor, 0)
            assert (tensor == value).all()


@group()
def test_tensors_of_many_arenas_and_of_files_are_lent(rank, tmp_path):
    with_file = memmap_rpc.zeros(2 * MIB, path=tmp_path / str(rank))
    for number in range(80):
        tensor = memmap_rpc.empty(MIB // 4) if number % 10 else with_file
        dist.all_reduce(tensor.fill_(number + rank))
        assert (tensor == 2 * number + 1).all()
        del tensor
        memory.settle()  # The next tensor gets a new arena.
    assert len(arena_files()) < 40


@group(3)
def test_objects_tags_and_any_source(rank):
    dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * other} for other in range(3)]
    dist.broadcast_object_list(objects := [rank, "text"], src=2)
    dist.scatter_object_list(mine := [None], ["a", "b", "c"], src=1)
    dist.gather_object(mine[0], gathered := [None] * 3 if rank == 0 else None)
    assert objects == [2, "text"] and (rank or gathered == ["a", "b", "c"])
    if rank:
        for work in [dist.isend(torch.tensor(10 * rank + tag), 0, tag=tag) for tag in (1, 2)]:
            work.wait()
    else:
        for tag in (2, 2, 1, 1):
            source = dist.recv(value := torch.tensor(0), tag=tag)
            assert value == 10 * source + tag
    sent, received = torch.tensor(rank), torch.tensor(-1)
    ops = [
        dist.P2POp(dist.isend, sent, (rank + 1) % 3),
        dist.P2POp(dist.irecv, received, (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert received == (rank - 1) % 3


@group(3)
def test_async_calls_keep_their_order_and_give_futures(rank):
    tensor = torch.ones(MIB // 8)
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(5)]
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    assert all(work.is_completed() for work in works) and (tensor == 3**5).all()
    future = dist.all_reduce(tensor, async_op=True).get_future()
    assert future.then(lambda done: done.value()[0][0]).wait() == 3**6


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 1)
    ).double()


@group(3)
def test_ddp_trains_to_the_weights_of_one_process(rank):
    alone = network()
    model = copy.deepcopy(alone)
    model[0].weight.data += rank  # DDP starts everyone from rank 0's weights.
    together = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    for batch in torch.randn(5, 12, 4, dtype=torch.float64):
        for each, rows in ((alone, batch), (together, batch.chunk(3)[rank])):
            each.zero_grad()
            each(rows).square().mean().backward()
            torch.optim.SGD(each.parameters(), lr=0.01).step()
    torch.testing.assert_close(list(model.parameters()), list(alone.parameters()))


@group(4)
def test_subgroups_device_mesh_and_dtensor(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    odd, tensor = dist.new_group([1, 3], backend="memmap"), torch.tensor(rank)
    if rank % 2:
        dist.broadcast(tensor, src=3, group=odd)
        assert tensor == 3 and dist.get_backend(odd) == "memmap"
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    dist.all_reduce(tensor := torch.tensor(rank), group=mesh.get_group("a"))
    assert tensor == 2 + 2 * (rank % 2) and dist.get_backend(mesh.get_group("b")) == "memmap"
    whole = torch.arange(16.0).view(4, 4)
    assert torch.equal(distribute_tensor(whole, mesh, [Shard(0), Shard(1)]).full_tensor(), whole)
    partial = DTensor.from_local(whole, mesh, [Partial(), Partial()])
    assert torch.equal(partial.redistribute(mesh, [Shard(0), Shard(1)]).full_tensor(), 4 * whole)
    assert torch.equal(partial.full_tensor(), 4 * whole)


def test_backend_works_under_torchrun_with_no_import(tmp_path):
    (tmp_path / "program.py").write_text(
        "import torch, torch.distributed as dist\n"
        'dist.init_process_group("memmap")\n'
        "dist.all_reduce(tensor := torch.tensor(dist.get_rank() + 1))\n"
        "print(int(tensor), end='')\n"
    )
    assert torchrun(tmp_path / "program.py") == "33"


@group()
def test_callback_of_a_future_can_wait_for_another_collective(rank):
    def again(_):  # As torch's PowerSGD hook does.
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        dist.all_reduce(tensor)

    tensor = torch.ones(2)
    if rank:  # Late, so that rank 0's callback is in place.
        dist.recv(torch.ones(1), 0)
    future = dist.all_reduce(tensor, async_op=True).get_future().then(again)
    if not rank:
        dist.send(torch.ones(1), 1)
    future.wait()
    assert tensor.tolist() == [8, 8]


@group()
def test_distributed_checkpoints_are_saved_in_the_background(rank, tmp_path):
    from torch.distributed import checkpoint

    warnings.simplefilter("ignore")
    checkpoint.async_save({"x": torch.arange(3)}, checkpoint_id=tmp_path).result(DEADLINE)
    checkpoint.load(state := {"x": torch.zeros(3, dtype=torch.long)}, checkpoint_id=tmp_path)
    assert state["x"].tolist() == [0, 1, 2]


@group()
def test_all_gather_coalesced_fills_a_list_for_each_rank(rank):
    inputs = [torch.full((2,), rank), torch.full((3,), 10 + rank)]
    outputs = [[torch.empty_like(each) for each in inputs] for _ in range(2)]
    with pytest.warns(FutureWarning):
        dist.all_gather_coalesced(outputs, inputs)
    assert [[each[-1].item() for each in of_rank] for of_rank in outputs] == [[0, 10], [1, 11]]


@group()
def test_profiler_has_an_event_for_each_operation(rank):
    with torch.autograd.profiler.profile() as profile:
        dist.all_reduce(torch.ones(2))
        dist.barrier(async_op=True).wait()
        (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)
    names = [event.name for event in profile.function_events if event.name.startswith("memmap:")]
    assert names == [
        "memmap:all_reduce",
        "memmap:barrier",
        "memmap:recv" if rank else "memmap:send",
    ]
