"""Assumptions, instruments and covariates at once, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import BOW, INSTRUMENT, ends

import pyrobound as pb

X, Y, C = pb.Var("x"), pb.Var("y"), pb.Var("c")
ACE, UNIT = pb.ace("x", "y"), pb.Range("y", 0, 1)
CONTROLLED = f"{INSTRUMENT}; c -> {{z x y}}"


def offered(rows=6000, one_sided=False, effect=0.8):
    rng = np.random.default_rng(0)
    c, u = rng.normal(size=(2, rows))
    z, rank = 1.0 * (rng.random(rows) < expit(c / 2)), rng.random(rows)
    never, always = (1.0 * (rank < expit(3 * offer - 1.5 + u)) for offer in (0, 1))
    x = np.where(z, always, 0 if one_sided else never)
    y0, y1 = (expit(c + u + effect * dose) for dose in (0, 1))
    return pd.DataFrame({"c": c, "z": z, "x": x, "y": np.where(x, y1, y0)}), y0, y1


def test_an_instrument_and_a_limit_on_the_slope_together_pin_a_dose():
    """y = (x + u) / 2 has a slope of a half, so each row's y(0.5) is within |x - 0.5| / 2 of its own y."""
    rng = np.random.default_rng(0)
    z, u = rng.integers(3, size=6000), rng.random(6000)
    x = z * 0.45 + u / 10
    frame, query = pd.DataFrame({"z": z, "x": x, "y": (x + u) / 2}), pb.E(Y.do(x=0.5))
    result = pb.bound(INSTRUMENT, frame, query, assume=[UNIT, pb.Lipschitz("y", "x", 0.5)])
    reach = np.abs(x - 0.5)[z == 1].mean() / 2
    assert ends(result) == pytest.approx((0.5 - reach, 0.5 + reach), abs=0.015)


def test_under_monotone_the_share_helped_has_the_bounds_of_the_average_effect():
    frame, y0, y1 = offered()
    rank = np.random.default_rng(1).random(len(frame))
    frame["y"] = 1 * (rank < frame.y)
    helped, effect = (pb.bound(CONTROLLED, frame, q, assume=pb.Monotone("y", "x")) for q in (pb.pns("x", "y"), ACE))
    assert ends(helped) == pytest.approx(ends(effect), abs=0.01)
    assert helped.confidence().lower <= (y1 - y0).mean() <= helped.upper < 0.65


@pytest.mark.parametrize("query", [pb.att("x", "y"), pb.late("x", "y", instrument="z")])
def test_where_no_one_is_treated_unoffered_the_effect_on_the_treated_is_a_point(query):
    frame, y0, y1 = offered(one_sided=True)
    result = pb.bound(CONTROLLED, frame, query, assume=UNIT)
    assert result.upper - result.lower < 0.005
    assert result.lower == pytest.approx((y1 - y0)[frame.x == 1].mean(), abs=0.02)


def test_a_treatment_rule_keeps_monotone():
    frame, y0, y1 = offered()
    result = pb.bound(CONTROLLED, frame, pb.E(Y.do(x=C > 0) - Y.do(x=0)), assume=[UNIT, pb.Monotone("y", "x")])
    bare = pb.bound(CONTROLLED, frame, pb.E(Y.do(x=C > 0) - Y.do(x=0)), assume=UNIT)
    assert bare.lower < 0 < result.lower <= ((y1 - y0) * (frame.c > 0)).mean() <= result.upper


@pytest.mark.parametrize("end", ["lower", "upper"])
def test_a_witness_obeys_every_shape(end):
    frame, _, _ = offered()
    shapes = [UNIT, pb.Monotone("y", "x"), pb.Lipschitz("y", "x", 0.25), pb.Monotone("x", "z")]
    result = pb.bound(CONTROLLED, frame, ACE, assume=shapes)
    witness = result.witness(end)
    gain = witness.sample(4000, do={"x": 1}, seed=0).y - witness.sample(4000, do={"x": 0}, seed=0).y
    taken = witness.sample(4000, do={"z": 1}, seed=0).x - witness.sample(4000, do={"z": 0}, seed=0).x
    assert gain.between(-1e-6, 0.25 + 1e-6).all()
    assert (taken >= 0).all()
    assert gain.mean() == pytest.approx(getattr(result.inner, end), abs=0.01)


def test_monotone_selection_bounds_an_outcome_that_has_no_range():
    """Manski and Pepper (2000): the effect is at most the difference in means."""
    frame, _, _ = offered()
    selection = [pb.E(Y.do(x=dose), given=X == 1) >= pb.E(Y.do(x=dose), given=X == 0) for dose in (0, 1)]
    assume = [pb.Range("y", -np.inf, np.inf), pb.Monotone("y", "x"), *selection]
    result = pb.bound(BOW, frame[["x", "y"]], ACE, assume=assume)
    assert ends(result) == pytest.approx((0, frame.groupby("x").y.mean().diff().iloc[1]), abs=0.005)


def test_a_shape_on_an_instruments_direct_edge_narrows_the_bounds():
    frame, _, _ = offered()
    leaky, data = f"{INSTRUMENT}; z -> y", frame[["z", "x", "y"]]
    valid, free = (pb.bound(graph, data, ACE, assume=UNIT) for graph in (INSTRUMENT, leaky))
    slight = pb.bound(leaky, data, ACE, assume=[UNIT, pb.Lipschitz("y", "z", 0.02)])
    assert free.lower + 0.1 < slight.lower <= valid.lower + 0.01
    assert valid.upper - 0.01 <= slight.upper < free.upper - 0.1


def test_slack_lists_only_the_assumptions_that_did_not_bind():
    frame = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [300, 200, 100, 400]})
    result = pb.bound(BOW, frame, ACE, assume=[pb.Monotone("y", "x"), pb.E(Y.do(x=1)) <= 0.95], counts="n")
    assert ends(result) == pytest.approx((0, 0.7))
    assert result.slack == (str(pb.E(Y.do(x=1)) <= 0.95),)
