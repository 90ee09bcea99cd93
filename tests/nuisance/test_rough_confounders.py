import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import coin, ends

import pyrobound as pb


def confounded(kind, rng):
    if kind == "region codes":
        c = rng.integers(60, size=5000)
        push = rng.normal(size=60)[c]
    else:
        c = rng.random(5000)
        push = np.sin(40 * c)
    return c, push, coin(rng, expit(1.5 * push))


@pytest.mark.parametrize("kind", ["region codes", "fast wave"])
def test_a_confounder_that_acts_roughly_is_still_adjusted_for(kind):
    rng = np.random.default_rng(0)
    c, push, x = confounded(kind, rng)
    data = pd.DataFrame({"c": c, "x": x, "y": x + push + 0.3 * rng.normal(size=len(x))})
    assert ends(pb.bound("c -> {x y}; x -> y", data, pb.ace("x", "y"))) == pytest.approx([1, 1], abs=0.05)


def test_an_instrument_is_reweighted_by_a_control_that_acts_roughly():
    rng = np.random.default_rng(0)
    c, push, z = confounded("fast wave", rng)
    data = pd.DataFrame({"c": c, "z": z, "x": z, "y": coin(rng, 0.5 + 0.45 * push)})
    result = pb.bound("c -> {z y}; z -> x -> y; x <-> y", data, pb.ace("x", "y"))
    assert ends(result) == pytest.approx([0, 0], abs=0.05)
