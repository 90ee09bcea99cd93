import math
import pickle

import numpy as np
import pandas as pd
import pytest
from curves import DESIGNS
from truth import INSTRUMENT

import pyrobound as pb

ADDITIVE, ACE = pb.Additive("y"), pb.ace("x", "y", 1, 0)


def holds(result, truth, widest):
    lower, upper = result.confidence()
    return lower < truth < upper < lower + widest


@pytest.mark.parametrize(
    ("name", "widest"),
    [("root", 1.5), ("saturation", 2), ("kink", 2.5), ("zeros", 2), ("weak", 6), ("ten_instruments", 2)],
)
def test_the_interval_holds_for_curves_that_are_no_polynomials(name, widest):
    design, rng = DESIGNS[name], np.random.default_rng(1)
    truth, found = design.truth, np.array([design.additive(design.draw(rng)).confidence() for _ in range(6)])
    assert ((found[:, 0] < truth) & (truth < found[:, 1])).all()
    assert np.median(np.diff(found)) < widest


@pytest.mark.parametrize(
    ("name", "widest"),
    [("dose_by_covariate", 4), ("dose_and_product", 2), ("binary_and_rule", 0.7), ("effect_by_product", 0.6)],
)
def test_parents_may_interact(name, widest):
    design, rng = DESIGNS[name], np.random.default_rng(1)
    assert sum(holds(design.additive(design.draw(rng)), design.truth, widest) for _ in range(4)) >= 3


def test_a_kink_that_is_finer_than_the_terms_is_allowed_for():
    x, noise = np.random.default_rng(0).normal(size=(2, 5000))
    data = pd.DataFrame({"x": x, "y": 3 * np.abs(x) + 0.1 * noise})
    assert holds(pb.bound("x -> y", data, pb.E(pb.Var("y").do(x=0)), assume=ADDITIVE), 0, 1.5)


def test_the_interval_holds_when_clusters_share_their_instrument():
    design, rng = DESIGNS["forty_clusters"], np.random.default_rng(0)
    assert all(holds(design.additive(design.draw(rng)), design.truth, math.inf) for _ in range(6))


def strata(complying, rows=8000):
    """The effect is 4 where c and d are both true, and 0 elsewhere."""
    z, c, d, u = np.random.default_rng(0).normal(size=(4, rows))
    z, c, d = z > 0, c > 0, d > 0
    x = np.where(complying(c, d), z + 0.5 * u > 0.5, u > 0)
    data = pd.DataFrame({"z": z, "c": c, "d": d, "x": x, "y": 4 * (x & c & d) + u})
    return pb.bound("{c d} -> {z x y}; " + INSTRUMENT, data, pb.ace("x", "y"), assume=ADDITIVE)


def test_discrete_parents_get_a_term_for_every_cell():
    assert holds(strata(lambda c, d: c | ~c), 1, 0.3)


def test_a_stratum_in_which_the_instrument_does_nothing_is_not_filled_in_from_the_others():
    with pytest.raises(pb.Unused, match="fail the rank condition"):
        strata(lambda c, d: ~(c & d))


def test_a_confounded_parent_that_is_not_moved_is_controlled_for():
    z, c, u, noise = np.random.default_rng(0).normal(size=(4, 3000))
    c, x = c + u, z + c + u + 0.3 * noise
    data = pd.DataFrame({"z": z, "c": c, "x": x, "y": x * (1 + c) + u})
    assert holds(pb.bound("c -> {x y}; c <-> y; " + INSTRUMENT, data, ACE, assume=ADDITIVE), 1, 1)


def test_instruments_that_disagree_refute_a_discrete_equation():
    rng = np.random.default_rng(0)
    z, u = rng.integers(3, size=3000), rng.normal(size=3000)
    x = 1 * (z + u > 1)
    with pytest.raises(pb.Refuted, match="no function leaves a residual"):
        pb.bound(INSTRUMENT, pd.DataFrame({"z": z, "x": x, "y": x + u + (z == 1)}), ACE, assume=ADDITIVE)


def test_a_result_with_learnt_covariates_can_be_pickled_and_verified():
    design = DESIGNS["binary_and_rule"]
    result = design.additive(design.draw(np.random.default_rng(0)))
    assert result.verify()
    assert pickle.loads(pickle.dumps(result)).confidence() == result.confidence()
