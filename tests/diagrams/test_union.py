"""Bounds under a MAG or a PAG."""

import pickle
import random

import numpy as np
import pandas as pd
import pytest
from classes import binary_model, effect, random_diagram

import pyrobound as pb
from pyrobound import discovery, graphs
from pyrobound.diagrams import family
from pyrobound.graphs import members, parse

TABLE = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
ACE, MANSKI = pb.ace("x", "y"), (-0.3, 0.7)


def population(text, seed=0):
    law = binary_model(parse(text) if isinstance(text, str) else text, seed)
    return law().assign(n=lambda frame: (frame.p * 1e9).round().astype(int)).drop(columns="p"), law


def ends(result):
    return pytest.approx((result.lower, result.upper), abs=1e-5)


def manski(data, x="x", y="y"):
    agree = data.n @ (data[x] == data[y]) / data.n.sum()
    return agree - 1, agree


@pytest.mark.parametrize("text", ["mag { x -> y }", "pag { x o-> y }", "pag { x o-o y }", "pag { x -> y }"])
def test_an_edge_that_is_not_visible_may_be_confounded(text):
    result = pb.bound(text, TABLE, ACE, counts="n")
    assert ends(result) == MANSKI
    assert (result.status, result.identified, result.graph) == ("sharp", False, parse(text))
    assert result.diagram("lower") == parse("x -> y; x <-> y")
    assert str(parse(text)) in result.summary()
    assert result.verify()


@pytest.mark.parametrize("text", ["mag { x <-> y }", "pag { x <-o y }"])
def test_an_arrowhead_at_the_treatment_means_no_effect(text):
    assert ends(pb.bound(text, TABLE, ACE, counts="n")) == (0, 0)


def test_a_visible_edge_gives_a_point_and_upstream_circles_make_one_problem():
    text = "e -> d -> a; {a b} -> x -> y"
    data, law = population(text)
    result = pb.bound(graphs.pag(text), data, ACE, counts="n")
    assert ends(result) == (effect(law, "x", "y"),) * 2
    assert len(graphs.diagrams(graphs.pag(text))) > len(result.diagrams) == 1
    assert result.identified


def test_a_mag_cannot_tell_an_instrument_from_a_direct_cause():
    data, _ = population("z -> x -> y; x <-> y")
    assert ends(pb.bound(graphs.mag("z -> x -> y; x <-> y"), data, ACE, counts="n")) == manski(data)


@pytest.mark.parametrize("seed", range(20))
def test_the_truth_lies_in_the_mags_bounds_those_in_the_pags_and_those_in_the_outer_answer(seed, monkeypatch):
    diagram = random_diagram(seed, 5, 5, seed % 3)
    data, law = population(diagram, seed)
    x, y = random.Random(seed).choice([(a, b) for a in diagram.observed for b in sorted(diagram.descendants(a) - {a})])
    results = [pb.bound(make(diagram), data, pb.ace(x, y), counts="n") for make in (graphs.mag, graphs.pag)]
    monkeypatch.setattr(members, "MOST_WORK", 0)
    outer = pb.bound(graphs.pag(diagram), data, pb.ace(x, y), counts="n")
    assert results[0].lower - 1e-5 <= effect(law, x, y) <= results[0].upper + 1e-5
    assert results[1].outer.holds(results[0].inner, 1e-4)
    assert outer.outer.holds(results[1].inner, 1e-4)
    assert "too many diagrams" in outer.notes[1] or outer.identified


def test_bounds_from_a_learned_pag_hold_the_true_effect_whenever_the_pag_is_right():
    right = points = 0
    for seed in range(30):
        diagram = parse("{a b} -> x -> y; y <-> w") if seed % 2 else random_diagram(seed, 5, 4, 1)
        x, y = ("x", "y") if seed % 2 else next(edge for edge in diagram.edges if edge[0] in diagram.observed)
        data, law = population(diagram, seed)
        data["n"] = np.random.default_rng(seed).multinomial(200_000, data.n / data.n.sum())
        if (learned := discovery.fci(data, counts="n")) == graphs.pag(diagram):
            result = pb.bound(learned, data, pb.ace(x, y), counts="n")
            assert result.lower - 0.015 <= effect(law, x, y) <= result.upper + 0.015
            right, points = right + 1, points + result.identified
    assert right >= 15
    assert points >= 5


def test_continuous_rows_go_from_discovery_to_an_estimate():
    a, b, first, second = np.random.default_rng(0).normal(size=(4, 3000))
    data = pd.DataFrame({"a": a, "b": b, "x": a + b + first, "y": 0.5 * (a + b + first) + second})
    result = pb.bound(discovery.fci(data), data, pb.ace("x", "y", 1, 0))
    assert (result.status, result.lower) == ("estimated", pytest.approx(0.5, abs=0.1))


def test_each_end_names_its_own_diagram_and_a_gap_between_diagrams_is_noted():
    assume = [pb.Sensitivity("x", 1.0)]
    result = pb.bound("pag { x o-o y }", TABLE, ACE, counts="n", assume=assume)
    assert ends(result) == (0, 0.4)
    assert [result.diagram(end).children("x") for end in ("lower", "upper")] == [set(), {"y"}]
    assert "none gives a value inside [0, 0.4]" in " ".join(result.notes)
    treated, control = (result.witness("upper").sample(20_000, do={"x": level}).y.mean() for level in (1, 0))
    assert treated - control == pytest.approx(0.4, abs=0.02)


def test_sensitivity_is_tried_with_each_set_of_parents_that_the_class_allows():
    data, _ = population("z -> {x y}; x -> y; x <-> y")
    result = pb.bound("pag { z o-> x; {z x} -> y }", data, ACE, counts="n", assume=[pb.Sensitivity("x", 1.5)])
    assert {diagram.parents("x") for diagram in result.diagrams} == {frozenset(), frozenset("z")}


def test_an_assumption_about_an_edge_binds_only_the_diagrams_that_have_it():
    assert ends(pb.bound("pag { x o-o y }", TABLE, ACE, counts="n", assume=pb.Monotone("y", "x"))) == (0, 0.7)
    with pytest.raises(ValueError, match="not one of its parents"):
        pb.bound("pag { x <-o y }", TABLE, ACE, counts="n", assume=pb.Monotone("y", "x"))


def test_a_diagram_that_cannot_meet_the_assumptions_is_left_out_and_named():
    result = pb.bound("pag { x o-o y }", TABLE, ACE, counts="n", assume=[ACE >= 0.1])
    assert ends(result) == (0.1, 0.7)
    assert "The diagram y -> x; x <-> y was left out" in " ".join(result.notes)


def rising():
    """A chain a -> x -> y in which each nearly copies the one before."""
    cells = pd.DataFrame(np.indices((2, 2, 2)).reshape(3, -1).T, columns=list("axy"))
    return cells.assign(n=100 * np.where(cells.a == cells.x, 4, 1) * np.where(cells.x == cells.y, 4, 1))


def test_a_diagram_that_the_data_refute_is_left_out():
    result = pb.bound(
        "pag { a o-o x o-o y }", rising(), ACE, counts="n", assume=pb.Monotone("y", "x", increasing=False)
    )
    refuted = [diagram for diagram, entry in result.diagrams.items() if isinstance(entry, pb.Refuted)]
    assert refuted == [parse("a -> x -> y; a <-> x")]
    assert ends(result) == (-0.2, 0)


def test_data_that_refute_every_diagram_raise_with_the_nearest_union():
    data = rising()
    with pytest.raises(pb.Refuted) as caught:
        pb.bound("mag { a -> x -> y }", data, ACE, counts="n", assume=pb.Monotone("y", "x", increasing=False))
    assert pickle.loads(pickle.dumps(caught.value)).nearest.graph == parse("mag { a -> x -> y }")


def test_diagrams_that_all_adjust_for_the_same_covariates_are_one_problem():
    text = "a -> {b c d x y}; b -> {c d x y}; c -> {d x y}; d -> {x y}; z -> x -> y"
    data, law = population(text)
    result = pb.bound(graphs.pag(text), data, ACE, counts="n")
    assert "adjusting for a, b, c, d" in result.notes[1]
    assert ends(result) == (effect(law, "x", "y"),) * 2
    assert result.identified


def test_past_the_count_the_answer_is_not_called_sharp(monkeypatch):
    monkeypatch.setattr(family, "MOST_PROBLEMS", 2)
    data, _ = population("w -> {x y}; x -> y")
    result = pb.bound("pag { w o-o x o-o y o-o w }", data, ACE, counts="n")
    assert (ends(result), result.status) == (manski(data), "certified")
    with pytest.raises(pb.Unused, match=r"Monotone.* has other parents"):
        pb.bound("pag { w o-o x o-o y o-o w }", data, ACE, counts="n", assume=pb.Monotone("y", "x"))


@pytest.mark.parametrize("edges", ["z -> x -> y -> z", "z o-o x o-o y o-o w o-o z"])
def test_marks_that_cannot_be_trusted_give_the_bounds_that_need_none(edges):
    data, _ = population("w; z -> x -> y")
    result = pb.bound(f"pag {{ {edges} }}", data, ACE, counts="n")
    assert ends(result) == manski(data)
    assert "larger diagrams" in result.notes[1]


def test_a_required_edge_that_the_data_do_not_show_identifies_nothing():
    data, _ = population("z; x -> y; x <-> y")
    learned = discovery.fci(data, counts="n", required=[("z", "x"), ("x", "y")])
    assert ends(pb.bound(learned, data, ACE, counts="n")) == manski(data)


def test_hidden_and_confounded_apply_to_every_diagram():
    data, _ = population("a -> x -> y")
    assert (
        ends(pb.bound("mag { a -> x -> y }", data, ACE, counts="n", hidden="a"))
        == ends(pb.bound("x -> y", data, ACE, counts="n")).expected
    )
    result = pb.bound("pag { a o-o x o-o y }", data, ACE, counts="n", confounded=zip("x", "y", strict=True))
    assert all(diagram.component("x") >= {"x", "y"} for diagram in result.diagrams)


def test_lists_ladders_and_sweeps_take_a_class():
    graph = "mag { x -> y }"
    assert [ends(each) for each in pb.bound(graph, TABLE, [ACE, pb.pns("x", "y")], counts="n").values()] == [
        MANSKI,
        (0, 0.7),
    ]
    assert ends(pb.ladder(graph, TABLE, ACE, [pb.Monotone("y", "x")], counts="n")[1]) == (0, 0.7)
    swept = pb.sweep(graph, TABLE, ACE, lambda gamma: pb.Sensitivity("x", gamma), [1, 4], counts="n")
    assert swept.tipping_point == pytest.approx(3, abs=0.01)


def test_a_path_effect_is_that_of_the_widest_diagram():
    data, _ = population("x -> m -> y; x -> y")
    query = pb.path_effect("x", "y", paths=[("x", "m", "y")])
    expected = pb.bound("x -> m -> y; x -> y; x <-> m <-> y <-> x", data, query, counts="n")
    assert ends(pb.bound("mag { x -> m -> y; x -> y }", data, query, counts="n")) == (expected.lower, expected.upper)


def test_with_no_time_left_the_union_is_still_an_outer_interval():
    result = pb.bound("pag { x o-o y }", TABLE, ACE, counts="n", time_limit=0)
    assert result.outer == (result.lower, result.upper)
    assert result.outer.holds(pb.Interval(*MANSKI), 1e-9)
    assert result.stopped == "time limit"


def test_a_time_series_graph_needs_independent_series_and_allows_for_what_came_before():
    # The earlier x and y look unrelated in the graph, but share a history.
    graph = 'pag { {"x[t-1]" "y[t-1]"} [past]; "x[t-1]" -> {"x[t]" "y[t]"}; "y[t-1]" -> "y[t]" }'
    rng = np.random.default_rng(0)
    x = rng.random(4000) < 0.5
    y = x ^ (rng.random(4000) < 0.1)
    rows = pd.DataFrame({"x[t-1]": x, "y[t-1]": y, "x[t]": x ^ (rng.random(4000) < 0.2), "y[t]": y}).assign(
        id=range(4000)
    )
    query = pb.ace("x[t-1]", "y[t]")
    result = pb.bound(graph, rows, query, cluster="id")
    assert result.lower <= 0 <= result.upper
    assert "y[t-1]" in result.diagram("lower").component("x[t-1]")
    for data, options in ((rows, {}), (rows.assign(id=rows.id // 2), {"cluster": "id"})):
        with pytest.raises(ValueError, match="independent series"):
            pb.bound(graph, data, query, **options)


def test_selection_is_refused_only_where_the_query_can_see_it():
    data, _ = population("a -> b; x -> y")
    assert ends(pb.bound("mag { a -- b; x -> y }", data, ACE, counts="n")) == manski(data)
    with pytest.raises(ValueError, match="Selected"):
        pb.bound("mag { a -- x -> y }", data, ACE, counts="n")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.bound("ipg { x -> y }", TABLE, ACE, counts="n"), "Pass the MAG or the PAG"),
        (lambda: pb.bound("mag { x -> y }", TABLE, pb.ace("x", "w"), counts="n"), "'w', which is not in the model"),
        (lambda: pb.bound("mag { x -> y }", TABLE, ACE, counts="n", assume=pb.Keep("y")), "needs a Pyro model"),
        (lambda: pb.compile("mag { x -> y }", TABLE, counts="n"), "not a single causal diagram"),
        (lambda: pb.infer.AdversarialBound(graphs.pag("x -> y"), TABLE, ACE), "not a single causal diagram"),
    ],
)
def test_what_a_class_cannot_do_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_confidence_interval_holds_that_of_every_diagram():
    result = pb.bound("pag { x o-o y }", TABLE, ACE, counts="n", assume=[pb.Sensitivity("x", 1.0)])
    assert all(result.confidence().holds(each.confidence(0.9), 0.005) for each in result.diagrams.values())
    assert result.confidence().upper > result.upper + 0.1
