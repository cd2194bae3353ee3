"""Gradients across workers.

Each tensor that is sent in a *context* gets a number. In the sender's graph it ends in a *gate*,
and in the receiver's it starts from a node that knows the sender and that number. The two make an
*edge*. A backward pass sends each edge's gradient the other way: see `passes.py`.
"""

from memmap_rpc._runtime.autograd.contexts import (
    Context,
    Worker,
    aliases_in,
    current,
    find,
    needing_grad,
    new_numbers,
)
from memmap_rpc._runtime.autograd.graph import leaves_of
from memmap_rpc._runtime.autograd.leaves import as_grads
from memmap_rpc._runtime.autograd.passes import backward
