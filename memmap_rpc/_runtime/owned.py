"""The values that this worker owns, and who holds them.

Every Ref outside the owner has a numbered token, and a value is kept until its last token ends.

- The caller of `remote` starts with the token whose number is the ref's id.
- Whoever passes a ref on first tells the owner of a new token (FORK), and only then sends the ref.
  The giver's own token ends later, over the same connection. So there is no moment without a token.
- The new holder has another connection, so the end of its token may arrive before the FORK. It is
  then noted as *early*. Likewise, any use of a ref may arrive before the call that creates it.
- When a worker dies, its tokens end. It may have died between a FORK and the message that was to
  follow, so the holders of its gifts are asked whether they got them (AUDIT).
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from memmap_rpc._runtime.failures import Failure

if TYPE_CHECKING:
    from memmap_rpc._runtime.peer import Peer

_MISSING: Any = object()


class Owned:
    """A value, which may be a Failure, or the promise of one."""

    __slots__ = ("_waiters", "early", "id", "tokens", "value")

    def __init__(self, ref_id: int, value: Any = _MISSING) -> None:
        self.id, self.value = ref_id, value
        # The holder and the giver of each token. The creator's is None until its call is read.
        self.tokens: dict[int, tuple[Peer, Peer] | None] = {}
        self.early: set[int] = set()
        self._waiters: list[Callable[[], object]] = []

    @property
    def is_ready(self) -> bool:
        return self.value is not _MISSING

    def set(self, value: Any) -> None:
        self.value = value
        if self._waiters:
            self._notify()

    def when_ready(self, callback: Callable[[], object]) -> None:
        """Call `callback`, which must not block, once."""
        self._waiters.append(callback)
        if self.value is not _MISSING:
            self._notify()

    def wait(self) -> Any:
        if self.value is _MISSING:
            (ready := threading.Lock()).acquire()
            self.when_ready(ready.release)
            ready.acquire()
        return self.value

    def _notify(self) -> None:
        while True:
            try:
                callback = self._waiters.pop(0)
            except IndexError:
                return
            callback()


class Table:
    """Safe to use from any thread. Methods return what they free, since that may run any code."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._owned: dict[int, Owned] = {}

    def __len__(self) -> int:
        return len(self._owned)

    def find(self, ref_id: int) -> Owned | None:
        return self._owned.get(ref_id)

    def get(self, ref_id: int) -> Owned:
        """The entry of a ref. One that is not known has yet to be created by its REMOTE."""
        if (owned := self._owned.get(ref_id)) is None:
            owned = Owned(ref_id)
            owned.tokens[ref_id] = None
            owned = self._owned.setdefault(ref_id, owned)
        return owned

    def grant(self, owned: Owned, token: int, holder: Peer, giver: Peer) -> None:
        """Count a token. The giver has one too, or is the owner, so this frees nothing."""
        with self._lock:
            if token in owned.early:
                owned.early.remove(token)
            elif not holder.is_reaped:
                self._owned[owned.id] = holder.holdings[token] = owned
                owned.tokens[token] = holder, giver
        if not holder.is_connected:
            holder.watch()

    def drop(self, tokens: Iterable[tuple[int, int]], *, if_known: bool = False) -> list[Owned]:
        """End these tokens, each given with the id of its ref."""
        freed = []
        with self._lock:
            for ref_id, token in tokens:
                if (owned := self.find(ref_id) if if_known else self.get(ref_id)) is None:
                    continue
                if token not in owned.tokens:
                    owned.early.update(() if if_known else (token,))
                    continue
                if parties := owned.tokens.pop(token):
                    del parties[0].holdings[token]
                if not (owned.tokens or owned.early):
                    freed.append(self._owned.pop(ref_id))
        return freed

    def reap(self, dead: Peer) -> tuple[list[Owned], dict[Peer, list[tuple[int, int]]]]:
        """End a dead worker's tokens. Also returns its gifts, by holder."""
        gifts: dict[Peer, list[tuple[int, int]]] = {}
        with self._lock:
            dead.is_reaped = True
            for owned in list(self._owned.values()):
                for token, parties in owned.tokens.items():
                    if parties and parties[1] is dead and parties[0] is not dead:
                        gifts.setdefault(parties[0], []).append((owned.id, token))
            return self.drop([(owned.id, token) for token, owned in dead.holdings.items()]), gifts

    def clear(self, failure: Failure) -> None:
        """Forget everything, and fail those who wait for a value."""
        with self._lock:
            forgotten, self._owned = self._owned, {}
            for owned in forgotten.values():
                for parties in filter(None, owned.tokens.values()):
                    parties[0].holdings.clear()
                owned.tokens.clear()
        for owned in forgotten.values():
            if not owned.is_ready:
                owned.set(failure)
