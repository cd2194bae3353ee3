"""Gradients through parallelize equal those of one process, or the call says what to do."""

import contextlib
import copy
import gc
import time
import weakref

import pytest
import torch
from harness import ON_THE_RUNTIME, eventually, kept, rpc, script, via_sync, world
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from memmap_rpc import by_value, parallel, share
from memmap_rpc.errors import MemmapRpcError
from memmap_rpc.parallel import autograd, broadcast


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(3, 3), nn.Linear(3, 3)
        self.tied, self.frozen = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)
        self.tied.weight = self.head.weight

    def forward(self, x):
        return self.frozen(self.tied(self.head(self.cell(x[None])[0][0])))


def loss(model, x, scale):
    return {"loss": (scale * model(x)).square().mean(), "unused": x.sum(), "rows": len(x)}


def mean_loss(results):
    return sum(part["loss"] * part["rows"] for part in results) / sum(p["rows"] for p in results)


@contextlib.contextmanager
def backward_pass(in_context):
    if in_context:
        with autograd.context() as context_id:
            yield lambda root, **options: autograd.backward(context_id, root, **options)
    else:
        yield torch.Tensor.backward


@world(3)
def test_gradients_of_tensors_and_modules_equal_those_of_one_process():
    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(st.integers(1, 7), st.booleans(), st.booleans(), st.booleans(), st.booleans())
    def check(rows, in_context, exclusive, shared, is_async):
        torch.manual_seed(rows)
        here = Model().double(), torch.randn(rows, 3).double(), torch.tensor(2.0).double()
        there = copy.deepcopy(here)
        for _, x, scale in (here, there):
            x.requires_grad_(), scale.requires_grad_()
        model, x, scale = there
        loss(here[0], here[1].sin(), here[2])["loss"].backward()
        decorator = parallel.parallelize_async if is_async else parallel.parallelize
        split = decorator(parallel.dim_partitioner(exclusive=exclusive), mean_loss)(loss)
        with backward_pass(in_context) as backward:
            split(model, x, broadcast(scale))  # A call whose result is not used changes nothing.
            result = split(share(model) if shared else model, x.sin(), broadcast(scale))
            backward(result.wait() if is_async else result)
        found, expected = ([t.grad for t in (*m.parameters(), *rest)] for m, *rest in (there, here))
        torch.testing.assert_close(found, expected)

    check()


def slow_on_rank_zero(x):
    time.sleep(0.3 * (parallel.get_rank() == 0))
    return x.sum()


@world()
def test_pass_in_a_context_does_not_hang_on_a_call_that_is_still_running():
    x = torch.ones(2, requires_grad=True)
    with backward_pass(True) as backward:
        unused = parallel.remote_async_call(slow_on_rank_zero, args=(x,))
        backward(squares(x))
        unused.wait()
    assert x.grad.tolist() == [2, 2]


@parallel.parallelize(reducer=parallel.sum_reducer)
def squares(x):
    return x.square().sum()


@world()
def test_each_of_several_passes_adds_its_own_gradient():
    for in_context in (False, True):
        x = torch.arange(3.0, requires_grad=True)
        with backward_pass(in_context) as backward:
            result = squares(x)
            backward(result, retain_graph=True)
            backward(3 * result)
        assert x.grad.tolist() == [0, 8, 16]


@parallel.parallelize(reducer=parallel.sum_reducer)
def scaled_by_rref(x, rref):
    return (x * rref.to_here()).sum()


@world()
def test_context_carries_gradients_through_an_rref():
    x, scale, unused = (torch.ones(n, requires_grad=True) for n in (4, 1, 1))
    with autograd.context() as context_id:
        result = scaled_by_rref(x, rpc.RRef(3 * scale))
        for _ in range(2):
            found = autograd.grad(context_id, result, [x, scale, unused], True, allow_unused=True)
            assert found[0].tolist() == [3] * 4 and found[1] == 12 and found[2] is None
        with pytest.raises(RuntimeError, match="Input 1 was not used"):
            autograd.grad(context_id, result, [x, unused], retain_graph=True)
        autograd.backward(context_id, result, inputs=scale)
    assert scale.grad == 12 and x.grad is None
    weight = nn.Parameter(torch.ones(1))
    with autograd.context() as context_id:
        assert autograd.grad(context_id, scaled_by_rref(x, rpc.RRef(weight)), weight) == (4,)


@parallel.parallelize()
def with_own_layer(x):
    return nn.Linear(1, 1)(x).mean()


@parallel.parallelize()
def applied(layer, x):
    return layer(x).mean()


@parallel.parallelize()
def applied_by_rref(rref, x):
    return rref.to_here()(x).mean()


@parallel.parallelize()
def train_inside(layer, x):
    layer(x).mean().backward()
    return 0


@world(routes=ON_THE_RUNTIME)
def test_autocast_reaches_the_parts_and_an_unused_stale_tensor_is_left_alone():
    layer, x = nn.Linear(1, 1), torch.ones(2, 1)
    layer.cached = layer.weight.square()  # As weight_norm leaves one.
    layer.cached.backward()
    with torch.autocast("cpu"):
        result = applied(layer, x)
    result.backward()
    assert result.dtype == torch.bfloat16 and layer.bias.grad == 1


@parallel.parallelize(1)
def weight_of(layer):
    return layer.weight


@world(noisy=True, routes=ON_THE_RUNTIME)
def test_gradient_that_would_be_lost_is_an_error():
    x, layer = torch.ones(4, 1, requires_grad=True), nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="(?s)failed on worker.*not an argument"):
        with_own_layer(x.detach()).backward()
    with pytest.raises(RuntimeError, match="Tensor of shape .* not an argument"):
        scaled_by_rref(x, rpc.RRef(torch.ones(1, requires_grad=True))).backward()
    with autograd.context() as context_id, pytest.raises(RuntimeError, match="worker1.*an RRef"):
        # In our own contexts, an RRef of this worker's module does carry its gradients.
        stranger = rpc.remote(1, nn.Linear, (1, 1)) if rpc.is_own else rpc.RRef(layer)
        autograd.backward(context_id, applied_by_rref(stranger, x))
    with pytest.raises(RuntimeError, match="called backward"):
        train_inside(layer, x)
    result = applied(layer, batch := share(torch.ones(2, 1)))
    batch.zero_()
    with pytest.raises(MemmapRpcError, match="changed in place"):
        result.backward()
    with pytest.raises(MemmapRpcError, match="ScriptModule"):
        applied(nn.Sequential(script(layer)), x)
    with pytest.raises(MemmapRpcError, match="by_value"):
        squares(by_value(x))
    with pytest.raises(MemmapRpcError, match="create_graph"):
        torch.autograd.grad(squares(x), x, create_graph=True)
    if not rpc.is_own:
        with autograd.context(), pytest.raises(RuntimeError, match="parameter.clone"):
            weight_of(layer)
    weight_of(layer)[0].sum().backward()
    assert layer.weight.grad == 1
    with torch.no_grad():
        assert squares(by_value(x)) == 4 and not with_own_layer(x).requires_grad


@parallel.parallelize(1)
def remember_weakly(x):
    kept["x"] = weakref.ref(x)
    return x.square().sum()


def is_forgotten():
    return kept["x"]() is None


@world()
def test_workers_keep_a_graph_only_as_long_as_the_caller_does():
    gc.disable()
    result = remember_weakly(torch.ones(2, requires_grad=True))
    assert not via_sync(1, is_forgotten)
    del result
    eventually(lambda: via_sync(1, is_forgotten))
    [result] = remember_weakly(torch.ones(2, requires_grad=True))
    result.backward()
    eventually(lambda: via_sync(1, is_forgotten))


def with_a_metric(batch, weight, unused):
    return (batch * weight).mean(), (weight - 1).sqrt()


@world()
def test_unused_result_or_argument_with_an_infinite_slope_adds_nothing():
    weight = torch.ones((), requires_grad=True)
    with parallel.autograd.context() as context_id:
        args = torch.ones(4), *map(parallel.broadcast, (weight, (weight - 1).sqrt()))
        parts = parallel.remote_sync_call(with_a_metric, args=args)
        assert parallel.autograd.grad(context_id, sum(p[0] for p in parts), weight) == (2,)


def normalized(module, batch):
    return module(batch).sum()


@world()
def test_batch_norm_is_updated_by_the_first_part_as_in_data_parallel():
    module, batch = torch.nn.Sequential(torch.nn.BatchNorm1d(3)), torch.rand(8, 3)
    reference = copy.deepcopy(module)
    for grad_is_on in (True, False):
        with torch.set_grad_enabled(grad_is_on):
            parallel.parallelize()(normalized)(module, batch)
            reference(batch[:4])
        torch.testing.assert_close(module.state_dict(), reference.state_dict())
    with torch.no_grad():
        parallel.parallelize()(normalized)(by_value(module), batch)
    assert module[0].num_batches_tracked == 2
