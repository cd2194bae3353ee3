"""Weights: what is published is pulled whole, whoever is killed or stopped."""

import concurrent.futures
import copy
import os
import random
import signal
import time

import psutil
import pytest
import torch
from harness import DEADLINE, MIB, eventually, identity, live_bytes, processes
from tensordict import TensorDict
from test_replay_processes import beat
from torch import nn

import memmap_rpc
from memmap_rpc import Weights
from memmap_rpc.errors import ClosedError


def model():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))


def test_weights_copy_in_place_between_modules_state_dicts_and_tensordicts():
    source, target = model(), model()
    weights, address = Weights(source), target[0].weight.data_ptr()
    assert weights.version == weights.pull(target) == 1
    for version, form in enumerate(
        (identity, torch.nn.Module.state_dict, TensorDict.from_module), 2
    ):
        source(torch.rand(4, 2))
        assert weights.publish(form(source)) == version
        assert weights.pull(form(target), newer_than=version) == version
        assert target[1].num_batches_tracked == version - 2
        assert weights.pull(form(target), newer_than=version - 1) == version
        assert (TensorDict.from_module(source) == TensorDict.from_module(target)).all()
    assert target[0].weight.data_ptr() == address


@pytest.mark.parametrize(
    ("other", "error", "text"),
    [
        ({"a": torch.ones(2)}, KeyError, "lacks 'b'"),
        ({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}, KeyError, "extra key 'c'"),
        ({"a": torch.ones(2), "b": torch.ones(1)}, ValueError, r"'b'.*\(1,\)"),
        ({"a": torch.ones(2), "b": torch.ones(2).half()}, ValueError, "'b'.*float16"),
        ({"a": torch.ones(2), "b": "text"}, TypeError, "'b'"),
        (torch.ones(2), TypeError, "Module"),
    ],
)
def test_weights_of_another_structure_are_refused_untouched(other, error, text):
    weights = Weights({"a": torch.zeros(2), "b": torch.zeros(2)})
    for call in (weights.publish, weights.pull):
        with pytest.raises(error, match=text):
            call(other)
    assert weights.version == 1 and (isinstance(other, torch.Tensor) or other["a"].all())


class WithExtraState(torch.nn.Module):
    level = 0.0

    def get_extra_state(self):
        return torch.tensor(self.level)

    def set_extra_state(self, state):
        self.level = float(state)


def test_pull_reaches_state_that_is_neither_a_parameter_nor_a_buffer():
    source, target = WithExtraState(), WithExtraState()
    source.level = 5.0
    assert Weights(source).pull(target) == 1 and target.level == 5


def layers(value):
    return {f"layer{i}": torch.full((100_000,), float(value)) for i in range(4)}


def publish_forever(weights):
    torch.set_num_threads(1)
    while True:
        weights.publish(layers(weights.version + 1))


def pull_forever(weights, beats, into=None):
    torch.set_num_threads(1)
    into, version = into or layers(0), 0
    while True:
        version = weights.pull(into, newer_than=version, timeout=None)
        assert all((layer == version).all() for layer in into.values())
        beats += 1


def test_readers_get_whole_versions_while_publishers_are_killed_and_readers_stopped():
    weights, into, rng = Weights(layers(1)), layers(0), random.Random(0)
    beats = memmap_rpc.zeros(3)
    with processes() as start:
        readers = [start(pull_forever, weights, beats[i]) for i in range(3)]
        for _ in range(8):
            publisher = start(publish_forever, weights)
            for each in beats:
                beat(each)
            for reader in readers:
                os.kill(reader.pid, signal.SIGSTOP)
            later = weights.version + 5
            assert weights.pull(into, newer_than=later, timeout=DEADLINE) > later
            for reader in readers:
                os.kill(reader.pid, signal.SIGCONT)
            time.sleep(rng.uniform(0, 0.005))
            publisher.kill()
            publisher.join(DEADLINE)
            version = weights.pull(into)
            assert version == weights.version and all((x == version).all() for x in into.values())
        assert all(reader.is_alive() for reader in readers)
    assert weights.pull(into, newer_than=version, timeout=0.05) == version


def same(one, other):
    first, second = (list(each.state_dict().values()) for each in (one, other))
    return all(map(torch.equal, first, second))


class Normalizer(nn.Linear):
    def __init__(self, **state):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state
        if state.get("is_broken"):
            raise ValueError("broken state")


def test_extra_state_of_any_kind_is_restored_whole():
    source, target = nn.Sequential(Normalizer(count=1)), nn.Sequential(Normalizer())
    weights = Weights(source)
    source[0].state = {"count": 2**70, "name": "é", "mean": torch.ones(5), 3: [None]}
    weights.publish(source)
    assert weights.pull(target) == 2 and torch.equal(source[0].weight, target[0].weight)
    state_dict = nn.Sequential(Normalizer()).state_dict()
    weights.pull(state_dict)
    for state in (target[0].state, state_dict["0._extra_state"]):
        assert state.pop("mean").tolist() == [1] * 5
        assert state == {"count": 2**70, "name": "é", 3: [None]}
    source[0].state = {"big": torch.zeros(MIB)}
    with pytest.raises(ValueError, match="extra state has grown"):
        weights.publish(source)
    assert weights.version == 2


def test_failed_pull_changes_nothing():
    target = Normalizer(count=1)
    before = copy.deepcopy(target)
    with pytest.raises(ValueError, match="broken state"):
        Weights(Normalizer(is_broken=True)).pull(target)
    assert target.state == {"count": 1} and torch.equal(target.weight, before.weight)
    into = {"a": torch.zeros(2), "b": torch.zeros(1).expand(2)}
    with pytest.raises(ValueError, match="'b'.*expanded"):
        Weights({"a": torch.ones(2), "b": torch.ones(2)}).pull(into)
    assert not into["a"].any()


@pytest.mark.filterwarnings("ignore")  # Importing the compiler warns.
def test_wrapped_and_plain_models_match():
    def compiled_inside(it):
        return nn.Sequential(torch.compile(it[0]), it[1])

    def both(it):
        return torch.compile(nn.DataParallel(it))

    wrappers = identity, nn.DataParallel, torch.compile, compiled_inside, both
    for wrap_source in wrappers:
        weights = Weights(wrap_source(source := model()))
        for wrap in wrappers:
            weights.pull(wrap(target := model()))
            assert same(source, target)
            weights.publish(wrap(source := model()))


def test_child_that_is_named_module_keeps_its_own_weights():
    def with_child():
        (parent := nn.Linear(2, 2)).module = nn.Linear(2, 2)
        return parent

    source, target = with_child(), with_child()
    Weights(nn.DataParallel(source)).pull(target)
    assert same(source, target)


def test_pull_casts_floats_only_if_asked():
    source, target = model(), model().bfloat16()
    weights = Weights(source)
    with pytest.raises(ValueError, match="cast=True"):
        weights.pull(target)
    assert weights.pull(target, cast=True) == 1 and same(source.bfloat16(), target)
    with pytest.raises(ValueError, match="int64"):
        Weights({"a": torch.ones(2)}).pull({"a": torch.tensor([0, 0])}, cast=True)


@pytest.mark.parametrize("form", [identity, nn.Module.state_dict, TensorDict.from_module])
def test_tied_weights_are_stored_once_and_close_frees_them(form):
    def pair():
        return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(2)))

    tied, untied, before = pair(), pair(), live_bytes()
    tied[1].weight = tied[0].weight
    weights = Weights(form(tied))
    assert 3 * 4 * MIB < live_bytes() - before < 4 * 4 * MIB
    with pytest.raises(ValueError, match="tied"):
        weights.publish(untied)
    assert weights.pull(untied) == 1 and same(tied, untied)
    weights.close()
    assert live_bytes() == before


def test_one_example_tensor_under_two_keys_is_not_tied():
    weights = Weights(dict.fromkeys("ab", torch.zeros(2)))
    weights.publish({"a": torch.ones(2), "b": torch.full((2,), 2.0)})
    weights.pull(into := {"a": torch.zeros(2), "b": torch.zeros(2)})
    assert into["a"].tolist() == [1, 1] and into["b"].tolist() == [2, 2]


def test_two_models_that_start_as_one_may_part():
    net, other = nn.Linear(2, 2), nn.Linear(2, 2)
    params = TensorDict.from_module(net)
    for first in (
        {"online": net.state_dict(), "target": net.state_dict()},
        TensorDict(online=params, target=params.detach()),
    ):
        weights = Weights(first)
        into = nn.ModuleDict({"online": nn.Linear(2, 2), "target": nn.Linear(2, 2)})
        weights.publish({"online": net.state_dict(), "target": other.state_dict()})
        assert weights.pull(into) == 2 and same(into.online, net) and same(into.target, other)


def test_close_wakes_a_waiting_pull_and_frees_the_name(tmp_path):
    weights = Weights(layers(1), name=str(tmp_path))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pull = pool.submit(weights.pull, layers(0), newer_than=1, timeout=DEADLINE)
        eventually(pull.running)
        weights.close()
        assert isinstance(pull.exception(DEADLINE / 3), ClosedError)
    for call in (lambda: weights.version, lambda: weights.publish(layers(1))):
        with pytest.raises(ClosedError):
            call()
    weights.close()
    assert Weights(layers(1), name=str(tmp_path)).version == 1


class Slow(torch.Tensor):
    """A copy into or out of it takes 20 ms, or stops the process."""

    stops = False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.copy_:
            os.kill(os.getpid(), signal.SIGSTOP) if cls.stops else time.sleep(0.02)
        return super().__torch_function__(func, types, args, kwargs)


def slow_layers():
    return {key: layer.as_subclass(Slow) for key, layer in layers(0).items()}


def stop_inside(method):
    Slow.stops = True
    method(slow_layers())


def pull_slowly(weights, beats):
    pull_forever(weights, beats, slow_layers())


@pytest.mark.parametrize("method", ["pull", "publish"])
def test_slow_readers_get_whole_versions_of_a_fast_publisher_while_a_holder_is_stopped(method):
    weights, beats = Weights(layers(1)), memmap_rpc.zeros(2)
    with processes() as start:
        stopped = start(stop_inside, getattr(weights, method))
        eventually(lambda: psutil.Process(stopped.pid).status() == "stopped")
        start(publish_forever, weights)
        eventually(lambda: weights.version > 5)
        readers = [start(pull_slowly, weights, beats[i]) for i in range(2)]
        for each in beats:
            beat(each)
        assert all(reader.is_alive() for reader in readers)


def test_publishers_in_many_threads_get_versions_of_their_own():
    weights, into = Weights(layers(0)), layers(0)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        versions = list(
            pool.map(lambda n: weights.publish(layers(n)), range(200), timeout=DEADLINE)
        )
    assert sorted(versions) == list(range(2, 202)) and weights.pull(into) == 201
    assert all((layer == versions.index(201)).all() for layer in into.values())
