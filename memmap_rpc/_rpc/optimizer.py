"""An optimizer for parameters that several workers own."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterable
from typing import Any

import torch

from memmap_rpc._rpc import calls
from memmap_rpc._rpc.autograd import found
from memmap_rpc._rpc.rrefs import RRef
from memmap_rpc._runtime import UNSET_TIMEOUT, Peer, autograd, kinds

_stepping = threading.Lock()  # Several optimizers may have the same parameters.


class DistributedOptimizer:
    """Makes `optimizer_class(params, *args, **kwargs)` in each owner, for its own parameters."""

    def __init__(
        self, optimizer_class: Any, params_rref: Iterable[RRef[Any]], *args: Any, **kwargs: Any
    ) -> None:
        by_owner = collections.defaultdict(list)
        for rref in params_rref:
            if not isinstance(rref, RRef):
                raise TypeError(f"params_rref must hold RRefs, not {type(rref).__name__}.")
            by_owner[rref._owner].append(rref)
        parts = [(owner, (optimizer_class, own, args, kwargs)) for owner, own in by_owner.items()]
        self.remote_optimizers: list[RRef[Any]] = _run_in_each(_new_optimizer, parts)

    def step(self, context_id: int) -> None:
        """Step each owner's optimizer with the gradients that it has in this context."""
        found(context_id)
        _run_in_each(_step, [(each._owner, (each, context_id)) for each in self.remote_optimizers])


def _run_in_each(func: Any, parts: list[tuple[Peer, tuple[Any, ...]]]) -> list[Any]:
    """All run to their end, even if one fails."""
    outer = autograd.current.set(None)
    try:
        futures = [
            calls.send(kinds.ASYNC_CALL, owner, func, args, None, UNSET_TIMEOUT)
            for owner, args in parts
            if owner is not owner.runtime.itself
        ]
    finally:
        autograd.current.reset(outer)
    here = [lambda a=args: func(*a) for owner, args in parts if owner is owner.runtime.itself]
    results, failures = [], []
    for finish in (*here, *(future.wait for future in futures)):
        try:
            results.append(finish())
        except Exception as error:
            failures.append(error)
    if failures:
        raise failures.pop(0)
    return results


def _new_optimizer(kind: Any, rrefs: list[RRef[Any]], args: Any, kwargs: Any) -> RRef[Any]:
    return RRef(kind([rref.local_value() for rref in rrefs], *args, **kwargs))


def _step(rref: RRef[torch.optim.Optimizer], context_id: int) -> None:
    optimizer, context = rref.local_value(), autograd.find(context_id)
    gradients = {} if context is None else context.gradients  # This worker may have had no part.
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with _stepping, autograd.as_grads(dict(gradients), parameters):
        optimizer.step()
