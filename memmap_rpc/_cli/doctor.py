"""`memmap-rpc doctor`: tries each thing that memmap_rpc relies on, and says what to do if not."""

from __future__ import annotations

import contextlib
import importlib
import os
import resource
import secrets
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from memmap_rpc._cli import options

_SANDBOX = "A seccomp profile or a sandbox such as gVisor may be refusing it: allow it, or leave."


class Caution(Exception):
    """memmap_rpc works, with a limit."""


class Probe(NamedTuple):
    name: str
    run: Callable[[], str]
    remedy: str


def main(argv: list[str]) -> int:
    options.Parser("doctor", "Check what memmap_rpc relies on.").parse_args(argv)
    failed = False
    for name, run, remedy in PROBES:
        try:
            print(f"ok    {name}: {run()}", flush=True)
        except Exception as error:
            fatal = not isinstance(error, Caution)
            failed |= fatal
            print(f"{'FAIL' if fatal else 'note'}  {name}: {error}\n      {remedy}", flush=True)
    return int(failed)


def _libc() -> Any:
    from memmap_rpc._memory import libc  # This imports torch, which `--help` can do without.

    return libc


@contextlib.contextmanager
def _memfd() -> Iterator[int]:
    fd = _libc().memfd("memmap_rpc doctor")
    try:
        yield fd
    finally:
        os.close(fd)


def _platform() -> str:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        raise OSError(f"this is {sys.platform}, {struct.calcsize('P') * 8}-bit")
    return f"Linux {os.uname().release} on {os.uname().machine}"


def _memory_files() -> str:
    with _memfd():
        return "created"


def _seals() -> str:
    with (
        open(_libc().sealed_memfd("memmap_rpc doctor", 4096), "r+b") as file,
        contextlib.suppress(PermissionError),
    ):
        file.truncate(0)
        raise OSError("a sealed file could be shrunk")
    return "a sealed file cannot shrink"


def _locks() -> str:
    libc = _libc()
    with _memfd() as fd:
        with open(f"/proc/self/fd/{fd}", "r+b") as reopened:
            if not libc.try_read_lock(reopened.fileno(), 0) or libc.try_write_lock(fd, 0):
                raise OSError("a reader's lock did not keep a writer out")
        if not libc.try_write_lock(fd, 0):
            raise OSError("a lock outlived its descriptor")
    return "a lock holds until its descriptor closes"


def _descriptors() -> str:
    address = f"\0memmap_rpc/doctor/{secrets.token_hex(8)}"
    kind = socket.AF_UNIX, socket.SOCK_SEQPACKET
    with _memfd() as fd, socket.socket(*kind) as server, socket.socket(*kind) as client:
        server.settimeout(5)
        server.bind(address)
        server.listen()
        client.connect(address)
        socket.send_fds(client, [b"."], [fd])
        with (
            server.accept()[0] as accepted,
            open(socket.recv_fds(accepted, 1, 1)[1][0]) as received,
        ):
            if not os.path.sameopenfile(fd, received.fileno()):
                raise OSError("another file arrived")
    return "passed over an abstract socket"


def _hooks() -> str:
    import torch

    import memmap_rpc
    from memmap_rpc._launch import has_torch_rpc
    from memmap_rpc._util import private

    private.names.check()
    if not has_torch_rpc():
        return f"none needed, since torch {torch.__version__} has no RPC"
    memmap_rpc.enable(threshold=None)
    memmap_rpc.disable()
    return f"all found in torch {torch.__version__}"


def _moves() -> str:
    from memmap_rpc._memory import CAN_GROW, CAN_MOVE

    if not CAN_MOVE:
        raise Caution("this torch cannot move a storage, so a lent tensor is copied for each call")
    if not CAN_GROW:
        raise Caution("with this torch, a large tensor that has arrived cannot be resized")
    return "torch can move a storage in place"


def _holes() -> str:
    from memmap_rpc._memory import can_punch_holes

    if not can_punch_holes():
        raise Caution(
            "refused, so shared memory is given back only in whole arenas of 32 MiB or more"
        )
    return "part of a memfd can be given back"


def _open_files() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < 1024:
        raise Caution(f"the limit is {limit}, which a group of many workers can reach")
    return f"up to {limit}"


def _mappings() -> str:
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    if limit < 65530:
        raise Caution(f"the limit is {limit}, which thousands of moved tensors can reach")
    return f"up to {limit}"


def _memory() -> str:
    from memmap_rpc._memory import describe, headroom

    room, limit = headroom()
    if room < 256 << 20:
        raise Caution(f"{limit} has only {describe(room)} to spare")
    return f"{limit} has {describe(room)} to spare"


def _add_one(tensor: Any) -> None:
    tensor += 1


def _call_other_worker(rank: int) -> bool:
    import memmap_rpc
    from memmap_rpc._launch import has_torch_rpc

    rpc = importlib.import_module("torch.distributed.rpc" if has_torch_rpc() else "memmap_rpc.rpc")

    tensor = memmap_rpc.zeros(1000)
    rpc.rpc_sync(1 - rank, _add_one, (tensor,))
    rpc.remote(1 - rank, _add_one, (tensor,)).to_here()
    return bool((tensor == 2).all())


def _round_trip() -> str:
    import memmap_rpc

    if not all(memmap_rpc.spawn(_call_other_worker, 2, timeout=120)):
        raise OSError("a worker's write did not reach its caller")
    return "two workers saw each other's writes"


PROBES = [
    Probe("platform", _platform, "Use 64-bit Linux; WSL 2 or a Linux container will do."),
    Probe("memfd", _memory_files, f"This needs Linux 3.17. {_SANDBOX}"),
    Probe("seals", _seals, f"This needs Linux 3.17. {_SANDBOX}"),
    Probe("OFD locks", _locks, f"This needs Linux 3.15, with /proc mounted. {_SANDBOX}"),
    Probe("descriptor passing", _descriptors, f"This needs Unix sockets. {_SANDBOX}"),
    Probe("torch's hooks", _hooks, "Install a release of torch that the README lists as tested."),
    Probe("hole punching", _holes, "Nothing fails for it. Outside gVisor, less memory is kept."),
    Probe("storages", _moves, "Install torch 2.13, or send the result of share()."),
    Probe("open files", _open_files, "Raise it: ulimit -n 4096."),
    Probe("mappings", _mappings, "Raise it: sysctl vm.max_map_count=65530."),
    Probe("memory", _memory, "Free some memory, or raise the container's limit."),
    Probe("round trip", _round_trip, "Mend what failed above, and check that loopback is up."),
]
