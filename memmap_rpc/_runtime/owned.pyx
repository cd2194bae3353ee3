"""The values that this worker owns, and who holds them.

Every Ref outside the owner has a numbered token, and a value is kept until its last token ends.

- The caller of `remote` starts with the token whose number is the ref's id.
- Whoever passes a ref on first tells the owner of a new token (FORK), and only then sends the ref.
  The giver's own token ends later, over the same connection. So there is no moment without a token.
- The new holder has another connection, so the end of its token may arrive before the FORK. It is
  then noted as *early*. Likewise, any use of a ref may arrive before the call that creates it.
- When a worker dies, its tokens end. It may have died between a FORK and the message that was to
  follow, so those to whom it passed refs are asked whether they got them (AUDIT).
"""

import threading

cdef object MISSING = object()


cdef class Owned:
    """A value, which may be a Failure, or the promise of one."""

    def __cinit__(self, ref_id, value=MISSING):
        self.id, self.value, self.is_ready, self.tokens = ref_id, value, value is not MISSING, {}

    cpdef set(self, value):
        self.value, self.is_ready = value, True
        self.notify()

    def when_ready(self, callback):
        """Call `callback`, which must not block, once."""
        fresh = []  # First, since making it may let another thread run.
        self.waiters = self.waiters or fresh
        self.waiters.append(callback)
        if self.is_ready:
            self.notify()

    def wait(self):
        if not self.is_ready:
            (ready := threading.Lock()).acquire()
            self.when_ready(ready.release)
            ready.acquire()
        return self.value

    cdef notify(self):
        while self.waiters:
            self.waiters.pop(0)()


cdef class Table:
    """Safe to use from any thread. Methods return what they free, since that may run any code."""

    def __cinit__(self):
        lock = threading.RLock()
        self.owned, self.acquire, self.release = {}, lock.acquire, lock.release

    def __len__(self):
        return len(self.owned)

    cpdef Owned find(self, ref_id):
        return self.owned.get(ref_id)

    cpdef Owned get(self, ref_id):
        """The entry of a ref. One that is not known has yet to be created by its REMOTE."""
        cdef Owned owned = self.owned.get(ref_id)
        if owned is None:
            owned = Owned.__new__(Owned, ref_id)
            owned.tokens[ref_id] = None
            owned = self.owned.setdefault(ref_id, owned)
        return owned

    cpdef grant(self, Owned owned, token, holder, giver):
        """Count a token. The giver has one too, or is the owner, so this frees nothing."""
        self.acquire()
        try:
            if owned.early and token in owned.early:
                owned.early.remove(token)
            elif not holder.is_reaped:
                self.owned[owned.id] = holder.holdings[token] = owned
                owned.tokens[token] = holder, giver
        finally:
            self.release()
        if not holder.is_connected:
            holder.watch()

    cpdef list drop(self, tokens, bint if_known=False):
        """End these tokens, each given with the id of its ref."""
        cdef Owned owned
        cdef list freed = []
        self.acquire()
        try:
            for ref_id, token in tokens:
                owned = self.find(ref_id) if if_known else self.get(ref_id)
                if owned is not None and token in owned.tokens:
                    if parties := owned.tokens.pop(token):
                        del parties[0].holdings[token]
                    if not (owned.tokens or owned.early):
                        freed.append(self.owned.pop(ref_id))
                elif not if_known:
                    owned.early = owned.early or set()
                    owned.early.add(token)
        finally:
            self.release()
        return freed

    def reap(self, dead):
        """End a dead worker's tokens. Also returns the tokens that it gave out, by holder."""
        cdef Owned owned
        given = {}
        self.acquire()
        try:
            dead.is_reaped = True
            for owned in list(self.owned.values()):
                for token, parties in owned.tokens.items():
                    if parties and parties[1] is dead and parties[0] is not dead:
                        given.setdefault(parties[0], []).append((owned.id, token))
            return self.drop([(each.id, token) for token, each in dead.holdings.items()]), given
        finally:
            self.release()

    def clear(self, failure):
        """Forget everything, and fail those who wait for a value."""
        cdef Owned owned
        self.acquire()
        try:
            forgotten, self.owned = self.owned, {}
            for owned in forgotten.values():
                for parties in filter(None, owned.tokens.values()):
                    parties[0].holdings.clear()
                owned.tokens.clear()
        finally:
            self.release()
        for owned in forgotten.values():
            if not owned.is_ready:
                owned.set(failure)
