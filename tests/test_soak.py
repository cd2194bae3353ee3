import pytest
from harness import MIB
from soak import replacing, soak


@pytest.mark.parametrize(("direct", "calls"), [(True, 6000), (False, 1500)])
def test_short_soak(direct, calls):
    completed, memory = soak(calls, kills=3, seed=1, direct=direct)
    assert completed >= calls
    assert all(shared < 200 * MIB for shared in memory)


def test_short_soak_with_replacements_in_one_group():
    _, samples = replacing(6000, kills=5, seed=1)
    assert all(shared < 200 * MIB and files < 300 for shared, _, files in samples)
