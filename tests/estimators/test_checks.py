import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from binary_laws import as_table, random_diagram, random_law
from scipy import stats
from scipy.special import expit
from statsmodels.discrete.discrete_model import MNLogit
from statsmodels.stats.multitest import multipletests
from truth import BOW, INSTRUMENT, balke_pearl, coin, instrument_counts, table

import pyrobound as pb
from pyrobound.estimators import check, dependence
from pyrobound.estimators.regression import multinomial

VERMA = "a -> b -> c -> d; a -> c; b <-> d"
FORK = "c -> {x y}"


def kinds(found):
    return [row.constraint.kind for row in found.violated]


def test_right_graphs_are_seldom_rejected():
    rng, alarms = np.random.default_rng(0), 0
    for rows in [100, 1000, 10**7] * 10:
        graph = random_diagram(rng, 5, 0.45, 0.25)
        law = random_law(graph, rng)
        alarms += not check(graph, as_table(law, graph.observed, rng.multinomial(rows, law.ravel())), counts="n")
    assert alarms <= 3


@pytest.mark.parametrize(("direct", "expected"), [(0.0, []), (1.0, ["Verma"])])
@pytest.mark.parametrize("continuous", [False, True])
def test_a_verma_constraint_sees_an_edge_that_no_independence_does(direct, expected, continuous):
    rng = np.random.default_rng(0)
    u, noise, other = rng.normal(size=(3, 4000))
    a = coin(rng, np.full(4000, 0.5))
    b = 2 * a - 1 + 2 * u + noise
    b = b if continuous else b > 0
    c = coin(rng, expit(0.5 * b + a - 1))
    data = pd.DataFrame({"a": a, "b": b, "c": c, "d": 2 * c + 2 * u + direct * a + other})
    assert kinds(check(VERMA, data)) == expected


def test_an_inequality_beyond_pearls_is_tested():
    # Bonet's: P(x=0, y=1 | z=1) + P(x=0, y=0 | z=2) + P(x=0, y=1 | z=0) + P(x=1, y=1 | z=1) + P(x=1, y=0 | z=0) <= 2.
    law = np.array([[[0, 0.5], [0.5, 0]], [[0, 0.5], [0, 0.5]], [[0.5, 0], [0.25, 0.25]]])
    assert law.max(0).sum(1).max() <= 1
    assert kinds(check(INSTRUMENT, table((400 * law).astype(int)), counts="n")) == ["inequality"]
    assert check(INSTRUMENT, table((4 * law).astype(int)), counts="n")


def test_a_large_table_is_violated_exactly_when_no_response_types_fit_it():
    rng, seen = np.random.default_rng(0), set()
    for shape in [(2, 2, 2), (3, 2, 2), (3, 2, 3), (2, 3, 2), (4, 3, 2)] * 4:
        counts = (1e9 * rng.dirichlet(np.full(shape[1] * shape[2], 0.6), shape[0]).reshape(shape)).astype(int)
        try:
            fits = bool(balke_pearl(counts))
        except TypeError:  # an infeasible programme has no value
            fits = False
        assert bool(check(INSTRUMENT, table(counts), counts="n")) == fits
        seen.add(fits)
    assert seen == {True, False}


def test_an_inequality_is_tested_given_a_continuous_cause():
    rng = np.random.default_rng(0)
    c, u = rng.normal(size=(2, 3000))
    z = coin(rng, expit(c))
    data, graph = pd.DataFrame({"c": c, "z": z, "x": u > 1.5, "y": 5 * c + u}), f"{INSTRUMENT}; c -> {{z x y}}"
    assert check(graph, data)
    assert kinds(check(graph, data.eval("y = y + 10 * z"))) == ["inequality"]


def test_a_two_by_two_table_gets_pearsons_test():
    counts = np.array([[260, 240], [230, 270]])
    (row,) = check("x; y", table(counts, "xy"), counts="n").rows
    assert row.p_value == pytest.approx(stats.chi2_contingency(counts, correction=False).pvalue, rel=0.01)


def test_dependence_with_no_correlation_is_found_and_a_curved_common_cause_is_allowed_for():
    c, x, y = np.random.default_rng(0).normal(size=(3, 2000))
    assert not check(FORK, pd.DataFrame({"c": c, "x": x, "y": x**2 + y}))
    assert not check(FORK, pd.DataFrame({"c": (x > 0) ^ (y > 0), "x": x > 0, "y": y > 0}))
    assert check(FORK, pd.DataFrame({"c": c, "x": np.sin(2 * c) + 0.3 * x, "y": np.sin(2 * c) + 0.3 * y}))


def test_clusters_and_weights_are_honoured():
    x, y = np.random.default_rng(1).normal(size=(2, 60))
    copies = pd.DataFrame({"x": x, "y": y, "g": range(60)}).loc[np.arange(60).repeat(30)]
    assert not check("x; y", copies)
    assert check("x; y", copies, cluster="g")
    biased = table([[900, 300], [300, 900]], "xy").assign(w=[1, 3, 3, 1])
    assert not check("x; y", biased, counts="n")
    assert check("x; y", biased, counts="n", weights="w")


def test_names_order_and_counts_change_nothing():
    data = table(instrument_counts(np.random.default_rng(0), (3, 2, 3), 500))
    long = data.loc[data.index.repeat(data.n)[::-1], ["y", "x", "z"]].rename(columns={"z": "a", "y": "$ b"})
    one, other = check("z -> x -> y", data, counts="n"), check('a -> x -> "$ b"', long)
    assert one.to_frame().p_value.tolist() == pytest.approx(other.to_frame().p_value.tolist())


def test_what_cannot_be_tested_is_listed_with_the_reason():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)), columns=list("zxy"))
    assert "needs it to be discrete" in check(INSTRUMENT, data).to_frame().note.item()
    (row,) = check("z -> x -> y", data.assign(y=data.y.shift())).rows
    assert (row.verdict, "missing in 1 rows" in row.note) == ("not tested", True)
    assert check(BOW, data).to_frame().empty


def test_a_randomised_study_is_held_to_its_own_graph():
    data = table([[90, 10], [10, 90]], "cx")
    found = check("c -> x", [pb.Study(data, counts="n"), pb.Study(data, counts="n", randomized="x")])
    assert found.to_frame()[["study", "verdict"]].to_numpy().tolist() == [[1, "violated"]]


def test_a_pyro_model_is_checked_by_its_graph():
    def model():
        u, z = pyro.sample("u", dist.Normal(0.0, 1.0)), pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Bernoulli(logits=u + pyro.sample("x", dist.Bernoulli(logits=u + z))))

    assert kinds(check(model, table([[[90, 0], [5, 5]], [[0, 90], [5, 5]]]), counts="n")) == ["inequality"]


def test_a_sharp_interaction_is_no_false_alarm():
    c, d, x, y = np.random.default_rng(0).normal(size=(4, 1000))
    shared = 2.0 * (c * d > 0)
    assert check("{c d} -> {x y}; c -> d", pd.DataFrame({"c": c, "d": d, "x": shared + x, "y": shared + y}))


def test_p_values_are_adjusted_by_holms_method():
    noise = np.random.default_rng(0).normal(size=(300, 5))
    found = check("a; b; c; d", pd.DataFrame(noise[:, :4] + 0.5 * noise[:, 4:], columns=list("abcd"))).to_frame()
    assert found.adjusted_p.to_numpy() == pytest.approx(multipletests(found.p_value, method="holm")[1])


def test_propensities_are_the_maximum_likelihood_ones():
    rng = np.random.default_rng(0)
    terms = np.column_stack([np.ones(600), rng.normal(size=(600, 3))])
    level, count = (terms @ rng.normal(size=(4, 3)) + rng.gumbel(size=(600, 3))).argmax(1), rng.integers(1, 4, 600)
    expected = MNLogit(level.repeat(count), terms.repeat(count, 0)).fit(disp=False).predict(terms)
    assert multinomial(np.eye(3)[level], terms, count / count.sum())[1] == pytest.approx(expected, abs=1e-5)


def test_an_instrument_that_a_control_determines_is_not_tested():
    rng = np.random.default_rng(0)
    c, u = rng.normal(size=(2, 2000))
    data = pd.DataFrame({"c": c, "z": (c > 1) | (rng.random(2000) < 0.5), "x": u > 0, "y": c + u})
    assert check(f"{INSTRUMENT}; c -> {{z x y}}", data).rows[0].verdict == "not tested"


def test_the_terms_of_continuous_controls_are_held_about_once():
    rng, rows = np.random.default_rng(0), 30_000
    data = pd.DataFrame(rng.normal(size=(rows, 6)), columns=list("abcdey"))
    data = data.assign(z=coin(rng, expit(data.a.to_numpy())), x=data.y > 0)
    tracemalloc.start()
    found = check(f"{INSTRUMENT}; {{a b c d e}} -> {{z x y}}", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.rows[0].verdict == "not rejected"
    assert peak < 2 * 200 * 8 * rows  # there are under 200 terms, of 8 bytes a row


def test_checking_a_graph_loads_no_tensors():
    work = "pb.check('x; y', pd.DataFrame({'x': [0, 1] * 9, 'y': [0, 1, 1] * 6}))"
    code = f"import sys, pandas as pd, pyrobound as pb; {work}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("direct", [0, 1])
def test_a_forest_stops_early_only_where_more_trees_would_change_no_verdict(direct, monkeypatch):
    rng = np.random.default_rng(0)
    u, v, *noise = rng.normal(size=(4, 3000))
    a = (1 - direct) * 3 * (np.abs(u - v) < 0.4) + noise[0]
    frame = pd.DataFrame({"u": u, "v": v, "a": a, "b": a - (1 - direct) * noise[0] + noise[1]})
    monkeypatch.setattr(dependence, "FOREST_ROWS", 300)
    whole = pb.check("u -> v; {u v} -> {a b}", frame).rows[0]
    monkeypatch.setattr(dependence, "MANY_ROWS", 1000)
    early = pb.check("u -> v; {u v} -> {a b}", frame).rows[0]
    assert early.verdict == whole.verdict
    assert (early.p_value == whole.p_value) != bool(direct)
