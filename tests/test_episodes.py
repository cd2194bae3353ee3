"""Writers, derived fields and windows, against plain lists of episodes."""

import contextlib
import copy
import itertools
import random
import time

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import DEADLINE, eventually, live_bytes, processes
from tensordict import TensorDict
from test_replay import assert_frequencies, counter, numbered, seeded

from memmap_rpc import ReplayBuffer
from memmap_rpc.errors import ClosedError, MemmapRpcError
from memmap_rpc.replay import Default, NStep, Stack, Text

EXAMPLE = {"frame": 0, "reward": 0.0}
GAMMA = 0.5


def episodic(capacity, n=3, ahead=2, steps=2, **options):
    derived = {
        "obs": Stack("frame", n),
        "later": Stack("frame", n, ahead=ahead),
        "target": NStep("reward", steps, gamma=GAMMA),
    }
    return ReplayBuffer(capacity, EXAMPLE, derived=derived, **options)


def as_rows(data):
    """For each frame of a sample, what was derived for it."""
    columns = data["obs"], data["later"], data["target"]["return"], data["target"]["discount"]
    flat = [column.flatten(0, data["frame"].ndim - 1).tolist() for column in columns]
    return dict(zip(data["frame"].flatten().tolist(), zip(*flat, strict=True), strict=True))


def test_stacks_and_returns_of_one_terminated_and_one_truncated_episode():
    buffer = episodic(20)
    writer = buffer.writer()
    for first, ending in ((10, "terminated"), (20, "truncated")):
        for step in range(3):
            row, final = {"frame": first + step, "reward": 2**step}, {"frame": first + step + 1}
            writer.add(row, final=final, **{ending: step == 2})
    [everything] = buffer.batches(99)
    assert len(buffer) == buffer.stats().inserted == 6
    assert as_rows(everything.data) == {
        10: ([10, 10, 10], [10, 11, 12], 2, 0.25),
        11: ([10, 10, 11], [11, 12, 13], 4, 0),
        12: ([10, 11, 12], [11, 12, 13], 4, 0),
        20: ([20, 20, 20], [20, 21, 22], 2, 0.25),
        21: ([20, 20, 21], [21, 22, 23], 4, 0.25),
        22: ([20, 21, 22], [21, 22, 23], 4, 0.5),
    }


class Model:
    """Every frame is the key of its row, so that the model knows which are still there."""

    def __init__(self, capacity, n, ahead, steps):
        self.capacity, self.n, self.ahead, self.steps = capacity, n, ahead, steps
        self.episodes, self.next_key = [], 0

    def new_episode(self):
        self.episodes.append(episode := {"frames": [], "ending": None, "final": None})
        return episode

    def take_key(self):
        self.next_key += 1
        return self.next_key - 1

    def row(self, episode, t):
        """What step t derives, or None if something that it needs is not there."""
        frames, ending = episode["frames"], episode["ending"]
        if not ending and t + max(self.ahead, self.steps - 1) >= len(frames):
            return None
        seen = frames + [episode["final"]] * bool(ending and self.ahead)
        end = min(t + self.ahead, len(seen) - 1)
        obs, later = ([seen[max(at - i, 0)] for i in range(self.n)][::-1] for at in (t, end))
        if min(obs + later) < self.next_key - self.capacity:
            return None
        summed = frames[t : t + self.steps]
        is_over = ending == "terminated" and t + self.steps >= len(frames)
        total = sum(GAMMA**i * frame for i, frame in enumerate(summed))
        return obs, later, total, 0 if is_over else GAMMA ** len(summed)

    def rows(self):
        found = ((f, self.row(e, t)) for e in self.episodes for t, f in enumerate(e["frames"]))
        return {frame: row for frame, row in found if row}

    def windows(self, length):
        rows, lists = self.rows(), [episode["frames"] for episode in self.episodes]
        spans = (frames[t : t + length] for frames in lists for t in range(len(frames)))
        return sorted(s for s in spans if len(s) == length and all(f in rows for f in s))


@pytest.mark.parametrize("seed", range(30))
def test_buffer_agrees_with_a_list_of_episodes_over_several_laps(seed, tmp_path):
    rng = random.Random(seed)
    shape = rng.randint(8, 60), rng.randint(1, 4), rng.randint(0, 4), rng.randint(1, 4)
    buffer, model = episodic(*shape, alpha=rng.choice([None, 1])), Model(*shape)
    writers = [[buffer.writer(), model.new_episode()] for _ in range(rng.randint(1, 3))]
    while model.next_key < 5 * model.capacity:
        writer, episode = each = rng.choice(writers)
        ending = rng.choice([None] * 12 + ["terminated", "truncated"])
        episode["frames"].append(key := model.take_key())
        if ending:
            episode.update(ending=ending, final=model.ahead and model.take_key())
            each[1] = model.new_episode()
        step, flags = {"frame": key, "reward": key}, {ending: True} if ending else {}
        assert writer.add(step, final={"frame": key + 1}, **flags) == key
        if rng.random() < 0.02:  # Every writer is lost, with its unfinished episode.
            buffer.save(tmp_path / "saved")
            buffer = ReplayBuffer.load(tmp_path / "saved")
            writers = [[buffer.writer(), model.new_episode()] for _ in writers]
        if rng.random() < 0.3:
            assert_same(buffer, model, rng.randint(1, 5))


def assert_same(buffer, model, length):
    rows, windows = model.rows(), model.windows(length)
    passed = []
    with contextlib.nullcontext() if rows else pytest.raises(TimeoutError):
        passed = [as_rows(batch.data) for batch in buffer.batches(7, timeout=0)]
    assert sum(map(len, passed)) == len(rows)
    assert {frame: row for batch in passed for frame, row in batch.items()} == rows
    for options, count in (({}, len(rows)), ({"slice_len": length}, len(windows))):
        with pytest.raises((TimeoutError, ValueError), match="can be"):
            buffer.sample(count + 1, replace=False, timeout=0, **options)
        if count:
            assert as_rows(buffer.sample(20, timeout=0, **options).data).items() <= rows.items()
            data, key, _ = buffer.sample(count, replace=False, timeout=0, **options)
            assert sorted(key.tolist()) == (windows if options else sorted(rows))
            assert torch.equal(data["frame"], key) and as_rows(data).items() <= rows.items()


def play_forever(buffer, first):
    """An episode has the frames 10 k to 10 k + 6, and then the final one."""
    writer = buffer.writer()
    for base in itertools.count(first, 10):
        for t in range(7):
            step = {"frame": np.full(500, base + t), "reward": t}
            writer.add(step, terminated=t == 6, final={"frame": np.full(500, base + 7)})


def test_processes_interleave_and_a_killed_writers_episode_harms_nothing():
    derived = {"later": Stack("frame", 3, ahead=2), "target": NStep("reward", 2, gamma=1)}
    buffer = ReplayBuffer(300, {"frame": np.zeros(500, int), "reward": 0.0}, derived=derived)
    rng = random.Random(0)
    with processes() as start:
        start(play_forever, buffer, 0)
        for turn in range(1, 8):
            doomed = start(play_forever, buffer, turn * 10**12)
            eventually(lambda n=turn: buffer.sample(64).data["frame"].max() >= n * 10**12)
            time.sleep(rng.uniform(0, 0.005))
            doomed.kill()
            for _ in range(20):
                data = buffer.sample(16, slice_len=3, timeout=DEADLINE).data
                frame = data["frame"][..., 0]
                t = frame % 10
                assert (frame.diff() == 1).all() and (data["frame"] == frame[..., None]).all()
                later = ((t + 2).clamp(max=7)[..., None] + torch.arange(-2, 1)).clamp(min=0)
                assert (data["later"] == ((frame - t)[..., None] + later)[..., None]).all()
                assert torch.equal(data["target"]["return"], t + (t + 1.0) * (t < 6))


def test_atari_frames_are_stored_once():
    frame, before = np.zeros((84, 84), np.uint8), live_bytes()
    derived = {"obs": Stack("frame", 4), "next_obs": Stack("frame", 4, ahead=1)}
    example = {"frame": frame, "action": 0, "reward": 0.0}
    buffer = ReplayBuffer(20_000, example, alpha=0.6, derived=derived)
    assert 20_000 * frame.nbytes < live_bytes() - before < 1.1 * 20_000 * frame.nbytes
    buffer.writer().add(example, truncated=True, final={"frame": frame + 1})
    assert buffer.sample(5).data["next_obs"][:, :, 0, 0].tolist() == [[0, 0, 0, 1]] * 5


def test_windows_are_drawn_evenly_or_by_their_first_rows_priority():
    buffer = counter(100, alpha=1, eps=0)
    writers = [buffer.writer(), buffer.writer()]
    for n in range(20):
        writers[n % 2].add({"n": n}, priority=n + 1.0, truncated=n in (8, 9))
    starts = np.isin(np.arange(20) % 10, range(6))
    key, weight = buffer.sample(9000, slice_len=3, generator=seeded())[1:]
    assert (key.diff() == 2).all() and (weight == 1).all()
    assert_frequencies(key[:, 0], 1.0 * starts)
    key, weight = buffer.sample(9000, slice_len=3, by_priority=True, beta=1, generator=seeded())[1:]
    assert_frequencies(key[:, 0], (np.arange(20) + 1.0) * starts)
    assert torch.allclose(weight, 1 / (key[:, 0] + 1.0))


def test_rare_windows_keep_their_odds():
    buffer = counter(30_000, alpha=1, eps=0)
    buffer.extend(numbered(0, 6), priority=[1, 2, 3, 0, 5, 6])
    for n in range(6, 30_000):
        buffer.add({"n": n}, priority=6.0)
    key = buffer.sample(4000, slice_len=3, by_priority=True, generator=seeded()).key
    assert_frequencies(key[:, 0], np.array([1.0, 2, 3, 0]))


@pytest.mark.parametrize("alpha", [None, 1])
def test_without_replacement_no_row_comes_twice_and_the_odds_hold(alpha):
    buffer, generator = counter(10, alpha=alpha), seeded()
    odds = np.arange(1.0, 11) if alpha else np.ones(10)
    buffer.extend(numbered(0, 10), priority=odds if alpha else None)
    keys = torch.stack(
        [buffer.sample(9, replace=False, generator=generator).key for _ in range(3000)]
    )
    assert (keys.sort().values.diff() > 0).all()
    assert_frequencies(keys[:, 0], odds)


def test_batches_are_one_shuffled_pass_over_what_was_there():
    buffer = counter(100)
    buffer.extend(numbered(0, 100))
    passes = [list(buffer.batches(32, generator=seeded())) for _ in range(2)]
    first, second = (torch.cat([batch.data["n"] for batch in each]).tolist() for each in passes)
    assert [len(batch.key) for batch in passes[0]] == [32, 32, 32, 4]
    assert first == second != sorted(first) == list(range(100)) and buffer.stats().sampled == 200
    batches = buffer.batches(32)
    buffer.extend(numbered(100, 130))
    rest = [batch.data["n"] for batch in batches]
    assert list(map(len, rest)) == [32, 32, 6]
    assert sorted(torch.cat(rest).tolist()) == list(range(30, 100))


def test_branches_are_stacked_whole_and_out_is_filled():
    seen = TensorDict(image=torch.zeros(2, dtype=torch.bfloat16), speed=torch.tensor(0))
    example = TensorDict(seen=seen, reward=torch.zeros(2, dtype=torch.float64))
    derived = {"obs": Stack("seen", 2, ahead=1), "target": NStep("reward", 2, gamma=0.1)}
    writer = (buffer := ReplayBuffer(9, example, derived=derived)).writer()
    writer.add(example + 1)
    writer.add(example + 2, terminated=True, final={"seen": seen + 3})
    first = buffer.sample(30)
    data, key, _ = buffer.sample(30, out=first)
    assert data is first.data and data["obs"].shape == (30, 2)
    assert torch.equal(data["obs", "speed"], key[:, None] + torch.tensor([1, 2]))
    assert (data["obs", "image"] == data["obs", "speed"][..., None]).all()
    assert data["target", "return"].tolist() == [[[1 + 0.1 * 2] * 2, [2, 2]][k] for k in key]


def stacking(**derived):
    return ReplayBuffer(9, {**EXAMPLE, "task": Text(5), "more": {"a": 0}}, derived=derived)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: Stack("frame", 0), ValueError, "n must be"),
        (lambda: Stack("frame", 1, ahead=-1), ValueError, "ahead"),
        (lambda: NStep("reward", 1, gamma=1.5), ValueError, "gamma"),
        (lambda: stacking(obs=Stack("frme", 2)), KeyError, "'obs'.*'frme'"),
        (lambda: stacking(frame=Stack("frame", 2)), ValueError, "'frame' is both"),
        (lambda: stacking(obs=Stack("task", 2)), TypeError, "Text"),
        (lambda: stacking(obs=Stack("frame", 10)), ValueError, "capacity of 9"),
        (lambda: stacking(sum=NStep("more", 2, gamma=1)), TypeError, "one field"),
        (lambda: stacking(obs="frame"), TypeError, "Stack or an NStep"),
        (lambda: episodic(9).add(EXAMPLE), TypeError, r"writer\(\)"),
        (lambda: episodic(9).extend(EXAMPLE), TypeError, r"writer\(\)"),
        (lambda: episodic(9).writer(0), ValueError, "envs"),
        (lambda: episodic(9).writer(2, autoreset="next"), ValueError, "NextStep"),
        (lambda: episodic(9).writer().add(EXAMPLE, terminated=np.ones(2)), ValueError, "envs"),
        (
            lambda: episodic(9).writer(2, autoreset="Disabled").add(EXAMPLE, truncated=[1]),
            ValueError,
            "truncated",
        ),
        (lambda: copy.copy(episodic(9).writer()), TypeError, "Send its buffer"),
        (lambda: counter(9).sample(10, replace=False), ValueError, "9 at most"),
        (lambda: counter(9).sample(1, slice_len=2, by_priority=True), ValueError, "no priorities"),
    ],
)
def test_bad_arguments_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize("envs", [None, 2])
def test_refused_step_writes_nothing_and_leaves_the_episode_open(envs):
    def values(**given):
        return {key: [value] * envs if envs else value for key, value in given.items()}

    mode = {"autoreset": "Disabled"} if envs else {}
    writer = (buffer := episodic(9, n=3, ahead=1)).writer(envs, **mode)
    writer.add(values(frame=1, reward=0))
    for final, error in ((None, KeyError), (values(frame=0.5), TypeError), (values(x=1), KeyError)):
        with pytest.raises(error, match="'frame'"):
            writer.add(values(frame=2, reward=0), terminated=True, final=final)
    assert len(buffer) == (envs or 1)
    writer.add(values(frame=2, reward=0), terminated=True, final=values(frame=3))
    assert as_rows(buffer.sample(50).data)[2][1] == [1, 2, 3]
    buffer.close()
    with pytest.raises(ClosedError):
        writer.add(values(frame=1, reward=0))


def test_steps_that_can_never_come_are_an_error_and_not_a_deadlock():
    buffer = episodic(9, samples_per_insert=1, slack=0)
    buffer.writer().add(EXAMPLE)
    with pytest.raises(MemmapRpcError, match="derived fields.*holds the writers back"):
        buffer.sample(1)


class Counting(gymnasium.Env):
    """Episode e of env i sees 1000 i + 10 e + t. It lasts 2 + i steps, and odd ones are cut off."""

    action_space = spaces.Discrete(2)
    number = spaces.Box(0, 10**6, (), np.int64)
    observation_space = spaces.Dict(
        pair=spaces.Tuple([number] * 3), mixed=spaces.Tuple([number, spaces.Box(0, 1, (1,))])
    )

    def __init__(self, index):
        self.index, self.episode = index, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.seen(), {}

    def step(self, action):
        self.t += 1
        is_over, info = self.t == 2 + self.index, {"lives": 7} if self.t == 2 else {}
        is_cut = is_over and self.episode % 2 == 1
        return self.seen(), float(self.t), is_over and not is_cut, is_cut, info

    def seen(self):
        n = np.array(1000 * self.index + 10 * self.episode + self.t)
        return {"pair": (n, n + 1, n + 2), "mixed": (n, np.zeros(1, np.float32))}


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_vector_env_in_each_autoreset_mode(mode):
    makers = [lambda i=i: Counting(i) for i in range(3)]
    envs = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    example = {"obs": Counting(0).reset()[0], "reward": 0.0, "info": {"lives": Default(-1)}}
    derived = {"next": Stack("obs", 2, ahead=1), "target": NStep("reward", 1, gamma=GAMMA)}
    writer = (buffer := ReplayBuffer(500, example, derived=derived)).writer(envs)
    obs, count = envs.reset()[0], 0
    for _ in range(24):
        after, reward, terminated, truncated, info = envs.step(np.zeros(3, int))
        final = info.pop("final_obs", None) if mode.value == "SameStep" else after
        info = {key: value for key, value in info.items() if "final" not in key}
        step = {"obs": obs, "reward": reward, "info": info}
        keys = writer.add(step, terminated=terminated, truncated=truncated, final={"obs": final})
        obs, count = after, count + int((keys >= 0).sum())
        if mode.value == "Disabled" and (terminated | truncated).any():
            obs = envs.reset(options={"reset_mask": terminated | truncated})[0]
    [(data, _, _)] = buffer.batches(500)
    n = data["obs"]["mixed"][0]
    t, episode, index = n % 10, n % 1000 // 10, n // 1000
    assert len(buffer) == count == (16 + 18 + 20 if mode.value == "NextStep" else 72)
    assert len(n.unique()) == len(n) >= count - 3 and (t < 2 + index).all()
    assert torch.equal(data["obs"]["pair"], n[:, None] + torch.arange(3))
    assert torch.equal(data["next"]["pair"][:, 1], data["obs"]["pair"] + 1)
    assert torch.equal(data["next"]["mixed"][0], n[:, None] + torch.arange(2))
    assert torch.equal(data["target"]["return"], t + 1.0)
    is_terminal = (t == 1 + index) & (episode % 2 == 0)
    assert torch.equal(data["target"]["discount"], GAMMA * ~is_terminal)
    has_lives = (t == 1) & ((index > 0) | (mode.value != "SameStep"))  # Or they are in final_info.
    assert torch.equal(data["info"]["lives"], torch.where(has_lives, 7, -1))


@pytest.mark.filterwarnings("ignore")  # Importing the compiler warns.
def test_buffer_works_inside_a_compiled_step():
    buffer = counter(9, alpha=1, eps=0)
    writer = buffer.writer()

    @torch.compile(backend="eager")
    def step(scale):
        buffer.add({"n": 0})
        buffer.extend(numbered(1, 3))
        writer.add({"n": 3})
        data, key, weight = buffer.sample(4, replace=False)
        buffer.update_priority(key, scale * (data["n"] == 2))
        return weight.sum()

    assert step(torch.tensor(5.0)) == 4 and buffer.sample(9).key.tolist() == [2] * 9


def test_discount_broadcasts_with_a_reward_that_has_a_shape():
    buffer = ReplayBuffer(8, {"reward": [0.0]}, derived={"target": NStep("reward", 1, gamma=GAMMA)})
    buffer.writer().add({"reward": [3.0]}, truncated=True)
    target = buffer.sample(2).data["target"]
    assert (target["return"] + target["discount"] * torch.ones(2, 1)).tolist() == [[3.5]] * 2


def test_pass_waits_for_a_drawable_row_and_can_leave_out_earlier_rollouts():
    buffer = episodic(100, ahead=1, steps=1)
    writer = buffer.writer()
    writer.add({"frame": 0, "reward": 0.0})
    with pytest.raises(TimeoutError, match="no row .* can be drawn"):
        buffer.batches(4, timeout=0)
    since = 0
    for frames in ([0, 1, 2], [3, 4], [5]):
        for frame in filter(None, frames):
            step = {"frame": frame, "reward": 0.0}
            writer.add(step, terminated=frame == frames[-1], final={"frame": -1})
        [(data, key, _)] = buffer.batches(4, since=since)
        assert sorted(data["frame"].tolist()) == frames
        since = key.max() + 1


def test_writer_takes_an_envs_own_mode_over_its_metadata():
    envs = gymnasium.make_vec("CartPole-v1", 1, vectorization_mode="sync")
    envs.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    writer = ReplayBuffer(8, {"x": 0}).writer(envs)
    assert [writer.add({"x": [0]}, terminated=True).item() for _ in range(2)] == [0, -1]


def test_save_works_under_torch_compile(tmp_path):
    buffer = ReplayBuffer(8, {"x": 0})
    buffer.add({"x": 5})
    torch.compile(lambda: buffer.save(tmp_path / "saved"), backend="eager")()
    assert ReplayBuffer.load(tmp_path / "saved").sample(1).data["x"].tolist() == [5]
