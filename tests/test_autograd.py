"""Gradients and trained weights across workers equal those of one process, or there is an error."""

import asyncio
import copy
import gc
import random
import sys
import threading
import time
import traceback
import weakref

import pytest
import torch
import torch.distributed as dist
from harness import (
    CALLS,
    DEADLINE,
    EXAMPLES,
    MIB,
    die,
    eventually,
    forked,
    fragile_world,
    identity,
    kept,
    kill,
    rpc,
    via_sync,
    world,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import memmap_rpc
from memmap_rpc._runtime.autograd import contexts
from memmap_rpc._util import private
from memmap_rpc.errors import BrokenError, MemmapRpcError

OWN = {"routes": ["own"]}
runs = []  # One item for each time that a Counted node has run here.


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, label):
        ctx.label = label
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        runs.append(ctx.label)
        return grad, None


def weight_of(rank):
    """Each worker has its own, and the reference run in rank 0 has one for each."""
    return kept.setdefault(f"weight {rank}", nn.Parameter(torch.full((3,), 1.0 + rank).double()))


def evaluate(seed, depth, rank, is_spread, *values):
    """A random computation with nested calls, refs, reused values and results that go unused."""
    rng, values = random.Random(seed), [*values, weight_of(rank)]
    for step in range(rng.randrange(1, 5)):
        a, b = (rng.choice(values) for _ in range(2))
        to, way, how, inner = rng.randrange(3), rng.choice(CALLS), rng.randrange(4), rng.random()
        if how == 0 or not depth:
            values.append(Counted.apply((a * b).sin(), (seed, step)).mul_(2))
        elif not is_spread:
            values += evaluate(inner, depth - 1, to, False, a, b)
        elif how == 1:  # Through a third worker's hands, which never sees the tensors.
            made = rpc.remote(to, evaluate, (inner, depth - 1, to, True, a, b))
            values += way((to + 1) % 3, identity, made).to_here()
        else:
            values += way(to, evaluate, inner, depth - 1, to, True, a, b)
    return [rng.choice(values) + 0, values[-1]]


def outcome(context_id):
    gradient = rpc.autograd.get_gradients(context_id).get(weight_of(rpc.get_worker_info().id))
    return gradient, [runs.pop() for _ in range(len(runs))]


@world(3, **OWN)
def test_random_graphs_give_the_gradients_of_one_process_and_run_each_node_once():
    for seed in range(60):
        x = torch.tensor([0.1, 0.2, 0.3], dtype=torch.double, requires_grad=True)
        leaves = [x, *map(weight_of, range(3))]
        loss = evaluate(seed, 3, 0, False, x)[seed % 2].sum()
        expected = torch.autograd.grad(loss, leaves, allow_unused=True)
        expected_runs = sorted(runs.pop() for _ in range(len(runs)))
        with rpc.autograd.context() as context_id:
            rpc.autograd.backward(context_id, [evaluate(seed, 3, 0, True, x)[seed % 2].sum()])
            found, their_runs = zip(
                *(via_sync(r, outcome, context_id) for r in range(3)), strict=True
            )
            torch.testing.assert_close(
                [rpc.autograd.get_gradients(context_id).get(x), *found], [*expected]
            )
        assert sorted(label for each in their_runs for label in each) == expected_runs
        assert all(leaf.grad is None for leaf in leaves)


def wander(seed, depth, is_spread, *values):
    """The same with views, in-place ops and `no_grad`. Every call's arguments are copies."""
    rng, values = random.Random(seed), list(values)
    for _ in range(rng.randrange(2, 6)):
        a, b = (rng.choice(values) for _ in range(2))
        to, way, how, inner = rng.randrange(3), rng.choice(CALLS), rng.randrange(6), rng.random()
        if how == 0:
            values.append(a.t())
        elif how == 1:
            values.append(total := a + b)
            total[rng.randrange(2)].mul_(1.5)
        elif how == 2 or not depth:
            values.append((a.sin() * b.cos()) + b[:1].expand(2, 2))
        else:
            with torch.set_grad_enabled(torch.is_grad_enabled() and how != 3):
                args = inner, depth - 1, is_spread, a, b
                found = way(to, wander, *args) if is_spread else wander(*args)
                values += found[:2]  # The third is unused, and its slope is infinite.
    return [rng.choice(values) * 1, values[-1] + values[0], (values[0] - values[0].detach()).sqrt()]


@world(3, **OWN)
def test_random_graphs_with_views_in_place_ops_and_no_grad_agree_with_one_process():
    for seed in range(150):
        leaves = [torch.rand(2, 2, dtype=torch.double, requires_grad=True) for _ in range(2)]
        loss = (wander(seed, 3, False, *leaves)[seed % 2] + leaves[0]).sum()
        expected = torch.autograd.grad(loss, leaves, allow_unused=True)
        with rpc.autograd.context() as context_id:
            spread = (wander(seed, 3, True, *leaves)[seed % 2] + leaves[0]).sum()
            rpc.autograd.backward(context_id, [spread])
            found = rpc.autograd.get_gradients(context_id)
            torch.testing.assert_close([spread, *map(found.get, leaves)], [loss, *expected])


def scaled(rref, x):
    return rref.local_value() * x


def gradient_of(rref, context_id):
    return rpc.autograd.get_gradients(context_id)[rref.local_value()]


@world()
def test_threads_that_use_one_parameter_get_separate_gradients():
    weight = rpc.remote(1, nn.Parameter, (torch.ones(4),))
    found = {}

    def train(scale):
        for step in range(20):
            with rpc.autograd.context() as context_id:
                loss = via_sync(1, scaled, weight, torch.full((4,), float(scale))).sum()
                rpc.autograd.backward(context_id, [loss])
                found[scale, step] = via_sync(1, gradient_of, weight, context_id).tolist()

    threads = [threading.Thread(target=train, args=(scale,)) for scale in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(DEADLINE)
    assert found == {(scale, step): [scale] * 4 for scale in range(4) for step in range(20)}


def applied(module, x):
    return module(x)


@world(**OWN)
def test_modules_sparse_tensors_and_large_activations_carry_gradients_on_the_fast_path():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 2))
    alone, x = copy.deepcopy(model), torch.randn(MIB, 2, requires_grad=True)
    sparse = torch.eye(2).to_sparse().requires_grad_()
    alone(x * 1).sum().backward()
    with rpc.autograd.context() as context_id:
        roots = [via_sync(1, applied, model, x * 1).sum(), via_sync(1, torch.sparse.sum, sparse)]
        rpc.autograd.backward(context_id, roots)
        found = rpc.autograd.get_gradients(context_id)
    expected = [x.grad, *(weight.grad for weight in alone.parameters())]
    torch.testing.assert_close([found[leaf] for leaf in (x, *model.parameters())], expected)
    assert found[sparse].to_dense().tolist() == [[1, 0], [0, 1]]
    assert not private.sparse_tensors_to_validate()
    assert memmap_rpc.stats().tensorpipe_calls == 0 and not memmap_rpc.stats().fallbacks


@world(**OWN)
def test_passes_of_one_context_add_up_and_leave_each_others_graphs_alone():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with rpc.autograd.context() as context_id:
        losses = [rpc.remote(1, torch.dot, (x, x * scale)) for scale in (1, 10, 100)]
        losses[1].backward(context_id, retain_graph=True)
        for loss in losses[:2]:
            rpc.autograd.backward(context_id, [loss.to_here()])
        assert rpc.autograd.get_gradients(context_id)[x].tolist() == [42, 84]


async def doubled_later(x):
    return await rpc.rpc_async(0, torch.mul, (x, 2))


@rpc.functions.async_execution
def tripled_by_callback(x):
    return rpc.rpc_async(0, identity, (x,)).then(
        lambda done: via_sync(0, torch.mul, done.wait(), 3)
    )


async def rest_in(mode, seconds):
    with mode():
        await asyncio.sleep(seconds)
        return torch.is_grad_enabled()


@world(noisy=True, **OWN)
def test_context_follows_coroutines_and_callbacks():
    x = torch.ones(1, requires_grad=True)
    overlapping = [rpc.rpc_async(1, rest_in, (torch.no_grad, seconds)) for seconds in (0.02, 0.2)]
    with pytest.raises(RuntimeError, match="Cannot await inside"):
        via_sync(1, rest_in, torch.inference_mode, 0.01)
    with rpc.autograd.context() as context_id:
        doubled = torch.futures.collect_all([rpc.rpc_async(1, doubled_later, (x,))])
        loss = doubled.then(lambda done: via_sync(1, tripled_by_callback, done.wait()[0].wait()))
        assert torch.futures.wait_all(overlapping) == [False, False]
        loss = via_sync(1, doubled_later, loss.wait()) / 2
        rpc.autograd.backward(context_id, [loss])
        assert rpc.autograd.get_gradients(context_id)[x] == 6


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_fatal):
        ctx.is_fatal = is_fatal
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return die() if ctx.is_fatal else 1 / 0


def chain(x, is_fatal):
    return via_sync(2, Fails.apply, x.exp(), is_fatal).exp()


def leftovers():
    gc.collect()
    return len(contexts._contexts), sum(len(each.passes) for each in contexts._contexts.values())


@fragile_world(3, **OWN)
def test_failure_or_death_in_the_middle_of_a_pass_ends_it_in_every_worker():
    x = torch.ones(1, requires_grad=True)
    for is_fatal, text in ((False, "Error on Node 2: division by zero"), (True, "worker2")):
        with rpc.autograd.context() as context_id:
            loss = via_sync(1, chain, x, is_fatal)
            with pytest.raises(RuntimeError, match=text):
                rpc.autograd.backward(context_id, [loss])
            eventually(lambda: [via_sync(rank, leftovers) for rank in (0, 1)] == [(1, 0)] * 2)
    with rpc.autograd.context(), pytest.raises(BrokenError, match="worker2"):
        via_sync(2, identity, x)


def die_in_the_middle_of_a_pass():
    with rpc.autograd.context() as context_id:
        hidden = via_sync(1, via_sync, 0, torch.exp, torch.ones(1, requires_grad=True))
        loss = via_sync(1, via_sync, 0, torch.exp, Fails.apply(hidden, True))
        rpc.autograd.backward(context_id, [loss])


def is_in_a_pass():
    stacks = map(traceback.extract_stack, sys._current_frames().values())
    return any(frame.name == "_run_engine" for stack in stacks for frame in stack)


@fragile_world(3, **OWN)
def test_pass_ends_in_every_worker_when_its_starter_dies():
    with pytest.raises(BrokenError, match="worker2"):
        via_sync(2, die_in_the_middle_of_a_pass)
    eventually(lambda: [via_sync(rank, leftovers) for rank in (0, 1)] == [(0, 0)] * 2)
    eventually(lambda: not any(via_sync(rank, is_in_a_pass) for rank in (0, 1)))


def bounce(x, hops):
    kept["saved"] = weakref.ref(x)
    return via_sync(hops % 2 + 1, bounce, x.exp(), hops - 1) if hops else x


def stay_in_a_context():
    with rpc.autograd.context():
        via_sync(1, bounce, torch.ones(1, requires_grad=True), 0)
        time.sleep(DEADLINE)


@fragile_world(3, **OWN)
def test_context_ends_in_every_worker_with_its_block_or_its_maker():
    with rpc.autograd.context():
        via_sync(1, bounce, torch.zeros(1, requires_grad=True), 3)
        late = [rpc.rpc_async(1, time.sleep, (0.02,)) for _ in range(40)]  # Some are still queued.
    torch.futures.wait_all(late)
    eventually(lambda: [via_sync(rank, leftovers) for rank in range(3)] == [(0, 0)] * 3)
    rpc.rpc_async(2, stay_in_a_context)
    eventually(lambda: via_sync(1, leftovers) == (1, 0))
    kill(2)
    eventually(lambda: via_sync(1, leftovers) == (0, 0))


@world(**OWN)
def test_shared_buffer_can_be_refilled_between_passes_but_not_before_its_own():
    x = torch.ones(1, requires_grad=True)
    buffers = [memmap_rpc.share(torch.ones(MIB)) for _ in range(2)]
    with rpc.autograd.context() as context_id:
        for value in (1, 2):
            rpc.autograd.backward(
                context_id, [via_sync(1, torch.mul, buffers[0].fill_(value), x)[0]]
            )
        assert rpc.autograd.get_gradients(context_id)[x] == 3
        losses = [via_sync(1, torch.mul, buffer, x)[0] for buffer in buffers]
        rpc.autograd.backward(context_id, losses[:1])
        buffers[1].zero_()
        with pytest.raises(MemmapRpcError, match="changed in place"):
            rpc.autograd.backward(context_id, losses[1:])


class Repacked:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return Repacked, (self.tensor * 1,)


@world(noisy=True, **OWN)
def test_gradient_that_would_be_lost_or_wrong_is_an_error():
    x, batch = torch.ones(2, requires_grad=True), torch.ones(MIB, 2)
    with rpc.autograd.context() as context_id:
        carried = via_sync(1, torch.exp, x)
        with pytest.raises(MemmapRpcError, match=r"autograd\.backward\(context_id"):
            carried.sum().backward()
        with pytest.raises(MemmapRpcError, match="by_value"):
            via_sync(1, identity, memmap_rpc.by_value(x))
        with pytest.raises(MemmapRpcError, match="makes new tensors"):
            via_sync(1, identity, Repacked(x))
        with pytest.raises(MemmapRpcError, match="use_reentrant=False"):
            rpc.autograd.backward(context_id, [checkpoint(torch.sum, x, use_reentrant=True)])
        loss = via_sync(1, torch.matmul, batch := memmap_rpc.share(batch).view(-1, 2), x).sum()
        batch.zero_()
        with pytest.raises(MemmapRpcError, match="changed in place"):
            rpc.autograd.backward(context_id, [loss])
    with rpc.autograd.context() as later, pytest.raises(MemmapRpcError, match="earlier autograd"):
        rpc.autograd.backward(later, [carried.sum()])
    with pytest.raises(MemmapRpcError, match="Could not find autograd context"):
        rpc.autograd.get_gradients(context_id)


def replica(rank, path):
    dist.init_process_group("memmap", init_method=f"file://{path}", rank=rank, world_size=2)
    torch.manual_seed(0)
    layer = nn.Linear(1, 1, bias=False)
    model = nn.parallel.DistributedDataParallel(layer)
    optimizer = rpc.DistributedOptimizer(torch.optim.SGD, [rpc.RRef(layer.weight)], lr=1)
    before = layer.weight.item()
    for _ in range(2):
        with rpc.autograd.context() as context_id:
            x = via_sync(1 - rank, identity, torch.tensor([1.0 + 2 * rank], requires_grad=True))
            rpc.autograd.backward(context_id, [model(x).sum()])
            optimizer.step(context_id)
    dist.destroy_process_group()
    return round(before - layer.weight.item(), 4), layer.weight.grad


@world(**OWN)
def test_ddp_averages_the_gradients_of_a_context(tmp_path):
    calls = [rpc.rpc_async(rank, replica, (rank, tmp_path / "store")) for rank in range(2)]
    assert torch.futures.wait_all(calls) == [(4, None)] * 2


def test_model_parallel_example_trains_as_one_process_does():
    assert "equal those of one process" in forked(EXAMPLES / "model_parallel.py").stdout
