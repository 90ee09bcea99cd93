import dataclasses
import re

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from truth import BOW, trial

import pyrobound as pb

ACE = pb.ace("x", "y")


def said(result):
    return " ".join(result.summary().split())


def test_the_first_line_gives_the_bounds_and_their_confidence_interval():
    result = pb.bound(BOW, trial(), ACE, assume=pb.Range("y", -9, 9))
    bounds = pb.Interval(result.lower, result.upper)
    first = f"{ACE} lies in {bounds}, with a 95% confidence interval of {result.confidence()}."
    assert result.summary().splitlines()[0] == first
    assert "sample's" not in said(result)
    assert result.assumptions == ("y lies in [-9, 9] under any intervention",)


@pytest.mark.parametrize(
    ("query", "assume"),
    [
        (ACE, []),
        (ACE, [pb.Monotone("y", "x")]),
        (ACE, [pb.MonotoneSelection("y", "x")]),
        (ACE, [pb.Monotone("y", "x"), pb.MonotoneSelection("y", "x")]),
        (ACE, [pb.Sensitivity("x", 2)]),
        (ACE, [ACE >= 0, ACE <= 1]),
        (pb.P(pb.Var("y").do(x=1) > 0), []),
        (pb.quantile(pb.Var("y").do(x=1), 0.9), []),
    ],
)
def test_an_end_is_said_to_rest_on_the_samples_extremes_only_if_a_wider_range_moves_it(query, assume):
    result, wider = (
        pb.bound(BOW, trial(300), query, assume=[*assume, *more]) for more in ([], [pb.Range("y", -500, 500)])
    )
    moved = [end for end in ("lower", "upper") if abs(getattr(result, end) - getattr(wider, end)) > 1e-4]
    claims = {
        "Both bounds rest": ["lower", "upper"],
        "The lower bound rests": ["lower"],
        "The upper bound rests": ["upper"],
    }
    assert [end for words, ends in claims.items() if words in said(result) for end in ends] == moved
    assert ("sample's" in said(result), "observed range" in said(result)) == (bool(moved),) * 2


def test_the_summary_marks_what_binds_and_saving_does_not_solve_again(tmp_path):
    result = pb.bound(BOW, trial(300), ACE, assume=[ACE >= 0, ACE <= 100])
    assert ">= 0 (binds)" in said(result)
    assert "<= 100 (does not bind)" in said(result)
    dataclasses.replace(result, _again=pytest.fail).save(tmp_path / "saved.pbz")
    loaded = pb.load(tmp_path / "saved.pbz")
    assert loaded.summary().splitlines()[0] == result.summary().splitlines()[0]
    assert ("bind" in said(loaded), "A bound may rest" in said(loaded)) == (False, True)


def test_the_summary_trains_no_network_and_takes_up_no_stopped_search():
    result = pb.bound(BOW, trial(300), ACE, assume=pb.Monotone("y", "x"))
    trained = dataclasses.replace(result, _solution=dataclasses.replace(result._solution, trained=True))
    stopped = pb.bound(BOW, trial(300), ACE, assume=pb.Monotone("y", "x"), time_limit=0)
    assert all("bind" not in said(dataclasses.replace(each, _again=pytest.fail)) for each in (trained, stopped))
    assert "Caution The search did not finish (time limit)." in said(stopped)


def test_the_summary_lists_every_site_and_names_the_confounding_that_blocks():
    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("people", 10):
            health = pyro.sample("health", dist.Normal(0.0, 1.0))
            x = pyro.sample("x", dist.Bernoulli(logits=health))
            pyro.sample("y", dist.Normal(slope * x + health, 1.0))

    lines = [" ".join(line.split()) for line in pb.bound(model, trial(), ACE).summary().splitlines()]
    assert {
        "Hidden health (no column has its name)",
        "Parameters slope",
        "x: binary, with levels 0, 1",
    } <= set(lines)
    assert "Identified no, because of the unmeasured confounding health (x <-> y)" in lines


def test_smoothness_is_listed_where_a_fit_relies_on_it():
    assert (
        "the distribution of y is piecewise smooth in c (a default)"
        in pb.bound("c -> x -> y; c -> y", trial(500), ACE).assumptions
    )


def test_a_result_is_frozen_and_makes_one_row():
    result = pb.bound(BOW, trial(), ACE)
    assert result.to_frame().loc[str(ACE), ["lower", "upper", "status"]].tolist() == [
        result.lower,
        result.upper,
        "sharp",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.lower = 0


def test_the_summary_says_whether_the_answer_is_proven_and_what_would_narrow_it():
    bare = pb.bound(BOW, trial(), ACE).summary()
    assert "sharp: proven" in bare
    assert all(each in bare for each in ("Range('y', low, high)", "Monotone('y', 'x')", "an instrument for it"))
    assert "Monotone('y', 'x')" not in pb.bound(BOW, trial(), ACE, assume=pb.Monotone("y", "x")).summary()
    fitted = pb.bound("c -> x -> y; c -> y", trial(500), ACE).summary()
    assert "estimate from fitted regressions" in fitted
    assert "To narrow" not in fitted


def test_correlated_covariates_are_one_vector_and_draw_no_complaint():
    rng = np.random.default_rng(0)
    a, flip, for_x, for_y = rng.random((4, 3000))
    data = pd.DataFrame({"a": a < 0.5, "b": (a < 0.5) ^ (flip < 0.15)}).astype(int)
    data["x"] = 1 * (for_x < 0.3 + 0.4 * data.a * data.b)
    data["y"] = 1 * (for_y < 0.2 + 0.6 * data.x * data.a * data.b)
    means, graph = data.groupby(["x", "a", "b"]).y.mean(), "{a b} -> {x y}; x -> y"
    result = pb.bound(graph, data, pb.ace("x", "y"))
    assert result.lower == pytest.approx(((means[1] - means[0]) * data.value_counts(["a", "b"], normalize=True)).sum())
    assert graph in result.summary()
    assert "Caution" not in result.summary()
    assert pb.check(graph, data)
    assert "which the graph makes independent" in said(pb.bound(graph, data, pb.ace("a", "y")))
    assert not pb.check("a -> x -> y; b -> {x y}", data)


def test_a_product_of_causes_raises_no_alarm_and_a_u_shaped_dependence_does():
    a, b, for_m, for_x, for_y = np.random.default_rng(1).normal(size=(5, 1500))
    data = pd.DataFrame({"a": a, "b": b, "m": a * b + for_m, "x": for_x > 0, "y": a * b + for_y})
    graph = "{a b} -> {m y}; x -> y; x <-> y"
    assert "makes independent" not in said(pb.bound(graph, data, ACE))
    assert "makes independent" in said(pb.bound(graph, data.assign(y=data.y + for_m**2), ACE))


def test_a_node_that_is_hidden_only_by_its_name_is_pointed_out():
    data, graph = pd.DataFrame({"x": [0, 1], "y": [0, 1], "wt71": ["a", "b"]}), "weight71 -> {x y}; x -> y"
    caution = pb.bound(graph, data, pb.ace("x", "y")).summary().splitlines()[2]
    assert caution.startswith("Caution")
    assert "'wt71'" in caution
    assert "Caution" not in pb.bound(graph, data, pb.ace("x", "y"), hidden=["weight71"]).summary()


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize("graph", [BOW, BOW + "; c -> {x y}"])
def test_what_binds_a_probability_does_not_depend_on_the_outcomes_units(graph, unit):
    data, y = trial(300), pb.Var("y")
    query, limit = pb.P(y.do(x=1) > 0) - pb.P(y.do(x=0) > 0), pb.Sensitivity("x", 4)
    result = pb.bound(graph, data.assign(y=data.y * unit), query, assume=[limit, pb.Sensitivity("x", 3)], repeats=1)
    assert result.slack == (str(limit),)


def test_censoring_is_not_called_slack():
    data = pd.DataFrame({"x": [0, 1] * 50, "y": np.arange(100) / 7, "seen": np.arange(100) % 3 > 0})
    result = pb.bound("x -> y", data, ACE, assume=[pb.Censored("y", "seen"), pb.Range("y", 0, 20)])
    assert result.slack == ()
    assert "for any reason y lies in [0, 20] under any intervention (binds)" in said(result)


@pytest.mark.parametrize(("unit", "origin"), [(0.01, 1990), (1e5, 0)])
def test_the_first_line_keeps_apart_bounds_that_are_close_for_their_size(unit, origin):
    data = trial(300)
    result = pb.bound(BOW, data.assign(y=data.y * unit + origin), pb.E(pb.Var("y").do(x=1)))
    first = result.summary().splitlines()[0]
    shown = [float(end) for pair in re.findall(r"\[([-\d.]+), ([-\d.]+)\]", first) for end in pair]
    assert shown == pytest.approx([result.lower, result.upper, *result.confidence()], abs=unit / 100)


def test_the_confounding_is_named_for_a_query_that_is_no_average_effect():
    assert "unmeasured confounding x <-> y" in said(pb.bound(BOW, trial(300), pb.att("x", "y")))


def test_a_lack_of_overlap_is_pointed_out_under_a_shape_too():
    c, lot, noise = np.random.default_rng(0).normal(size=(3, 600))
    data = pd.DataFrame({"c": c, "x": 1 * (lot > 0) * (c > 0), "y": c + noise})
    result = pb.bound("c -> {x y}; x -> y", data, ACE, assume=pb.Monotone("y", "x"), repeats=1)
    share = re.search(r"Caution ([\d.]+)% of the units lack overlap", said(result))
    assert float(share[1]) == pytest.approx(100 * np.mean(c < 0), abs=10)
    assert "only where there is overlap" in said(result)
