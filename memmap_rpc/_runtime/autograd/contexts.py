"""What one worker has recorded of one context."""

from __future__ import annotations

import contextvars
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from memmap_rpc._codec import Encoded, overlapping
from memmap_rpc._runtime.autograd import graph, guards
from memmap_rpc.errors import MemmapRpcError

current = contextvars.ContextVar["Context | None"]("autograd context", default=None)

_contexts: weakref.WeakValueDictionary[int, Context] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)  # One count for all threads, so that a later send has a higher one.
_lock = threading.Lock()


class Worker(NamedTuple):
    """This worker, as a context sees it."""

    label: Hashable  # What the others call it.
    rank: int
    # Takes a label, a function, its arguments and a timeout, and returns a future.
    submit: Callable[[Any, Callable[..., Any], tuple[Any, ...], float], Any]


class Context:
    """It lasts for as long as something holds it. Safe to use from any thread."""

    def __init__(self, context_id: int, worker: Worker) -> None:
        self.id, self.worker = context_id, worker
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        self.keeps_gradients = True
        self.gates: dict[int, torch.Tensor] = {}
        self.origins: dict[torch.Tensor, graph.Edge] = {}  # Of those that arrived as leaves.
        self.replicated: set[torch.Tensor] = set()  # Parameters whose `.grad` DDP works on.
        self.passes: dict[int, Any] = {}  # By id. `passes.py` keeps them here.
        self.holds: dict[Any, Any] = {}  # For each callee, what keeps its part of this alive.
        self._shared: dict[int, tuple[torch.Tensor, int]] = {}  # With its version, by storage.
        self._differentiated: set[int] = set()
        self._aliases: list[tuple[torch.Tensor, int]] = []  # With their versions.
        guards.install(find, current.get)

    @classmethod
    def join(cls, context_id: int, worker: Worker) -> tuple[Context, bool]:
        """This worker's part of a context, and whether that is new."""
        with _lock:
            if (context := _contexts.get(context_id)) is not None:
                return context, False
            context = _contexts[context_id] = cls(context_id, worker)
        return context, True

    def close(self) -> None:
        _contexts.pop(self.id, None)
        for each in (self.gradients, self.gates, self.origins, self.holds, self._shared):
            each.clear()
        self._aliases.clear()

    def send(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Number the tensors of a message, and give each a gate for its gradient."""
        numbers = new_numbers(len(tensors))
        self.gates.update(zip(numbers, map(graph.add_gate, numbers, tensors), strict=True))
        return numbers

    def receive(
        self,
        sender: Hashable,
        numbers: Sequence[int],
        tensors: Sequence[torch.Tensor],
        aliases: Sequence[torch.Tensor] = (),
        *,
        as_leaves: bool = False,
    ) -> None:
        """A Parameter always stays a leaf. Unless `as_leaves`, its gradient is also kept here."""
        self.keeps_gradients = not as_leaves
        for number, tensor in zip(numbers, tensors, strict=True):
            if as_leaves or isinstance(tensor, torch.nn.Parameter):
                self.origins[tensor] = sender, number
            elif torch.is_grad_enabled():
                graph.add_arrival(self.id, (sender, number), len(self.gates), tensor)
            else:
                with torch.inference_mode(False), torch.enable_grad():
                    graph.add_arrival(self.id, (sender, number), len(self.gates), tensor)
        self._aliases += [(tensor, tensor._version) for tensor in aliases]

    def note_shared(self, tensors: Iterable[torch.Tensor]) -> None:
        """Another worker's graph may read these where they lie, and cannot see them change."""
        for tensor in tensors:
            key = id(tensor.untyped_storage())
            if not tensor.is_inference() and (
                key not in self._shared or key in self._differentiated
            ):
                self._shared[key] = tensor, tensor._version
                self._differentiated.discard(key)

    def check_unchanged(self, retain: bool) -> None:
        """Call this before a pass. After one that frees its graph, a buffer may be filled anew."""
        for tensor, version in list(self._shared.values()):
            if tensor._version != version:
                raise MemmapRpcError(
                    f"A shared argument of shape {tuple(tensor.shape)} was changed in place after "
                    "the call, and backward() may need its old values. Send a clone of it."
                )
        for tensor, version in list(self._aliases):
            if tensor._version != version:
                raise MemmapRpcError(
                    f"A tensor of shape {tuple(tensor.shape)} arrived with another view of its "
                    "elements, and was then changed in place. Autograd cannot tell that the other "
                    "has changed too. Send one of them and make the view there, or change a clone."
                )
        if not retain:
            self._differentiated.update(self._shared)

    def add_gradients(self, found: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Like torch, this keeps a gradient itself if nothing else has it, and else a copy."""
        found = [(leaf, each.clone() if each._is_zerotensor() else each) for leaf, each in found]
        buffers = [_buffer_of(gradient) for _, gradient in found]
        repeated = set() if len({*buffers}) == len(buffers) else _repeated(buffers)
        with _lock:
            for (leaf, gradient), buffer in zip(found, buffers, strict=True):
                if (total := self.gradients.get(leaf)) is not None:
                    gradient = gradient + total if total.is_sparse else total + gradient
                elif gradient.layout is not torch.strided or leaf.layout is not torch.strided:
                    gradient = gradient.clone() if buffer in repeated else gradient
                elif buffer in repeated or gradient.stride() != leaf.stride():
                    gradient = torch.empty_like(leaf).copy_(gradient)
                self.gradients[leaf] = gradient


def _buffer_of(gradient: torch.Tensor) -> int:
    dense = gradient._values() if gradient.is_sparse else gradient
    return dense.untyped_storage().data_ptr() if dense.layout is torch.strided else id(dense)


def _repeated(buffers: list[int]) -> set[int]:
    return {first for first, second in itertools.pairwise(sorted(buffers)) if first == second}


def new_numbers(count: int) -> list[int]:
    """For tensors that are sent. If one gets no gate, `backward` returns its gradient."""
    return list(itertools.islice(_numbers, count))


def find(context_id: int) -> Context | None:
    return _contexts.get(context_id)


def needing_grad(encoded: Encoded) -> list[torch.Tensor]:
    """The tensors of an encoded value whose gradients must come back."""
    entries = [entry for entry in encoded.entries if entry.needs_grad]
    if any(entry.scope is not None for entry in entries):
        raise MemmapRpcError(
            "A gradient cannot flow through by_value() or a subclass of Tensor. Send a plain "
            "tensor or Parameter without by_value, detach it, or call under torch.no_grad()."
        )
    return [*(entry.source for entry in entries), *encoded.others]


def aliases_in(encoded: Encoded) -> list[torch.Tensor]:
    """Those that overlap another, if one requires grad. They arrive as unrelated to autograd."""
    entries = [e for e in encoded.entries if e.scope is None and e.tensor.layout is torch.strided]
    groups = overlapping([entry.tensor for entry in entries]) if len(entries) > 1 else ()
    return [
        entries[index].source
        for group in groups
        if len(group) > 1 and any(entries[index].needs_grad for index in group)
        for index in group
    ]
