"""Shapes on an equation that every unit shares."""

import numpy as np
import pandas as pd
import pytest
from truth import INSTRUMENT, ends

import pyrobound as pb

ACE, X, Y = pb.ace("x", "y", 1, 0), pb.Var("x"), pb.Var("y")


def sample(leak=0.0, rows=5000):
    z, u, noise = np.random.default_rng(0).normal(size=(3, rows))
    x = 1.2 * z + u
    return pd.DataFrame({"z": z, "x": x, "y": 3 * x + leak * z + u + noise})


def wald(frame):
    """The ratio of the reduced form to the first stage, and the first stage."""
    first, reduced = (np.polyfit(frame.z, frame[name], 1)[0] for name in "xy")
    return reduced / first, first


def test_a_slightly_invalid_instrument_gives_the_bounds_of_conley_hansen_and_rossi():
    frame = sample(leak=0.1)
    slope, first = wald(frame)
    result = pb.bound(f"{INSTRUMENT}; z -> y", frame, ACE, assume=[pb.Linear("y"), pb.Lipschitz("y", "z", 0.2)])
    assert ends(result) == pytest.approx((slope - 0.2 / first, slope + 0.2 / first), abs=1e-3)


def test_the_sign_of_the_leak_halves_them():
    frame = sample(leak=0.1)
    slope, first = wald(frame)
    assume = [pb.Linear("y"), pb.Lipschitz("y", "z", 0.2), pb.Monotone("y", "z")]
    result = pb.bound(f"{INSTRUMENT}; z -> y", frame, ACE, assume=assume)
    assert ends(result) == pytest.approx((slope - 0.2 / first, slope), abs=1e-3)


@pytest.mark.parametrize("equation", [pb.Linear("y"), pb.Additive("y")])
@pytest.mark.parametrize("shape", [pb.Monotone("y", "x", increasing=False), pb.Lipschitz("y", "x", 1)])
def test_a_shape_that_the_equation_breaks_is_refuted(equation, shape):
    with pytest.raises(pb.Refuted):
        pb.bound(INSTRUMENT, sample(), ACE, assume=[equation, shape])


@pytest.mark.parametrize("equation", [pb.Linear("y"), pb.Additive("y")])
def test_a_shift_of_every_dose_moves_the_outcome_by_the_slope(equation):
    result = pb.bound(INSTRUMENT, sample(), pb.E(Y.do(x=X + 0.1) - Y), assume=[equation, pb.Monotone("y", "x")])
    assert ends(result) == pytest.approx((0.3, 0.3), abs=0.03)


def test_a_loose_range_leaves_the_interval_of_a_linear_equation_alone():
    bare, ranged = (
        pb.bound(INSTRUMENT, sample(), ACE, assume=[pb.Linear("y"), *more]).confidence()
        for more in ([], [pb.Range("y", -1e4, 1e4)])
    )
    assert (ranged.lower, ranged.upper) == pytest.approx((bare.lower, bare.upper), abs=0.01)
