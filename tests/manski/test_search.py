import math

import numpy as np
import pandas as pd
import pytest
from truth import BOW, INSTRUMENT, ends

import pyrobound as pb

X, Y = pb.Var("x"), pb.Var("y")


def doses(rows=6000, seed=0):
    z, hidden, first, second = np.random.default_rng(seed).normal(size=(4, rows))
    x = z + 0.7 * hidden + 0.3 * first
    return pd.DataFrame({"z": z, "x": x, "y": np.sin(x) + 0.2 * x**2 - hidden + 0.3 * second})


def test_limits_on_slopes_give_their_closed_forms():
    data, mean = doses(), pb.E(Y.do(x=0.5))
    low, high, reach = data.y.min(), data.y.max(), 2 * (data.x - 0.5).abs()
    rising = np.where(data.x <= 0.5, data.y, low).mean(), np.where(data.x >= 0.5, data.y, high).mean()
    gentle = (data.y - reach).clip(low).mean(), (data.y + reach).clip(upper=high).mean()
    assert ends(pb.bound(BOW, data, mean, assume=pb.Monotone("y", "x"))) == pytest.approx(rising)
    assert ends(pb.bound(BOW, data, mean, assume=pb.Lipschitz("y", "x", 2))) == pytest.approx(gentle)


def test_a_shift_of_every_dose_is_limited_by_the_slope_alone():
    claims = [pb.Range("y"), pb.Lipschitz("y", "x", 2), pb.Monotone("y", "x")]
    result = pb.bound(BOW, doses(), pb.E(Y.do(x=X + 0.25) - Y), assume=claims)
    assert (ends(result), result.status, bool(result.verify())) == (pytest.approx([0, 0.5]), "sharp", True)


def test_slopes_chain_through_a_mediator():
    data, claims = doses(), [pb.Range("x"), pb.Range("y"), pb.Lipschitz("x", "z", 3), pb.Lipschitz("y", "x", 2)]
    result = pb.bound("z -> x -> y; u -> {z x y}", data, pb.ace("z", "y", 1, 0), assume=claims)
    assert ends(result) == pytest.approx([-6, 6])


@pytest.mark.parametrize("seed", range(3))
def test_an_additive_equation_is_traced_by_a_continuous_instrument(seed):
    result = pb.bound(INSTRUMENT, doses(seed=seed), pb.ace("x", "y", 1.5, -0.5), assume=pb.Additive("y"))
    truth, (lower, upper) = math.sin(1.5) + math.sin(0.5) + 0.4, result.confidence()
    assert (ends(result), result.status) == (pytest.approx([truth] * 2, abs=0.25), "estimated")
    assert lower < truth < upper
    assert result.verify()


def test_an_additive_equation_does_not_depend_on_units():
    data, query = doses(), pb.ace("x", "y", 1, 0)
    scaled = pb.bound(
        INSTRUMENT, data * [1e-3, 100, 1e4] + [7, 5, 1e6], pb.ace("x", "y", 105, 5), assume=pb.Additive("y")
    )
    assert np.divide(ends(scaled), 1e4) == pytest.approx(
        ends(pb.bound(INSTRUMENT, data, query, assume=pb.Additive("y"))), abs=1e-4
    )


@pytest.mark.parametrize("weaken", [lambda z: z > 0, lambda z: np.roll(z, 1)], ids=["binary", "useless"])
def test_an_instrument_that_cannot_trace_a_curve_gives_no_confident_answer(weaken):
    data = doses().assign(z=lambda frame: weaken(frame.z))
    with pytest.raises(pb.Unused, match=r"Additive.* cannot be used, because .*instruments"):
        pb.bound(INSTRUMENT, data, pb.ace("x", "y", 1, 0), assume=pb.Additive("y"))


@pytest.mark.parametrize("as_vector", [True, False])
def test_a_treatment_of_twenty_dimensions_is_recovered_under_linearity(as_vector):
    rng, names = np.random.default_rng(0), [f"x[{place}]" for place in range(20)]
    z, hidden, slopes = rng.normal(size=(8000, 20)), rng.normal(size=(8000, 1)), rng.normal(size=20)
    x = z @ (np.eye(20) + 0.05 * rng.normal(size=(20, 20))) + hidden + 0.3 * rng.normal(size=z.shape)
    data = pd.DataFrame(np.hstack([z, x]), columns=[name.replace("x", "z") for name in names] + names)
    data["y"], dose = x @ slopes + 2 * hidden[:, 0], np.full(20, 0.5)
    result = pb.bound(INSTRUMENT, data, pb.ace("x" if as_vector else names, "y", dose, 0 * dose), assume=pb.Linear("y"))
    assert (ends(result), result.status) == (pytest.approx([slopes @ dose] * 2, abs=0.15), "estimated")
