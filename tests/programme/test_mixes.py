"""Random mixes hold the truth, narrow with assumptions, and ignore changes that mean nothing."""

import pytest
from mixes import CHANGES, check


@pytest.mark.parametrize("seed", range(12))
def test_a_random_mix_holds_the_truth_and_is_steady(seed):
    mix, faults = check(seed, changes=[CHANGES[seed % len(CHANGES)]])
    assert not faults, mix
