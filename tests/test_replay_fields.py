"""What an example makes of each kind of value, and that a sample gives the same back."""

import collections

import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict

from memmap_rpc import ReplayBuffer
from memmap_rpc.replay import Default, Text

FRAME = np.arange(6, dtype=np.uint8).reshape(2, 3)


def round_trip(value, tmp_path):
    buffer = ReplayBuffer(2, {"x": value})
    buffer.add({"x": value})
    buffer.save(tmp_path / "saved")
    return ReplayBuffer.load(tmp_path / "saved").sample(1).data["x"]


class LazyFrames:
    def __array__(self, dtype=None, copy=None):
        return np.stack([FRAME, FRAME])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([FRAME, FRAME], torch.uint8),
        ((FRAME, FRAME), torch.uint8),
        (collections.deque([FRAME, FRAME]), torch.uint8),
        ([[FRAME], [FRAME]], torch.uint8),
        ([torch.from_numpy(FRAME)] * 2, torch.uint8),
        (Image.fromarray(FRAME), torch.uint8),
        (LazyFrames(), torch.uint8),
        ([np.array([0.1]), np.array([1e200])], torch.float64),
        ([np.float64(0.1), 0.5], torch.float64),
        ([FRAME, FRAME.astype(np.int16) - 9], torch.int16),
        ([0, 0.5], torch.float32),
        ((1, 2), torch.int64),
        ((np.int32(1), 5), torch.int64),
        ((np.float64(0.1), 0.5), torch.float64),
        (range(3), torch.int64),
        ([], torch.float32),
    ],
)
def test_parts_keep_their_own_dtype(value, dtype, tmp_path):
    stored = round_trip(value, tmp_path)
    assert stored.dtype is dtype and stored[0].tolist() == np.asarray(value).tolist()


def test_list_of_tensors_that_numpy_cannot_read(tmp_path):
    value = [torch.ones(2, dtype=torch.bfloat16, requires_grad=True)] * 3
    assert torch.equal(round_trip(value, tmp_path)[0], torch.stack(value))


@pytest.mark.parametrize("kind", [tuple, list])
def test_unlike_parts_stay_apart(kind, tmp_path):
    floats, integers = round_trip(kind([np.ones(1, np.float32), np.array([123456789])]), tmp_path)
    assert floats.dtype is torch.float32 and integers.tolist() == [[123456789]]
    assert integers.dtype is torch.int64


def test_tuples_nest_and_take_batches(tmp_path):
    stored = round_trip((FRAME, {"a": (1, True)}, (2, 3)), tmp_path)
    assert type(stored) is tuple and stored[0].shape == (1, 2, 3) and stored[2].tolist() == [[2, 3]]
    assert [part.dtype for part in stored[1]["a"]] == [torch.int64, torch.bool]
    buffer = ReplayBuffer(9, {"x": (0.0, 0)})
    buffer.extend({"x": (np.arange(3.0), np.arange(3) + 123456789)})
    sample = buffer.sample(9, out=buffer.sample(9))
    assert torch.equal(sample.data["x"][1], sample.key + 123456789)
    for bad, text in (((0.0,), r"lacks \('x', 1\)"), ((0.0, 0, 0), r"extra key \('x', 2\)")):
        with pytest.raises(KeyError, match=text):
            buffer.add({"x": bad})


TEXTS = ["", "pick up the cup", "拿起杯子", "nul\0\0", " =1+1\n", "\udcff"]


def test_text_comes_back_as_it_was(tmp_path):
    buffer = ReplayBuffer(20, {"task": Text(15), "n": 0})
    for n, text in enumerate(TEXTS):
        buffer.add({"task": text, "n": n})
    buffer.extend({"task": TEXTS, "n": range(len(TEXTS))})
    buffer.save(tmp_path / "saved")
    buffer = ReplayBuffer.load(tmp_path / "saved")
    data = buffer.sample(12, replace=False).data
    assert data["task"] == [TEXTS[n] for n in data["n"]]
    assert buffer.sample(1, slice_len=6).data["task"] == [TEXTS]


def test_text_in_a_tensordict():
    buffer = ReplayBuffer(9, TensorDict(task=Text(9), n=torch.tensor(0)))
    buffer.add(TensorDict(task="zero", n=torch.tensor(0)))
    buffer.extend(TensorDict(task="one", n=torch.ones(2, dtype=torch.long), batch_size=[2]))
    data = buffer.sample(20).data
    assert [row["task"] for row in data] == [["zero", "one"][n] for n in data["n"]]


@pytest.mark.parametrize(
    ("method", "value", "error", "text"),
    [
        ("add", "杯子", ValueError, "'task' has 6 bytes.*allows 5"),
        ("add", b"bytes", TypeError, "'task' must be a string"),
        ("add", None, TypeError, "'task' must be a string"),
        ("add", np.zeros(9, np.uint8), TypeError, "'task' must be a string"),
        ("add", ["a"], ValueError, "one string"),
        ("extend", "abc", ValueError, "a list of"),
        ("extend", ["a", "too long"], ValueError, "8 bytes"),
    ],
)
def test_bad_text_is_refused_and_never_cut(method, value, error, text):
    buffer = ReplayBuffer(9, {"task": Text(5)})
    with pytest.raises(error, match=text):
        getattr(buffer, method)({"task": value})
    assert len(buffer) == 0


def test_optional_fields_take_their_defaults(tmp_path):
    info = {"lives": Default(-1), "last": Default({"score": np.nan}), "note": Text(9, default="-")}
    ReplayBuffer(9, {"n": 0, "info": info}).save(tmp_path / "saved")
    buffer = ReplayBuffer.load(tmp_path / "saved")
    buffer.add({"n": 0})
    buffer.add({"n": 1, "info": {"lives": 3, "last": None, "note": "hit"}})
    buffer.extend({"n": [2, 3], "info": {"last": {"score": [5, 6]}, "note": [None, "end"]}})
    data, key, _ = buffer.sample(4, replace=False)
    order, info = key.argsort(), data["info"]
    assert info["lives"][order].tolist() == [-1, 3, -1, -1]
    assert info["last"]["score"][order].nan_to_num(0).tolist() == [0, 0, 5, 6]
    assert [info["note"][i] for i in order] == ["-", "hit", "-", "end"]
    for bad, text in (({"info": {}}, "lacks 'n'"), ({"n": 0, "info": {"live": 1}}, "extra key")):
        with pytest.raises(KeyError, match=text):
            buffer.add(bad)


def test_lazily_conjugated_or_negated_tensor_is_stored_as_its_values():
    number = torch.tensor([1 + 2j])
    buffer = ReplayBuffer(2, {"z": number, "x": number.real})
    row = {"z": number.conj(), "x": number.conj().imag}
    buffer.add(row)
    buffer.extend({key: value[None] for key, value in row.items()})
    data = buffer.sample(2, replace=False).data
    assert data["z"].tolist() == [[1 - 2j]] * 2 and data["x"].tolist() == [[-2]] * 2
