"""Letting hooks and DDP see a context's gradients, which they look for in `.grad`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

Gradients = dict[torch.Tensor, torch.Tensor]

_locks = WeakTensorKeyDictionary()


@contextlib.contextmanager
def as_grads(gradients: Gradients, leaves: Iterable[torch.Tensor]) -> Iterator[None]:
    """For the time of the block, the `.grad` of these leaves is their entry in `gradients`."""
    own = {leaf: leaf.grad for leaf in leaves}
    for leaf in own:
        leaf.grad = gradients.pop(leaf, None)
    try:
        yield
    finally:
        for leaf, gradient in own.items():
            if leaf.grad is not None:
                gradients[leaf] = leaf.grad
            leaf.grad = gradient


def has_post_hooks(node: Any, leaf: torch.Tensor) -> bool:
    """Whether something runs after a gradient has been added to the leaf's `.grad`."""
    handle = node.register_hook(bool)  # Only a handle leads to the node's table of hooks.
    count = len(handle.hooks_dict_ref())
    handle.remove()
    return count > 1 or bool(leaf._post_accumulate_grad_hooks)


def begin_accumulating(gradients: Gradients, leaf: torch.Tensor, until: Any) -> None:
    """`as_grads` for one leaf, which other threads' passes wait for. `until` is an ExitStack."""
    until.enter_context(_locks.setdefault(leaf, threading.RLock()))
    until.enter_context(as_grads(gradients, [leaf]))
