"""Files that back tensors: those that torch and tensordict mapped, and those made for `path=`."""

from __future__ import annotations

import errno
import os
import re
import weakref
from typing import NamedTuple

import torch

from memmap_rpc._memory import libc, segments
from memmap_rpc._memory.region import Region
from memmap_rpc._memory.segment import DELETED
from memmap_rpc.errors import SharingError

# How tensordict names the file of a nameless tensor, just before it unlinks it.
_NAMELESS = re.compile(r"/pym-\d+-[^/]* \(deleted\)$")


class Mapping(NamedTuple):
    """What the kernel says lies behind an address."""

    path: str
    inode: int
    offset: int
    is_shared: bool

    @property
    def is_nameless_tensor(self) -> bool:
        return self.is_shared and _NAMELESS.search(self.path) is not None


class _Found(NamedTuple):
    """The result of looking for the file behind a storage, valid until the storage moves."""

    address: int
    nbytes: int
    region: Region | None


def region_of(storage: torch.UntypedStorage, *, expected: bool) -> Region | None:
    """The region of a storage that torch or tensordict put in a shared file; else None.

    `expected` says that the storage belongs to a MemoryMappedTensor, so that any file counts,
    and one that cannot be shared is an error.
    """
    address = storage.data_ptr()
    if address % libc.PAGE and not (expected or storage.is_shared()):  # No mapping starts there.
        return None
    if (found := _found_for(storage)) and (found.region or not expected):
        return found.region
    region = None
    mapping = _mapping_at(address) if storage.nbytes() else None
    if mapping and (
        expected or mapping.is_nameless_tensor or (mapping.is_shared and storage.is_shared())
    ):
        region = _region_behind(mapping, storage.nbytes())
        region.segment.origins[region.offset, region.nbytes] = weakref.ref(storage)
    vars(storage)["_memmap_rpc_found"] = _Found(address, storage.nbytes(), region)
    return region


def origin_of(region: Region) -> torch.UntypedStorage | None:
    """The storage that `region_of` found this range for, if that still lies there."""
    reference = region.segment.origins.get((region.offset, region.nbytes))
    origin: torch.UntypedStorage | None = reference() if reference else None
    return origin if origin is not None and _found_for(origin) else None


def _found_for(storage: torch.UntypedStorage) -> _Found | None:
    found: _Found | None = getattr(storage, "_memmap_rpc_found", None)
    return found if found and found[:2] == (storage.data_ptr(), storage.nbytes()) else None


def is_torchs_alone(storage: torch.UntypedStorage) -> bool:
    """Whether only `share_memory_()` has shared it, and not `share` or a file."""
    is_asked_for = hasattr(storage, "_memmap_rpc_asked_for")
    return storage.is_shared() and storage.filename is None and not is_asked_for


def note_asked_for(storage: torch.UntypedStorage) -> None:
    vars(storage)["_memmap_rpc_asked_for"] = True


def _mapping_at(address: int) -> Mapping | None:
    """The file that is mapped at `address`, if there is one. This takes most of a millisecond."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, end = line[: line.index(b" ")].split(b"-")
            if address < int(end, 16):
                break
        else:
            return None
    _, access, offset, _, inode, *path = line.rstrip(b"\n").split(maxsplit=5)
    if address < int(start, 16) or not int(inode) or not path:
        return None
    return Mapping(
        path=os.fsdecode(path[0].replace(b"\\012", b"\n")),
        inode=int(inode),
        offset=int(offset, 16) + address - int(start, 16),
        is_shared=access.endswith(b"s"),
    )


def _region_behind(mapping: Mapping, nbytes: int) -> Region:
    """The `nbytes` of the file behind `mapping`, with a descriptor that can be passed on."""
    if not mapping.is_shared:
        raise SharingError(
            f"Cannot share a tensor backed by {mapping.path}: the file is mapped read-only, so "
            "writes to it would be lost. Make it writable, or send by_value(tensor)."
        )
    try:
        fd = _open_deleted(mapping) if mapping.path.endswith(DELETED) else _open(mapping.path)
    except OSError as error:
        raise SharingError(
            f"Cannot share a tensor backed by {mapping.path}: {error.strerror}. "
            "Send by_value(tensor) for a copy."
        ) from error
    try:
        return segments.map_file(fd, mapping.offset, nbytes, linger=False)
    finally:
        os.close(fd)


def create_file(path: str | os.PathLike[str], nbytes: int) -> Region:
    """A new file of zeros whose disk space is reserved, so that no write to it is a SIGBUS."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o666)
    try:
        disk = os.fstatvfs(fd)
        if 0 < disk.f_blocks * disk.f_frsize < nbytes:  # Refused before it has filled the disk.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        libc.reserve(fd, 0, nbytes)
        return segments.map_file(fd, 0, nbytes, linger=False)
    except BaseException as error:
        os.unlink(path)
        if isinstance(error, OSError):
            reason = f"Cannot reserve {nbytes} bytes: {error.strerror}"
            raise OSError(error.errno, reason, os.fspath(path)) from None
        raise
    finally:
        os.close(fd)


def _open(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CLOEXEC)


def _open_deleted(mapping: Mapping) -> int:
    """A deleted file can be reached only through a descriptor that is still open on it."""
    for name in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{name}"
        try:
            if os.readlink(link) == mapping.path and os.stat(link).st_ino == mapping.inode:
                return _open(link)
        except FileNotFoundError:  # Closed since the listing.
            continue
    raise FileNotFoundError(2, "the file is gone")
