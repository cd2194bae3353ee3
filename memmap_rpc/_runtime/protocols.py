"""What the parts of a runtime may ask of the `Runtime` and the `Peer` that they belong to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from memmap_rpc._codec import Message, Policy
from memmap_rpc._net import Channel
from memmap_rpc._runtime.executor import Executor
from memmap_rpc._runtime.frontend import Frontend
from memmap_rpc._runtime.futures import CallFuture
from memmap_rpc._runtime.owned import Table


class RuntimeLike(Protocol):
    address: str
    name: str
    frontend: Frontend
    executor: Executor
    table: Table
    ids: Iterator[int]
    is_closed: bool
    has_gateway: bool

    @property
    def itself(self) -> PeerLike: ...
    def peer(self, address: str, name: str) -> PeerLike: ...
    def is_far(self, address: str) -> bool: ...
    def connect(self, address: str, deadline: float) -> Channel: ...
    def reap(self, dead: Any) -> None: ...


class PeerLike(Protocol):
    address: str
    name: str
    is_dead: bool

    @property
    def runtime(self) -> RuntimeLike: ...
    @property
    def is_far(self) -> bool: ...
    @property
    def device_map(self) -> Any: ...
    @property
    def for_arguments(self) -> Policy: ...
    def watch(self) -> None: ...
    def tell(self, kind: int, items: Sequence[Any], deadline: float) -> bool: ...
    def serve(
        self, func: Callable[..., Any], args: Sequence[Any], timeout: float
    ) -> CallFuture: ...
    def post(
        self, message: Message, items: Sequence[Any], deadline: float, is_quiet: bool = False
    ) -> None: ...
    def store(
        self, message: Message, refs: Sequence[Any], timeout: float, *, is_quiet: bool = False
    ) -> int: ...
