"""The stored formats: checkpoints and `path=` buffers."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch

from memmap_rpc import ReplayBuffer
from memmap_rpc._memory import libc
from memmap_rpc.errors import FormatError
from memmap_rpc.replay import checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
EXTRA = {"step": 7, "weights": {"w": torch.arange(3.0)}, "note": "é"}


def fill(buffer):
    """How the fixtures were made, in a buffer from `fixture_buffer`."""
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
        (saved[:8] + b"\2" + saved[9:], ReplayBuffer.load, "version 2"),
        (live[:8] + b"\2" + live[9:], attach, "version 2"),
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
