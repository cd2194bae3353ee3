"""Calls that wait are run as one batch, and each caller gets its own row."""

import collections
import contextlib
import threading
import time

import numpy as np
import pytest
import torch
from harness import (
    CALLS,
    DEADLINE,
    MIB,
    ON_THE_RUNTIME,
    TORCHS,
    eventually,
    forked,
    fragile_world,
    identity,
    in_forked_child,
    kept,
    kill,
    large,
    live_bytes,
    rpc,
    script,
    via_sync,
    world,
)
from tensordict import TensorDict

import memmap_rpc
from memmap_rpc import batched

sizes, gate = [], threading.Event()
Pair = collections.namedtuple("Pair", "first second")


@batched(max_size=8)
def doubled(x):
    sizes.append(len(x))
    if x.min() < 0:
        assert gate.wait(DEADLINE)
    if x.max() == 666:
        raise ValueError("as planned")
    return x.mul_(2)


def batch_sizes():
    return sizes


def hold_up(to=1):
    """Start a batch that runs until `let_go`, so that further calls wait."""
    before = len(via_sync(to, batch_sizes))
    call = rpc.rpc_async(to, doubled, (torch.tensor(-1),))
    eventually(lambda: len(via_sync(to, batch_sizes)) > before)
    return call


def let_go(waiting):
    eventually(lambda: kept_waiting() == waiting)
    gate.set()


def kept_waiting():
    return sum(c.state == "queued" for c in memmap_rpc.stats().calls)


def check_rows(to):
    for call in CALLS:
        tensor = large(3)
        assert call(to, doubled, tensor).unique() == 6 and tensor.unique() == 3
    calls = [rpc.rpc_async(to, doubled, (torch.full((2,), n),)) for n in range(100)]
    assert [call.wait().tolist() for call in calls] == [[2 * n] * 2 for n in range(100)]
    assert max(via_sync(to, batch_sizes)) <= 8


@world()
def test_each_caller_gets_its_row():
    check_rows(1)
    assert doubled(torch.ones(())).wait() == 2


@world(routes=ON_THE_RUNTIME, noisy=True)
def test_waiting_calls_form_batches_by_kind_and_hold_no_thread():
    first = hold_up()
    inputs = [*[torch.ones(2)] * 20, *[torch.ones(2).double()] * 3, *[torch.full((3,), 666)] * 2]
    calls = [rpc.rpc_async(1, doubled, (x,)) for x in inputs]
    assert via_sync(1, threading.active_count) < 15
    via_sync(1, let_go, len(calls))
    assert first.wait() == -2 and all(call.wait().sum() == 4 for call in calls[:-2])
    for call in calls[-2:]:
        with pytest.raises(ValueError, match="as planned"):
            call.wait()
    assert via_sync(1, batch_sizes) == [1, 8, 3, 2, 8, 4]


@batched(max_size=3, max_wait=DEADLINE)
def described(pair, batch, *, label):
    assert type(pair) is Pair and batch.batch_size == (3,)
    return {"sum": pair.first + pair.second["array"].sum(), "td": batch, "label": label}, None, 7


@world()
def test_nested_values_are_stacked_and_others_are_listed():
    calls = [
        rpc.rpc_async(
            1,
            described,
            (
                Pair(torch.tensor(n), {"array": np.ones(2)}),
                TensorDict({"a": {"b": torch.tensor(n)}}),
            ),
            {"label": str(n)},
        )
        for n in range(3)
    ]
    for n, (row, nothing, seven) in enumerate(torch.futures.wait_all(calls)):
        assert (row["sum"], row["td"]["a", "b"], row["label"]) == (n + 6, n, str(n))
        assert (nothing, seven) == (None, 7)


class Policy:
    @batched(max_size=2, max_wait=DEADLINE)
    def act(self, obs, is_first: bool, state=None, *labels, greedy=True):
        return obs, repr((len(obs), is_first, state, len(labels), greedy))


@world()
def test_switch_arrives_as_it_is_in_a_batch_of_calls_that_agree_on_it():
    policy = rpc.remote(1, Policy)
    ways = [
        ((False,), {}, (False, None, 0, True)),
        ((True,), {"greedy": False}, (True, None, 0, False)),
        ((True,), {"greedy": 0}, (True, None, 0, 0)),
        ((), {"is_first": np.False_, "state": None}, (np.False_, None, 0, True)),
        ((0, "text", True, False), {}, (0, ["text"] * 2, 2, True)),
    ] * 2
    calls = [
        policy.rpc_async().act(torch.tensor(n), *args, **kwargs)
        for n, (args, kwargs, _) in enumerate(ways)
    ]
    expected = [(n, repr((2, *seen))) for n, (_, _, seen) in enumerate(ways)]
    assert torch.futures.wait_all(calls) == expected


class Explorer(torch.nn.Module):
    def forward(self, a: bool | None, b: "np.bool_", done: list[bool], *more: bool, **rest: bool):
        return repr((a, b, done, more, rest))


def test_switches_are_found_in_a_module_and_by_any_annotation_for_one_bool():
    call = batched(Explorer())(False, False, False, False, more=False)
    assert await_future(call) == repr((False, False, [False], ([False],), {"more": [False]}))
    assert await_future(batched(script(torch.nn.ReLU()))(-torch.ones(1))) == 0


@batched(max_size=5, max_wait=0.05, stack=False)
def numbered(rows):
    kept["out"] = kept.get("out", np.zeros(9, int))  # It is used again for each batch.
    kept["out"][: len(rows)] = rows + 100 * len(rows)
    return kept["out"][: len(rows)]


@batched
def too_short(x):
    return x[1:]


@world(noisy=True)
def test_calls_may_bring_several_rows():
    refs = [rpc.remote(1, numbered, (np.arange(count),)) for count in (2, 3, 7, 1)]
    found = [ref.to_here() for ref in refs]
    assert [(each % 100).tolist() for each in found] == [[*range(n)] for n in (2, 3, 7, 1)]
    assert found[2][0] == 700 and max(each[0] for each in found[:2]) <= 500
    with pytest.raises(ValueError, match="same number of rows"):
        via_sync(1, numbered, torch.ones(()))
    with pytest.raises(RuntimeError, match=r"got 1 rows, and returned a Tensor of shape \(0,\)"):
        via_sync(1, too_short, torch.ones(()))


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @batched(max_size=2, max_wait=DEADLINE)
    def scale(self, x):
        return self.factor * x


@world()
def test_each_object_has_its_own_batches():
    scalers = [rpc.remote(1, Scaler, (factor,)) for factor in (2, 3)]
    calls = [each.rpc_async().scale(torch.tensor(n)) for n in (1, 10) for each in scalers]
    assert torch.futures.wait_all(calls) == [2, 3, 20, 30]


def call_without_waiting():
    kept["call"] = rpc.rpc_async(1, doubled, (torch.tensor(5),))


@fragile_world(3, routes=ON_THE_RUNTIME)
def test_caller_that_dies_or_times_out_harms_no_other():
    hold_up()
    via_sync(2, call_without_waiting)
    with pytest.raises(RuntimeError, match="timeout.*doubled on worker1"):
        rpc.rpc_sync(1, doubled, (torch.tensor(6),), timeout=0.05)
    healthy = rpc.rpc_async(1, doubled, (torch.tensor(7),))
    kill(2)
    via_sync(1, open_gate)
    assert healthy.wait() == 14 and via_sync(1, batch_sizes) == [1, 3]


def open_gate():
    gate.set()


@batched(max_wait=0.02)
def squared(x):
    return x * x


def gradient_at(value):
    x = torch.tensor(float(value), requires_grad=True)
    with rpc.autograd.context() as context_id:
        calls = [rpc.rpc_async(1, squared, (n * x,)) for n in (1, 2)]
        rpc.autograd.backward(context_id, [sum(call.wait() for call in calls)])
        return rpc.autograd.get_gradients(context_id)[x].item()


@world(routes=["own"])
def test_gradients_are_right_for_contexts_that_call_at_once():
    calls = [rpc.rpc_async(0, gradient_at, (value,)) for value in range(4)]
    assert torch.futures.wait_all(calls) == [0, 10, 20, 30]


@world(routes=TORCHS, noisy=True)
def test_context_of_torchs_is_refused():
    with pytest.raises(RuntimeError, match="cannot be called in a context of torch's"):
        gradient_at(1)


NOTEBOOK = """
import memmap_rpc, torch
from memmap_rpc import rpc

@memmap_rpc.batched(max_size=4, max_wait=60)
def size_of_batch(x):
    return torch.full((len(x),), len(x))

with memmap_rpc.workers(1) as [name]:
    calls = [rpc.rpc_async(name, size_of_batch, (torch.ones(()),)) for _ in range(4)]
    print([call.wait().item() for call in calls])
"""


def test_notebooks_function_is_batched_too():
    assert forked("-c", NOTEBOOK).stdout == "[4, 4, 4, 4]\n"


@batched(max_size=2, max_wait=DEADLINE)
def applied(func, value):
    return func[0](value)


def for_two(func, first, second):
    return torch.futures.wait_all([applied(func, first), applied(func, second)])


def test_container_without_tensors_is_one_value():
    assert for_two(lambda rows: [*map(sum, rows)], [1, 2], (10, 20)) == [3, 30]
    for values in ([1, 2], [10, 20]), ({"a": 1}, {}), ([], [[]]):
        assert for_two(identity, *values) == [*values]
    rows = for_two(identity, *({"x": torch.tensor(n), "tokens": [1] * n} for n in (0, 2)))
    assert rows == [{"x": 0, "tokens": []}, {"x": 2, "tokens": [1, 1]}]
    masked = [np.ma.array([n, 9], mask=[False, True]) for n in (1, 2)]
    assert [row.tolist() for row in for_two(identity, *masked)] == [[1, None], [2, None]]


@batched(max_wait=0.05)
def in_order(fields):
    return torch.stack([*fields.values()], 1)


@batched(max_wait=0.05)
def same(value):
    return value


def test_dicts_keep_their_order_and_tensordicts_that_differ_do_not_mix():
    pos, goal = {"pos": torch.tensor(1)}, {"goal": torch.tensor(2)}
    calls = in_order(pos | goal), in_order(goal | pos)
    assert [call.wait().tolist() for call in calls] == [[1, 2], [2, 1]]
    calls = [same(TensorDict(pos | more)) for more in ({}, {"label": "a"})]
    assert [[*call.wait().keys()] for call in calls] == [["pos"], ["pos", "label"]]


def test_result_that_cannot_be_cut_into_rows_raises():
    with pytest.raises(TypeError, match="Normal, which cannot be cut into rows"):
        call = applied(lambda x: torch.distributions.Normal(x, 1), torch.ones(()))
        applied(None, torch.ones(()))
        call.wait()


@world(routes=["own"])
def test_closure_is_batched_with_its_newest_values_and_is_not_kept():
    factor, weights = 1, memmap_rpc.zeros(MIB)
    scaled = batched(lambda x: factor * x + weights[0])
    for factor in (1, 5):
        assert via_sync(1, scaled, torch.ones(())) == factor
    eventually(lambda: via_sync(1, live_bytes) == 0)


@world(routes=ON_THE_RUNTIME, noisy=True)
def test_call_counts_as_queued_until_its_batch_runs():
    first = hold_up()
    with pytest.raises(RuntimeError, match="doubled on worker1 was still queued"):
        rpc.rpc_sync(1, doubled, (torch.tensor(6),), timeout=0.5)
    calls = via_sync(1, memmap_rpc.stats).calls
    assert [call.state for call in calls if call.function == "doubled"] == ["running", "queued"]
    via_sync(1, open_gate)
    assert first.wait() == -2


class Slow:
    @batched(max_size=1)
    def take(self, data):
        assert gate.wait(DEADLINE)


def new_slow():
    return rpc.RRef(Slow())


@pytest.mark.parametrize("way", ["rpc_sync", "rpc_async"])
@world(routes=ON_THE_RUNTIME, noisy=True)
def test_slow_batches_queue_no_more_than_the_limit_even_for_a_caller_that_retries(way):
    slow = via_sync(1, new_slow)
    slow.rpc_sync().__repr__()  # Torch's proxy now knows the type.
    for _ in range(450):
        with contextlib.suppress(RuntimeError):
            getattr(slow, way)(timeout=0.004).take(bytes(120_000))
    # The callee queues 16 MiB. If it is short of a core, as much again is in the ring by then.
    assert len(via_sync(1, memmap_rpc.stats).calls) < 300
    via_sync(1, open_gate)


@batched
def calling(func):
    return [each() for each in func]


@batched
def calling_too(func):
    return [each() for each in func]


def test_call_from_inside_the_functions_own_batch_raises():
    def call_itself():
        return calling(int).wait()

    for func in call_itself, lambda: calling_too(call_itself).wait():
        with pytest.raises(memmap_rpc.errors.MemmapRpcError, match="calling was called from ins"):
            await_future(calling(func))
    assert await_future(calling(lambda: calling_too(int).wait())) == 0
    assert await_future(calling_too(call_itself)) == 0


def await_future(future):
    eventually(future.done)
    return future.wait()


def test_callback_may_wait_for_a_later_call():
    release = threading.Event()
    first = calling(lambda: release.wait(DEADLINE))
    chained = first.then(lambda _: calling(int).wait())
    release.set()
    assert await_future(chained) == 0


def test_forked_child_does_not_wait_for_its_parents_batch():
    release = threading.Event()
    first = calling(lambda: release.wait(DEADLINE))
    in_forked_child(lambda: await_future(calling(int)))()
    release.set()
    assert await_future(first)


@fragile_world(routes=["tensorpipe"], setups={0: int, 1: int})
def test_batch_that_raises_does_so_on_torchs_rpc_without_enable():
    assert via_sync(1, doubled, torch.tensor(3)) == 6
    with pytest.raises(ValueError, match="as planned"):
        via_sync(1, doubled, torch.tensor(666))


def test_local_caller_may_reuse_its_arguments_at_once():
    tensor, array, fields, tokens = torch.zeros(()), np.zeros(()), TensorDict(n=0), [[]]
    calls = []
    for n in range(2):
        tensor.fill_(n), array.fill(n), fields.fill_("n", n), tokens[0].append(n)
        calls.append(applied(identity, (tensor, array, fields, {"tokens": tokens, "n": tensor})))
    for n, (tensor, array, fields, more) in enumerate(map(await_future, calls)):
        assert tensor == array == fields["n"] == n and more["tokens"] == [[*range(n + 1)]]


History = collections.namedtuple("History", "tokens")


class Path(tuple):
    def __new__(cls, *steps):
        return super().__new__(cls, steps)


def test_local_caller_may_reuse_any_standard_container_at_once():
    frames, counts = collections.deque([np.zeros(1)], maxlen=1), collections.Counter()
    history, seen, calls = History([]), collections.defaultdict(set), []
    for n in range(2):
        frames[0].fill(n), counts.update("a"), history.tokens.append(n), seen["a"].add(n)
        calls.append(applied(identity, collections.deque([frames, counts, history, seen])))
    for n, (frames, counts, history, seen) in enumerate(map(await_future, calls)):
        assert list(frames) == [n] and frames.maxlen == 1 and counts.total() == n + 1
        assert history.tokens == sorted(seen["a"]) == [*range(n + 1)]
    frames.append(frames)
    assert all(twin[0] is twin is not frames for twin in for_two(identity, frames, frames))
    history.tokens.append(history)
    with pytest.raises(ValueError, match="contains itself"):
        applied(identity, history)


class Tokens(list):
    language = None


class Settings(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, Settings(value) if isinstance(value, dict) else value)


class Doubling(list):
    def append(self, item):
        super().append(2 * item)


def test_local_caller_may_reuse_its_own_container_or_is_told_that_it_cannot_be_copied():
    tokens, settings, lock = Tokens(), Settings(inner=Settings()), threading.Lock()
    weight, wrapped, calls = torch.ones((), requires_grad=True), collections.UserDict(), []
    for n in range(2):
        tokens.append(n), settings["inner"].update(n=n, lock=lock)
        tokens.language, tokens.lock, frames = n, lock, collections.deque([n * weight] * 4)
        wrapped["n"] = [n]
        calls.append(applied(identity, (tokens, settings, Path(n, "a"), frames, wrapped)))
    for n, (tokens, settings, path, frames, wrapped) in enumerate(map(await_future, calls)):
        assert (type(tokens), tokens, tokens.language) == (Tokens, [*range(n + 1)], n)
        assert tokens.lock is lock and wrapped == {"n": [n]}
        assert settings == {"inner": {"n": n, "lock": lock}} and path == (n, "a")
        assert torch.autograd.grad(sum(frames), weight) == (4 * n,)
    for odd in Path([1], 2), Path([1]), Doubling([1]):
        with pytest.raises(TypeError, match=f"copy of each {type(odd).__name__}"):
            applied(identity, odd)
    with pytest.raises(TypeError, match=r"Path\(items\) holds other items"):
        for_two(identity, Path(weight), Path(weight))


class Sentences(list):
    __slots__ = ("lengths", "mask", "parent")

    def append(self, item):
        getattr(self, "lengths", []).append(len(item))
        super().append(item)


def test_copy_of_a_container_has_its_own_attributes_and_leaves_the_original_as_it_was():
    original = Sentences()
    original.lengths, original.mask, original.parent = [], torch.ones(2), original
    original.append("ab")
    twin, keys = for_two(identity, original, {original.mask})
    twin.mask.zero_()
    assert (original, original.lengths, original.mask.tolist()) == (["ab"], [2], [1, 1])
    assert twin == ["ab"] and twin.parent is twin and original.mask in keys


def alone():
    """How many functions were running, this one included."""
    sizes.append(None)
    time.sleep(0.005)
    count = len(sizes)
    sizes.pop()
    return count


@batched(max_wait=0.001)
def alone_in_batches(x):
    return alone()


def ask_locally():
    return alone_in_batches(None).wait()


@fragile_world(num_worker_threads=1)
def test_worker_with_one_thread_runs_nothing_beside_a_batch_and_may_call_it_locally():
    for _ in range(10):
        calls = [rpc.rpc_async(1, alone_in_batches, (None,)), rpc.rpc_async(1, ask_locally)]
        calls += [rpc.rpc_async(1, alone), rpc.rpc_async(1, alone_in_batches, (None,))]
        assert torch.futures.wait_all(calls) == [1] * 4


def test_bad_options_are_named():
    async def later(x):
        return x

    for make, error, text in (
        (lambda: batched(max_size=0), ValueError, "max_size"),
        (lambda: batched(max_wait=-1), ValueError, "max_wait"),
        (lambda: batched(8), TypeError, "options by name"),
        (lambda: batched(later), TypeError, "coroutine"),
    ):
        with pytest.raises(error, match=text):
            make()


def ask(client, value):
    return client(TensorDict({"obs": torch.full((2,), value)}))["action"].tolist()


@world(routes=["own"], noisy=True)
def test_torchrls_inference_server_runs_on_our_transport():
    from tensordict.nn import TensorDictModule
    from torchrl.modules.inference_server import InferenceServer

    from memmap_rpc.inference import RpcTransport

    policy = TensorDictModule(torch.neg, in_keys=["obs"], out_keys=["action"])
    with InferenceServer(policy, transport := RpcTransport(), max_batch_size=4):
        calls = [rpc.rpc_async(1, ask, (transport.client(), n)) for n in range(6)]
        assert [call.wait() for call in calls] == [[-n, -n] for n in range(6)]
        with pytest.raises(RuntimeError):
            transport.client()(TensorDict({"other": torch.ones(2)}))
