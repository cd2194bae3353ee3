"""Checkpoints of a replay buffer. This is a stored format; docs/formats.md has the details.

    | magic | version | rows | stamps | links | leaves | extra | summary | its length | CRC-32 |

Rows lie in the order of their slots, so that saving can chase running writers: a slot that is
overwritten after it was saved is saved again. For its last passes, it asks the writers to pause.
"""

from __future__ import annotations

import io
import json
import os
import pickle
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from memmap_rpc._memory import fence
from memmap_rpc.errors import FormatError
from memmap_rpc.replay import files, layout, version1
from memmap_rpc.replay.appending import STEP
from memmap_rpc.replay.fields import Array
from memmap_rpc.replay.layout import Description
from memmap_rpc.replay.slots import Slots

MAGIC = b"mmrpc-ck"
VERSION = 2

_HEADER = struct.Struct("<8sI4x")
_FOOTER = struct.Struct("<QI")
_CHUNK_BYTES = 4 << 20
_FREE_PASSES = 4
_PAUSES = (0.001, 0.003, 0.01, 0.03, 0.05, 0.05, 0.05, 0.05)  # For writes that are under way.


def save(slots: Slots, path: files.FilePath, extra: Any) -> None:
    packed_extra = _pack_extra(extra)
    _refuse_to_replace_a_buffer(path)
    with files.new_file(path, replace=True) as fd:
        files.write_at(fd, _HEADER.pack(MAGIC, VERSION), 0)
        rows = _SavedRows(slots, fd)
        summary = rows.catch_up() | {"slots": len(rows.stamps), "extra": len(packed_extra)}
        text = json.dumps(summary | {"description": slots.description.to_json()}).encode()
        end = _HEADER.size + len(rows.stamps) * slots.description.schema.row_bytes
        parts: list[bytes | memoryview] = [_bytes_of(array) for array in rows.bookkeeping()]
        for part in [*parts, packed_extra, text, struct.pack("<Q", len(text))]:
            files.write_at(fd, part, end)
            end += len(part)
        files.write_at(fd, struct.pack("<I", _checksum(fd, end)), end)


class _SavedRows:
    """What the file has for each slot. Its stamp is 0 unless that is a whole row."""

    def __init__(self, slots: Slots, fd: int) -> None:
        self._slots, self._fd, self._live = slots, fd, slots.layout.views(slots.region)
        self._row_bytes = slots.description.schema.row_bytes
        self.stamps: Array = np.zeros(0, np.uint64)
        self._previous: Array = np.zeros(0, np.int64)
        self._leaves: Array = np.zeros(0)

    def catch_up(self) -> dict[str, Any]:
        """Save rows until the file is level with the buffer, and return the buffer's totals."""
        for _ in range(_FREE_PASSES):
            if self._save_changes() * self._row_bytes < _CHUNK_BYTES:
                break
        try:
            for seconds in _PAUSES:
                self._slots.ask_for_pause(True)
                self._save_changes()
                totals = self._grow()
                if self.stamps.all():
                    break
                time.sleep(seconds)
        finally:
            self._slots.ask_for_pause(False)
        return totals

    def bookkeeping(self) -> list[Array]:
        if self._live.leaves is None:
            return [self.stamps, self._previous]
        latest = self._live.leaves[: len(self.stamps)].copy()
        fence()
        is_live = self._live.stamps[: len(self.stamps)] == self.stamps
        return [self.stamps, self._previous, np.where(is_live, latest, self._leaves)]

    def _grow(self) -> dict[str, Any]:
        totals = self._slots.totals()
        if more := min(totals["next"], self._slots.capacity) - len(self.stamps):
            self.stamps, self._previous, self._leaves = (
                np.pad(array, (0, more)) for array in (self.stamps, self._previous, self._leaves)
            )
        return totals

    def _save_changes(self) -> int:
        """Returns how many slots had changed."""
        self._grow()
        stamps = self._live.stamps[: len(self.stamps)]
        has_changed = (stamps != self.stamps) & _is_written(stamps)
        edges = np.flatnonzero(np.diff(has_changed, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            for chunk in _chunks(start, stop, self._row_bytes):
                self._save(chunk)
        return int(has_changed.sum())

    def _save(self, chunk: slice) -> None:
        live = self._live
        stamps = live.stamps[chunk].copy()
        fence()
        rows = np.concatenate([column[chunk] for column in live.columns], axis=1)
        self._previous[chunk] = live.previous[chunk]
        if live.leaves is not None:
            self._leaves[chunk] = live.leaves[chunk]
        fence()
        self.stamps[chunk] = stamps * ((stamps == live.stamps[chunk]) & _is_written(stamps))
        files.write_at(self._fd, _bytes_of(rows), _HEADER.size + chunk.start * self._row_bytes)


def _is_written(stamps: Array) -> Array:
    is_written: Array = stamps & np.uint64(7) >= STEP
    return is_written


def load(path: files.FilePath, new_slots: Callable[[Description], Slots]) -> tuple[Slots, Any]:
    source = os.fspath(path)
    with open(path, "rb") as file:
        version, summary = _read_summary(file, source)
        try:
            slots = new_slots(Description.from_json(summary["description"]))
            file.seek(_HEADER.size)
            _read_rows(slots, file, summary["slots"])
            slots.restore(source, *_read_bookkeeping(slots, file, version, summary))
            return slots, _unpack_extra(file.read(summary["extra"]))
        except FormatError:
            raise
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            OverflowError,
            pickle.UnpicklingError,
        ) as error:
            raise FormatError(f"{source} cannot be loaded: {error}") from None


def _read_summary(file: io.BufferedReader, source: str) -> tuple[int, Any]:
    size = os.fstat(file.fileno()).st_size
    if size < _HEADER.size + _FOOTER.size or (header := file.read(_HEADER.size))[:8] != MAGIC:
        raise FormatError(f"{source} is not a checkpoint. For a path= buffer, use attach().")
    layout.check_version(source, version := _HEADER.unpack(header)[1], VERSION)
    length, checksum = _FOOTER.unpack(os.pread(file.fileno(), _FOOTER.size, size - _FOOTER.size))
    if length > size - _FOOTER.size or _checksum(file.fileno(), size - 4) != checksum:
        raise FormatError(f"{source} is damaged or cut short: its checksum does not match.")
    file.seek(size - _FOOTER.size - length)
    return version, json.loads(file.read(length))


def _read_rows(slots: Slots, file: io.BufferedReader, total: int) -> None:
    row_bytes, columns = (
        slots.description.schema.row_bytes,
        slots.layout.views(slots.region).columns,
    )
    slots.reserve(total)
    for chunk in _chunks(0, total, row_bytes):
        count, at = chunk.stop - chunk.start, 0
        rows = np.frombuffer(file.read(count * row_bytes), np.uint8).reshape(count, row_bytes)
        for column in columns:
            column[chunk] = rows[:, at : (at := at + column.shape[1])]


def _read_bookkeeping(
    slots: Slots, file: io.BufferedReader, version: int, summary: dict[str, Any]
) -> tuple[Array, Array, Array | None, dict[str, Any]]:
    def read(dtype: Any) -> Array:
        count = summary["slots"]
        return np.frombuffer(file.read(count * np.dtype(dtype).itemsize), dtype, count)

    if version == 1:
        live = summary["oldest"], summary["next"]
        stamps, previous = version1.stamps_and_links(read(np.uint32), *live, slots.capacity)
        summary["inserted"] = summary["next"]
    else:
        stamps, previous = read(np.uint64), read(np.int64)
    return stamps, previous, None if slots.description.alpha is None else read(np.float64), summary


def _chunks(start: int, stop: int, row_bytes: int) -> Iterator[slice]:
    step = max(1, _CHUNK_BYTES // max(row_bytes, 1))
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(fd: int, size: int) -> int:
    checksum = 0
    for start in range(0, size, _CHUNK_BYTES):
        checksum = zlib.crc32(os.pread(fd, min(_CHUNK_BYTES, size - start), start), checksum)
    return checksum


def _pack_extra(extra: Any) -> bytes:
    if extra is None:
        return b""
    file = io.BytesIO()
    try:
        torch.save(extra, file)
        _unpack_extra(file.getvalue())  # Better refused now than when it is needed.
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            "extra may hold only what loads without running code: tensors, Python's numbers and "
            "strings, and dicts, lists and tuples of these. Convert NumPy's arrays and scalars, "
            "and for a model pass its state_dict()."
        ) from error
    return file.getvalue()


def _unpack_extra(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if data else None


def _refuse_to_replace_a_buffer(path: files.FilePath) -> None:
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(8) == layout.MAGIC:
                raise FileExistsError(f"{os.fspath(path)} is a path= buffer. Save to another file.")
