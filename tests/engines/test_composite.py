"""Conditions and ratios."""

import math

import numpy as np
import pandas as pd
import pytest
import soundness
from scipy.special import expit
from truth import BOW, INSTRUMENT, coin, ends, manski, table, trial

import pyrobound as pb

C, X, Y = map(pb.Var, "cxy")
ACE, PAIR, ADJUSTED = pb.ace("x", "y"), table([[300, 200], [100, 400]], "xy"), "c -> {x y}; x -> y"
RISK_RATIO = pb.E(Y.do(x=1)) / pb.E(Y.do(x=0))


def varied(rows=8000):
    """The effect is 1 + c, and those with a high c are treated more often."""
    rng = np.random.default_rng(0)
    c, noise = rng.normal(size=(2, rows))
    x = coin(rng, expit(c))
    return pd.DataFrame({"c": c, "x": x, "y": 5 + x * (1 + c) + c + noise / 2})


def test_a_ratio_is_bounded_jointly():
    share = pb.E(Y.do(x=1)) / (pb.E(Y.do(x=1)) + pb.E(Y.do(x=0)))
    assert ends(pb.bound(BOW, PAIR, RISK_RATIO, counts="n")) == pytest.approx([0.4 / 0.7, 0.9 / 0.2])
    result = pb.bound(BOW, PAIR, share, counts="n")
    assert (ends(result), result.status) == (pytest.approx([0.4 / 1.1, 0.9 / 1.1]), "sharp")
    assert result.verify()


def test_a_denominator_that_may_vanish_or_change_sign_is_explained():
    vanishing = pb.bound(BOW, table([[500, 0], [100, 400]], "xy"), RISK_RATIO, counts="n")
    assert ends(vanishing) == (pytest.approx(0.8), math.inf)
    assert "may be zero" in vanishing.summary()
    either = pb.bound(BOW, PAIR, 1 / ACE, counts="n")
    assert (ends(either), "either sign" in either.summary()) == ((-math.inf, math.inf), True)


def test_a_condition_that_may_have_probability_zero_is_bounded_where_it_has_not():
    harmed = pb.bound(BOW, PAIR, pb.E(X + Y.do(x=0), given=Y.do(x=1) < Y.do(x=0)), counts="n")
    assert (ends(harmed), harmed.status) == (pytest.approx([1, 2]), "sharp")
    assert "may be zero" in harmed.summary()
    assert harmed.verify()


def test_conditional_effects_on_a_continuous_covariate():
    data = varied()
    asked = {
        "high": (pb.ace("x", "y", given=C > 0), 1 + data.c[data.c > 0].mean()),
        "point": (pb.ace("x", "y", given=C == 0.5), 1.5),
        "treated": (pb.att("x", "y"), 1 + data.c[data.x == 1].mean()),
        "gap": (pb.ace("x", "y", given=C > 0) - pb.ace("x", "y", given=C <= 0), 2 * math.sqrt(2 / math.pi)),
        "ratio": (RISK_RATIO, 6 / 5),
    }
    found = pb.bound(ADJUSTED, data, {name: query for name, (query, _) in asked.items()})
    for name, (_, truth) in asked.items():
        assert ends(found[name]) == pytest.approx([truth] * 2, abs=0.1), name
        assert found[name].status == "estimated", name
        assert found[name].verify(), name
    assert "are used instead" in found["point"].notes[0]


def test_confounded_conditional_effects_keep_the_whole_samples_range():
    data = trial()
    low, high, rows, treated = data.y.min(), data.y.max(), data[data.c > 1], data.y[data.x == 1].mean()
    graph = f"{BOW}; c -> {{x y}}"
    assert ends(pb.bound(graph, data, pb.ace("x", "y", given=C > 1))) == pytest.approx(
        manski(rows.x, rows.y, low, high)
    )
    assert ends(pb.bound(graph, data, pb.att("x", "y"))) == pytest.approx([treated - high, treated - low])


def test_the_compliers_effect_is_walds_ratio_and_allows_continuous_controls():
    data, query, shape = trial(8000), pb.late("x", "y", instrument="z"), pb.Monotone("x", "z")
    wald = data.groupby("z").mean().diff().iloc[1]
    assert ends(pb.bound(INSTRUMENT, data, query, assume=shape)) == pytest.approx([wald.y / wald.x] * 2, abs=0.02)
    kept = data[np.random.default_rng(0).random(8000) < expit(data.c * (2 * data.z - 1))]
    result = pb.bound(f"{INSTRUMENT}; c -> {{z x y}}", kept, query, assume=shape)
    assert (ends(result), result.status) == (pytest.approx([1, 1], abs=0.2), "estimated")
    assert result.verify()


def test_a_time_limit_leaves_a_valid_answer_to_a_ratio():
    result = pb.bound(INSTRUMENT, trial(), pb.att("x", "y"), assume=pb.Monotone("x", "z"), time_limit=0)
    assert (result.status, result.stopped, result.lower < 1 < result.upper) == ("unconverged", "time limit", True)


def test_a_ratio_whose_denominators_witness_does_without_the_outcome_is_bounded():
    _, truth, arguments, options = soundness.continuous(620, 300)
    result = pb.bound(*arguments, **options, seed=620)
    assert result.confidence(0.999).holds(pb.Interval(truth, truth))
    assert "y" in result.witness("lower").columns


def test_the_compliers_effect_scales_with_an_outcome_in_tiny_units():
    rng = np.random.default_rng(2)
    z, (u, noise) = rng.integers(2, size=3000), rng.normal(size=(2, 3000))
    x = 1.0 * (u + 2 * z > 1)
    y, found = np.clip(3 + 0.6 * x + u / 2 + noise / 2, 1, 5), []
    for unit in (1, 1e-6):
        data, query = pd.DataFrame({"z": z, "x": x, "y": unit * y}), pb.late("x", "y", instrument="z")
        result = pb.bound("z -> x -> y; x <-> y", data, query, engine="adversarial")
        found.append([result.lower / unit, result.upper / unit])
    assert found[1] == pytest.approx(found[0], abs=0.01)
