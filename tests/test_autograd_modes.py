"""Grad modes, hooks and torch's own engine, where they meet a context of `memmap_rpc.rpc`."""

import asyncio

import pytest
import torch
from harness import CALLS, identity, kept, rpc, via_sync, world
from torch import nn

from memmap_rpc.errors import MemmapRpcError

on_own = world(routes=["own"])


def value_of(state):
    return kept.setdefault("weight", nn.Parameter(torch.tensor(2.0))) * state


async def value_later(state):
    await asyncio.sleep(0)
    return await asyncio.create_task(value_in_a_task(state))


async def value_in_a_task(state):
    assert not torch.is_grad_enabled()
    return value_of(state)


def value_from_a_third(state):
    return rpc.rpc_async(0, value_of, (state,)).then(lambda done: done.wait() * 1).wait()


def weights_gradient(context_id):
    return rpc.autograd.get_gradients(context_id)[kept["weight"]].item()


@on_own
def test_target_that_is_computed_without_grad_carries_none():
    state, next_state = torch.tensor(1.0), torch.tensor(3.0)
    for mode in (torch.no_grad, torch.inference_mode):
        for func in (value_of, value_later, value_from_a_third):
            for call in CALLS:
                with rpc.autograd.context() as context_id:
                    with mode():
                        target = call(1, func, next_state)
                    assert not target.requires_grad
                    loss = (call(1, value_of, state) - target).square()
                    rpc.autograd.backward(context_id, [loss])
                    assert via_sync(1, weights_gradient, context_id) == 2 * (2 - 6)


@on_own
def test_either_half_of_a_remote_call_can_be_without_grad():
    x, module = torch.ones(1), rpc.RemoteModule("worker1", nn.Linear, (1, 1))
    with rpc.autograd.context():
        with_graph = rpc.remote(1, value_of, (x,))
        with torch.no_grad():
            without = rpc.remote(1, value_of, (x,))
            results = [with_graph.to_here(), module(x), module.forward_async(x).wait()]
        assert not any(each.requires_grad for each in (*results, without.to_here()))
        assert with_graph.to_here().requires_grad and module(x).requires_grad


def triple(x):
    return 3 * x


def penalty(x):
    [slope] = torch.autograd.grad(x.square().sum(), x, create_graph=True)
    return slope.sum()


@on_own
def test_torchs_own_grad_raises_only_if_it_would_miss_a_path():
    x, head = (torch.ones(1, requires_grad=True) for _ in range(2))
    with rpc.autograd.context() as context_id:
        y = via_sync(1, triple, x * 1)
        for differentiate in (
            lambda: torch.autograd.grad(x + y, x),
            lambda: (x + y).backward(inputs=[x]),
        ):
            with pytest.raises(MemmapRpcError, match="through another worker"):
                differentiate()
        assert torch.autograd.grad(head * y, [head, y]) == (3, 1) and x.grad is None
        rpc.autograd.backward(context_id, [via_sync(1, penalty, x)])
        assert rpc.autograd.get_gradients(context_id)[x] == 2
    with pytest.raises(MemmapRpcError, match="through another worker"):
        torch.autograd.grad(x + y, x)


@on_own
def test_torchs_own_engine_raises_for_a_parameter_that_came_back():
    x, other = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    with rpc.autograd.context() as context_id:
        loss = other * x + 3 * via_sync(1, identity, x)
        for differentiate in (lambda: torch.autograd.grad(loss, x), loss.backward):
            with pytest.raises(MemmapRpcError, match="through another worker"):
                differentiate()
        assert torch.autograd.grad(loss, other, retain_graph=True) == (1,)
        rpc.autograd.backward(context_id, [loss.sum()])
        assert rpc.autograd.get_gradients(context_id)[x] == 4


async def add_triple_from_a_thread(x):
    return x + await asyncio.get_running_loop().run_in_executor(None, via_sync, 0, triple, x)


@on_own
def test_gradient_flows_through_a_coroutines_executor():
    x = torch.ones((), requires_grad=True)
    with rpc.autograd.context() as context_id:
        rpc.autograd.backward(context_id, [via_sync(1, add_triple_from_a_thread, x)])
        assert rpc.autograd.get_gradients(context_id)[x] == 4


class SetsGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return value_of(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            [kept["weight"].grad] = torch.autograd.grad(value_of(1), kept["weight"], grad)
        return 2 * grad


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, func, x):
        ctx.func = func
        ctx.save_for_backward(x)
        return func(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.func(x).backward(grad)
        return None, x.grad


def refused(message, compute_loss):
    with rpc.autograd.context() as context_id:
        loss = compute_loss()
        with pytest.raises(RuntimeError, match=message):
            rpc.autograd.backward(context_id, [loss])


def recomputed(func, x):
    return Recomputed.apply(func, x)


def times_a_plain_weight(x):
    return x * kept.setdefault("plain", torch.ones((), requires_grad=True))


@world(routes=["own"], noisy=True)
def test_function_that_calls_backward_itself_raises_if_it_has_weights():
    x = torch.ones((), requires_grad=True)
    for func in (value_of, times_a_plain_weight):
        refused("in its own backward", lambda func=func: via_sync(1, recomputed, func, x))
    with rpc.autograd.context() as context_id:
        rpc.autograd.backward(context_id, [via_sync(1, recomputed, triple, x)])
        assert rpc.autograd.get_gradients(context_id)[x] == 3
    refused("in its own backward", lambda: SetsGrad.apply(via_sync(1, triple, x)))


def double_second(first, second):
    second.mul_(2)
    return first.square().sum()


def with_view(x):
    return (y := x * 1), y[:1]


@world(routes=["own"], noisy=True, mode="copy")
def test_in_place_op_on_one_of_two_overlapping_views_raises():
    x = torch.ones(2, requires_grad=True)
    for view in (lambda y: y[:1], torch.Tensor.detach):
        refused("another view", lambda view=view: via_sync(1, double_second, y := x * 1, view(y)))
    refused("another view", lambda: double_second(*via_sync(1, with_view, x)))
    with rpc.autograd.context() as context_id:
        y = x * 1
        rpc.autograd.backward(context_id, [via_sync(1, double_second, y[1:], y[:1])])
        assert rpc.autograd.get_gradients(context_id)[x].tolist() == [0, 2]


@on_own
def test_hooks_that_follow_accumulation_see_the_gradient():
    weight, seen = nn.Parameter(torch.ones(())), []
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    accumulator.register_hook(lambda _, grads: seen.append(grads[0].item()))
    weight.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.item()))
    weight.grad = torch.tensor(7.0)
    with rpc.autograd.context() as context_id:
        for _ in range(2):
            rpc.autograd.backward(context_id, [via_sync(1, triple, weight)])
        assert seen == [3, 3, 6, 3] and weight.grad == 7
        assert rpc.autograd.get_gradients(context_id)[weight] == 6


@on_own
def test_gradient_that_is_zero_by_definition_arrives_as_zeros():
    x = torch.tensor([1.0, -1.0], requires_grad=True)
    for sgn in (lambda: via_sync(1, torch.Tensor.sgn, x), lambda: via_sync(1, identity, x).sgn()):
        with rpc.autograd.context() as context_id:
            rpc.autograd.backward(context_id, [sgn().sum()])
            assert rpc.autograd.get_gradients(context_id)[x].add_(1).tolist() == [1, 1]
    assert via_sync(1, identity, torch._efficientzerotensor(2, 3)).tolist() == [[0] * 3] * 2
