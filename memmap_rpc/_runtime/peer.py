"""Another worker, or this one, as the target of calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from memmap_rpc import _net as net
from memmap_rpc._codec import Delivery, Message, decode, encode, pack
from memmap_rpc._net import CutOffError
from memmap_rpc._runtime import failures, handover, kinds
from memmap_rpc._runtime.calls import Caller
from memmap_rpc._runtime.futures import CallFuture
from memmap_rpc._runtime.owned import Owned
from memmap_rpc._runtime.protocols import RuntimeLike
from memmap_rpc._runtime.refs import Ref
from memmap_rpc._runtime.settings import choice
from memmap_rpc._util import deadlines, timer
from memmap_rpc._util.deadlines import NEVER
from memmap_rpc.errors import BrokenError, PeerError

_IDLE_SECONDS = 10.0  # A connection that has had no request for one or two of these is closed.
_RETRY_SECONDS = 0.1


class Peer(Caller):
    """One incarnation of a worker: a replacement has another address. Safe from any thread.

    Methods that send take a packed message and the refs that were set aside from it. A timeout of
    0 sets no limit.
    """

    def __init__(self, runtime: RuntimeLike, address: str, name: str) -> None:
        super().__init__(runtime, runtime.is_far(address))
        self.address, self.name = address, name
        # Nobody listens at its address any more or, if it is far, a connection to it has ended.
        self.is_dead = False
        self.is_replaced = False
        self.is_reaped = False  # It is dead, and all that it sent has been read.
        self.holdings: dict[int, Owned] = {}  # Its tokens for this worker's values.
        self.refusal: object = None  # Why a far one hung up, if it said.
        self._is_watching = False
        self._closer = timer.PeriodicCallback(_IDLE_SECONDS, self._close_if_idle)

    # Calls, beyond the common ones.

    def serve(self, func: Callable[..., Any], args: Sequence[Any], timeout: float) -> CallFuture:
        """Start one of the library's own functions there. Plain tensors go as copies."""
        encoded, settings = encode((func, args, {}), self.runtime.frontend.dialect), choice.settings
        message = pack(encoded, settings.for_far_results if self.is_far else settings.for_results)
        message.kind = kinds.SERVICE
        return self.submit(message, encoded.refs, timeout)

    def fetch_later(self, ref: Ref, timeout: float) -> CallFuture:
        return self._ask_about(ref, kinds.FETCH, deadlines.after(timeout or None), timeout)

    def creation_of(self, ref: Ref) -> CallFuture:
        """A future that completes when the value exists, or fails when its `remote` times out."""
        deadline = NEVER if ref._creation is None else ref._creation.deadline
        return self._ask_about(ref, kinds.AWAIT, deadline, ref._timeout)

    def _ask_about(self, ref: Ref, kind: int, deadline: float, timeout: float) -> CallFuture:
        message, future = Message(), self.runtime.frontend.future_class()
        message.kind, message.id = kind, next(self.runtime.ids)
        settle = functools.partial(self._settle, future, timeout, True)
        try:
            future.call = self.start(message, (ref._id,), deadline, settle)
        except (PeerError, TimeoutError) as error:
            settle(self._explained(error))
        return future

    def store(
        self,
        message: Message,
        refs: Sequence[Any],
        timeout: float,
        into: int | None = None,
        *,
        is_quiet: bool = False,
    ) -> int:
        """Make the message, unopened, the value of a ref there, and return the ref's id.

        The ref is `into`, which the peer has made. Otherwise it is new, and the caller must see to
        it that the token of the same number ends.
        """
        message.kind = kinds.STORE if into is None else kinds.FILL
        message.id = next(self.runtime.ids) if into is None else into
        self.tell_of(message, refs, timeout, is_quiet)
        return message.id

    # Replies.

    def _receive_refs(self, reply: Delivery) -> None:
        try:
            reply.refs = handover.receive(decode(reply.note), self.runtime)
        finally:
            del self.unopened[reply.id]

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, net.ENDED):
            self.watch()
            return self._failure(self.refusal)
        return type(error)(*error.args)  # Without the traceback, which holds the call's arguments.

    def _error(self, error: Any, timeout: float) -> Exception:
        # A new one, since an error that its raiser's frame holds is in a cycle with the arguments.
        if type(error) is TimeoutError:
            return failures.timed_out(timeout, failures.overdue(self.name, *error.args))
        return type(error)(*error.args)  # type: ignore[no-any-return]

    def _failure(self, cause: object) -> Exception:
        if self.runtime.is_closed:
            return CutOffError(f"The call to {self.name} was cut off: this process shut down.")
        if self.is_replaced:
            return BrokenError(f"{failures.gone(self.name)} Its replacement has none of its RRefs.")
        if cause is None:
            return failures.gone(self.name, self.is_far)
        return PeerError(f"The call to {self.name} failed. {cause}")

    # The connection.

    def is_alive(self) -> bool:
        """False only if the worker is certainly gone. Its death may not have been noticed yet."""
        try:
            if not self.is_connected:
                self._connect(0)
        except (PeerError, TimeoutError):
            pass
        return not self.is_dead

    def watch(self) -> None:
        """Connect soon, and so learn of the worker's death, now or whenever it comes."""
        if not (self._is_watching or self.is_dead or self is self.runtime.itself):
            self._is_watching = True
            timer.call_later(0, self._watch)

    def _watch(self) -> None:
        self._is_watching = False
        if self.is_alive() and not (self.is_connected or self.runtime.is_closed) and self.holdings:
            timer.call_later(_RETRY_SECONDS, self.watch)

    def declare_dead(self) -> None:
        """Nothing more is sent to it and, if it is far, nothing more is taken from it."""
        if not (self.is_dead or self.runtime.is_closed):
            self.is_dead = True
            self.runtime.executor.submit(self.runtime.reap, (self,))

    def _on_lost(self, cause: object) -> None:
        if self.is_far and cause != net.NO_SOCKET:
            self.refusal = cause
            self.declare_dead()
        elif self.holdings and not self.runtime.is_closed:
            # The listener of a dying process may outlast its connections by a moment.
            timer.call_later(_RETRY_SECONDS, self.watch)

    def _connect(self, deadline: float) -> None:
        if self.is_dead or self.runtime.is_closed:
            raise self._failure(self.refusal)
        try:
            self.attach(self.runtime.connect(self.address, deadline))
        except (ConnectionRefusedError, PermissionError):
            self.declare_dead()
            raise self._failure(None) from None
        except TimeoutError:
            raise
        except OSError as error:
            raise PeerError(f"Cannot connect to {self.name}: {error}") from None
        if self.runtime.is_closed:
            self.disconnect()
        if not self.is_far:
            self._closer.arm()

    def _close_if_idle(self) -> bool:
        was_used, self.is_used = self.is_used, False
        if not (was_used or self.holdings or self.runtime.is_closed):
            self.close_if_idle()
        return self.is_connected and not self.runtime.is_closed

    # Tokens.

    def _flush(self) -> None:
        self.will_flush = False
        while self.dropped:
            if not self.is_alive() or self.runtime.is_closed:
                self.held.difference_update(number for _, number in self.dropped[:])
                self.dropped.clear()
            elif not self.tell(kinds.VOID, (), 0):
                self._flush_soon()
                return

    def tell(self, kind: int, items: Sequence[Any], deadline: float) -> bool:
        """Send a request that is only a note. Returns False if it could not be sent."""
        message = Message()
        message.kind = kind
        with contextlib.suppress(PeerError, TimeoutError):
            self.post(message, items, deadline)
        return message.is_sent
