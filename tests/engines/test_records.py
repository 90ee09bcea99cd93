"""A few damaged rows cost about their share, and never an assumption or a covariate."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import INSTRUMENT, ends

import pyrobound as pb

ACE, ROWS = pb.ace("x", "y", 1, 0), 4000
ADJUSTED = "c -> {x y}; x -> y"
PROBLEMS = {
    "adjustment": (ADJUSTED, []),
    "sensitivity": (f"{ADJUSTED}; x <-> y", [pb.Sensitivity("x", 1.5)]),
    "instrument": (f"{ADJUSTED}; x <-> y; z -> x", [pb.Monotone("y", "x")]),
}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    c, noise = rng.normal(size=(2, ROWS))
    z = 1.0 * rng.integers(2, size=ROWS)
    x = 1.0 * (rng.random(ROWS) < expit(c + 2 * z - 1))
    return pd.DataFrame({"c": c, "z": z, "x": x, "y": expit(c + x + noise)})


@pytest.mark.parametrize("column", ["c", "x", "y"])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_one_missing_cell_changes_next_to_nothing(frame, problem, column):
    graph, assume = PROBLEMS[problem]
    damaged = frame.assign(**{column: frame[column].mask(frame.index == 7)})
    whole, found = (pb.bound(graph, data, ACE, assume=[pb.Range("y", 0, 1), *assume]) for data in (frame, damaged))
    assert ends(found) == pytest.approx(ends(whole), abs=0.015)


def test_outcomes_that_go_missing_when_they_are_high_leave_the_full_answer_inside(frame):
    hidden = frame.assign(y=frame.y.mask((frame.x == 1) & (frame.y > frame.y.quantile(0.98))))
    whole, found = (pb.bound(ADJUSTED, data, ACE, assume=pb.Range("y", 0, 1)) for data in (frame, hidden))
    assert found.lower < whole.lower - 0.01
    assert whole.upper <= found.upper + 0.003
    assert found.upper - found.lower < 0.05


@pytest.mark.parametrize("column", ["x", "y", "z"])
def test_a_missing_cell_does_not_set_linear_aside(column):
    rng = np.random.default_rng(0)
    z, u, noise = rng.normal(size=(3, ROWS))
    whole = pd.DataFrame({"z": z, "x": z + u, "y": 3 * (z + u) + u + noise})
    damaged = whole.assign(**{column: whole[column].mask(whole.index == 7)})
    result = pb.bound(INSTRUMENT, damaged, ACE, assume=pb.Linear("y"))
    slope = np.cov(z, whole.y)[0, 1] / np.cov(z, whole.x)[0, 1]
    assert slope - 0.05 < result.lower <= slope <= result.upper < slope + 0.05


def test_records_that_break_a_shape_refute_it_only_if_their_damage_cannot_explain_that(frame):
    graph, assume = f"{ADJUSTED}; x <-> y; z -> x", [pb.Range("y", 0, 1), pb.Monotone("x", "z", increasing=False)]
    with pytest.raises(pb.Refuted):
        pb.bound(graph, frame.assign(c=frame.c.mask(frame.index == 7)), ACE, assume=assume)
    # If a quarter of the treatments may be wrong, the instrument may have no effect on them.
    result = pb.bound(graph, frame, ACE, assume=[*assume, pb.Mismeasured("x", 0.25)])
    assert result.lower < 0 < result.upper


X, M, Y = map(pb.Var, "xmy")
IDENTIFIED = {
    "front door": ("x -> m -> y; x <-> y", ACE),
    "continuous dose": ("c -> {m y}; m -> y", pb.E(Y.do(m=M / 2))),
    "direct effect": ("c -> {x m y}; x -> {m y}; m -> y", pb.E(Y.do(x=1, m=M.do(x=0))) - pb.E(Y.do(x=0))),
    "share helped": (ADJUSTED, pb.P(Y.do(x=1) > Y.do(x=0))),
}


@pytest.mark.parametrize("problem", IDENTIFIED)
def test_identified_queries_price_the_rows_that_were_lost_for_their_outcomes(frame, problem):
    graph, query = IDENTIFIED[problem]
    m = frame.x + np.random.default_rng(1).normal(size=ROWS)
    frame = frame.assign(m=m, y=expit(frame.c + m))
    whole, column = pb.bound(graph, frame, query), "m" if problem == "continuous dose" else "x"
    for lost, most in ((2, 0.06), (120, np.inf)):
        highest = frame.index.isin(frame.y[frame.x == 1].nlargest(lost).index)
        found = pb.bound(graph, frame.assign(**{column: frame[column].mask(highest)}), query)
        assert whole.lower - most < found.lower < whole.lower + 0.005
        assert whole.upper - 0.005 < found.upper < whole.upper + most


@pytest.fixture(scope="module")
def front_door():
    """Under x=1, y passes 10 with probability 0.82 * 0.15."""
    rng = np.random.default_rng(0)
    u, w, noise = rng.normal(size=(3, 3000))
    x = 1.0 * (u + rng.normal(size=3000) > 0)
    m = 1.0 * (rng.random(3000) < 0.8 * x + 0.02)
    y = u + w + noise + 20 * m * (rng.random(3000) < 0.15)
    return pd.DataFrame({"w": w, "x": x, "m": m, "y": y})


@pytest.mark.parametrize("column", ["w", "y"])
def test_an_event_that_only_damaged_rows_had_is_allowed_for(front_door, column):
    data = front_door.assign(**{column: front_door[column].mask(front_door.y > 10)})
    result = pb.bound("x -> m -> y; x <-> y; w -> y", data, pb.P(Y.do(x=1) > 10), assume=pb.Range("y", -30, 30))
    assert result.lower - 0.02 < 0.123 < result.upper + 0.02  # two standard errors


def test_missing_outcomes_behind_a_front_door_claim_only_what_the_witnesses_attain(front_door):
    data = front_door.assign(y=front_door.y.mask(front_door.index < 10))
    result = pb.bound("x -> m -> y; x <-> y", data, ACE, assume=pb.Range("y", -30, 30))
    assert result.status == "certified"
    assert result.verify()


def test_damage_that_takes_the_rows_near_a_dose_hides_no_peak_there():
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=ROWS), rng.uniform(0, 10, ROWS)
    y = 3 * np.exp(-(((x - 5) / 0.15) ** 2)) + np.tanh(w) + rng.uniform(-0.5, 0.5, ROWS)
    data = pd.DataFrame({"w": np.where(abs(x - 5) < 0.25, np.nan, w), "x": x, "y": y})
    assert pb.bound("w -> {x y}; x -> y", data, pb.E(Y.do(x=5)), assume=pb.Range("y", -2, 5)).upper > 3
