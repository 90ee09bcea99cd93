"""Solvers know an assumption only by the restrictions that it adds."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import INSTRUMENT, ends

import pyrobound as pb
from pyrobound.assumptions import OfEquation


@dataclass(frozen=True)
class RisesGently(OfEquation):
    def restrict(self, restrictions):
        return replace(restrictions, slopes={**restrictions.slopes, (self.variable, "x"): (0.0, 0.25)})


def test_a_class_that_no_solver_has_heard_of_gives_what_its_restrictions_do():
    rng = np.random.default_rng(0)
    z, (u, noise) = rng.integers(2, size=3000), rng.normal(size=(2, 3000))
    x = 1.0 * (z + u > 0.5)
    data, effect = pd.DataFrame({"z": z, "x": x, "y": expit(x / 2 + u + noise)}), pb.ace("x", "y")
    known = pb.bound(INSTRUMENT, data, effect, assume=[pb.Monotone("y", "x"), pb.Lipschitz("y", "x", 0.25)])
    assert ends(pb.bound(INSTRUMENT, data, effect, assume=RisesGently("y"))) == pytest.approx(ends(known))
    assert known.upper < pb.bound(INSTRUMENT, data, effect).upper - 0.1
