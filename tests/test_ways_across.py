"""Every way that a tensor can cross, and every place that it can sit."""

import collections
import dataclasses
import threading
import warnings

import pytest
import torch
from harness import (
    CALLS,
    DEADLINE,
    MIB,
    TORCHS,
    add_one,
    get_kept,
    identity,
    keep,
    kept_total,
    large,
    rpc,
    script,
    total,
    via_async,
    via_sync,
    world,
)
from tensordict import TensorDict, lazy_stack, tensorclass

import memmap_rpc
from memmap_rpc import by_value, is_shared, share


class Adder:
    def add(self, x):
        x += 1
        return x

    @rpc.functions.async_execution
    def add_later(self, x):
        return add_later(x)


@rpc.functions.async_execution
def add_later(x):
    future = torch.futures.Future()
    threading.Timer(0.01, lambda: future.set_result(x.add_(1))).start()
    return future


@world()
def test_rref_proxies_share():
    for tensor, seen in ((large(), [1, 2, 3, 4, 5]), (share(large()), [5] * 5)):
        results = add_by_each_proxy(rpc.remote(1, Adder), tensor)
        assert tensor[0] == 5 and [result[0] for result in results] == seen


def add_by_each_proxy(adder, tensor):
    return [
        adder.rpc_sync().add(tensor),
        adder.rpc_async().add(x=tensor).wait(),
        adder.rpc_sync().add_later(tensor),
        adder.rpc_async().add_later(tensor).wait(),
        adder.remote().add(tensor).to_here(),
    ]


@world()
def test_async_execution_shares():
    for call in CALLS:
        for tensor, expected in ((large(), 1), (share(large()), 2)):
            call(1, add_later, tensor).add_(1)
            assert tensor[0] == expected


@world()
def test_builtins_share():
    for call in CALLS:
        for tensor in (large(-1), share(torch.full((3,), -1.0))):
            call(1, torch.relu_, tensor)
            assert not tensor.any()
            call(1, torch.add, torch.ones_like(tensor), 2, out=tensor)
            assert (tensor == 3).all()
        assert call(1, torch.cat, [large(1), by_value(large(2))]).sum() == 3 * MIB // 4
        assert call(1, torch.add, torch.ones(2), 1).tolist() == [2, 2]


@script
def script_add(x: torch.Tensor, amount: int) -> torch.Tensor:
    return x.add_(amount)


@world(routes=TORCHS)
def test_script_function_loses_no_write():
    for call in CALLS:
        for tensor in (large(), memmap_rpc.zeros(3)):
            assert call(1, script_add, tensor, amount=2)[0] == 2
            assert tensor[0] == 2
        assert call(1, script_add, torch.zeros(3), 2).tolist() == [2, 2, 2]


def forward(tensor, route):
    tensor += 1
    return via_sync(route[0], forward, tensor, route[1:]) if route else tensor


@world(4)
def test_tensor_forwarded_through_workers_and_back_is_one_memory():
    for call in CALLS:
        call(0, forward, tensor := memmap_rpc.zeros(3), [1, 2, 2, 3, 0, 1]).add_(1)
        assert tensor[0] == 8
    assert [via_sync(rank, memmap_rpc.stats).bytes_copied for rank in (1, 2, 3)] == [0, 0, 0]
    for call in CALLS:  # A plain one gets every write, and the result is a copy.
        assert call(0, forward, tensor := large(), [1, 2, 2, 3, 0, 1]).add_(1)[0] == 8
        assert (tensor == 7).all()


def add_through(rref):
    rref.to_here().add_(1)
    return rref


@world(3)
def test_rrefs_cross_and_fetch_shared_memory():
    tensor = memmap_rpc.zeros(3)
    for call in CALLS:
        for rref in (rpc.RRef(tensor), rpc.remote(1, identity, (tensor,))):
            for rank in range(3):
                before = total(tensor)
                assert total(call(rank, add_through, rref).to_here()) == before + 3 == total(tensor)


@dataclasses.dataclass
class Record:
    value: torch.Tensor


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@tensorclass
class Batch:
    value: torch.Tensor
    label: str


Pair = collections.namedtuple("Pair", "value other")

PLACES = {
    "list": (lambda t: [[t]], lambda c: c[0][0]),
    "dict": (lambda t: collections.OrderedDict(a={"b": t}), lambda c: c["a"]["b"]),
    "set": (lambda t: {t}, lambda c: next(iter(c))),
    "namedtuple": (lambda t: Pair(t, 1), lambda c: c.value),
    "dataclass": (Record, lambda c: c.value),
    "slots": (Slotted, lambda c: c.value),
    "nested TensorDict": (lambda t: TensorDict({"a": {"b": t}}, [len(t)]), lambda c: c["a", "b"]),
    "locked TensorDict": (lambda t: TensorDict(a=t, text="hello").lock_(), lambda c: c["a"]),
    "lazy stack": (lambda t: lazy_stack([TensorDict(a=t), TensorDict(b=t)]), lambda c: c[0]["a"]),
    "tensorclass": (lambda t: Batch(t, "label", batch_size=[]), lambda c: c.value),
    "module": (lambda t: buffer_module(t), lambda c: c.value),
}


def buffer_module(tensor):
    module = torch.nn.Linear(2, 2)
    module.register_buffer("value", tensor)
    return module


def add_inside(place, container):
    PLACES[place][1](container).add_(1)
    return container


@world()
def test_tensor_is_shared_wherever_it_sits():
    for call in CALLS:
        for place, (wrap, unwrap) in PLACES.items():
            for tensor, expected in ((large(), 1), (memmap_rpc.zeros(3), 2)):
                container = wrap(tensor)
                back = call(1, add_inside, place, container)
                unwrap(back).add_(1)
                assert type(back) is type(container) and tensor[0] == expected, place
                if place == "locked TensorDict":
                    assert back.is_locked and back["text"] == "hello"


@world()
def test_memmapped_and_shared_tensordicts_are_live(tmp_path):
    def batch():
        return TensorDict({"a": torch.zeros(4, 2), "b": {"c": torch.zeros(4)}}, [4])

    for data in (batch().memmap_(), batch().memmap_(tmp_path), batch().share_memory_()):
        for count, call in enumerate(CALLS, 1):
            call(1, add_one, data[1:3])
            assert data["b", "c"].tolist() == [0, count, count, 0] == data["a"][:, 1].tolist()


def train(model):
    model(torch.ones(1, 2)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


@world()
def test_shared_module_is_trained_by_the_callee():
    model = share(torch.nn.Linear(2, 1))
    before = model.weight.detach().clone()
    via_sync(1, train, model)
    assert torch.equal(model.weight, before - 1)


def write_to_first(first, *others):
    first.data.add_(1)
    return [other is first or other.flatten()[0].item() for other in others]


@world()
def test_aliases_within_a_message_stay_aliases():
    for call in CALLS:
        for tensor in (torch.zeros(4, 4), large().view(4, -1), memmap_rpc.zeros(4, 4)):
            views = tensor[0], tensor, tensor.t(), tensor[1]
            assert call(1, write_to_first, tensor[0], *views) == [1, 1, 1, 0]
            tensor.zero_()
            assert call(1, write_to_first, tensor, tensor) == [True]
        source = torch.zeros(1000, 1000)
        back = call(1, identity, by_value([source[:, 0], source[:, 1], source[0], source[9:, 5]]))
        back[0] += 1
        assert (back[1].sum(), back[2].sum(), back[3].sum(), source.sum()) == (0, 1, 0, 0)


@world()
def test_columns_of_a_large_matrix_are_copied_alone():
    matrix = torch.arange(4e6).view(1000, -1)
    columns = via_sync(1, identity, [matrix[:, 0], matrix[:, 7]])
    assert torch.equal(torch.stack(columns, 1), matrix[:, [0, 7]])
    assert memmap_rpc.stats().bytes_copied == 8000


@world()
def test_one_message_can_hold_more_files_than_one_packet():
    tensors = [torch.zeros(1).share_memory_() for _ in range(300)]
    tensors += [memmap_rpc.zeros(1) for _ in range(3000)]
    for call in (via_sync, via_async):
        back = call(1, identity, tensors)
        torch._foreach_add_(back, 1)
    assert torch.cat(tensors).eq(2).all()


class Custom:
    pass


def reduce_custom(_):
    return str, ("reduced",)


@world(routes=TORCHS)
def test_reducers_registered_with_torch_are_kept():
    rpc.internal._internal_rpc_pickler._register_reducer(Custom, reduce_custom)
    for call in CALLS:
        assert call(1, identity, [Custom()]) == ["reduced"]


def negate(x):
    return -x


@world()
def test_nothing_that_is_held_changes_when_blocks_are_reused():
    via_sync(1, keep, large(-1))
    held = {value: via_sync(1, negate, large(value)) for value in range(3)}
    view_only = via_sync(1, negate, large(5))[:2]
    for value in range(50):
        assert via_async(1, negate, large(value))[-1] == -value
    assert all((tensor == -value).all() for value, tensor in held.items())
    assert view_only.tolist() == [-5, -5] and via_sync(1, kept_total) == -MIB // 4
    for rank in (0, 1):
        assert via_sync(rank, memmap_rpc.stats).bytes_pooled < 20 * MIB


@world(noisy=True, routes=TORCHS)
def test_disable_restores_stock_meaning_and_keeps_what_is_shared():
    shared = memmap_rpc.zeros(3)
    via_sync(1, keep, shared)
    via_sync(1, memmap_rpc.disable)
    via_sync(1, add_one, shared)  # A disabled worker still answers an enabled one.
    assert is_shared(via_sync(1, get_kept))
    memmap_rpc.disable()
    plain = large()
    via_sync(1, add_one, plain)
    via_sync(1, add_one, by_value(plain))
    assert not plain.any() and not is_shared(via_sync(1, get_kept))
    shared += 1
    assert via_sync(1, kept_total) == 6
    with pytest.raises(TypeError):
        rpc.rpc_sync(1, "not callable")


@world()
def test_to_here_of_ones_own_remote_is_the_value_itself():
    rref = rpc.remote(0, torch.Tensor.neg, (torch.ones(2),))
    rref.to_here().add_(5)
    assert rref.local_value().tolist() == [4, 4]


def add_one_through(rref):
    value = rref.to_here(timeout=DEADLINE)
    with torch.no_grad():
        (value[0] if isinstance(value, list) else value).add_(1)


@world()
def test_rref_of_a_view_or_a_parameter_gives_the_same_memory():
    parameter = share(torch.nn.Parameter(torch.zeros(2)))
    view = parameter.detach().view(1, 2)
    for value in (view, parameter, [view]):  # Torch gives each of these RRefs a static type.
        via_sync(1, add_one_through, rpc.RRef(value))
    with rpc.autograd.context():
        via_sync(1, add_one_through, rpc.RRef(view))
    assert parameter.tolist() == [4, 4]


@script
def script_value(rref: rpc.RRef[torch.Tensor]) -> torch.Tensor:
    return rref.local_value()


def add_one_by_script(rref):
    rpc.remote(0, script_value, (rref,)).to_here().add_(1)


@world(routes=TORCHS)
def test_script_function_passes_on_the_shared_value_of_an_rref():
    view = memmap_rpc.zeros(2).view(2)
    via_sync(1, add_one_by_script, rpc.RRef(view))
    assert view.tolist() == [1, 1]


def first_weight(module):
    return module.weight[0, 0].item()


@world()
def test_shared_script_module_is_refused_rather_than_copied():
    module = script(share(torch.nn.Linear(2, 2)))
    with pytest.raises(memmap_rpc.errors.SharingError, match="ScriptModule whose weight is shared"):
        via_sync(1, first_weight, module)
    for rank in (0, 1):  # Some releases of torch say this as they save or load one.
        via_sync(rank, warnings.filterwarnings, "ignore", "`torch.jit.(save|load)` is deprecated")
    for sent in (by_value(module), script(torch.nn.Linear(2, 2))):
        assert abs(via_sync(1, first_weight, sent)) < 1


@world(routes=TORCHS)
def test_custom_pickler_is_refused_whatever_it_would_copy_against_the_rule():
    with rpc.api._use_rpc_pickler(rpc.internal._InternalRPCPickler()):
        for tensor in (memmap_rpc.zeros(2), large()):
            with pytest.raises(memmap_rpc.errors.SharingError, match="under a custom pickler"):
                via_sync(1, add_one, tensor)
            assert via_sync(1, total, by_value(tensor)) == 0
        assert via_sync(1, total, torch.ones(2)) == 2
