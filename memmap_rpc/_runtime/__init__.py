"""Calls, futures and refs between the workers of one host. Nothing here knows of torch's RPC."""

from memmap_rpc._runtime.client import Token
from memmap_rpc._runtime.diagnostics import note_kept
from memmap_rpc._runtime.execution import Later, async_target, execute
from memmap_rpc._runtime.failures import Failure, as_stock, gone, timed_out
from memmap_rpc._runtime.futures import CallFuture, fail
from memmap_rpc._runtime.host import Host
from memmap_rpc._runtime.lending import StandIn, leave_with
from memmap_rpc._runtime.peer import Peer
from memmap_rpc._runtime.refs import UNSET_TIMEOUT, Ref
from memmap_rpc._runtime.runtime import Runtime

__all__ = [
    "UNSET_TIMEOUT",
    "CallFuture",
    "Failure",
    "Host",
    "Later",
    "Peer",
    "Ref",
    "Runtime",
    "StandIn",
    "Token",
    "as_stock",
    "async_target",
    "execute",
    "fail",
    "gone",
    "leave_with",
    "note_kept",
    "timed_out",
]
