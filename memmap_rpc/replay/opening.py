"""Making a buffer's slots in memory or in a new file, and opening those that exist."""

from __future__ import annotations

import contextlib
import os

from memmap_rpc._memory import Region, libc, map_file, pool
from memmap_rpc._util import deadlines
from memmap_rpc.replay import files, version1
from memmap_rpc.replay.layout import Description, Layout
from memmap_rpc.replay.slots import Slots


def new_slots(
    description: Description, path: files.FilePath | None, making: contextlib.ExitStack
) -> Slots:
    """A sparse file gets its name once `making` has ended well."""
    layout = Layout(description)
    if path is None:
        region = pool.zeros(layout.size)
        region.view()[: len(layout.header)] = layout.header
        (slots := Slots(region, layout)).reserve_nothing()
        return slots
    fd = making.enter_context(files.new_file(path, replace=False))
    os.ftruncate(fd, layout.size)
    files.reserve_bookkeeping(fd, layout)
    files.write_at(fd, layout.header, 0)
    (slots := Slots(map_file(fd, 0, layout.size, linger=False), layout)).hold()
    return slots


def slots_in_file(path: files.FilePath, timeout: float | None) -> Slots:
    source, deadline = os.fspath(path), deadlines.after(timeout)
    if not deadlines.poll_until(lambda: os.path.exists(path), deadline):
        raise TimeoutError(f"There is no file {source}, after {timeout:g} s.")
    with open(path, "r+b") as file:
        version1.migrate(file.fileno(), source, deadline)
        region = map_file(file.fileno(), 0, libc.file_size(file.fileno()), linger=False)
    (slots := Slots(region, Layout.read(region, source))).hold(timeout, source)
    return slots


def slots_that_arrived(region: Region) -> Slots:
    (slots := Slots(region, Layout.read(region, "What arrived"))).hold()
    return slots
