"""The collectives, each a few steps on a board. Every interface ends here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from memmap_rpc._memory import Segment, libc
from memmap_rpc.collectives import agreement
from memmap_rpc.collectives.agreement import Call, Sizes, Verdict
from memmap_rpc.collectives.arithmetic import Reduction, reduction
from memmap_rpc.collectives.boards import Board
from memmap_rpc.collectives.flat import NOTHING, Flat
from memmap_rpc.collectives.loans import LEND_FROM
from memmap_rpc.errors import MismatchError

# While all ranks' tensors together are this small, one step beats sharing out the arithmetic.
_ONE_STEP_BYTES = 256 << 10
# Long enough for memcpy to bypass the cache, and short enough to notice a death in time.
_WIDEST_COPY = 64 << 20
_LINE = 64  # Lanes and shards are multiples of a cache line, and so of every element.


def agree(board: Board, call: Call) -> None:
    """A barrier, at which the ranks compare their calls."""
    exchange(board, call, [NOTHING], [NOTHING] * board.size)


def exchange(
    board: Board,
    call: Call,
    sources: Sequence[Flat],
    targets: Sequence[Flat],
    readers: Sequence[int] | None = None,
) -> None:
    """Fill `targets[r]` from rank r.

    There is a source for each rank, or else one that goes to all `readers`: by default, everyone.
    """
    lane, own = _lane(board, sources), board.rank
    if len(sources) > 1:
        sends = tuple([source.nbytes for source in sources])
    else:
        everyone = range(board.size)
        sends = tuple([sources[0].nbytes * (rank in (readers or everyone)) for rank in everyone])
    if max(sends) >= min(lane, LEND_FROM) or len(sources) > 1:  # Else all is staged at once.
        sources = _apart(sources, targets, targets[own], own)
    # Our own first, while it is in the cache.
    order = [rank for rank in (*range(own, board.size), *range(own)) if targets[rank].nbytes]
    expects = tuple([target.nbytes for target in targets])
    for start, width, addresses in _stream(board, call, sources, sends, expects, _WIDEST_COPY):
        for rank in order:
            if (nbytes := min(expects[rank] - start, width)) > 0:
                targets[rank].write(start, nbytes, addresses[rank])


def broadcast(board: Board, flat: Flat, root: int) -> None:
    call = Call("broadcast", flat.dtype, None, board.labels[root], flat.nbytes)
    targets = [NOTHING] * board.size
    if board.rank == root:
        others = [rank for rank in range(board.size) if rank != root]
        exchange(board, call, [flat if others else NOTHING], targets, others)
    else:
        targets[root] = flat
        exchange(board, call, [NOTHING], targets)


def reduce_scatter(board: Board, how: Reduction, sources: Sequence[Flat], target: Flat) -> None:
    call = Call("reduce_scatter", how.dtype, how.name)
    sends, expects = tuple([source.nbytes for source in sources]), (target.nbytes,) * board.size
    sources = _apart(sources, [target], target, board.rank)
    for start, width, addresses in _stream(board, call, sources, sends, expects, board.capacity):
        if (nbytes := min(target.nbytes - start, width)) > 0:
            how.combine(addresses, nbytes, board.outbox)
            target.write(start, nbytes, board.outbox)


def all_reduce(board: Board, how: Reduction, flat: Flat, root: int | None = None) -> None:
    """Each rank reduces its own shard, and then all gather; with a `root`, only that one does."""
    call, size, own = reduce_call(board, how, flat, root), board.size, board.rank
    is_wanted = root is None or root == own
    if flat.nbytes * size <= _ONE_STEP_BYTES:
        sizes = (flat.nbytes,) * size
        flat.read(0, flat.nbytes, board.outbox)
        addresses = board.step(0, sizes, agreement.header(call, sizes, sizes, None))
        _judge(board)
        if is_wanted:
            how.combine(addresses, flat.nbytes, flat.address or board.outbox)
            if not flat.address:
                flat.write(0, flat.nbytes, board.outbox)
        return
    shards = flat.split([libc.round_up(-(-flat.nbytes // size), _LINE)] * size)
    sends = tuple([shard.nbytes for shard in shards])
    order = (*range(own, size), *range(own)) if is_wanted else ()
    pieces = _stream(board, call, shards, sends, (sends[own],) * size, board.capacity // 2)
    for start, width, addresses in pieces:
        if (nbytes := min(sends[own] - start, width)) > 0:
            how.combine(addresses, nbytes, board.outbox)
        results = board.step(0, [nbytes * (root in (None, rank)) for rank in range(size)])
        for rank in order:
            if (nbytes := min(sends[rank] - start, width)) > 0:
                shards[rank].write(start, nbytes, results[rank])


def all_reduce_by_host(
    whole: Board, host: Board, leaders: Board | None, how: Reduction, flat: Flat
) -> None:
    """Reduce to one leader on each host, then among the leaders, then broadcast on each host."""
    agree(whole, reduce_call(whole, how, flat, None))
    partial = reduction("SUM" if how.name == "AVG" else how.name, how.wide_dtype)
    for start in range(0, flat.nbytes, whole.capacity):
        window = flat.window(start, whole.capacity)
        copy = window.private_copy()
        narrow = copy.tensor.view(how.real_dtype)
        wide = Flat(narrow.to(how.wide_dtype))
        all_reduce(host, partial, wide, root=0)
        if leaders is not None:
            all_reduce(leaders, partial, wide)
        broadcast(host, wide, root=0)
        narrow.copy_(torch.div(wide.tensor, whole.size) if how.name == "AVG" else wide.tensor)
        window.write(0, window.nbytes, copy.address)


def reduce_call(board: Board, how: Reduction, flat: Flat, root: int | None) -> Call:
    if root is None:
        return Call("all_reduce", how.dtype, how.name, None, flat.nbytes)
    return Call("reduce", how.dtype, how.name, board.labels[root], flat.nbytes)


def _lane(board: Board, sources: Sequence[Flat]) -> int:
    """How much of each source fits in the outbox."""
    return board.capacity // len(sources) & -_LINE


def _stream(
    board: Board, call: Call, sources: Sequence[Flat], sends: Sizes, expects: Sizes, widest: int
) -> Iterator[tuple[int, int, list[int]]]:
    """Pass the sources a piece at a time: a lane or, if nothing is staged, `widest` bytes.

    Yields each piece's offset and greatest length, and where each rank's bytes of it are.
    """
    own, lane, loan = board.rank, _lane(board, sources), None
    stride = lane if len(sources) > 1 else 0
    if board.loans and (total := sum(sends) if stride else sources[0].nbytes) >= LEND_FROM:
        loan = board.loans.lend(sources, total)
    # Where each source starts that is read in place, and not from an outbox.
    in_place, mine = {}, sources[own if stride else 0]
    if loan or (stride and mine.address):
        in_place[own] = mine.address
    staged = [] if loan else [p for p in enumerate(sources) if not (stride and p[0] in in_place)]

    def stage(start: int, header: bytes = b"") -> list[int]:
        for position, source in staged:
            if (nbytes := min(source.nbytes - start, lane)) > 0:
                source.read(start, nbytes, board.outbox + position * stride)
        return board.step(stride, [min(nbytes - start, lane) for nbytes in sends], header)

    addresses = stage(0, agreement.header(call, sends, expects, loan))
    verdict, borrowed = _judge(board)
    for lender, (_, address) in borrowed.items():
        in_place[lender] = address
    width = widest if verdict.is_all_lent else lane
    for start in range(0, verdict.largest, width):
        if start and not verdict.is_all_lent:
            addresses = stage(start)
        for rank, base in in_place.items():
            addresses[rank] = base + start
        yield start, width, addresses
    if verdict.loans:  # A lender may change its tensor as soon as it returns.
        board.step(0, (0,) * board.size)


def _judge(board: Board) -> tuple[Verdict, dict[int, tuple[Segment, int]]]:
    """The verdict on a first step, and what others have lent. Raises if the ranks disagree."""
    verdict, borrowed = agreement.judge(board.headers, board.labels), {}
    for lender, loan in verdict.loans.items():  # Even after a mismatch, to stay in step.
        if lender != board.rank and board.loans:
            borrowed[lender] = board.loans.borrow(board.members[lender], loan, board.rank)
    if verdict.complaint:
        raise MismatchError(verdict.complaint)
    return verdict, borrowed


def _apart(
    sources: Sequence[Flat], targets: Sequence[Flat], own_target: Flat, own: int
) -> list[Flat]:
    """The sources, with a copy for each that a target would overwrite before it was read."""
    written = [(target, *target.bounds()) for target in targets if target.nbytes]
    result = list(sources)
    for position, source in enumerate(sources):
        first, end = source.bounds()
        is_own = source.address and (len(sources) == 1 or position == own)
        for target, low, high in written:
            stays_put = is_own and target is own_target and target.address == source.address
            if low < end and first < high and not stays_put:
                result[position] = source.private_copy()
                break
    return result
