"""The exact engine, against enumeration, closed forms and the models that made the data."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from discrete_models import Network
from scipy.optimize import linprog
from truth import BOW, INSTRUMENT, balke_pearl, ends, instrument_counts, table, trial

import pyrobound as pb

ACE, X, M, Y = pb.ace("x", "y", 1, 0), pb.Var("x"), pb.Var("m"), pb.Var("y")


def exact(model, data, query=ACE, **options):
    return pb.bound(model, data, query, counts="n", engine="exact", **options)


def network(seed, levels=None, **parents):
    return Network(np.random.default_rng(seed), {name: of.split() for name, of in parents.items()}, **(levels or {}))


def brute_force(model, value):
    """List every response function of the binary variables after the root z, which all share one cause."""
    names = model.seen[1:]
    inputs = {name: [parent for parent in model.parents[name] if parent in model.seen] for name in names}
    functions = [itertools.product((0, 1), repeat=2 ** len(inputs[name])) for name in names]
    law, columns, gains = model.law(model.seen), [], []
    share = law.reshape(2, -1).sum(1)
    for unit in itertools.product(*functions):

        def run(z, unit=unit, **do):
            found = {"z": z}
            for name, function in zip(names, unit, strict=True):
                found[name] = do.get(name, function[sum(found[parent] << k for k, parent in enumerate(inputs[name]))])
            return found

        columns.append([share[cell[0]] * (tuple(run(cell[0]).values()) == cell) for cell in np.ndindex(law.shape)])
        gains.append(sum(share[z] * value(lambda z=z, **do: run(z, **do)) for z in (0, 1)))
    return [
        sign * linprog(sign * np.array(gains), A_eq=np.transpose(columns), b_eq=law.ravel()).fun for sign in (1, -1)
    ]


QUERIES = {
    "effect": (ACE, lambda run: run(x=1)["y"] - run(x=0)["y"]),
    "joint intervention": (pb.E(Y.do(x=1, m=0)), lambda run: run(x=1, m=0)["y"]),
    "who benefits": (pb.P(Y.do(x=1) > Y.do(x=0)), lambda run: run(x=1)["y"] > run(x=0)["y"]),
    "nested": (pb.E(Y.do(x=1, m=M.do(x=0))), lambda run: run(x=1, m=run(x=0)["m"])["y"]),
    "among the untreated": (2 * pb.P(Y.do(x=1) & ~X) - 1, lambda run: 2 * run(x=1)["y"] * (1 - run()["x"]) - 1),
}


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize(("m", "y"), [("x u", "m u"), ("x u", "x m u"), ("z u", "x m u"), ("x z u", "m z u")])
def test_one_hidden_cause_agrees_with_enumeration(m, y, name):
    model, (query, value) = network(0, u="", z="", x="z u", m=m, y=y), QUERIES[name]
    result = exact(model.graph, model.frame(), query)
    assert ends(result) == pytest.approx(brute_force(model, value), abs=1e-6)
    assert result.status == "sharp"
    assert result.verify()


@pytest.mark.parametrize("shape", [(2, 2, 2), (3, 3, 3), (5, 2, 4)])
def test_an_instrument_agrees_with_the_full_programme(shape):
    counts = instrument_counts(np.random.default_rng(0), shape)
    assert ends(exact(INSTRUMENT, table(counts))) == pytest.approx(balke_pearl(counts), abs=1e-7)


@pytest.mark.parametrize("shape", [(4, 4, 4), (24, 2, 10)])
def test_many_levels_agree_with_the_adversarial_engine(shape):
    data = table(instrument_counts(np.random.default_rng(0), shape, units=10**7))
    result = exact(INSTRUMENT, data)
    assert ends(result) == pytest.approx(
        ends(pb.bound(INSTRUMENT, data, ACE, counts="n", engine="adversarial")), abs=1e-4
    )
    assert result.status == "sharp"


@pytest.mark.parametrize("seed", range(5))
def test_a_stand_in_for_an_instrument_gives_the_usual_bounds_with_its_causes_apart(seed):
    model = network(seed, u1="", u2="", z="u1", x="u1 u2", y="x u2")
    result = exact(model.graph, model.frame())
    assert ends(result) == pytest.approx(balke_pearl(model.law("zxy")), abs=1e-7)
    assert result.status == "sharp"
    assert result.verify()
    assert result.witness("lower").graph.separated("z", ["u2"])
    assert ends(exact(model.graph, model.frame(), sharing="component"))[1] >= result.upper - 1e-6


def test_two_confounded_treatments_peak_at_a_corner():
    model = network(0, u1="", u2="", x="u1", m="x u1", w="u2", k="w u2", y="m k")
    reach = [(law[1, 1], 1 - law[1, 0]) for law in (model.law("xm"), model.law("wk"))]
    corners = [[1 - m, m] @ model.tables["y"][..., 1] @ [1 - k, k] for m, k in itertools.product(*reach)]
    result = exact(model.graph, model.frame(), pb.E(Y.do(x=1, w=1)))
    assert ends(result) == pytest.approx([min(corners), max(corners)], abs=1e-5)
    assert result.status == "sharp"


@pytest.mark.parametrize(
    "parents",
    [
        {"u": "", "x": "u", "m": "x", "y": "m u"},
        {"u1": "", "u2": "", "w": "u1 u2", "r": "w", "x": "r u1", "y": "x u2"},
    ],
    ids=["front door", "napkin"],
)
def test_an_identified_query_reaches_no_solver_and_has_witnesses(parents, monkeypatch):
    model = network(0, **parents)
    with monkeypatch.context() as patch:
        patch.delattr("highspy.Highs")
        patch.delattr("pyscipopt.Model")
        result = exact(model.graph, model.frame())
    assert ends(result) == pytest.approx([model.effect()] * 2)
    assert (result.identified, result.status) == (True, "sharp")
    assert result.verify()


@pytest.mark.parametrize("seed", range(2000, 2040))
def test_the_truth_is_inside_and_inner_never_leaves_outer(seed):
    model = Network.random(seed)
    result = pb.bound(model.graph, model.frame(), ACE, counts="n")
    assert result.lower - 1e-6 <= model.effect() <= result.upper + 1e-6
    assert result.outer.holds(result.inner)
    assert result.proven


@pytest.mark.parametrize("rows", [40, 3000])
@pytest.mark.parametrize("seed", range(2000, 2010))
def test_noise_and_empty_cells_never_make_a_problem_infeasible(seed, rows):
    model = Network.random(seed)
    result = pb.bound(model.graph, model.frame(rows, np.random.default_rng(seed)), pb.E(Y.do(x=1)), counts="n")
    assert -1e-9 <= result.lower <= result.upper <= 1 + 1e-9
    assert pickle.loads(pickle.dumps(result)).verify()


@pytest.mark.parametrize(
    "graph", ["{a b} -> {x y}; x -> y", "{a b} -> y; x -> y; x <-> y", "x -> m -> y; {a b} -> m; x <-> y"]
)
def test_no_answer_rests_on_roots_being_independent(graph):
    of_m, of_y = ("x a b", "m u") if "m" in graph else ("", "x a b u")
    model = network(3, u="", a="", b="a", x="a b u", m=of_m, y=of_y)
    complete, result = (exact(text, model.frame()) for text in (f"{graph}; a -> b; {{a b}} -> x", graph))
    assert ends(result) == pytest.approx(ends(complete), abs=1e-7)
    assert result.verify()


def test_an_outcomes_origin_and_unit_change_the_answer_only_as_they_should():
    data = table(instrument_counts(np.random.default_rng(0), (2, 2, 3)))
    moved = exact(INSTRUMENT, data.assign(y=(data.y + 10**6) / 2**20))
    assert np.multiply(ends(moved), 2**20) == pytest.approx(ends(exact(INSTRUMENT, data)), abs=1e-7)


def test_dependent_instruments_are_not_refuted():
    counts = instrument_counts(np.random.default_rng(0), (4, 2, 2)) * np.array([5, 1, 1, 5])[:, None, None]
    result = exact(f"{INSTRUMENT}; w -> x", table(counts.reshape(2, 2, 2, 2), "zwxy"))
    assert ends(result) == pytest.approx(balke_pearl(counts), abs=1e-7)


def test_a_violation_that_pearls_inequality_misses_is_refuted():
    """Bonet (2001): with three levels of the instrument there are further inequalities."""
    counts = 500 * np.array([[[1, 0], [1, 0]], [[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    assert (counts / 1000).max(0).sum(1).max() <= 1
    with pytest.raises(pb.Refuted, match="the instrument z"):
        exact(INSTRUMENT, table(counts))


def test_a_stratum_that_the_instrument_never_varies_in_gets_the_no_instrument_bounds():
    rng = np.random.default_rng(0)
    counts = np.stack([instrument_counts(rng, (2, 2, 2)) for _ in range(2)])
    counts[1, 0] = 0
    expected = np.average([balke_pearl(counts[0]), balke_pearl(counts[1, 1:])], axis=0, weights=counts.sum((1, 2, 3)))
    assert ends(exact(f"{INSTRUMENT}; c -> {{z x y}}", table(counts, "czxy"))) == pytest.approx(expected)


def test_a_declared_range_adds_its_ends_to_the_levels():
    result = exact(BOW, table([[30, 20], [10, 40]], "xy"), assume=pb.Range("y", 0, 3))
    assert ends(result) == pytest.approx([0.4 - (0.2 + 1.5), 0.4 + 1.5 - 0.2])
    assert result.verify()


def test_every_step_holds_the_sharp_bounds_and_they_close_in():
    data = table(instrument_counts(np.random.default_rng(0), (4, 4, 4)))
    search, seen = pb.infer.AdversarialBound(INSTRUMENT, data, ACE, counts="n", engine="exact"), []
    while not search.step().done:
        seen.append(search.result())
    sharp = search.result().outer
    assert all(each.outer.holds(sharp, 1e-9) and sharp.holds(each.inner, 1e-6) for each in seen)
    assert any(each.status == "certified" and seen[0].upper > each.upper for each in seen)
    stopped = exact(INSTRUMENT, data, time_limit=0)
    assert (stopped.status, stopped.stopped) == ("certified", "time limit")


def test_what_the_exact_engine_cannot_take_is_refused_with_the_reason():
    with pytest.raises(ValueError, match=r"'y' is continuous.*Use engine='auto'"):
        pb.bound(BOW, trial(), ACE, engine="exact")
    with pytest.raises(ValueError, match=r"does not use Sensitivity"):
        pb.bound(BOW, trial(), ACE, assume=pb.Sensitivity("x", 2), engine="exact")
    large = pd.DataFrame(np.random.default_rng(0).integers(12, size=(5000, 3)), columns=list("zxy"))
    with pytest.raises(ValueError, match="response types of x, y would need"):
        pb.bound(INSTRUMENT, large, ACE, engine="exact")
    assert pb.bound(INSTRUMENT, large, ACE).proven
