"""What a runtime asks of the program around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from memmap_rpc._codec import Dialect, Encoded, encode
from memmap_rpc._runtime.autograd import Worker
from memmap_rpc._runtime.futures import CallFuture
from memmap_rpc._runtime.refs import Ref


class Frontend:
    """Each way in to the runtime, which is `memmap_rpc.rpc` or `enable`, has a subclass."""

    where: str  # How this worker is named in the errors of its functions.
    ref_class: type[Ref] = Ref
    # Its `ref_types` may include refs of another system, which are called foreign.
    dialect = Dialect(ref_types=frozenset({Ref}))
    future_class: type[CallFuture] = CallFuture
    worker: Worker  # Only a frontend whose calls can be in an autograd context has this.
    has_carrier = False  # Whether `fetch_elsewhere` works.
    relay: Callable[..., Any] | None = None  # See `execute`.

    def default_timeout(self) -> float:
        raise NotImplementedError

    def worker_info(self, name: str) -> Any:
        """What `owner()` of a ref gives."""
        raise NotImplementedError

    def encode_result(self, value: Any) -> Encoded:
        return encode(value, self.dialect)

    def export_ref(self, foreign: Any) -> Any:
        """Plain data for `import_ref`."""
        raise NotImplementedError

    def import_ref(self, data: Any) -> Any:
        """This must not block. Dropping its result must undo `export_ref`."""
        raise NotImplementedError

    def await_refs(self, refs: Sequence[Any]) -> None:
        """Called with the refs of a request, before its function runs."""

    def fetch_elsewhere(self, ref: Ref, timeout: float) -> Any:
        """The value of `ref`, or a Failure, by a transport that can carry any tensor."""
        raise NotImplementedError
