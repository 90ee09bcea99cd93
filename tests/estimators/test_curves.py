import numpy as np
import pandas as pd
import pytest

from pyrobound.estimators import series, two_stage


def sample(curve, rows=4000, seed=0):
    z, c, u, noise = np.random.default_rng(seed).normal(size=(4, rows))
    x = z + 0.3 * c + 0.5 * u
    return pd.DataFrame({"z": z, "c": c, "x": x, "y": curve(x) + c**2 + u + 0.3 * noise})


@pytest.mark.parametrize("curve", [np.square, np.positive, lambda x: np.sin(1.5 * x)])
def test_the_curve_is_found_despite_confounding(curve):
    found = series(sample(curve), "x", "y", "z", "c").to_frame([-1.5, -0.5, 0, 1], level=0.999)
    truth = curve(found.index.to_numpy()) + 1
    assert ((found.lower < truth) & (truth < found.upper)).all()
    assert found.standard_error.max() < 0.4


def test_a_straighter_truth_gets_a_larger_penalty():
    straight, bent = (series(sample(curve), "x", "y", "z", "c") for curve in (np.positive, lambda x: np.sin(2 * x)))
    assert straight.penalty > 20 * bent.penalty


def test_an_overwhelming_penalty_leaves_two_stage_least_squares():
    data = sample(np.square).assign(z=lambda frame: pd.qcut(frame.z, list(np.linspace(0, 1, 6)), labels=list("abcde")))
    line = series(data, "x", "y", "z", penalty=1e9).effect(1, 0)
    assert line.value == pytest.approx(two_stage(data, "x", "y", "z").value, abs=2e-3)


@pytest.mark.parametrize("penalty", [None, 1e3])
def test_intervals_hold_at_a_kink_whatever_the_penalty(penalty):
    found = [series(sample(np.abs, 1000, seed), "x", "y", "z", "c", penalty=penalty).effect(1, 0) for seed in range(20)]
    assert sum(each.confidence().lower < 1 < each.confidence().upper for each in found) >= 18


def test_an_effect_that_differs_with_a_control_is_averaged_over_it():
    data = sample(np.zeros_like).eval("y = y + x * c ** 2")
    found = series(data, "x", "y", "z", "c").effect(1, 0)
    assert abs(found.value - 1) < 2 * found.standard_error < 0.6


def test_a_useless_instrument_gives_an_infinite_standard_error():
    data = sample(np.square, 1000).assign(z=lambda frame: np.roll(frame.z, 1))
    assert series(data, "x", "y", "z").effect(1, 0).standard_error == np.inf


def test_a_binary_treatment_gives_the_wald_estimate():
    data = sample(np.positive).eval("z = z > 0\nx = 1 * (x > 0)")
    assert series(data, "x", "y", "z").effect(1, 0).value == pytest.approx(two_stage(data, "x", "y", "z").value)


def test_counts_are_repeated_rows_and_units_do_not_matter():
    data = sample(np.square, 500).assign(n=[1, 3] * 250)
    one = series(data, "x", "y", "z", "c", counts="n").effect(1, 0)
    long = data.loc[data.index.repeat(data.n)].eval("x = 1000 * x + 5\ny = y / 100")
    other = series(long, "x", "y", "z", "c").effect(1005, 5)
    assert (one.value, one.standard_error) == pytest.approx((100 * other.value, 100 * other.standard_error), rel=1e-4)


def test_what_the_data_cannot_give_is_refused():
    data = sample(np.square, 300)
    with pytest.raises(ValueError, match="outside the data"):
        series(data, "x", "y", "z").mean(50)
    with pytest.raises(ValueError, match="too few values"):
        series(data.assign(z=data.z > 0), "x", "y", "z")
