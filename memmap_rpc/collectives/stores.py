"""The store through which the members of a new world meet. Rank 0 serves it."""

from __future__ import annotations

import contextlib
import datetime
import socket
from collections.abc import Iterator

import torch.distributed as dist

from memmap_rpc import _net as net
from memmap_rpc._util import deadlines

BY_NAME = -1  # In place of a port: members of one host find an unused one by the world's name.


@contextlib.contextmanager
def serve(world_name: str, addr: str, port: int, timeout: float) -> Iterator[dist.Store]:
    """It listens at `addr` alone, where torch's own socket would take every interface."""
    try:
        family, *_, address = socket.getaddrinfo(addr, max(port, 0), type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(error.errno, f"Cannot listen at {addr}:{port}: {error.strerror}") from None
    bound = listener.getsockname()[1]
    store = dist.TCPStore(
        addr,
        bound,
        is_master=True,
        timeout=datetime.timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    with contextlib.ExitStack() as stack:
        if port == BY_NAME:
            announcement = net.Announcement("world", world_name, bound, is_new=True)
            stack.callback(announcement.close)
        yield store


def connect(world_name: str, addr: str, port: int, deadline: float) -> dist.Store | None:
    """None if rank 0 does not serve it yet."""
    seconds = max(deadlines.left(deadline), 0.1)
    try:
        if port == BY_NAME:
            port = net.find("world", world_name, 0)
        socket.create_connection((addr, port), min(seconds, 2)).close()  # Torch's tries are noisy.
        return dist.TCPStore(addr, port, timeout=datetime.timedelta(seconds=seconds))
    except socket.gaierror as error:
        raise OSError(error.errno, f"Cannot find the host {addr!r}: {error.strerror}") from None
    except (OSError, dist.DistError):
        return None
