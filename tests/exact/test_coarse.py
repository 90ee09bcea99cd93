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


def test_a_condition_on_a_column_with_gaps_gets_the_trimming_bounds_without_rounding():
    """Each row allows an interval of effects. Rows with gaps join in order of theirs, while that moves an end out."""
    rng = np.random.default_rng(0)
    c, x, y, gap = rng.integers(2, size=500), rng.integers(2, size=500), rng.random(500), rng.random(500) < 0.2
    data = pd.DataFrame({"c": np.where(gap, np.nan, c), "x": x, "y": y})
    query = pb.E(Y.do(x=1) - Y.do(x=0), given=pb.Var("c") == 1)
    result = pb.bound("c -> {x y}; x -> y; x <-> y", data, query, assume=pb.Range("y", 0, 1))

    def greatest(values):
        sure, unsure = values[~gap & (c == 1)], np.append(0, np.sort(values[gap])[::-1])
        return ((sure.sum() + unsure.cumsum()) / (len(sure) + np.arange(len(unsure)))).max()

    most = np.where(x == 1, y, 1 - y)
    assert result.lower <= -greatest(1 - most) + 1e-9 <= result.lower + 0.005
    assert result.upper >= greatest(most) - 1e-9 >= result.upper - 0.005
    assert not any("only some of its values" in note for note in result.notes)


@pytest.mark.parametrize("declared", [[], [pb.Range("y", -9, 9)]])
def test_an_event_in_two_studies_has_the_bounds_of_its_indicator(declared):
    rng = np.random.default_rng(0)
    x, noise = rng.integers(2, size=400), rng.normal(size=400)
    survey, trial = pd.DataFrame({"x": x, "y": 2 * x - 1 + noise}), pd.DataFrame({"x": x, "y": x - 0.5 + 1.4 * noise})
    query = pb.P((Y.do(x=1) > 0) & (Y.do(x=0) <= 0))
    rounded, table = (
        pb.bound(BOW, [pb.Study(change(survey)), pb.Study(change(trial), randomized="x")], query, assume=assume)
        for change, assume in ((pd.DataFrame.copy, declared), (lambda frame: 1 * (frame > 0), []))
    )
    assert rounded.outer.holds(table.outer, 1e-6)
    assert ends(rounded) == pytest.approx(ends(table), abs=0.05)
