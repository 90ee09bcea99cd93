import numpy as np
import pytest
from against_dualbounds import QUERIES, draw, sharp

import pyrobound as pb

GRAPH = "{c0 c1} -> {x y}; x -> y"


@pytest.mark.parametrize(
    ("name", "binary", "slack"), [("helped", False, 0.05), ("helped", True, 0.03), ("squared", False, 0.45)]
)
def test_the_bounds_are_those_of_the_closed_form_at_each_value_of_the_covariates(name, binary, slack):
    shape = 2, False, binary, False
    result = pb.bound(GRAPH, draw(np.random.default_rng(0), 4000, name, *shape), QUERIES[name])
    truth = sharp(name, *shape)
    assert [result.lower, result.upper] == pytest.approx(truth, abs=slack)
    assert result.confidence(0.999).holds(pb.Interval(*truth))
    assert result.verify()


def test_a_confounded_treatment_gets_no_such_bounds():
    data = draw(np.random.default_rng(0), 1000, "helped", 2, False, False, False)
    result = pb.bound(f"{GRAPH}; x <-> y", data, QUERIES["helped"])
    assert (result.lower, result.upper) == pytest.approx((0, 1), abs=0.002)
