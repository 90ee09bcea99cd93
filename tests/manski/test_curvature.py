import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pyrobound as pb

BOW, Y = "x -> y; x <-> y", pb.Var("y")
RANGES = [pb.Range("y", 0, 1), pb.Range("x", 0, 2)]
CONCAVE, CONVEX, RISING = pb.Concave("y", "x"), pb.Convex("y", "x"), pb.Monotone("y", "x")
SLOPES = {"any": ([], -1e6, 1e6), "rising": ([RISING], 0, 1e6), "slow": ([pb.Lipschitz("y", "x", 0.6)], -0.6, 0.6)}


def by_linear_programme(x, y, weights, signs, least, most):
    """One unit's least and greatest value, over curves on a grid that holds its own dose."""
    grid = np.union1d(np.linspace(0, 2, 9), [x])
    slopes = np.diff(np.eye(len(grid)), axis=0) / np.diff(grid)[:, None]
    rows = np.vstack([slopes, -slopes, *(sign * np.diff(slopes, axis=0) for sign in signs)])
    limits = np.concatenate([np.repeat([most, -least], len(slopes)), np.zeros(len(rows) - 2 * len(slopes))])
    bounds = [(y, y) if at == x and not np.isnan(y) else (0, 1) for at in grid]
    cost = np.array([weights.get(at, 0) for at in grid])
    return [sign * optimize.linprog(sign * cost, rows, limits, bounds=bounds).fun for sign in (1, -1)]


@pytest.mark.parametrize(("signs", "slope"), list(itertools.product([(1,), (-1,), (1, -1)], SLOPES)))
@pytest.mark.parametrize("weights", [{0.75: 1}, {1.5: 1, 0.5: -1}])
def test_the_bounds_are_those_of_a_linear_programme_for_each_unit(signs, slope, weights):
    rng, (shapes, least, most) = np.random.default_rng(0), SLOPES[slope]
    data = pd.DataFrame({"x": [0, 0.2, 0.5, 0.9, 1.3, 1.7, 2], "y": rng.random(7)})
    sharp = np.mean([by_linear_programme(*row, weights, signs, least, most) for row in data.to_numpy()], axis=0)
    query = pb.E(sum(weight * Y.do(x=dose) for dose, weight in weights.items()))
    result = pb.bound(BOW, data, query, assume=[*RANGES, *shapes, *({1: CONCAVE, -1: CONVEX}[each] for each in signs)])
    assert (result.lower, result.upper) == pytest.approx(sharp, abs=1e-7)
    assert result.status == "sharp"


def saturating(rows=1500):
    rng = np.random.default_rng(1)
    u, z = rng.random(rows), rng.integers(2, size=rows)
    x = 0.1 + u + 0.5 * z + 0.4 * rng.random(rows)
    return pd.DataFrame({"z": z, "x": x, "y": (1 - np.exp(-x)) * (0.2 + 0.7 * u)}), 0.55 * (np.exp(-0.5) - np.exp(-1.5))


@pytest.mark.parametrize("graph", [BOW, BOW + "; z -> x"])
def test_witnesses_are_concave_and_rising_at_every_dose(graph):
    data, truth = saturating()
    result = pb.bound(graph, data, pb.ace("x", "y", 1.5, 0.5), assume=[*RANGES, RISING, CONCAVE])
    assert result.lower <= truth <= result.upper
    assert result.verify()
    for end in ("lower", "upper"):
        curves = np.array([result.witness(end).sample(300, do={"x": at}, seed=0)["y"] for at in np.linspace(0, 2, 11)])
        assert curves.min() >= -1e-6
        assert np.diff(curves, axis=0).min() >= -1e-6
        assert np.diff(curves, 2, axis=0).max() <= 1e-6


def test_an_instrument_and_concavity_together_beat_each_alone():
    data, query = saturating()[0], pb.ace("x", "y", 1.5, 0.5)
    both = pb.bound(BOW + "; z -> x", data, query, assume=[*RANGES, RISING, CONCAVE])
    for graph, shapes in ((BOW, [CONCAVE]), (BOW + "; z -> x", [])):
        alone = pb.bound(graph, data, query, assume=[*RANGES, RISING, *shapes])
        assert alone.lower < both.lower < both.upper < alone.upper


def test_convex_is_concave_upside_down_in_any_units():
    data = saturating()[0]
    first = pb.bound(BOW, data, pb.ace("x", "y", 1.5, 0.5), assume=CONCAVE)
    second = pb.bound(BOW, data.assign(x=10 * data.x, y=5 - 100 * data.y), pb.ace("x", "y", 5, 15), assume=CONVEX)
    assert (second.lower, second.upper) == pytest.approx((100 * first.lower, 100 * first.upper))
    assert any("observed range" in each and "shape in x" in each for each in first.assumptions)


def test_a_missing_outcome_allows_any_concave_curve():
    data = pd.DataFrame({"x": [0.2, 0.9, 1.7], "y": [0.3, np.nan, 0.6]})
    sharp = np.mean([by_linear_programme(*row, {1.5: 1, 0.5: -1}, [1], -1e6, 1e6) for row in data.to_numpy()], axis=0)
    result = pb.bound(BOW, data, pb.ace("x", "y", 1.5, 0.5), assume=[*RANGES, CONCAVE])
    assert (result.lower, result.upper) == pytest.approx(sharp)


def test_a_randomised_dose_refutes_the_wrong_curvature():
    rng = np.random.default_rng(0)
    x = rng.integers(3, size=900)
    data = pd.DataFrame({"z": x, "x": x, "y": 0.2 * x**2 + 0.1 * rng.random(900)})
    with pytest.raises(pb.Refuted, match="Concave"):
        pb.bound("z -> x -> y; x <-> y", data, pb.ace("x", "y", 2, 1), assume=[*RANGES, CONCAVE])


def test_what_cannot_be_used_is_refused():
    data, query = saturating(200)[0], pb.ace("x", "y", 1.5, 0.5)
    with pytest.raises(pb.Unused, match="no other parent"):
        pb.bound("x -> {z y}; z -> y; u -> {x z y}", data, query, assume=CONCAVE)
    with pytest.raises(ValueError, match="not one of its parents"):
        pb.bound(BOW, data, query, assume=pb.Concave("x", "y"))
    with pytest.raises(ValueError, match="declare Range"):
        pb.bound(BOW, data.assign(y=data.z), query, assume=CONCAVE)
    with pytest.raises(ValueError, match="cannot be built into them"):
        pb.bound(BOW, data, query, assume=CONCAVE, engine="neural")
    with pytest.raises(ValueError, match="but not Concave"):
        pb.compile(BOW, data, assume=CONCAVE)
