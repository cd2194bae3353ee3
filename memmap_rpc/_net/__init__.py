"""Connections between processes, and the ways in which those find each other."""

from memmap_rpc._net.channel import (
    KEY_CURE,
    NO_SOCKET,
    VERSION,
    Channel,
    CutOffError,
    other_version,
)
from memmap_rpc._net.connection import Connection
from memmap_rpc._net.names import Announcement, checked_name, find
from memmap_rpc._net.rendezvous import swap_cards
from memmap_rpc._net.sockets import Listener, accept, connect, host_id, listen, listening
from memmap_rpc.errors import BrokenError

ENDED = (BrokenError, CutOffError)  # What a connection raises once either end has closed it.
