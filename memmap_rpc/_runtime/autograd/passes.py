"""A backward pass across workers, in which each node runs once, as it would in one process.

First the worker that starts the pass finds the edges that lead to its roots, by asking their
senders in turn. What was sent but never used takes no part. Then each worker runs torch's engine
once, from all its gates that were found, and sends gradients straight to those who wait for them.

A gate blocks its engine, and yet there is no deadlock. The gates are given the lowest priorities,
so that one runs only when nothing else can, and the latest send runs first. Its gradient depends
only on what happened after that send, and all of that has run by then.

The first gradient to reach a worker starts its engine, and that call returns when the engine and
its own such calls have ended. So the pass is over, or has failed, when the starter's calls return.
Often a worker has edges only to and from the starter, and gets all its gradients at once. It then
returns its own as that call's result, which wakes no other thread.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import queue
import secrets
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from memmap_rpc._runtime import failures
from memmap_rpc._runtime.autograd import contexts, graph, guards, leaves
from memmap_rpc._runtime.autograd.contexts import Context
from memmap_rpc._runtime.autograd.graph import Edge
from memmap_rpc._util import private, timer
from memmap_rpc.errors import MemmapRpcError

Gradients = dict[int, torch.Tensor | None]  # By the numbers of one worker's sends.

_ABOVE_GATES = 1 << 60  # The engine runs the node with the highest sequence number first.
_CHECKPOINT_NODE = CheckpointFunction._backward_cls
_ONE = torch.ones((), device="cpu")
_ENDED = "The autograd context ended during its backward pass: its block ended, or a caller died."


class _Aborted(Exception):
    """The pass has failed elsewhere, and that worker reports it."""


def backward(
    context: Context,
    roots: Sequence[torch.Tensor],
    retain: bool,
    timeout: float,
    given: Mapping[Edge, torch.Tensor] | None = None,
) -> Gradients:
    """Run a pass from scalar `roots`, and from edges whose gradients are `given`.

    Returns the gradients of this worker's sends that have no gates.
    """
    here = Pass(context, secrets.randbits(63), retain, timeout)
    others, entangled = set[Hashable](), set[Hashable]()
    worker, header = context.worker, (context.id, here.id, retain, timeout)
    try:
        here.is_started = True
        here.owed.update(sender for sender, _ in given or ())
        edges = [*here.explore([root.grad_fn for root in roots]), *(given or ())]
        while edges:
            by_sender = collections.defaultdict(list)
            for sender, number in edges:
                by_sender[sender].append(number)
            own = by_sender.pop(worker.label, ())
            others.update(by_sender)
            calls = {
                sender: worker.submit(sender, _prepare, (*header, numbers), timeout)
                for sender, numbers in by_sender.items()
            }
            edges = here.expect(own)
            for sender, call in calls.items():
                edges += (theirs := call.wait())
                if strangers := {each for each, _ in theirs} - {worker.label}:
                    entangled |= {sender, *strangers}
        here.self_contained = {other: here.owed[other] for other in others - entangled}
        for edge, gradient in (given or {}).items():
            here.give(edge, gradient)
        here.run(roots)
    except BaseException:
        for other in others:
            with contextlib.suppress(MemmapRpcError):
                worker.submit(other, _abort, (context.id, here.id), timeout)
        raise
    finally:
        here.forget()
    return here.arrived


def _prepare(
    context_id: int, pass_id: int, retain: bool, timeout: float, numbers: list[int]
) -> list[Edge]:
    if (context := contexts.find(context_id)) is None:
        raise MemmapRpcError(f"Could not find autograd context with id: {context_id}")
    here: Pass = context.passes.get(pass_id) or Pass(context, pass_id, retain, timeout)
    return here.expect(numbers)


def _deliver(
    context_id: int, pass_id: int, gradients: Gradients, holds_back: bool
) -> Gradients | None:
    if (context := contexts.find(context_id)) is None:
        raise MemmapRpcError(f"Could not find autograd context with id: {context_id}")
    if (here := context.passes.get(pass_id)) is None:
        return None
    here.arrived.update(gradients)
    was_started, here.is_started = here.is_started, True
    if was_started:
        here.events.put(None)
        return None
    here.holds_back = holds_back
    del context  # The pass ends with it, as when the starter has died.
    try:
        here.run(())
    except _Aborted:
        return None
    finally:
        here.forget()
    return next(iter(here.unsent.values()), None)


def _abort(context_id: int, pass_id: int) -> None:
    if (context := contexts.find(context_id)) and (here := context.passes.pop(pass_id, None)):
        here.events.put(_Aborted)


class Pass:
    """One worker's part in a pass. Other threads only add to `arrived` and `events`."""

    def __init__(self, context: Context, pass_id: int, retain: bool, timeout: float) -> None:
        context.check_unchanged(retain)
        self._context_id, self._worker = context.id, context.worker
        self.id, self._retain, self._timeout = pass_id, retain, timeout
        self.is_started = self.holds_back = False
        # In the starter: the workers whose edges are all its own, and how many gradients each gets.
        self.self_contained: dict[Hashable, int] = {}
        self._answers: list[Any] = []  # The calls that will return gradients.
        self.arrived: Gradients = {}
        # It also gets each call that ends. A SimpleQueue can lose its timeout, and wait for ever.
        self.events: queue.Queue[Any] = queue.Queue()
        self.owed: collections.Counter[Hashable] = collections.Counter()
        self._all_gates, self._origins = context.gates, context.origins
        self._gates: list[torch.Tensor] = []
        self._seen: set[Any] = set()
        self.leaves: dict[Any, torch.Tensor] = {}  # By node.
        self._found: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.hidden_leaves: list[Any] = []  # Weakly: see `guards`.
        self.unsent: dict[Hashable, Gradients] = {}
        self._calls: list[Any] = []
        self._watched = 0  # How many further calls report to `events`.
        # A pass whose starter has died must not keep its context alive. The callback may run inside
        # the queue's lock, so it leaves its work to the timer.
        wake = functools.partial(self.events.put, _ENDED)
        self._context = weakref.ref(context, lambda _: timer.call_later(0, wake))
        context.passes[pass_id] = self

    def forget(self) -> None:
        if (context := self._context()) is not None:
            context.passes.pop(self.id, None)

    def _living_context(self) -> Context:
        if (context := self._context()) is None:
            raise MemmapRpcError(_ENDED)
        return context

    # Finding the edges.

    def expect(self, numbers: Sequence[int]) -> list[Edge]:
        """Note that the gradients of these sends will come. Returns the edges that they lead to."""
        gates = [self._all_gates[number] for number in numbers if number in self._all_gates]
        self._gates += gates
        return self.explore(list(map(graph.sent_through, gates)))

    def explore(self, nodes: Sequence[Any]) -> list[Edge]:
        edges = []
        for node in graph.walk(nodes, self._seen):
            if (leaf := graph.leaf_of(node)) is not None:
                self.leaves[node] = leaf
                if self._origins and leaf in self._origins:
                    edges.append(self._origins[leaf])
                continue
            if (priority := node._sequence_nr()) < _ABOVE_GATES:
                node._set_sequence_nr(priority + _ABOVE_GATES)
            if type(node) is graph.ARRIVAL_NODE:
                if node.context_id != self._context_id:
                    raise MemmapRpcError(
                        "The loss depends on a tensor that came from another worker in an earlier "
                        "autograd context. Detach what you carry from one context to the next."
                    )
                edges.append(node.edge)
            elif type(node) is _CHECKPOINT_NODE:
                raise MemmapRpcError(
                    "Distributed autograd cannot see the parameters inside a reentrant checkpoint. "
                    "Pass use_reentrant=False to torch.utils.checkpoint."
                )
        for sender, _ in edges:
            self.owed[sender] += 1
        return edges

    # Running.

    def run(self, roots: Sequence[torch.Tensor]) -> None:
        if roots or self._gates:
            self._run_engine(roots)
        while self._answers:
            self._await_answer()
        if len(self._calls) == 1 and not self._watched:
            self._calls.pop().wait()  # That is quicker, since this thread reads the reply itself.
        while self._calls or self._watched:
            self._await_event()

    def _run_engine(self, roots: Sequence[torch.Tensor]) -> None:
        kept, replicated = self._living_context().gradients, self._living_context().replicated
        hooks: list[Any] = []
        accumulating = contextlib.ExitStack()
        for node, leaf in self.leaves.items():
            if leaf in replicated:
                continue
            if leaves.has_post_hooks(node, leaf):
                begin = functools.partial(self._accumulate, kept, leaf, accumulating)
                end = functools.partial(self._end_accumulating, accumulating)
                hooks += node.register_prehook(begin), node.register_hook(end)
            else:
                hooks.append(node.register_prehook(functools.partial(self._take, leaf)))
        seeds = (*map(torch.ones_like, roots), *[_ONE] * len(self._gates))
        outer, graph.running.backward = graph.running.backward, self
        try:
            for_ddp = leaves.as_grads(kept, replicated)
            with torch.autograd.set_multithreading_enabled(False), for_ddp, accumulating:
                private.run_backward(
                    (*roots, *self._gates), seeds, self._retain, False, (), True, True
                )
        except (_Aborted, MemmapRpcError):
            raise
        except Exception as error:
            text = f"Error on Node {self._worker.rank}: {failures.text_of(error)}"
            raise RuntimeError(text) from error
        finally:
            graph.running.backward = outer
            for hook in hooks:
                hook.remove()
        if any(leaf() is not None for leaf in self.hidden_leaves):
            raise MemmapRpcError(guards.NESTED_BACKWARD)
        if (context := self._living_context()).keeps_gradients:
            context.add_gradients(self._found)
        for leaf in replicated.intersection(self._origins, self.leaves.values()):
            self.give(self._origins[leaf], kept.get(leaf))

    def _take(self, leaf: torch.Tensor, gradients: tuple[torch.Tensor | None]) -> Any:
        """Keep a leaf's gradient from reaching `.grad`, unless it is another thread's."""
        if graph.running.backward is not self:
            return None
        if gradients[0] is not None:
            self._found.append((leaf, gradients[0]))
        if self._origins and leaf in self._origins:
            self.give(self._origins[leaf], gradients[0])
        return (None,)

    def _accumulate(self, kept: Any, leaf: torch.Tensor, until: Any, gradients: Any) -> None:
        """In place of `_take`, for a leaf whose hooks must see the gradient arrive."""
        if graph.running.backward is self:
            if leaf in self._origins:
                self.give(self._origins[leaf], gradients[0])
            leaves.begin_accumulating(kept, leaf, until)

    def _end_accumulating(self, accumulating: contextlib.ExitStack, *_: Any) -> None:
        if graph.running.backward is self:
            accumulating.close()

    def give(self, edge: Edge, gradient: torch.Tensor | None) -> None:
        """A gradient travels on the CPU. Its gate knows the device, whatever the device maps."""
        gradient = None if gradient is None else gradient.cpu()
        sender, number = edge
        if sender == self._worker.label:
            self.arrived[number] = None if gradient is None else gradient.clone()
            return
        self.unsent.setdefault(sender, {})[number] = gradient
        self.owed[sender] -= 1
        if not (self.owed[sender] or self.holds_back):
            self._send(sender)

    def await_gradient(self, number: int) -> torch.Tensor | None:
        for sender in () if self.holds_back else list(self.unsent):
            self._send(sender)
        while number not in self.arrived:
            self._await_answer() if self._answers else self._await_event()
        return self.arrived.pop(number)

    def _send(self, sender: Hashable) -> None:
        gradients = self.unsent.pop(sender)
        is_all = len(gradients) == self.self_contained.get(sender)
        args = self._context_id, self.id, gradients, is_all
        call = self._worker.submit(sender, _deliver, args, self._timeout)
        (self._answers if is_all else self._calls).append(call)

    def _await_answer(self) -> None:
        self.arrived.update(self._answers.pop(0).wait() or {})

    def _await_event(self) -> None:
        while self._calls:
            self._watched += 1
            self._calls.pop().add_done_callback(self.events.put)
        try:
            event = self.events.get(timeout=self._timeout or None)
        except queue.Empty:
            more = "The backward pass was still waiting for a gradient."
            raise failures.timed_out(self._timeout, more) from None
        if event is _Aborted:
            raise _Aborted
        if event is _ENDED:
            raise MemmapRpcError(_ENDED)
        if event is not None:
            self._watched -= 1
            event.wait()
