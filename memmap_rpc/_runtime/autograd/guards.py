"""Refusing the runs of torch's own engine that would give a wrong gradient without an error.

The engine skips every node that leads to none of its `inputs`, and cannot know where an edge leads.
And a node that runs the engine itself hides its leaves from the pass that is running.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from memmap_rpc._runtime.autograd import graph
from memmap_rpc._util import private
from memmap_rpc._util.hooks import Hook
from memmap_rpc.errors import MemmapRpcError

NESTED_BACKWARD = (
    "A Function has run autograd in its own backward, as a reentrant checkpoint does, and "
    "distributed autograd cannot see the weights inside it. Pass them to the Function as inputs, "
    "or use torch.utils.checkpoint with use_reentrant=False."
)
_ACROSS_AN_EDGE = (
    "Torch's own grad() and backward() cannot follow a gradient through another worker. "
    "Call autograd.backward(context_id, [loss]) and get_gradients, or detach what that worker sent."
)

_hook = Hook(private.run_backward_owner, "_engine_run_backward")


@functools.cache
def install(find_context: Any, current_context: Any) -> None:
    """This lasts, since a tensor that came in a context may outlive its group."""
    _hook.install(functools.partial(_run_engine, find_context, current_context))


def _run_engine(find: Any, current: Any, outputs: Any, *args: Any, **options: Any) -> Any:
    inputs = _nodes((args[3] if len(args) > 3 else options.get("inputs")) or ())
    if inputs:
        _check_inputs(find, _nodes(outputs), inputs)
    if (running := graph.running.backward) is None:
        if (context := current()) is not None and context.origins:
            _check_parameters(context, _nodes(outputs), inputs)
    elif options.get("accumulate_grad"):
        running.hidden_leaves += _hidden_leaves(_nodes(outputs), inputs)
    elif any(_is_parameter(node) and node not in running.leaves for node in inputs):
        raise MemmapRpcError(NESTED_BACKWARD)
    return _hook.stock(outputs, *args, **options)


def _is_parameter(node: Any) -> bool:
    return isinstance(graph.leaf_of(node), torch.nn.Parameter)


def _nodes(tensors: Iterable[Any]) -> list[Any]:
    wanted = (each for each in tensors if getattr(each, "requires_grad", True))
    return [(get_gradient_edge(x) if isinstance(x, torch.Tensor) else x).node for x in wanted]


def _check_inputs(find_context: Any, outputs: list[Any], inputs: list[Any]) -> None:
    """Raise if an input went into a send, and an output depends on something that arrived later."""
    seen: set[Any] = set()
    for node in graph.walk(outputs, set()):
        if type(node) is graph.ARRIVAL_NODE and node.earlier_sends:
            if (context := find_context(node.context_id)) is None:
                raise MemmapRpcError(_ACROSS_AN_EDGE)
            gates = itertools.islice(list(context.gates.values()), node.earlier_sends)
            if not {*graph.walk(map(graph.sent_through, gates), seen)}.isdisjoint(inputs):
                raise MemmapRpcError(_ACROSS_AN_EDGE)


def _check_parameters(context: Any, outputs: list[Any], inputs: list[Any]) -> None:
    """A Parameter arrives as a leaf. Raise if one may be a Parameter of ours that came back."""
    sent = filter(_is_parameter, map(graph.sent_through, list(context.gates.values())))
    own = [node for node in sent if node.variable not in context.origins]
    shapes = {node.variable.shape for node in own if not inputs or node in inputs}
    for node in filter(_is_parameter, graph.walk(outputs if shapes else (), set())):
        if node.variable in context.origins and node.variable.shape in shapes:
            raise MemmapRpcError(_ACROSS_AN_EDGE)


def _hidden_leaves(outputs: list[Any], inputs: list[Any]) -> list[weakref.ref[torch.Tensor]]:
    """Those that a nested backward gives a `.grad`. Only its Function's own temporaries may be."""
    nodes = inputs or list(graph.walk(outputs, set()))
    leaves = [leaf for node in nodes if (leaf := graph.leaf_of(node)) is not None]
    if any(isinstance(leaf, torch.nn.Parameter) for leaf in leaves) or (
        not inputs and graph.ARRIVAL_NODE in map(type, nodes)
    ):
        raise MemmapRpcError(NESTED_BACKWARD)
    return list(map(weakref.ref, leaves))
