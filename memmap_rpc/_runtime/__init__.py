"""Calls, futures, refs and gradients between workers. Nothing here knows of torch's RPC."""

from memmap_rpc._runtime import autograd, kinds, tracing
from memmap_rpc._runtime.batching import ticket_maker
from memmap_rpc._runtime.client import Token, wait_briefly
from memmap_rpc._runtime.decorating import batched
from memmap_rpc._runtime.execution import (
    ABRUPT_SECONDS,
    Later,
    async_execution,
    async_target,
    later,
)
from memmap_rpc._runtime.failures import Failure, gone, overdue, text_of, timed_out
from memmap_rpc._runtime.frontend import Frontend
from memmap_rpc._runtime.futures import CallFuture, collect_all, collect_all_hook, fail
from memmap_rpc._runtime.naming import name_of
from memmap_rpc._runtime.owned import Owned
from memmap_rpc._runtime.peer import Peer
from memmap_rpc._runtime.refs import UNSET_TIMEOUT, Ref
from memmap_rpc._runtime.runtime import MIN_THREADS, Runtime
from memmap_rpc._runtime.server import execute, write_back_error
from memmap_rpc._runtime.settings import MODES, Settings, choice, choose_as_run_says
