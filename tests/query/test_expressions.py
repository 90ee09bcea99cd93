"""The lesser and the greater of two values."""

import numpy as np
import pandas as pd
import pytest

import pyrobound as pb

x, y = pb.Var("x"), pb.Var("y")


def times(rows=1500):
    rng = np.random.default_rng(0)
    z, hidden = rng.integers(2, size=rows), rng.normal(size=rows)
    took = (2 * z + hidden > 1).astype(int)
    return pd.DataFrame({"z": z, "x": took, "y": rng.exponential(1 + took + (hidden > 0))})


def test_a_restricted_mean_has_manskis_bounds_under_an_endless_range():
    data = times()
    query = pb.E(pb.minimum(y.do(x=1), 2))
    found = pb.bound("x -> y; x <-> y", data, query, assume=pb.Range("y", 0, np.inf))
    seen = (data.y.clip(upper=2) * data.x).mean()
    assert (found.lower, found.upper) == pytest.approx((seen, seen + 2 * (1 - data.x.mean())))
    assert found.query == "E[minimum(y(x=1), 2)]"
    assert found.verify()


def test_a_horizon_beyond_the_data_is_reached_under_an_instrument():
    data = times()
    query = pb.E(pb.minimum(y.do(x=1), 1000))
    found = pb.bound("z -> x -> y; x <-> y", data, query, assume=pb.Range("y", 0, np.inf))
    assert found.upper >= 0.9 * 1000 * (1 - data.x[data.z == 1].mean())


def test_the_greater_of_two_binary_outcomes_is_the_event_that_either_holds():
    data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
    asked = [pb.E(pb.maximum(y.do(x=1), y.do(x=0))), pb.P((y.do(x=1) == 1) | (y.do(x=0) == 1))]
    first, second = pb.bound("x -> y", data, asked, counts="n").values()
    assert (first.lower, first.upper) == pytest.approx((second.lower, second.upper))


def test_extremes_need_an_expression_and_are_not_events():
    with pytest.raises(TypeError, match="takes an expression"):
        pb.minimum(pb.E(y), 3)
    with pytest.raises(ValueError, match="not an event"):
        pb.bound("x -> y", times(50), pb.P(pb.minimum(y, 1)))


def test_a_restricted_mean_under_sensitivity_is_the_mean_of_the_clipped_column():
    data, limit, graph = times(), pb.Sensitivity("x", 2), "x -> y; x <-> y"
    found = pb.bound(graph, data, pb.E(pb.minimum(y.do(x=1), 2) - pb.minimum(y.do(x=0), 2)), assume=limit)
    clipped = pb.bound(graph, data.assign(y=data.y.clip(upper=2)), pb.ace("x", "y"), assume=limit)
    assert (found.lower, found.upper) == pytest.approx((clipped.lower, clipped.upper))
    assert found.verify()
