"""`Sensitivity` for a continuous dose, against closed forms for exponential noise."""

import numpy as np
import pandas as pd
import pytest
from truth import BOW, ends

import pyrobound as pb

x, y = pb.Var("x"), pb.Var("y")
GRAPH, LIMIT = "c -> {x y}; " + BOW, pb.Sensitivity("x", 2)


@pytest.fixture(scope="module")
def found():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=3000)
    dose = c + rng.normal(size=3000)
    data = pd.DataFrame({"c": c, "x": dose, "y": np.sin(dose) + c * (dose - 1) + rng.exponential(size=3000)})
    return pb.bound(GRAPH, data, [pb.E(y.do(x=1)), pb.P(y.do(x=1) > np.sin(1) + 0.7)], assume=LIMIT)


def test_a_mean_is_tilted_as_far_as_the_densities_allow(found):
    # Half of the mass is left as it is. The other half is the lowest or the highest third.
    thirds = np.array([1 - 2 * np.log(1.5), 1 + np.log(3)])
    assert ends(found[0]) == pytest.approx(np.sin(1) + (1 + thirds) / 2, abs=0.12)
    assert found[0].verify()


def test_an_event_takes_the_same_cut(found):
    chance = np.exp(-0.7)
    assert ends(found[1]) == pytest.approx((chance / 2, 1 - (1 - chance) / 2), abs=0.07)


def test_a_shift_of_the_dose_is_refused():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["x", "y"])
    with pytest.raises(pb.Unused, match="fixed treatment levels"):
        pb.bound(BOW, data, pb.E(y.do(x=x + 0.1)), assume=LIMIT)


def test_an_event_is_covered_where_its_cut_changes_beside_the_dose():
    rng = np.random.default_rng(6)
    dose = 1.1 * rng.normal(size=2000)
    data = pd.DataFrame({"x": dose, "y": dose + rng.exponential(size=2000)})
    quartile = pb.bound(BOW, data, pb.P(y.do(x=1) <= 1 - np.log(0.75)), assume=LIMIT)
    assert quartile.confidence().holds(pb.Interval(0.25 / 2, 0.25 * 2))
