"""`memmap_rpc.rpc` as a transport for TorchRL's `InferenceServer`. This needs torchrl."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import threading
from typing import Any

from memmap_rpc._codec import by_value
from memmap_rpc._rpc.rrefs import RRef
from memmap_rpc._runtime import CallFuture, async_execution, fail

try:
    from torchrl.modules.inference_server import InferenceTransport
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("RpcTransport needs TorchRL: pip install torchrl") from error

__all__ = ["RpcTransport"]


class _Mailbox:
    """The requests that wait for the server, each with the future of its call."""

    def __init__(self) -> None:
        self.waiting: collections.deque[tuple[Any, CallFuture]] = collections.deque()
        self.has_mail = threading.Condition()

    @async_execution
    def post(self, request: Any) -> CallFuture:
        with self.has_mail:
            self.waiting.append((request, future := CallFuture()))
            self.has_mail.notify()
        return future


class RpcTransport(InferenceTransport):
    """Make it in the worker that runs the server, and send its `client()` to the actors by RPC."""

    _clients_require_registration = False

    def __init__(self) -> None:
        self._mailbox = RRef(_Mailbox())

    def submit(self, td: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()
        call = self._mailbox.rpc_async().post(by_value(td))  # The server may write to its request.
        call.add_done_callback(functools.partial(_pass_on, future))
        return future

    def drain(self, max_items: int) -> tuple[list[Any], list[CallFuture]]:
        waiting = self._mailbox.local_value().waiting
        taken = [waiting.popleft() for _ in range(min(max_items, len(waiting)))]
        return [request for request, _ in taken], [future for _, future in taken]

    def wait_for_work(self, timeout: float) -> None:
        mailbox = self._mailbox.local_value()
        with mailbox.has_mail:
            mailbox.has_mail.wait_for(lambda: mailbox.waiting, timeout)

    def resolve(self, callback: CallFuture, result: Any) -> None:
        callback.set_result(by_value(result))

    def resolve_exception(self, callback: CallFuture, exc: BaseException) -> None:
        fail(callback, exc)


def _pass_on(future: concurrent.futures.Future[Any], call: CallFuture) -> None:
    try:
        future.set_result(call.wait())
    except Exception as error:
        future.set_exception(error)
