"""How the refs inside a value travel: as a list in the message's note, beside the value.

So the receiver knows of them without decoding the value, and releases them even if that fails.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from memmap_rpc._codec import Message
from memmap_rpc._net import CutOffError
from memmap_rpc._runtime import kinds
from memmap_rpc._runtime.client import Token
from memmap_rpc._runtime.protocols import PeerLike, RuntimeLike
from memmap_rpc._runtime.refs import Ref, new_ref
from memmap_rpc._util import deadlines
from memmap_rpc.errors import BrokenError, ClosedError, PeerError

# An item of the list is a tuple that starts with one of these. Or it is the bare id of a ref that
# the receiver of a request owns: the sender's token for that ends later, over the same connection.
_GIVEN, _FOREIGN = range(2)
_NOWHERE = "memmap_rpc/nowhere/"  # Nobody listens at an address that starts with this.


def hand_over(refs: Sequence[Any], to: PeerLike, deadline: float | None) -> list[Any]:
    """The list for a message to `to`. Only a request has a `deadline`."""
    items: list[Any] = []
    try:
        for ref in refs:
            if not issubclass(type(ref), Ref):
                items.append((_FOREIGN, to.runtime.frontend.export_ref(ref)))
            elif ref._owner is to and ref._owned is None and deadline is not None:
                items.append(ref._id)
            else:
                items.append(_give(ref, to, deadlines.NEVER if deadline is None else deadline))
        if to.runtime.has_gateway:
            _await_far_owners(items, to.runtime, deadline)
    except BaseException:
        take_back(items, to.runtime)
        raise
    return items


def _await_far_owners(items: list[Any], runtime: RuntimeLike, deadline: float | None) -> None:
    """What is sent to another host dies with its sender. A FORK must not, once the ref is out.

    An owner that has given this worker up may have dropped the value. Such a ref goes on as one
    whose owner is dead.
    """
    given = {i: runtime.peer(*x[3:]) for i, x in enumerate(items) if _is_given(x)}
    seconds = 0 if deadline in (None, deadlines.NEVER) else max(deadline - time.monotonic(), 1e-3)
    answers = {owner: owner.serve(int, (), seconds) for owner in {*given.values()} if owner.is_far}
    for index, owner in given.items():
        try:
            if owner.is_far:
                answers[owner].wait()
        except PeerError as error:
            if not _is_lost(owner, error):
                raise
            items[index] = *items[index][:3], _NOWHERE + owner.name[:64], owner.name


def _is_lost(owner: PeerLike, error: PeerError) -> bool:
    return owner.is_dead or isinstance(error, BrokenError)


def _is_given(item: Any) -> bool:
    return type(item) is tuple and item[0] == _GIVEN


def _give(ref: Ref, to: PeerLike, deadline: float) -> tuple[Any, ...]:
    owner, runtime = ref._owner, to.runtime
    if owner.runtime is not runtime:
        raise ClosedError(f"Cannot send {ref}: it belongs to a group that has been shut down.")
    token = next(runtime.ids)
    if ref._owned is not None:
        runtime.table.grant(ref._owned, token, to, owner)
    else:
        fork = Message()
        fork.kind = kinds.FORK
        try:
            owner.post(fork, (ref._id, token, to.address, to.name), deadline, is_quiet=True)
        except PeerError as error:
            if not _is_lost(owner, error):
                raise
            owner.watch()  # If it is dead, the receiver finds that out when it uses the ref.
    return _GIVEN, ref._id, token, owner.address, owner.name


def receive(items: Sequence[Any], runtime: RuntimeLike) -> list[Any]:
    """The refs that a list stands for. This does not block."""
    refs: list[Any] = []
    table = runtime.table
    for item in items:
        if type(item) is int:
            refs.append(new_ref(runtime.itself, item, None, table.get(item)))
        elif item[0] != _GIVEN:
            refs.append(None)
        else:
            _, ref_id, token, address, name = item
            if (owner := runtime.peer(address, name)) is runtime.itself:
                refs.append(new_ref(owner, ref_id, None, table.get(ref_id)))
                table.drop([(ref_id, token)])
            else:
                refs.append(new_ref(owner, ref_id, Token(owner, ref_id, token), None))
    # Foreign refs come last, since they can fail, and the tokens must end even then.
    for position, item in enumerate(items):
        if refs[position] is None:
            refs[position] = runtime.frontend.import_ref(item[1])
    return refs


def take_back(items: Sequence[Any], runtime: RuntimeLike) -> None:
    """Undo `hand_over` for a message that was never sent. This does not block.

    Its tokens are declared VOID, not dropped. If their holder is dead they have ended already, and
    the owner would keep the value for a FORK that it takes to be still on its way.
    """
    given: dict[PeerLike, list[tuple[int, int]]] = {}
    for _, ref_id, token, address, name in filter(_is_given, items):
        given.setdefault(runtime.peer(address, name), []).append((ref_id, token))
    runtime.table.drop(given.pop(runtime.itself, ()), if_known=True)
    for owner, tokens in given.items():
        runtime.executor.submit(owner.tell, (kinds.VOID, tokens, deadlines.NEVER))
    with contextlib.suppress(CutOffError):
        receive([item for item in items if type(item) is tuple and item[0] == _FOREIGN], runtime)


def tokens_in(items: Sequence[Any]) -> set[int]:
    return {item[2] for item in items if _is_given(item)}
