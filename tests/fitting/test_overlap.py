import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import coin, ends, table

import pyrobound as pb

BACK_DOOR, UNIT = "c -> x -> y; c -> y", pb.Range("y", 0, 1)


@pytest.mark.parametrize("engine", ["exact", "adversarial"])
def test_an_empty_cell_leaves_its_outcome_open(engine):
    data = table([[[30, 10], [10, 30]], [[0, 0], [5, 15]]], "cxy")
    known = 0.8 * (0.75 - 0.25) + 0.2 * 0.75
    result = pb.bound(BACK_DOOR, data, pb.ace("x", "y"), counts="n", engine=engine)
    assert ends(result) == pytest.approx([known - 0.2, known])
    assert result.inner == pytest.approx(ends(result))


@pytest.mark.parametrize("rows", [600, 5000])
def test_nothing_is_extrapolated_to_where_everyone_is_treated(rows):
    rng = np.random.default_rng(0)
    c = rng.random(rows)
    x = np.where(c > 0.7, 1, coin(rng, np.full(rows, 0.5)))
    data = pd.DataFrame({"c": c, "x": x, "y": 0.3 + 0.2 * x + 0.1 * rng.random(rows)})
    result = pb.bound(BACK_DOOR, data, pb.ace("x", "y"), assume=UNIT)
    known = 0.7 * 0.2 + 0.3 * 0.55
    assert ends(result) == pytest.approx([known - 0.3, known], abs=0.04)
    assert "Nothing is extrapolated" in result.notes[0]


@pytest.mark.parametrize("dose", [0.5, 1.5])
def test_a_dose_in_a_gap_or_beyond_the_data_leaves_its_arm_open(dose):
    rng = np.random.default_rng(0)
    x = 0.2 * rng.random(2000) + 0.8 * coin(rng, np.full(2000, 0.5))
    data = pd.DataFrame({"x": x, "y": expit(x + 0.1 * rng.normal(size=2000))})
    result = pb.bound("x -> y", data, pb.ace("x", "y", dose, 0.1), assume=[UNIT, pb.Range("x", 0, 2)])
    assert ends(result) == pytest.approx([-expit(0.1), 1 - expit(0.1)], abs=0.01)
