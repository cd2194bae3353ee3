"""Connections between the processes of one host, and the names under which they find each other."""

from memmap_rpc._net.connection import VERSION, Connection, CutOffError, other_version
from memmap_rpc._net.names import Announcement, checked_name, find
from memmap_rpc._net.sockets import Listener, accept, connect, host_id, listen, listening
from memmap_rpc.errors import BrokenError

ENDED = (BrokenError, CutOffError)  # What a connection raises once either end has closed it.

__all__ = [
    "ENDED",
    "VERSION",
    "Announcement",
    "Connection",
    "CutOffError",
    "Listener",
    "accept",
    "checked_name",
    "connect",
    "find",
    "host_id",
    "listen",
    "listening",
    "other_version",
]
