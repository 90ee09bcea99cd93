"""Which assumptions a solver is given. It knows each only by the restrictions that it adds."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import INSTRUMENT, ends

import pyrobound as pb
from pyrobound.assumptions import OfEquation
from pyrobound.construction import Source
from pyrobound.relaxations import single_studies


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


def test_a_trial_alone_does_without_a_comparison_of_the_treatments_that_units_would_choose():
    frame, y, x = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1]}), pb.Var("y"), pb.Var("x")
    chosen, effect = pb.E(y.do(x=0) * x) <= 0.2, pb.ace("x", "y") >= 0
    source = Source("x -> y; x <-> y", [pb.Study(frame), pb.Study(frame, randomized=["x"])])
    survey, trial = single_studies(source.pose(pb.ace("x", "y"), [chosen, effect]))
    assert len(survey.assumptions) == 2
    assert [each.comparison for each in trial.assumptions] == [effect]
