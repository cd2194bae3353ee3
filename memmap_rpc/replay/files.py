"""Files that appear whole or not at all, and the disk space of `path=` buffers."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator

from memmap_rpc._memory import Region, libc
from memmap_rpc.replay.layout import Layout

FilePath = str | os.PathLike[str]

_RESERVE_BYTES = 16 << 20


@contextlib.contextmanager
def new_file(path: FilePath, *, replace: bool) -> Iterator[int]:
    """A descriptor to write to. The file gets its name only once the block has ended well."""
    folder, name = os.path.split(os.path.realpath(path))
    temporary = f".{name[:40]}.{secrets.token_hex(4)}.partial"  # Within 255 bytes, in any script.
    try:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, here := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            cleanup.callback(_discard, temporary, here)
            try:  # With no name, not even a kill leaves it behind.
                fd = os.open(".", os.O_RDWR | libc.O_TMPFILE, 0o666, dir_fd=here)
                source = f"/proc/self/fd/{fd}"
            except OSError:  # NFS and a few others lack O_TMPFILE.
                fd = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=here)
                source = temporary
            cleanup.callback(os.close, fd)
            if replace:
                _take_over_mode(fd, name, here)
            yield fd
            os.fsync(fd)
            if not replace:
                os.link(source, name, src_dir_fd=here, dst_dir_fd=here)
            else:
                if source != temporary:
                    os.link(source, temporary, src_dir_fd=here, dst_dir_fd=here)
                os.replace(temporary, name, src_dir_fd=here, dst_dir_fd=here)
            os.fsync(here)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _take_over_mode(fd: int, name: str, folder: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(mode := os.stat(name, dir_fd=folder).st_mode):
            raise OSError(errno.EEXIST, "Will not replace what is not a regular file")
        os.fchmod(fd, stat.S_IMODE(mode))


def _discard(name: str, folder: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, offset)
        rest, offset = rest[written:], offset + written


def reserve_bookkeeping(fd: int, layout: Layout) -> None:
    libc.reserve(fd, layout.counters, layout.size - layout.counters)


def reserve_rows(region: Region, layout: Layout, have: int, needed: int) -> int:
    """Take disk space for the slots from `have` to `needed` at least. Returns where that ends."""
    description = layout.description
    ahead = _RESERVE_BYTES // max(description.schema.row_bytes, 1)
    for wanted in (min(needed + ahead, description.capacity), needed):
        try:
            for field, offset in zip(description.schema.fields, layout.columns, strict=True):
                if size := (wanted - have) * field.nbytes:
                    libc.reserve(region.segment.fd, offset + have * field.nbytes, size)
        except OSError as error:
            failure = error
        else:
            return wanted
    reason = f"Cannot add to the replay buffer: {failure.strerror}"
    raise OSError(failure.errno, reason, region.segment.name)
