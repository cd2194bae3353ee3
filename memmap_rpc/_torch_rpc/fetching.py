"""`to_here` as a call to the RRef's owner.

Torch's own fetch serializes a value without saying who asked for it, though what may be shared
depends on that. And for an RRef with a static type, such as `RRef(tensor)`, it skips the pickler.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch.distributed.rpc.functions import async_execution

from memmap_rpc._codec import ByValue, encode, pack
from memmap_rpc._runtime import UNSET_TIMEOUT, Failure, Ref, choice
from memmap_rpc._torch_rpc import failures, internals, tensorpipe
from memmap_rpc._torch_rpc.group import state
from memmap_rpc._util import private

# Torch's RRefs that `remote` returned here. Only those have a future of their creation.
created_here: weakref.WeakSet[Any] = weakref.WeakSet()
# Those of builtins and ScriptFunctions that were given nothing shared. Torch can fetch these.
unshared: weakref.WeakSet[Any] = weakref.WeakSet()


class _Fetched(NamedTuple):
    """A value or a Failure. Wrapped so, a Failure arrives with its exception's type."""

    value: Any


def to_here(rref: Any, timeout: float = UNSET_TIMEOUT) -> Any:
    """The hook on torch's RRefs."""
    if _needs_torch(rref):
        value = failures.naming(rref, internals.to_here.stock, rref, timeout)
        value = value.value if type(value) is ByValue else value
    else:
        value = fetch(rref, timeout)
    tensorpipe.note_created(rref)
    return value


def local_value(rref: Any) -> Any:
    """An RRef keeps a `by_value` wrapper for those who fetch from afar. Its owner never sees it."""
    value = internals.local_value.stock(rref)
    tensorpipe.note_created(rref)
    return value.value if type(value) is ByValue else value


def fetch(rref: Any, timeout: float) -> Any:
    """The value of one of torch's RRefs, whose owner is enabled."""
    group = state.joined_group()
    member = group.member(rref.owner_name())
    if member is None or member.peer is None or group.closing or internals.in_autograd_context():
        value = over_tensorpipe(rref, timeout)
    else:
        encoded = encode((_value_of, (rref,), {}), group.frontend.dialect)
        seconds = internals.default_timeout() if timeout == UNSET_TIMEOUT else timeout
        value = member.peer.call(
            pack(encoded, choice.settings.for_results), encoded.refs, seconds
        ).value
    return failures.raised(value)


def over_tensorpipe(rref: Any, timeout: float) -> Any:
    """The value of an RRef of either kind, or a Failure."""
    owner = rref.owner()
    request = tensorpipe.Request(_value_later, (rref, internals.in_autograd_context()), {})
    member: Any = state.joined_group().member(owner)
    future = failures.naming(owner, tensorpipe.call, owner, member, request, timeout, True)
    value = failures.naming(owner, future.wait).value
    _finish_cuda_work()  # The value may go on to a thread that uses other streams.
    return value


def _needs_torch(rref: Any) -> bool:
    if state.group is None or rref.is_owner() or rref in unshared:
        return True
    if (owner := state.group.member(rref.owner_name())) is None:
        return True
    if (internals.is_customized() or not owner.takes_own_rrefs) and not _holds_tensors(rref):
        return True
    if rref in created_here and (creation := internals.creation_future(rref)).done():
        try:
            creation.wait()
        except Exception:  # Torch reports it, as for an RRef whose creation timed out.
            return True
    return False


def _holds_tensors(rref: Any) -> bool:
    """Whether one of torch's RRefs has a static type with tensors in it."""

    def holds(kind: Any) -> bool:
        if kind.kind() in ("RRefType", "ListType", "TupleType", "DictType", "OptionalType"):
            return any(map(holds, kind.containedTypes()))
        return "Tensor" in kind.kind()

    return holds(internals.infer_type(rref).type())


def _value_of(rref: Any) -> _Fetched:
    if issubclass(type(rref), Ref):
        return _Fetched(rref._owned.wait())
    try:
        value = internals.local_value.stock(rref)
    except Exception as error:
        return _Fetched(Failure(str(error), type(error)))
    return _Fetched(value)


@async_execution  # type: ignore[untyped-decorator]
def _value_later(rref: Any, in_autograd: bool) -> torch.futures.Future[_Fetched]:
    """The value may be long in coming, and TensorPipe has few threads to wait for it."""
    future = torch.futures.Future[_Fetched]()

    def complete() -> None:
        fetched = _value_of(rref)
        if in_autograd and not issubclass(type(rref), Ref) and _holds_tensors(rref):
            # Torch's own fetch lets a Parameter's gradient flow here, as a view's does.
            fetched = private.tree_map_only(torch.nn.Parameter, lambda p: p.view_as(p), fetched)
        try:
            _finish_cuda_work()  # TensorPipe reads the value on streams of its own.
        except RuntimeError as error:
            fetched = _Fetched(Failure.of(error))
        future.set_result(fetched)

    state.joined_group().runtime.executor.submit(complete)
    return future


def _finish_cuda_work() -> None:
    """Wait for this thread's current stream, on each GPU where this process has tensors."""
    if torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(device):
                torch.cuda.current_stream(device).synchronize()
