"""Short soaks, and proof that a soak notices a wrong tensor and a leak."""

import pytest
import soak
from harness import MIB

from memmap_rpc._memory import libc, pool

SHARED_LIMIT = 40 * MIB


@pytest.mark.parametrize(("direct", "calls"), [(True, 6000), (False, 1500)])
def test_short_soak(direct, calls):
    tally = soak.soak(calls, kills=3, seed=1, direct=direct)
    assert tally.checked > calls / 2 and tally.failed >= 3  # Calls did run into each dead worker.
    assert max(tally.memory) < SHARED_LIMIT


def test_short_soak_with_replacements_in_one_group():
    calls, samples = soak.replacing(6000, kills=5, seed=1)
    assert calls >= 6000 and all(
        shared < SHARED_LIMIT and files < 300 for shared, _, files in samples
    )


def recycle_held_blocks():
    """Erase every lease in this worker's arena, before each call."""
    act = soak.act

    def erase_and_act(*args):
        arena = pool.empty(1).segment
        libc.zero(arena.address + (64 << 10), 64 << 10)
        return act(*args)

    soak.act = erase_and_act


def never_recycle():
    check, hoard = soak.check, []
    soak.check = lambda seed, tensor: hoard.append(tensor) or check(seed, tensor)


def test_soak_notices_a_block_that_is_reused_too_soon():
    with pytest.raises(AssertionError, match="the tensor of seed|stale"):
        soak.soak(6000, kills=1, seed=1, setup=recycle_held_blocks)


def test_soak_notices_a_leak():
    assert max(soak.soak(3000, kills=1, seed=1, setup=never_recycle).memory) > SHARED_LIMIT
