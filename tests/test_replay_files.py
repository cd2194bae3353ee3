"""The stored formats: checkpoints and `path=` buffers."""

import concurrent.futures
import contextlib
import errno
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from harness import DEADLINE

from memmap_rpc import ReplayBuffer
from memmap_rpc._memory import libc
from memmap_rpc.errors import FormatError, MemmapRpcError
from memmap_rpc.replay import Default, NStep, Stack, Text, checkpoint, files

FIXTURES = Path(__file__).parent / "fixtures"
EXTRA = {"step": 7, "weights": {"w": torch.arange(3.0)}, "note": "é"}


def fill(buffer):
    """How the fixtures of version 1 were made, in a buffer from `fixture_buffer`."""
    numbers = torch.arange(6)
    rows = {"obs": numbers[:, None] * torch.tensor([1.0, -1]), "next": {"done": numbers % 2 == 1}}
    buffer.extend(rows, priority=numbers + 1)
    buffer.sample(5)
    return buffer


def fixture_buffer(**options):
    example = {"obs": torch.zeros(2), "next": {"done": False}}
    settings = {"alpha": 1, "eps": 0, "min_size": 2, "samples_per_insert": 2, "slack": 1000}
    return ReplayBuffer(4, example, **settings, **options)


def assert_filled(buffer):
    stats = buffer.stats()
    assert (stats.size, stats.capacity, stats.inserted, stats.sampled) == (4, 4, 6, 5)
    data, key, weight = buffer.sample(200, beta=1)
    assert key.unique().tolist() == [2, 3, 4, 5] and torch.allclose(weight, 3 / (key + 1))
    assert torch.equal(data["obs"], key[:, None] * torch.tensor([1.0, -1]))
    assert torch.equal(data["next"]["done"], key % 2 == 1)
    assert buffer.sample(1, slice_len=4).key.tolist() == [[2, 3, 4, 5]]
    assert buffer.add({"obs": [0, 0], "next": {"done": False}}) == 6
    _, key, weight = buffer.sample(2000, beta=1)
    assert weight[key == 6][0] == pytest.approx(4 / 6)  # It got the highest priority so far.
    with pytest.raises(TimeoutError, match="samples_per_insert"):
        buffer.sample(1, timeout=0)


def test_version_1_checkpoint_loads_and_is_not_changed():
    path = FIXTURES / "checkpoint-v1.bin"
    before = path.read_bytes()
    buffer = ReplayBuffer.load(path)
    assert_filled(buffer)
    assert buffer.extra["note"] == "é" and buffer.extra["weights"]["w"].tolist() == [0, 1, 2]
    assert path.read_bytes() == before


def test_version_1_path_buffer_opens(tmp_path):
    assert_filled(ReplayBuffer.attach(path=shutil.copy(FIXTURES / "buffer-v1.bin", tmp_path)))


def test_version_1_path_buffer_is_migrated_once_even_if_that_is_cut_off(tmp_path, monkeypatch):
    def fail(error):
        def step(*_):
            raise error

        return step

    path = Path(shutil.copy(FIXTURES / "buffer-v1.bin", tmp_path))
    before = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="migrate: Full.*buffer-v1"):
        patch.setattr(files, "reserve_bookkeeping", fail(OSError(errno.ENOSPC, "Full")))
        ReplayBuffer.attach(path=path)
    assert path.read_bytes() == before
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write_at", fail(KeyboardInterrupt))  # Just before the last step.
        ReplayBuffer.attach(path=path)
    assert path.read_bytes().startswith(before)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: ReplayBuffer.attach(path=path).close(), range(4), timeout=DEADLINE))
    assert path.read_bytes()[8] == 2
    assert_filled(ReplayBuffer.attach(path=path))


def test_version_1_path_buffer_is_left_alone_while_an_older_release_has_it(tmp_path):
    path = Path(shutil.copy(FIXTURES / "buffer-v1.bin", tmp_path))
    with path.open("rb") as file:
        assert libc.try_read_lock(file.fileno(), 1)  # As each of its holders does.
        with pytest.raises(MemmapRpcError, match="older release"):
            ReplayBuffer.attach(path=path)
    assert path.read_bytes() == (FIXTURES / "buffer-v1.bin").read_bytes()


def episodes_buffer(**options):
    """How the fixtures of version 2 were made."""
    example = {"obs": (0.0, 0), "reward": 0.0, "task": Text(8), "lives": Default(3)}
    derived = {"later": Stack("obs", 2, ahead=1), "target": NStep("reward", 2, gamma=0.5)}
    buffer = ReplayBuffer(7, example, derived=derived, alpha=1, eps=0, **options)
    writers = buffer.writer(), buffer.writer()
    for n in range(8):
        step = {"obs": (n / 2, n), "reward": n, "task": "é" * (n % 2)}
        ending = {"terminated": n == 6, "final": {"obs": (4, 8)}}
        writers[n % 2].add(step, priority=n + 1, **ending)
    return buffer


@pytest.mark.parametrize("kind", ["checkpoint", "buffer", "new buffer"])
def test_version_2_files_keep_episodes(kind, tmp_path):
    if kind == "checkpoint":
        buffer = ReplayBuffer.load(FIXTURES / "checkpoint-v2.bin")
    else:
        path = tmp_path / "live"
        if kind == "buffer":
            shutil.copy(FIXTURES / "buffer-v2.bin", path)
        else:
            episodes_buffer(path=path).close()
        buffer = ReplayBuffer.attach(path=path)
    assert (len(buffer), buffer.stats().inserted) == (6, 8)
    data, key, weight = buffer.sample(5, replace=False, beta=1)
    order = key.argsort()
    assert key[order].tolist() == [2, 3, 4, 5, 6] and torch.allclose(weight, 3 / (key + 1))
    assert data["later"][1][order].tolist() == [[2, 4], [3, 5], [4, 6], [5, 7], [6, 8]]
    assert data["target"]["return"][order].tolist() == [4, 5.5, 7, 8.5, 6]
    assert data["target"]["discount"][order].tolist() == [0.25, 0.25, 0, 0.25, 0]
    assert data["task"] == ["é" * (n % 2) for n in key.tolist()] and (data["lives"] == 3).all()
    assert buffer.sample(1, slice_len=3).key.tolist() == [[2, 4, 6]]


def test_path_buffer_with_damaged_bookkeeping_raises_or_gives_whole_rows(tmp_path):
    whole, rng = (FIXTURES / "buffer-v2.bin").read_bytes(), random.Random(0)
    layout = episodes_buffer()._table.slots.layout
    places = [layout.stamps, layout.links, layout.counts, layout.leaves, layout.sums, layout.minima]
    for trial in range(300):
        at = rng.choice([0, layout.counters, *places]) + 8 * rng.randrange(8)
        word = rng.choice([rng.randbytes(8), bytes(8), rng.randrange(99).to_bytes(8, "little")])
        (path := tmp_path / str(trial)).write_bytes(whole[:at] + word + whole[at + 8 :])
        with contextlib.suppress(FormatError, TimeoutError):
            data = ReplayBuffer.attach(path=path).sample(9, timeout=0).data
            assert torch.equal(data["obs"][0] * 2, data["obs"][1].float())


@pytest.mark.parametrize("has_tmpfile", [True, False])
def test_save_keeps_everything_and_leaves_one_file(tmp_path, monkeypatch, has_tmpfile):
    if not has_tmpfile:
        monkeypatch.setattr(libc, "O_TMPFILE", os.O_DIRECTORY)  # As on NFS, the open then fails.
    fixture_buffer().save(tmp_path / "saved")
    assert len(ReplayBuffer.load(tmp_path / "saved")) == 0
    fill(fixture_buffer()).save(tmp_path / "saved", extra=EXTRA)
    assert_filled(ReplayBuffer.load(tmp_path / "saved"))
    assert os.listdir(tmp_path) == ["saved"]


def test_every_damaged_byte_and_every_cut_is_refused_by_name(tmp_path):
    whole, path = (FIXTURES / "checkpoint-v1.bin").read_bytes(), tmp_path / "damaged"
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(FormatError, match="damaged"):
                ReplayBuffer.load(path)


def test_newer_cut_or_mistaken_files_are_refused_by_name(tmp_path):
    def attach(path):
        return ReplayBuffer.attach(path=path)

    saved, live = ((FIXTURES / f"{kind}-v1.bin").read_bytes() for kind in ("checkpoint", "buffer"))
    for data, read, text in (
        (saved[:8] + b"\3" + saved[9:], ReplayBuffer.load, "version 3"),
        (live[:8] + b"\3" + live[9:], attach, "version 3"),
        (live[:-1], attach, "damaged"),
        (live[:64] + b"\xff" * 8 + live[72:], attach, "damaged"),
        (b"", attach, "not a replay buffer"),
        (saved, attach, r"use load\(\)"),
        (live, ReplayBuffer.load, r"use attach\(\)"),
    ):
        (path := tmp_path / f"file{len(os.listdir(tmp_path))}").write_bytes(data)
        with pytest.raises(FormatError, match=f"{path.name}.*{text}"):
            read(path)
        assert path.read_bytes() == data


class RunsCode:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_extra_is_neither_saved_nor_run(tmp_path, monkeypatch):
    buffer, trap = fixture_buffer(), RunsCode(tmp_path / "ran")
    with pytest.raises(TypeError, match="extra may hold only"):
        buffer.save(tmp_path / "saved", extra=trap)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "_unpack_extra", len)
        buffer.save(tmp_path / "saved", extra=trap)
    with pytest.raises(FormatError, match="saved"):
        ReplayBuffer.load(tmp_path / "saved")
    assert os.listdir(tmp_path) == ["saved"]


def test_save_never_replaces_a_path_buffer(tmp_path):
    buffer = fill(fixture_buffer(path=tmp_path / "live"))
    with pytest.raises(FileExistsError, match="live"):
        buffer.save(tmp_path / "live")
    assert_filled(ReplayBuffer.attach(path=tmp_path / "live"))


def test_checkpoint_loads_into_a_new_file(tmp_path):
    for _ in range(2):
        with contextlib.suppress(FileExistsError):
            ReplayBuffer.load(FIXTURES / "checkpoint-v1.bin", into=tmp_path / "live").close()
    assert_filled(ReplayBuffer.attach(path=tmp_path / "live"))
    huge = ReplayBuffer(10**7, {"x": torch.zeros(10**4)}, path=tmp_path / "huge")  # 400 GB.
    huge.add({"x": torch.ones(10**4)})
    huge.save(tmp_path / "saved")
    assert ReplayBuffer.load(tmp_path / "saved", into=tmp_path / "again").sample(1).data["x"].all()


def test_file_does_not_claim_the_name_that_it_had(tmp_path):
    fill(fixture_buffer(path=tmp_path / "old", name=str(tmp_path))).close()
    current = fixture_buffer(name=str(tmp_path))
    assert_filled(ReplayBuffer.attach(path=tmp_path / "old"))
    assert len(ReplayBuffer.attach(str(tmp_path))) == len(current) == 0


def test_save_keeps_the_mode_takes_long_names_and_replaces_only_regular_files(tmp_path):
    buffer, path = fixture_buffer(), tmp_path / ("存" * 80)
    path.touch(0o600)
    buffer.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="regular file.*pipe"):
        buffer.save(tmp_path / "pipe")
