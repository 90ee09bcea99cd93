"""Regressions that nearby events borrow, against the normal distribution function."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from truth import read_data

from pyrobound.estimated.localized import localized
from pyrobound.fitting.regressions import fit_distribution
from pyrobound.fitting.scores import Adjusted, Propensity
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.problem import Trials

SETTINGS = CrossFitting(repeats=1)


def table(seed=0, rows=2000):
    c, noise, draw = np.random.default_rng(seed).normal(size=(3, rows))
    x = 1 * (draw < c / 2)
    frame = pd.DataFrame({"c": c, "x": x, "y": x + c + noise})
    return read_data(frame, list(frame))


def adjusted(data, event):
    return Adjusted(Propensity(data, "x", ("c",), SETTINGS), 1.0 * event, np.ones(len(data)), {1.0: 1.0})


@pytest.fixture(scope="module")
def data():
    return table()


@pytest.fixture
def trials(data):
    found = Trials()
    localized(adjusted(data, data.values["y"] <= 1), found)
    return found


@pytest.mark.parametrize("cut", [0.75, 1.25])
def test_a_nearby_event_borrows_a_regression_that_is_near_the_truth(data, trials, cut):
    found = localized(adjusted(data, data.values["y"] <= cut), trials)
    error = found.fits[1.0][1] - special.ndtr(cut - 1 - data.values["c"])
    assert len(trials.pilots) == 1
    assert np.sqrt(np.mean(error**2)) < 0.045  # unshifted, it would be off by 0.07
    assert data.weight @ found.scores == pytest.approx(special.ndtr((cut - 1) / np.sqrt(2)), abs=0.035)


def test_a_far_event_an_unrelated_one_and_other_rows_get_their_own_regressions(data, trials):
    other = table(seed=1)
    for rows, event in ((data, data.values["y"] <= 2), (data, data.values["y"] > 1), (other, other.values["y"] <= 1)):
        assert localized(adjusted(rows, event), trials).borrowed is None


def with_distribution(data):
    return Trials(level=0.5, distribution=fit_distribution(data, "y", data.ordered("cx"), SETTINGS, moved=["x"]))


def test_a_fitted_distribution_gives_the_regression_of_any_event(data):
    trials = with_distribution(data)
    for cut in (-0.5, 1.0, 2.5):
        found = localized(adjusted(data, data.values["y"] > cut), trials)
        error = found.fits[1.0][1] - special.ndtr(1 + data.values["c"] - cut)
        assert np.sqrt(np.mean(error**2)) < 0.045
    assert not trials.pilots


def test_a_distribution_that_heavy_tails_have_spoilt_is_not_used(data):
    rows = data.with_column("y", data.values["c"] + np.random.default_rng(1).standard_cauchy(len(data)) ** 3)
    assert localized(adjusted(rows, rows.values["y"] > 0), with_distribution(rows)).borrowed is None
