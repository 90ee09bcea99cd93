"""Thresholds that no row passes, against Clopper and Pearson's limit for no events."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pyrobound as pb

y = pb.Var("y")
TREATED = y.do(x=1)
DESIGNS = {
    "trial": ("x -> y", []),
    "adjustment": ("c -> {x y}; x -> y", []),
    "sensitivity": ("x -> y; x <-> y", [pb.Sensitivity("x", 1.1)]),
}


@pytest.fixture(scope="module")
def data():
    """The treated stay below 2, and the untreated below 3."""
    c, draw, noise = np.random.default_rng(0).random((3, 200))
    return pd.DataFrame({"c": c, "x": (x := 1 * (draw < 0.5)), "y": 1 - x + c + noise})


def unseen_share(data):
    return stats.beta.ppf(0.975, 1, data.x.sum())


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("cut", [2, 4])
def test_a_maximum_that_no_treated_row_passes_allows_for_units_at_the_end_of_the_range(data, design, cut):
    graph, assume = DESIGNS[design]
    found = pb.bound(graph, data, pb.E(pb.maximum(TREATED, cut)), assume=[*assume, pb.Range("y", 0, 10)])
    assert found.confidence().lower == pytest.approx(cut)
    assert found.confidence().upper - cut == pytest.approx((10 - cut) * unseen_share(data), rel=0.15)


def test_a_default_range_does_not_make_the_interval_a_point(data):
    share, width = unseen_share(data), np.ptp(data.y)
    asked = [
        (pb.P(TREATED > 4), (0, share)),
        (pb.E(pb.maximum(TREATED - 4, 0)), (0, width * share)),
        (pb.E(pb.minimum(TREATED, -1)) + 1, (-width * share, 0)),
    ]
    for query, limits in asked:
        assert pb.bound("x -> y", data, query).confidence() == pytest.approx(limits, rel=0.05, abs=1e-12)
    for query in (pb.P(TREATED > 4, given=pb.Var("x") == 0), pb.P(TREATED > 4) / pb.P(y.do(x=0) > 2)):
        assert pb.bound("x -> y", data, query).confidence().upper > share / 2


def test_many_rows_past_the_threshold_leave_the_interval_as_their_spread_gives_it(data):
    clipped = data.y[data.x == 1].clip(lower=1)
    found = pb.bound("x -> y", data, pb.E(pb.maximum(TREATED, 1)), assume=pb.Range("y", 0, 1000)).confidence()
    assert np.ptp(found) == pytest.approx(2 * special.ndtri(0.975) * clipped.sem(), rel=0.15)


def test_the_other_arm_can_pass_a_threshold_gamma_times_as_often(data):
    assume = [pb.Range("y", 0, 10), pb.Sensitivity("x", 10)]
    found, treated = pb.bound("x -> y; x <-> y", data, pb.P(TREATED > 4), assume=assume), data.x.mean()
    assert found.confidence().upper == pytest.approx(unseen_share(data) * (treated + 10 * (1 - treated)), rel=0.1)


def test_an_excess_gets_the_allowance_however_it_is_written(data):
    def limits(excess):
        return pb.bound("c -> {x y}; x -> y", data, pb.E(excess), assume=pb.Range("y", 0, 10)).confidence()

    assert limits(TREATED - pb.minimum(TREATED, 4)).upper == pytest.approx(6 * unseen_share(data), rel=0.1)
    over_baseline = (6 - data.c.mean()) * unseen_share(data)
    for excess in (pb.maximum(TREATED - pb.Var("c"), 4) - 4, pb.maximum(TREATED, pb.Var("c") + 4) - pb.Var("c") - 4):
        assert limits(excess).upper == pytest.approx(over_baseline, rel=0.1)
