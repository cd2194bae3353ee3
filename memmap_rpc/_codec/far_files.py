"""Named files as another host sees them. The same path there is not always the same file."""

from __future__ import annotations

import json
import os
from pathlib import Path

import psutil

from memmap_rpc._memory import Region, map_file, name_of
from memmap_rpc.errors import SharingError

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "weka", "fuse.")


def describe_file(region: Region) -> bytes | None:
    """One line that tells another host where `region` is, or None if its file has no name."""
    if (path := name_of(region.segment.fd)) is None:
        return None
    os.fsync(region.segment.fd)  # The other host reads from the server, not from our cache.
    description = {"path": path, "offset": region.offset, **_identity(region.segment.fd)}
    return json.dumps(description).encode() + b"\n"


def open_file(line: bytes, nbytes: int) -> Region:
    theirs = json.loads(line)
    path = theirs["path"]
    try:
        fd = os.open(path, os.O_RDWR | os.O_CLOEXEC)
    except OSError as error:
        raise _not_here(path, str(error.strerror)) from None
    try:
        ours = _identity(fd)
        same_device = (ours["boot"], ours["device"]) == (theirs["boot"], theirs["device"])
        over_network = ours["network"] or theirs["network"]
        if ours["inode"] != theirs["inode"] or not (same_device or over_network):
            raise _not_here(path, "the file at that path is another one")
        return map_file(fd, theirs["offset"], nbytes)
    finally:
        os.close(fd)


def boot_id() -> str:
    """A name for the running kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _identity(fd: int) -> dict[str, object]:
    status, path = os.fstat(fd), Path(os.readlink(f"/proc/self/fd/{fd}"))
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return {
        "boot": boot_id(),
        "device": status.st_dev,
        "inode": status.st_ino,
        "network": innermost is not None and innermost.fstype.startswith(_NETWORK_FILE_SYSTEMS),
    }


def _not_here(path: str, why: str) -> SharingError:
    return SharingError(
        f"Cannot share a tensor backed by {path} with another host: {why} there. "
        "Keep the file on a network file system, or send by_value(tensor)."
    )
