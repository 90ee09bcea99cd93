import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from truth import BOW, coin, read_data, trial

import pyrobound as pb
from pyrobound.isolation import isolated
from pyrobound.nuisance import folds, members, stack
from pyrobound.nuisance.folds import CrossFitting, deal
from pyrobound.nuisance.means import fit_mean

GRAPH = "{a b} -> {x y}; x -> y"
SHAPES = {
    "rule": lambda c: 2.0 * ((c[0] > 0.37) & (c[1] < 0.2)),
    "product": lambda c: c[0] * c[1],
    "band": lambda c: 2.0 * (np.abs(c[2] - 0.3) < 0.6),
    "curve": lambda c: np.tanh(2 * c[3]) + c[4] ** 2 / 2,
}


def held_out_error(columns, mean, noise, device="cpu"):
    frame = pd.DataFrame(columns.T).add_prefix("c").assign(mean=mean, y=mean + noise)
    data = read_data(frame, list(frame))
    with isolated(device):
        fit = fit_mean(data, data.values["y"], list(frame)[:-2], CrossFitting()).held_out()
    return np.mean((fit - data.values["mean"]) ** 2)


def confounded(rows=600):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, rows))
    x = coin(rng, 0.25 + 0.5 * (a > 0))
    return pd.DataFrame({"a": a, "b": b, "x": x, "y": x + 2 * a + noise})


@pytest.mark.parametrize("shape", SHAPES)
def test_the_stack_finds_rules_products_bands_and_curves(shape):
    *columns, noise = np.random.default_rng(0).normal(size=(9, 2000))
    mean = SHAPES[shape](columns)
    assert held_out_error(np.array(columns), mean, noise) < 0.06 * mean.var()


def test_many_weak_inputs_are_learnt_about_as_well_as_by_least_squares():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(100, 3000))
    assert held_out_error(columns, columns.sum(0) / 10, rng.normal(size=3000)) < 1.5 * 100 / 2400


def test_no_row_is_predicted_from_itself():
    rng = np.random.default_rng(0)
    assert held_out_error(rng.normal(size=(30, 200)), np.zeros(200), rng.normal(size=200)) < 0.1


@pytest.mark.parametrize(
    ("mean", "simple"), [(lambda a, b: a + b, True), (lambda a, b: 2 * np.sin(3 * (a + b)), False)]
)
def test_a_repeat_grows_trees_only_if_they_helped_the_first_split(mean, simple, monkeypatch):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 600))
    data = read_data(pd.DataFrame({"a": a, "b": b, "y": mean(a, b) + noise}), ["a", "b", "y"])
    fit, grown, grow = fit_mean(data, data.values["y"], ["a", "b"], CrossFitting()), [], members.fit_trees
    first = fit.held_out()
    monkeypatch.setattr(members, "fit_trees", lambda *given: grown.append(1) or grow(*given))
    errors = [np.mean((each - data.values["y"]) ** 2) for each in (first, fit.held_out(None, [1]))]
    assert len(grown) == (0 if simple else 2)
    assert errors[1] < 1.15 * errors[0]


@pytest.mark.parametrize("setting", [{}, {"x": 1.0}])
def test_each_row_gets_the_prediction_of_its_own_fold_whether_or_not_it_was_trained_on(setting, monkeypatch):
    monkeypatch.setattr(folds, "MOST_TAUGHT", 200)
    frame = confounded().round(1)
    data = read_data(pd.concat([frame, frame[:100]]), list(frame))
    target = np.where(data.values["b"] > 1, np.nan, data.values["y"])
    settings = CrossFitting(folds=3, learners=folds.Learners(LinearRegression()))
    fitted = stack.Stack(data, target, ["a", "b", "x"], settings, ["x"])
    expected = (
        fitted.ensemble.by_fold(data.values, [setting], len(data))[:, 0] * deal(data, settings, 0, by_row=False)
    ).sum(0)
    inside = np.abs(data.values["a"]) < 2  # elsewhere a prediction may be clipped to the target's range
    assert fitted.held_out(setting)[inside] == pytest.approx(expected[inside])


@pytest.mark.parametrize(("options", "count"), [({}, 2), ({"folds": 4}, 4), ({"cluster": "g"}, 5)])
def test_a_large_sample_has_fewer_folds_that_each_learn_from_as_many_rows(options, count, monkeypatch):
    sizes, fit = [], LinearRegression.fit
    monkeypatch.setattr(folds, "MOST_TAUGHT", 240)
    monkeypatch.setattr(LinearRegression, "fit", lambda self, table, y: sizes.append(len(y)) or fit(self, table, y))
    data, learners = confounded().assign(g=np.arange(600) % 40), (LinearRegression(), LogisticRegression())
    pb.bound(GRAPH, data, pb.ace("x", "y"), learners=learners, repeats=1, **options)
    assert (len(sizes), np.mean(sizes)) == (count, 240)


def test_the_network_that_a_gpu_adds_learns_a_wave_in_a_sum():
    *columns, noise = np.random.default_rng(0).normal(size=(7, 3000))
    mean = np.sin(np.sum(columns, axis=0))
    assert held_out_error(np.array(columns), mean, noise / 3, "cpu:0") < 0.2 * mean.var()


def test_a_cluster_lies_in_one_fold():
    frame = confounded().assign(g=np.arange(600) % 40)
    data = read_data(frame, ["a", "g"], cluster="g")
    fold = deal(data, CrossFitting(), 0, by_row=False).argmax(0)
    assert pd.Series(fold).groupby(data.values["g"]).nunique().max() == 1
    assert np.bincount(fold).tolist() == [120] * 5


def test_a_table_fits_nothing(monkeypatch):
    monkeypatch.delattr(stack.Stack, "__init__")
    data = confounded().assign(a=lambda rows: rows.a > 0, b=lambda rows: rows.b > 0)
    assert pb.bound(GRAPH, data, pb.ace("x", "y")).status == "sharp"


def test_the_users_learners_take_the_place_of_the_stack():
    data = confounded()
    useless = pb.bound(GRAPH, data, pb.ace("x", "y"), learners=(DummyRegressor(), DummyClassifier()))
    assert useless.lower == pytest.approx(np.diff(data.groupby("x").y.mean())[0], abs=0.03)
    for learners in [(LogisticRegression(), LinearRegression()), LinearRegression()]:
        assert pb.bound(GRAPH, data, pb.ace("x", "y"), learners=learners).lower == pytest.approx(1, abs=0.2)


def test_a_regressor_sees_the_outcome_in_its_own_units():
    data = confounded()
    data["y"] = np.random.default_rng(1).poisson(np.exp(1 + 0.5 * data.a))
    result = pb.bound(GRAPH, data, pb.ace("x", "y"), learners=(PoissonRegressor(alpha=0), LogisticRegression()))
    assert result.lower == pytest.approx(0, abs=0.35)


def test_the_seed_reaches_the_users_learners():
    learners = RandomForestRegressor(5), RandomForestClassifier(5, min_samples_leaf=20)
    first, second = (pb.bound(GRAPH, confounded(), pb.ace("x", "y"), learners=learners, repeats=1) for _ in range(2))
    assert first.lower == second.lower


def test_folds_and_repeats_set_the_number_of_fits(monkeypatch):
    sizes, fit = [], LinearRegression.fit
    monkeypatch.setattr(LinearRegression, "fit", lambda self, table, y: sizes.append(len(y)) or fit(self, table, y))
    learners = LinearRegression(), LogisticRegression()
    pb.bound(GRAPH, confounded(), pb.ace("x", "y"), learners=learners, folds=3, repeats=4)
    assert sizes == [400] * 12


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"folds": 1}, "folds=1"),
        ({"repeats": 2.5}, "repeats=2.5"),
        ({"learners": LogisticRegression()}, "regressor and a classifier"),
        ({"learners": (LinearRegression, LogisticRegression)}, "regressor and a classifier"),
        ({"device": "gpu"}, "'cpu'"),
        ({"device": f"cuda:{torch.cuda.device_count()}"}, "'cpu'"),
    ],
)
def test_bad_options_are_refused_by_name(options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        pb.bound(BOW, trial(), pb.ace("x", "y"), **options)
