"""Files that appear whole or not at all, and `path=` buffers."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
import time
from collections.abc import Iterator

from memmap_rpc._memory import Region, libc, map_file
from memmap_rpc.replay.layout import Layout

FilePath = str | os.PathLike[str]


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


@contextlib.contextmanager
def new_buffer(path: FilePath, layout: Layout) -> Iterator[Region]:
    """An empty buffer in a sparse file, which gets its name when the block has ended well."""
    with new_file(path, replace=False) as fd:
        os.ftruncate(fd, layout.size)
        libc.reserve(fd, 0, layout.bookkeeping_size)
        write_at(fd, layout.header, 0)
        yield map_file(fd, 0, layout.size, linger=False)


def open_buffer(path: FilePath, timeout: float | None) -> Region:
    start = time.monotonic()
    while not os.path.exists(path):
        if timeout is not None and time.monotonic() - start >= timeout:
            raise TimeoutError(f"There is no file {os.fspath(path)}, after {timeout:g} s.")
        time.sleep(0.05)
    with open(path, "r+b") as file:
        return map_file(file.fileno(), 0, os.fstat(file.fileno()).st_size, linger=False)
