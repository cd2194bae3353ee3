"""ReplayBuffer within one process: rows, priorities, slices and waiting."""

import concurrent.futures
import copy
import pickle

import numpy as np
import pytest
import torch
from harness import DEADLINE, eventually, has_waiters
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from tensordict import TensorDict

from memmap_rpc import ReplayBuffer
from memmap_rpc.errors import ClosedError, MemmapRpcError, Stopped

EXAMPLE = {"obs": np.zeros(3, np.float32), "action": 0, "next": {"reward": 0.0, "done": False}}


def row(**changes):
    return {**EXAMPLE, **changes}


def numbered(first, end):
    return {"n": torch.arange(first, end)}


def counter(capacity, **options):
    return ReplayBuffer(capacity, {"n": 0}, **options)


def seeded():
    return torch.Generator().manual_seed(0)


def test_rows_are_taken_as_environments_give_them_and_samples_are_private():
    for obs in (
        np.array([1.0, 2, 3]),
        [1, 2, 3],
        torch.tensor([1.0, 2, 3], requires_grad=True),
        torch.tensor([1.0, 0, 2, 0, 3], dtype=torch.float64)[::2],
        torch.tensor([1, 2, 3], dtype=torch.bfloat16),
        np.array([1, 2, 3], ">f4"),
    ):
        buffer = ReplayBuffer(4, EXAMPLE)
        assert buffer.add(row(obs=obs, action=np.int32(7), next={"reward": 1, "done": True})) == 0
        for _ in range(2):
            data, key, weight = buffer.sample(2)
            assert data["obs"].tolist() == [[1, 2, 3]] * 2 and data["action"].tolist() == [7, 7]
            assert data["next"]["reward"].dtype == data["obs"].dtype == torch.float32
            assert data["next"]["done"].tolist() == [True, True]
            assert key.tolist() == [0, 0] and weight.tolist() == [1, 1]
            data["obs"].zero_()
        assert not isinstance(obs, torch.Tensor) or obs.untyped_storage().resizable()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.cfloat, torch.float16])
def test_tensordict_example_gives_tensordict_samples(dtype):
    rows = TensorDict(
        {"a": {"b": torch.arange(6).view(3, 2).to(dtype)}, "e": torch.ones(3, 0)}, [3]
    )
    buffer = ReplayBuffer(3, rows[0])
    buffer.extend(rows[:2])
    buffer.add({"a": {"b": [4, 5]}, "e": []})
    data, key, _ = buffer.sample(20, generator=seeded())
    assert data.batch_size == (20,) and (data == rows[key]).all() and data["a", "b"].dtype == dtype


@pytest.mark.parametrize(
    ("item", "error", "text"),
    [
        ({"obs": np.zeros(3), "action": 0}, KeyError, "lacks.*'next', 'done'"),
        (row(bonus=1), KeyError, "extra key 'bonus'"),
        (row(obs=np.zeros(1)), ValueError, r"'obs' has the shape \(1,\)"),
        (row(obs=0.0), ValueError, "'obs' has the shape"),
        (row(obs=[1, [2], 3]), ValueError, "'obs'"),
        (row(obs=[1e300, 0, 0]), ValueError, "'obs'.*out of range"),
        (row(obs=torch.zeros(3, dtype=torch.cfloat)), TypeError, "'obs'.*complex"),
        (row(action=1.5), TypeError, "'action'.*floating-point"),
        (row(action=2**63), ValueError, "'action'.*out of range"),
        (row(action="left"), TypeError, "'action'.*numbers"),
        (row(action=None), TypeError, "'action'.*numbers"),
        (row(next={"reward": 0, "done": 1}), TypeError, "'done'.*integer"),
        ([1, 2], TypeError, "dict or a TensorDict"),
    ],
)
def test_bad_row_is_refused_by_key_before_anything_is_written(item, error, text):
    buffer = ReplayBuffer(1, EXAMPLE)
    buffer.add(row(action=5))
    with pytest.raises(error, match=text):
        buffer.add(item)
    assert buffer.stats().inserted == 1 and buffer.sample(1).data["action"] == 5


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: counter(0), ValueError, "capacity"),
        (lambda: counter(1.5), TypeError, "capacity"),
        (lambda: counter(2, min_size=3), ValueError, "min_size must be from 1 to 2"),
        (lambda: counter(2, alpha=-1), ValueError, "alpha"),
        (lambda: counter(2, slack=1), ValueError, "slack"),
        (lambda: counter(2, samples_per_insert=0), ValueError, "samples_per_insert"),
        (lambda: counter(2, name=""), TypeError, "name"),
        (lambda: ReplayBuffer(2, {}), ValueError, "example"),
        (lambda: ReplayBuffer(2, {"a": "text"}), TypeError, "'a'"),
        (lambda: ReplayBuffer(2**31, {"a": torch.zeros(10**5)}), MemmapRpcError, "to spare"),
        (lambda: ReplayBuffer(2, {"a": 0, "b": 0}).extend({"a": [1], "b": []}), ValueError, "'b'"),
        (lambda: counter(2).extend({"n": 1}), ValueError, "'n' has the shape"),
        (lambda: counter(2).add({"n": 1}, priority=1), ValueError, "no priorities"),
        (lambda: counter(2, alpha=1).extend(numbered(0, 3), priority=[1, 2]), ValueError, "or 3"),
        (lambda: counter(2, alpha=2).add({"n": 1}, priority=1e200), ValueError, "too large"),
        (lambda: counter(2, alpha=1).update_priority([0], [1]), ValueError, "Keys run"),
        (lambda: counter(2, alpha=1).update_priority([0.5], [1]), TypeError, "integers"),
        (
            lambda: counter(2, alpha=1).update_priority(torch.ones(2, 3), torch.ones(3, 2)),
            ValueError,
            "shape",
        ),
        (
            lambda: ReplayBuffer(2, {"a": torch.zeros((), dtype=torch.float8_e4m3fn)}).add(
                {"a": 1e6}
            ),
            ValueError,
            "range",
        ),
        (lambda: counter(2).sample(0), ValueError, "batch_size"),
        (lambda: counter(2).sample(1, slice_len=3), ValueError, "slice_len"),
        (lambda: counter(2).sample(1, timeout=-1), ValueError, "timeout"),
        (lambda: counter(2).sample(1, generator=0), TypeError, "generator"),
        (lambda: counter(2).sample(2, out={"n": torch.zeros(2)}), TypeError, "'n' in out"),
        (lambda: ReplayBuffer.attach(), TypeError, "name or a path"),
        (lambda: ReplayBuffer.attach("nobody's", timeout=0), TimeoutError, "nobody's"),
        (lambda: pickle.dumps(counter(2)), TypeError, "cannot be pickled"),
        (lambda: copy.deepcopy(counter(2)), TypeError, "deep-copied"),
    ],
)
def test_bad_arguments_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0])
def test_bad_priority_changes_nothing(bad):
    buffer = counter(4, alpha=1)
    buffer.extend(numbered(0, 2))
    for call in (
        lambda: buffer.add({"n": 2}, priority=bad),
        lambda: buffer.extend(numbered(2, 4), priority=[9, bad]),
        lambda: buffer.update_priority([0, 1], torch.tensor([9, bad])),
    ):
        with pytest.raises(ValueError, match=f"priority.*{bad}"):
            call()
    assert len(buffer) == 2 and (buffer.sample(50).weight == 1).all()


def assert_frequencies(draws, expected):
    """Pearson's statistic is within five standard deviations of its mean."""
    expected = expected / expected.sum() * len(draws)
    counts, possible = np.bincount(draws, minlength=len(expected)), expected > 0
    assert not counts[~possible].any()
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert statistic < possible.sum() + 5 * (2 * possible.sum()) ** 0.5


def test_uniform_sampling_covers_the_live_rows_evenly():
    buffer = counter(50)
    buffer.extend(numbered(0, 70))
    assert_frequencies(buffer.sample(50_000, generator=seeded()).key, 1.0 * (np.arange(70) >= 20))


def test_rows_are_drawn_by_priority_with_importance_weights():
    buffer, given = counter(3000, alpha=0.5, eps=0), np.random.default_rng(0).integers(0, 9, 4000)
    buffer.extend(numbered(0, 2500), priority=50)
    buffer.sample(1)
    buffer.extend(numbered(2500, 4000), priority=given[2500:])
    assert buffer.update_priority(np.arange(2500), given[:2500]) == 1500
    data, key, weight = buffer.sample(200_000, beta=0.7, generator=seeded())
    assert torch.equal(data["n"], key)
    assert_frequencies(key, np.sqrt(given) * (np.arange(4000) >= 1000))
    assert np.allclose(weight, np.sqrt(given[key]) ** -0.7)


@pytest.mark.parametrize("singles", [0, 20_000])
def test_windows_are_drawn_evenly_from_within_extend_calls_across_the_seam(singles):
    buffer, starts = counter(30 + singles), np.zeros(45 + singles)
    for first, end in ((0, 18), (18, 21), (21, 33), (33, 45)):
        buffer.extend(numbered(first, end))
        starts[max(first, 15) : max(first, end - 3)] = 1
    for number in range(45, 45 + singles):  # These make windows too rare to find by guessing.
        buffer.add({"n": number})
    data, key, weight = buffer.sample(5000, slice_len=4, generator=seeded())
    assert torch.equal(data["n"], key) and key.shape == (5000, 4) and weight.shape == (5000,)
    assert (key.diff() == 1).all()
    assert_frequencies(key[:, 0], starts)


def test_generator_makes_samples_repeatable_and_out_is_filled():
    buffer = counter(1000)
    buffer.extend(numbered(0, 1000))
    for make in (seeded, lambda: np.random.default_rng(0)):
        first = buffer.sample(9, generator=make())
        assert torch.equal(first.key, buffer.sample(9, generator=make()).key)
        again = buffer.sample(9, out=first)
        assert again.data["n"] is first.data["n"] and torch.equal(first.data["n"], first.key)
        assert again.key is first.key and again.weight is first.weight


class AgainstAList(RuleBasedStateMachine):
    """The model is a list of (key, priority, number of the call that added it)."""

    @initialize(capacity=st.integers(1, 40))
    def start(self, capacity):
        self.buffer, self.capacity = counter(capacity, alpha=1, eps=0), capacity
        self.rows, self.next, self.highest = [], 0, 0

    def _added(self, count, priority):
        if count:
            priority = priority or self.highest or 1
            self.highest = max(self.highest, priority)
        new = [[key, priority, self.next] for key in range(self.next, self.next + count)]
        self.rows, self.next = (self.rows + new)[-self.capacity :], self.next + count
        assert len(self.buffer) == len(self.rows)

    @rule(priority=st.none() | st.integers(1, 9))
    def add(self, priority):
        assert self.buffer.add({"n": self.next}, priority=priority) == self.next
        self._added(1, priority)

    @rule(count=st.integers(0, 50), priority=st.none() | st.integers(1, 9))
    def extend(self, count, priority):
        rows = numbered(self.next, self.next + count)
        assert torch.equal(self.buffer.extend(rows, priority=priority), rows["n"])
        self._added(count, priority)

    @precondition(lambda self: self.rows)
    @rule(data=st.data(), priority=st.integers(1, 20))
    def update(self, data, priority):
        key = data.draw(st.integers(0, self.next - 1))
        live = [row for row in self.rows if row[0] == key]
        assert self.buffer.update_priority(key, priority) == len(live)
        for each in live:
            each[1], self.highest = priority, max(self.highest, priority)

    @precondition(lambda self: self.rows)
    @rule()
    def sample(self):
        data, keys, weights = self.buffer.sample(30, beta=1, generator=seeded())
        given = {key: priority for key, priority, _ in self.rows}
        assert torch.equal(data["n"], keys)
        assert np.allclose(weights, [min(given.values()) / given[key] for key in keys.tolist()])

    @rule(length=st.integers(1, 8))
    def sample_windows(self, length):
        calls = {key: call for key, _, call in self.rows}
        starts = {key for key in calls if calls.get(key + length - 1) == calls[key]}
        if starts:
            data, keys, _ = self.buffer.sample(600, slice_len=length, generator=seeded())
            assert torch.equal(data["n"], keys) and set(keys[:, 0].tolist()) == starts
        elif length <= self.capacity:
            with pytest.raises(TimeoutError):
                self.buffer.sample(1, slice_len=length, timeout=0)

    @rule()
    def save_and_load(self):
        self.buffer.save(self.folder / "checkpoint")
        loaded = ReplayBuffer.load(self.folder / "checkpoint")
        assert loaded.stats() == self.buffer.stats()
        self.buffer = loaded


def test_buffer_behaves_as_a_simple_model(tmp_path):
    AgainstAList.folder = tmp_path
    AgainstAList.TestCase.settings = settings(max_examples=40, stateful_step_count=30)
    AgainstAList.TestCase().runTest()


@pytest.fixture
def waiting():
    """Starts a call in a thread, and returns its future once it is asleep in `buffer`."""
    with concurrent.futures.ThreadPoolExecutor() as pool:

        def start(buffer, method, *args):
            if has_waiters(buffer):  # The flag of an earlier waiter lasts until a change.
                buffer.extend(numbered(0, 0))
            future = pool.submit(getattr(buffer, method), *args, timeout=DEADLINE)
            eventually(lambda: has_waiters(buffer))
            assert not future.done()
            return future

        yield start


def test_sample_waits_for_min_size(waiting):
    buffer = counter(5, min_size=2)
    buffer.add({"n": 0})
    for timeout in (0, 0.05):
        with pytest.raises(TimeoutError, match="has 1 rows, and min_size is 2"):
            buffer.sample(1, timeout=timeout)
    sample = waiting(buffer, "sample", 1)
    buffer.add({"n": 1})
    assert len(sample.result(DEADLINE).key) == 1


def test_rate_limit_holds_back_the_side_that_is_ahead(waiting):
    buffer = counter(100, samples_per_insert=2, slack=4)
    buffer.extend(numbered(0, 3))
    add = waiting(buffer, "add", {"n": 3})
    buffer.sample(2)
    assert add.result(DEADLINE) == 3
    buffer.sample(11)
    sample = waiting(buffer, "sample", 1)
    buffer.add({"n": 4})
    assert len(sample.result(DEADLINE).key) == 1


@pytest.mark.parametrize(("ratio", "slack", "min_size"), [(0.3, 0, 1), (8, 0, 20), (4, None, 5)])
def test_rate_limit_never_holds_back_both_sides(ratio, slack, min_size):
    buffer = counter(20, samples_per_insert=ratio, slack=slack, min_size=min_size)
    for size in np.random.default_rng(0).integers(1, 30, 500).tolist():
        try:
            buffer.extend(numbered(0, size), timeout=0)
        except TimeoutError:
            buffer.sample(size, timeout=0)
    stats = buffer.stats()
    assert abs(stats.inserted * ratio - stats.sampled) <= 30 * max(ratio, 1) + ratio * min_size


def test_slices_that_can_never_come_are_an_error_and_not_a_deadlock():
    buffer = counter(9, samples_per_insert=1, slack=0)
    buffer.add({"n": 0})
    with pytest.raises(MemmapRpcError, match="holds the writers back"):
        buffer.sample(1, slice_len=2)


@pytest.mark.parametrize("ending", ["stop", "close"])
def test_stop_and_close_wake_every_waiter(ending, waiting):
    empty, full = counter(5), counter(5, samples_per_insert=1, slack=0)
    full.add({"n": 0})
    calls = [waiting(empty, "sample", 1), waiting(full, "add", {"n": 1})]
    for buffer, call in zip((empty, full), calls, strict=True):
        getattr(buffer, ending)()
        with pytest.raises(Stopped) as woken:
            call.result(DEADLINE)
        with pytest.raises(Stopped) as later:
            buffer.add({"n": 1})
        assert {isinstance(e.value, ClosedError) for e in (woken, later)} == {ending == "close"}
    assert ending == "close" or (full.stats().stopped and len(full) == 1)


def test_samples_keep_batch_dimensions_their_names_and_empty_branches(tmp_path):
    agents = TensorDict(obs=torch.rand(5, 3, 2), batch_size=[5, 3])
    steps = TensorDict(agents=agents, info={}, batch_size=[5], names=["time"])
    buffer = ReplayBuffer(2, {"steps": steps, "notes": {}})
    buffer.add({"steps": steps})
    buffer.save(tmp_path / "saved")
    data = ReplayBuffer.load(tmp_path / "saved").sample(4).data
    assert (
        type(data) is dict and data["notes"] == {} and (data["steps"] == steps.expand(4, 5)).all()
    )
    assert data["steps"].names == [None, "time"] and data["steps"]["agents"].shape == (4, 5, 3)
    assert "info" in data["steps"]


def test_name_is_free_as_soon_as_its_last_holder_has_closed(tmp_path):
    for _ in range(200):
        counter(1, name=str(tmp_path)).close()
    with pytest.raises(TimeoutError):
        ReplayBuffer.attach(str(tmp_path), timeout=0)
