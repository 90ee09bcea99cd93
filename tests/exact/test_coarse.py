import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from truth import BOW, INSTRUMENT, ends

import pyrobound as pb

Y = pb.Var("y")


def test_the_share_who_benefit_in_a_trial_matches_makarov():
    x, noise = np.random.default_rng(0).integers(2, size=8000), np.random.default_rng(1).normal(size=8000)
    result = pb.bound("x -> y", pd.DataFrame({"x": x, "y": x + noise}), pb.P(Y.do(x=1) > Y.do(x=0)))
    assert ends(result) == pytest.approx([2 * stats.norm.cdf(0.5) - 1, 1], abs=0.035)
    assert result.verify()


def test_a_useless_instrument_does_not_narrow_the_bounds_by_its_noise():
    claims, gains = [pb.Range("y", 0, 1), pb.Monotone("y", "x")], []
    for rng in map(np.random.default_rng, range(4)):
        hidden, noise = rng.normal(size=(2, 5000))
        data = pd.DataFrame({"z": rng.integers(2, size=5000), "x": hidden > 0, "y": expit(2 * hidden + noise)})
        narrow, wide = (ends(pb.bound(graph, data, pb.ace("x", "y"), assume=claims)) for graph in (INSTRUMENT, BOW))
        gains.append(np.abs(np.subtract(narrow, wide)))
    assert np.mean(gains) < 0.008
