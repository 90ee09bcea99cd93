"""Random mixes of design, query and assumptions hold the truth, narrow with assumptions, and ignore what means nothing."""

import pytest
from mixes import CHANGES, check


@pytest.mark.parametrize("seed", range(12))
def test_a_random_mix_holds_the_truth_and_is_steady(seed):
    mix, faults = check(seed, changes=[CHANGES[seed % len(CHANGES)]])
    assert not faults, mix
