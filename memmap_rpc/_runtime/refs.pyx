"""Refs: handles to values that stay with their owners."""

from memmap_rpc._codec import ByValue
from memmap_rpc._runtime.failures import Failure, overdue

UNSET_TIMEOUT = -1.0


cpdef Ref new_ref(owner, ref_id, token, Owned owned):
    kind = owner.runtime.frontend.ref_class
    cdef Ref ref = kind.__new__(kind)
    ref._owner, ref._id, ref._token, ref._owned = owner, ref_id, token, owned
    return ref


cdef class Ref:
    """A value lives for as long as any worker has a Ref to it. Safe to use from any thread."""

    def is_owner(self):
        return self._owned is not None

    def owner_name(self):
        return self._owner.name

    def confirmed_by_owner(self):
        """False only while the `remote` call that returned this very object is running."""
        self._owner.drain()
        creation = self._creation
        return creation is None or (
            creation.is_done and not isinstance(creation.outcome, Exception)
        )

    def to_here(self, timeout=UNSET_TIMEOUT):
        """The value, once it exists, under the sharing rule. Its owner gets the very object."""
        if self._creation is not None and isinstance(self._creation.outcome, Exception):
            raise self._creation_error(self._creation.outcome)
        if self._owned is not None:
            return self.local_value()
        return self._fetch(timeout)

    def local_value(self):
        if self._owned is None:
            raise RuntimeError(
                f"For {self}, can't call localValue() on user {self._owner.runtime.name}. "
                f"Call it on owner {self._owner.name}"
            )
        value = self._owned.wait()
        if type(value) is Failure:
            raise value.exception()
        # The value keeps a `by_value` wrapper for those who fetch it. Its owner never sees that.
        return value.value if type(value) is ByValue else value

    def __repr__(self):
        kind = "OwnerRRef" if self.is_owner() else "UserRRef"
        return f"{kind}(owner={self._owner.name}, id={self._id})"

    def __reduce__(self):
        raise RuntimeError(
            "Can not pickle rref in python pickler, rref can only be pickled when using RPC"
        )

    def _fetch(self, timeout):
        return self._owner.fetch(self, timeout)

    def _creation_error(self, cause):
        if not isinstance(cause, TimeoutError):
            return type(cause)(*cause.args)
        return RuntimeError(
            f"RRef creation via rpc.remote() timed out: the RPC ran for more than set timeout "
            f"({round(self._timeout * 1000)} ms). {overdue(self._owner.name, *cause.args)}"
        )
