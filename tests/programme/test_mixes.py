"""Random mixes hold the truth, narrow with assumptions, and ignore changes that mean nothing."""

import pytest
from mixes import CHANGES, FURTHER, check


@pytest.mark.parametrize("seed", range(12))
def test_a_random_mix_holds_the_truth_and_is_steady(seed):
    mix, faults = check(seed, changes=[CHANGES[seed % len(CHANGES)]])
    assert not faults, mix


@pytest.mark.parametrize("further", [each for each in FURTHER if each != "quantile"])
def test_so_does_one_with_a_further_assumption(further):
    seed = 38 if further in ("Concave", "Convex", "Sensitivity") else 34  # small designs, with a dose for those three
    mix, faults = check(seed, changes=["another spelling"], further=further)
    assert not faults, mix
