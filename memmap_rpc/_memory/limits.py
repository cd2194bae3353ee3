"""How much more memory this process may take. A memfd has no quota: overdrawing is an OOM kill."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For each version of cgroups: the limit, the usage, and the counters of what can be reclaimed.
# Shared memory is in none of those: the kernel lists it with anonymous pages.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file")
_V2 = ("memory.max", "memory.current", "active_file", "inactive_file", "slab_reclaimable")

# Left for the interpreter, so that a process that is refused can go on and report it.
_RESERVE = 64 << 20


def headroom() -> tuple[int, str]:
    """The bytes that can still be taken, and the name of the tightest limit."""
    limits = [(psutil.virtual_memory().available, "the machine")]
    limits += [(room, "the cgroup") for room in _cgroup_room()]
    room, name = min(limits)
    return max(0, room - _RESERVE), name


def _cgroup_room() -> Iterator[int]:
    try:
        memberships = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    names: tuple[str, ...]
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            root, names = _CGROUPS, _V2
        elif "memory" in controllers.split(","):
            root, names = _CGROUPS / "memory", _V1
        else:
            continue
        # Every ancestor's limit binds. In a container, only the root of the path may be mounted.
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if (room := _room_in(root / level, *names)) is not None:
                yield room


def _room_in(group: Path, limit_file: str, usage_file: str, *reclaimable: str) -> int | None:
    try:
        limit = int((group / limit_file).read_text())
        usage = int((group / usage_file).read_text())
        counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # Not mounted, or "max".
        return None
    return limit - usage + sum(int(counters.get(name, 0)) for name in reclaimable)


def describe(nbytes: int) -> str:
    """A size as people read it, such as "1.5 MiB"."""
    for unit, size in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:.4g} {unit}"
    return f"{nbytes} B"
