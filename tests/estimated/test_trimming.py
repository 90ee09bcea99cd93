"""Lee's bounds with covariates, against their closed form for normal outcomes."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import pyrobound as pb
from pyrobound.construction import Source
from pyrobound.estimated.trimming import Trimming
from pyrobound.solution import Unsuitable

GRAPH, S = "c -> {x s y}; x -> {s y}; s <-> y", pb.Var("s")
ALWAYS = S.do(x=0) & S.do(x=1)


def sample(rows):
    rng = np.random.default_rng(0)
    c = rng.normal(size=rows)
    x, chances, spread = 1 * (rng.random(rows) < expit(c / 2)), expit(c / 2 + np.array([[0], [1]])), 1 + (c > 0)
    seen, y = rng.random(rows) < np.choose(x, chances), 2 * np.abs(c) + x + spread * rng.normal(size=rows)
    reach = np.mean(spread * chances[1] * stats.norm.pdf(stats.norm.ppf(chances[0] / chances[1]))) / chances[0].mean()
    return pd.DataFrame({"c": c, "x": x, "s": 1 * seen, "y": np.where(seen, y, np.nan)}), reach


def test_the_bounds_are_lees_whichever_level_is_seen_more():
    data, reach = sample(6000)
    found = pb.bound(GRAPH, data, pb.ace("x", "y", given=ALWAYS), assume=pb.Monotone("s", "x"))
    assert (found.lower, found.upper) == pytest.approx((1 - reach, 1 + reach), abs=0.13)
    assert found.verify()
    falling = pb.Monotone("s", "x", increasing=False)
    other = pb.bound(GRAPH, data.assign(x=1 - data.x), pb.ace("x", "y", given=ALWAYS), assume=falling)
    assert (-other.upper, -other.lower) == pytest.approx((found.lower, found.upper), abs=0.02)
    assert -np.array(other.confidence())[::-1] == pytest.approx(found.confidence(), abs=0.02)


@pytest.mark.parametrize(
    ("graph", "assume"),
    [
        (GRAPH, []),
        (GRAPH + "; x <-> y", [pb.Monotone("s", "x")]),
        (GRAPH, [pb.Monotone("s", "x"), pb.Monotone("y", "x")]),
    ],
)
def test_a_problem_that_says_more_or_less_is_left_to_the_programme(graph, assume):
    with pytest.raises(Unsuitable):
        Trimming.of(Source(graph, sample(200)[0]).pose(pb.ace("x", "y", given=ALWAYS), assume))
