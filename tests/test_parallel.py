"""parallelize: splitting, reducing, sharing and failing. Gradients have a file of their own."""

import collections
import functools
import os
import pickle
import time

import pytest
import torch
from harness import (
    DEADLINE,
    EXAMPLES,
    MIB,
    add_one,
    die,
    eventually,
    fragile_world,
    identity,
    join,
    keep,
    kept,
    processes,
    rpc,
    succeed,
    torchrun,
    total,
    via_sync,
    world,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack

import memmap_rpc
from memmap_rpc import by_value, parallel
from memmap_rpc._launch import rendezvous_file
from memmap_rpc.errors import MemmapRpcError, PeerError
from memmap_rpc.parallel import dim_partitioner, remote_async_call, remote_sync_call

Pair = collections.namedtuple("Pair", "left right")
DIRECT = ("direct",)


def seen(*args, **kwargs):
    return rpc.get_worker_info().id, args, kwargs


def run(func, *args, **options):
    return remote_sync_call(func, args=args, **options)


@world(3)
def test_parts_cover_the_batch_evenly_and_in_order():
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        shape=st.lists(st.integers(1, 7), min_size=1, max_size=3),
        dim=st.integers(-3, 2),
        exclusive=st.booleans(),
        keepdim=st.booleans(),
        workers=st.none() | st.lists(st.sampled_from([0, 2, "worker1"]), min_size=1, max_size=4),
    )
    def check(shape, dim, exclusive, keepdim, workers):
        dim = dim % len(shape) - len(shape) * (dim < 0)
        x = torch.arange(torch.Size(shape).numel()).view(shape)
        options = {"exclusive": exclusive, "keepdim": keepdim, "workers": workers}
        results = remote_async_call(
            seen,
            args=([Pair(x, "text")], parallel.broadcast(x)),
            kwargs={"self": collections.UserDict(twice=2 * x)},
            partitioner=pickle.loads(pickle.dumps(dim_partitioner(dim, **options))),
        ).wait()
        ranks = [parallel.get_worker_id(worker) for worker in workers or range(3)]
        count = shape[dim] if exclusive else min(shape[dim], len(ranks))
        assert [rank for rank, _, _ in results] == [ranks[i % len(ranks)] for i in range(count)]
        expected = x.unbind(dim) if exclusive and not keepdim else x.tensor_split(count, dim)
        for (_, ([pair], whole), kwargs), part in zip(results, expected, strict=True):
            assert torch.equal(pair.left, part) and pair.right == "text" and torch.equal(whole, x)
            assert torch.equal(kwargs["self"]["twice"], 2 * part)

    check()


@world(routes=DIRECT)
def test_tensordicts_are_split_by_their_batch_dimensions_or_else_by_their_leaves():
    x = torch.arange(12).view(3, 4)
    batch = TensorDict(x=x, inner={"y": -x}, batch_size=[3])
    batch["note"] = "text"
    for whole in (batch, lazy_stack(list(batch.unbind(0))), batch.clone().lock_()):
        for dim in (0, -1):
            first, second = run(identity, whole, partitioner=dim_partitioner(dim))
            assert first.batch_size == (2,) and torch.equal(second["inner", "y"], -x[2:])
            assert second[0]["note"] == "text"
    parts = run(identity, TensorDict(x=x), partitioner=dim_partitioner(1))
    assert torch.equal(torch.cat([part["x"] for part in parts], 1), x)


@parallel.parallelize()
def mean(x):
    return x.mean(0)


@parallel.rank_zero_only
@parallel.parallelize_async(reducer=parallel.sum_reducer)
def total_later(x):
    return total(x)


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @parallel.parallelize(parallel.exclusive_batch_partitioner)
    def scale(self, x):
        return self.factor * x.item()

    @classmethod
    @parallel.parallelize_sync("worker1")
    def where(cls):
        return cls.__name__, parallel.get_rank()


@world()
def test_decorators_work_on_functions_and_methods_and_weigh_the_mean_by_rows():
    x = torch.arange(5.0)
    assert mean(x) == 2 and mean(x[:4].half()) == 1.5 and mean(x[:1]) == 0
    assert mean(torch.stack([x, -x], 1)).tolist() == [2, -2]
    assert total_later(x).then(lambda done: done.wait() + 1).wait() == 11
    assert Scaler(2).scale(x) == [0, 2, 4, 6, 8] and Scaler.where() == [("Scaler", 1)]
    assert parallel.parallelize()(len)(x) == (3 * 3 + 2 * 2) / 5
    assert parallel.parallelize()(functools.partial(torch.mean, dim=0))(x) == 2
    assert parallel.mean_reducer(run(torch.mean, x)) == 2
    assert torch.equal(run(torch.neg, x, reducer=torch.cat), -x)
    assert run(seen, 1) == [(0, (1,), {})]

    def custom(x):
        return [("worker1", (x[:1],), None), (0, None, {"x": x[1:]})]

    assert run(total, x, partitioner=custom, reducer=parallel.mean_reducer) == 5


def two_means(x):
    return x.mean(), {"twice": 2 * x.mean().item()}


@world(routes=DIRECT)
def test_parts_keep_their_weights_through_other_partitioners_and_reducers():
    def reversed_parts(x):
        return [(1, args, kwargs) for _, args, kwargs in parallel.batch_partitioner(x)[::-1]]

    def first_only(results):
        return parallel.mean_reducer(next(zip(*results, strict=True)))

    x = torch.arange(5.0)
    for partitioner in (None, reversed_parts):
        call = functools.partial(run, two_means, x, partitioner=partitioner)
        assert call(reducer=parallel.mean_reducer) == (2, {"twice": 4})
        assert call(reducer=first_only) == 2
    assert run(len, x).rows == [3, 2] and parallel.mean_reducer([1, 6], [4, 1]) == 2
    assert parallel.mean_reducer(torch.tensor([1.0, 6.0]), torch.tensor([4, 1])) == 2


class Wrapped(collections.abc.Mapping):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


@world(routes=DIRECT)
def test_any_mapping_is_split_and_left_unchanged():
    batch = Wrapped({"x": torch.arange(4)})
    assert [part["x"].tolist() for part in run(identity, batch)] == [[0, 1], [2, 3]]
    assert len(batch["x"]) == 4


@world(3)
def test_large_batch_is_lent_even_in_its_smallest_parts_and_soon_without_a_copy():
    x, batch = torch.zeros(16, MIB // 64), TensorDict(x=torch.zeros(3, MIB // 8), batch_size=[3])
    for _ in range(2):
        run(add_one, x, partitioner=parallel.exclusive_batch_partitioner)
        run(add_one, x, partitioner=dim_partitioner(-1))
        run(add_one, batch)
    assert (x == 4).all() and (batch["x"] == 2).all()

    def copies_nothing():  # A storage moves only in a call during which all other threads rest.
        copied = memmap_rpc.stats().bytes_copied
        run(total, x, partitioner=parallel.exclusive_batch_partitioner)
        run(len, batch)
        return memmap_rpc.stats().bytes_copied == copied

    eventually(lambda: copies_nothing() or not memmap_rpc._memory.CAN_MOVE)
    plain = torch.zeros(MIB)
    for tensor in (x, plain):
        run(add_one, by_value(tensor))
    assert (x == 4).all() and not plain.any() and not memmap_rpc.is_shared(plain)


@world(mode="copy")
def test_copy_mode_isolates_the_parts():
    x = torch.zeros(MIB)
    run(add_one, x)
    assert not x.any() and not memmap_rpc.is_shared(x)


@world(routes=DIRECT)
def test_bad_input_is_named():
    x = torch.ones(3)
    for call, error, text in (
        (lambda: run(seen, x, torch.ones(4)), ValueError, r"\(3,\) and \(4,\).*broadcast"),
        (lambda: run(seen, x, torch.ones(())), ValueError, r"shape \(\).*broadcast"),
        (lambda: run(seen, torch.ones(0, 2)), ValueError, "empty batch"),
        (lambda: run(seen, x, partitioner="nobody"), ValueError, "no worker 'nobody'.*worker1"),
        (lambda: run(seen, x, partitioner=dim_partitioner(workers=[2])), ValueError, "no worker 2"),
        (lambda: run(seen, x, partitioner=lambda x: []), ValueError, "no parts"),
        (lambda: run(seen, x, partitioner=lambda x: [x]), TypeError, "worker, args, kwargs"),
        (lambda: remote_sync_call(seen, args=x), TypeError, "args must be a tuple"),
        (lambda: dim_partitioner(workers="worker1"), TypeError, "list of ranks"),
        (lambda: parallel.parallelize(seen)(x), TypeError, "parentheses"),
        (lambda: parallel.parallelize()(identity)(x), ValueError, "torch.cat"),
        (lambda: parallel.parallelize_async()(str)(x).wait(), TypeError, "tensors or numbers"),
        (lambda: parallel.barrier(["worker1"]), ValueError, "worker0 cannot wait"),
    ):
        with pytest.raises(error, match=text):
            call()


def test_call_without_rpc_says_how_to_start_it(monkeypatch):
    with pytest.raises(MemmapRpcError, match="auto_init_rpc"):
        mean(torch.ones(2))
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "12")
    assert parallel.get_world_info() == (3, 12, 0, 1) and total_later(torch.ones(2)) is None
    assert parallel.get_world_info().worker_name == "worker03"


def fail_on_rank_two(x, how):
    if parallel.get_rank() == 2:
        how()
    time.sleep(DEADLINE)


def complain():
    raise ValueError("bad part")


@fragile_world(3)
def test_failure_names_the_worker_and_the_part_without_waiting_for_the_others():
    start, x = time.monotonic(), torch.ones(7)
    part = r"Part 2 of 3 \(rows 5:7\) failed on worker2"
    with pytest.raises(ValueError, match=f"(?s){part}.*bad part"):
        run(fail_on_rank_two, x, complain)
    with pytest.raises(RuntimeError, match="Part 0 of 1 failed on worker1.*timeout"):
        run(time.sleep, DEADLINE, partitioner=1, timeout=0.05)
    with pytest.raises(PeerError, match=part):
        remote_async_call(fail_on_rank_two, args=(x, die)).wait()
    with pytest.raises(PeerError, match=part):
        run(fail_on_rank_two, x, die)
    with pytest.raises(PeerError, match="worker2 did not reach the barrier"):
        parallel.barrier()
    with pytest.raises(PeerError, match="out of step"):
        parallel.barrier()
    assert time.monotonic() - start < DEADLINE / 2


def meet_and_report(rank):
    for number in range(3):
        if rank == number:
            time.sleep(0.05)
            for other in range(3):
                via_sync(other, keep, number)
        parallel.barrier()
        assert kept["x"] == number
        parallel.barrier()
    if rank:
        parallel.barrier(["b", "c"])
    guards = parallel.on_rank(1, 2), parallel.not_on_rank(1), parallel.rank_non_zero_only
    info = parallel.get_world_info()
    return tuple(info), info.worker_name, [guard(parallel.get_rank)() for guard in guards]


def test_ranks_come_from_the_group_and_barriers_hold(monkeypatch):
    monkeypatch.setenv("RANK", "7")
    assert memmap_rpc.spawn(meet_and_report, 3, names=["a", "b", "c"], timeout=DEADLINE) == [
        ((0, 3, 0, 3), "a", [None, 0, None]),
        ((1, 3, 1, 3), "b", [1, None, 1]),
        ((2, 3, 2, 3), "c", [2, 2, 2]),
    ]


def meet_in_two_groups(rank, meetings, is_own):
    if is_own:
        rpc.use_own()
    for generation, meeting in enumerate(meetings):
        join(rank, 2, meeting)
        parallel.barrier()
        if generation == 0 and rank == 0:
            with pytest.raises(RuntimeError, match="worker1 did not reach the barrier"):
                parallel.barrier(timeout=0.05)
        elif generation == 1:
            if rank == 1:
                time.sleep(0.1)
                via_sync(0, keep, "before the barrier")
            parallel.barrier()
            assert rank == 1 or kept["x"] == "before the barrier"
        rpc.shutdown()


@pytest.mark.parametrize("is_own", [False, True])
def test_failed_barrier_does_not_harm_a_later_group(is_own):
    with rendezvous_file() as first, rendezvous_file() as second, processes() as start:
        succeed(*(start(meet_in_two_groups, rank, (first, second), is_own) for rank in range(2)))


def against_torchopt(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")  # TorchOpt reads these as it is imported.
    from torchopt import distributed as theirs

    assert set(theirs.__all__) <= set(parallel.__all__)
    assert theirs.get_world_info()[:2] == parallel.get_world_info()[:2]
    parallel.barrier()
    if rank:
        return
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    for partitioner in (
        lambda api: None,
        lambda api: 1,
        lambda api: api.dim_partitioner(exclusive=True),
        lambda api: api.dim_partitioner(1, workers=[1, "worker0"]),
        lambda api: api.dim_partitioner(1, exclusive=True, keepdim=False),
    ):
        outcomes = []
        for api in (theirs, parallel):
            call = functools.partial(api.remote_sync_call, partitioner=partitioner(api))
            parts = call(seen, args=([x], 5), kwargs={"y": {"z": -x}})
            reducers = api.mean_reducer, api.sum_reducer
            reduced = [call(torch.sin, args=(x,), reducer=reducer) for reducer in reducers]
            outcomes.append((list(parts), reduced, list(call(seen, args=(5,)))))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    large = torch.ones(2, MIB)
    assert theirs.remote_sync_call(total, args=(large,)) == [MIB, MIB]
    theirs.remote_sync_call(add_one, args=(large,))
    assert (large == 2).all()


def test_same_results_as_torchopt_which_also_runs_on_memmap_rpc():
    assert memmap_rpc.spawn(against_torchopt, 2, timeout=DEADLINE) == [None, None]


def test_example_trains_under_torchrun():
    last = torchrun(EXAMPLES / "parallel_training.py").splitlines()[-1]
    assert last.startswith("Accuracy") and float(last.split()[-1]) > 0.95


@pytest.mark.parametrize("count", [2, 3])
def test_mean_is_contiguous_whatever_the_parts_strides(count):
    mean = parallel.mean_reducer([torch.arange(6.0).view(2, 3).t()] * count)
    assert mean.view(-1).tolist() == [0, 3, 1, 4, 2, 5]


@world()
def test_arguments_that_contain_themselves_are_refused():
    for cyclic in ({"x": torch.ones(2)}, [torch.ones(2), None]):
        cyclic[1] = (cyclic,)
        with pytest.raises(ValueError, match="contain themselves"):
            parallel.remote_sync_call(len, args=(cyclic,))
        args = (parallel.broadcast(cyclic),)
        assert parallel.remote_sync_call(len, args=args) == [2]


def plus_value(batch, rref):
    return batch.sum() + rref.to_here()


@world(routes=["direct"])
def test_rrefs_of_either_rpc_can_be_arguments_whatever_has_been_imported():
    for api in (rpc, memmap_rpc.rpc):
        assert parallel.remote_sync_call(plus_value, args=(torch.ones(2), api.RRef(5))) == [6, 6]
    assert parallel.remote_sync_call(lambda x: len(x), args=(torch.ones(2),)) == [1, 1]
