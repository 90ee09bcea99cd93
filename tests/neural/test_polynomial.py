import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import two_treatments
from scipy.optimize import linprog
from truth import BOW, INSTRUMENT, ends, trial

import pyrobound as pb
from pyrobound.construction import Source
from pyrobound.engines.composite import Composite
from pyrobound.engines.polynomials import WithPolynomials
from pyrobound.engines.routes import Routed
from pyrobound.neural.polynomial import Polytope
from pyrobound.solution import finish

Y = pb.Var("y")


def outer(graph, data, query, assume):
    """The answer, without training the witnesses."""
    search = WithPolynomials(Source(graph, data).pose(query, assume), Routed)
    finish(search.stages())
    return search.solution("converged")


def test_each_rows_bound_is_just_above_its_linear_programme():
    rng = np.random.default_rng(0)
    limits, middle, directions = rng.normal(size=(20, 4)), rng.uniform(-0.5, 0.5, 20), rng.normal(size=(30, 4))
    terms, outcome = rng.normal(size=(30, 4)), rng.uniform(-0.1, 0.1, 30)
    rows = np.vstack([limits, -limits]), np.append(middle + 1, 1 - middle)
    exact = np.array(
        [-linprog(-c, *rows, [a], [b], (None, None)).fun for c, a, b in zip(directions, terms, outcome, strict=True)]
    )
    polytope, given = Polytope(torch.tensor(limits), torch.tensor(middle)), (directions, terms, outcome)
    rough, close = (polytope.most(*map(torch.tensor, given), rounds).numpy() - exact for rounds in (1, 30))
    assert min(rough.min(), close.min()) >= -1e-9
    assert close.mean() < 0.02 * np.abs(exact).mean()


def test_with_no_instrument_each_rows_line_turns_until_it_meets_the_range():
    x, y = np.random.default_rng(0).random((2, 500))
    assume = [pb.Polynomial("y", "x"), pb.Range("x", 0, 1), pb.Range("y", 0, 1)]
    found = outer(BOW, pd.DataFrame({"x": x, "y": y}), pb.E(Y.do(x=0.4)), assume)
    slopes = np.maximum(-y / (1 - x), (y - 1) / x), np.minimum(y / x, (1 - y) / (1 - x))
    sharp = np.sort([y + slope * (0.4 - x) for slope in slopes], axis=0).mean(1)
    assert found.answer.holds(pb.Interval(*sharp), 1e-6)
    assert found.answer == pytest.approx(sharp, abs=0.01)


def test_under_an_instrument_it_holds_the_sharp_bounds_over_all_response_types():
    """A type is a dose at each instrument level, and a line's values at the doses 0 and 2."""
    rng, lines = np.random.default_rng(0), list(itertools.product([0, 2, 4], repeat=2))
    types = np.array([(*doses, *line) for doses in itertools.product(range(3), repeat=2) for line in lines])
    share = rng.dirichlet(np.where(types[:, 1] > types[:, 0], 2.0, 0.2))
    x = types[:, :2]
    y = types[:, 2:3] + (types[:, 3:] - types[:, 2:3]) * x // 2
    cells = np.array([(x[:, z] == a) & (y[:, z] == b) for z, a, b in np.ndindex(2, 3, 5)], float)
    sharp = [sign * linprog(sign * (types[:, 3] - types[:, 2]), A_eq=cells, b_eq=cells @ share).fun for sign in (1, -1)]
    data = pd.DataFrame(list(np.ndindex(2, 3, 5)), columns=[*"zxy"]).assign(n=(cells @ share * 1e5).round())
    options = {"counts": "n", "assume": [pb.Polynomial("y", "x"), pb.Range("y", 0, 4)]}
    result = pb.bound(INSTRUMENT, data, pb.ace("x", "y", 2, 0), **options)
    free = pb.bound(INSTRUMENT, data, pb.ace("x", "y", 2, 0), counts="n")
    assert pb.Interval(*ends(result)).holds(pb.Interval(*sharp), 0.01)
    assert result.upper - result.lower < free.upper - free.lower - 0.1


@pytest.mark.parametrize("name", ["lin1-2d", "quad2-2d", "fd-lin2-2d"])
def test_with_two_treatments_or_mediators_it_holds_the_truth_and_narrows_the_range(name):
    design, rng = two_treatments.DESIGNS[name], np.random.default_rng(1)
    data, truth = design.draw(rng, 2000), design.draw(rng, 10**5, (1.0, 0.0)).y.mean()
    graph, inputs = (
        (two_treatments.LEAKY, ["m1", "m2"]) if design.mediated else (two_treatments.INSTRUMENTS, ["x1", "x2"])
    )
    low, high = outer(graph, data, pb.E(Y.do(x1=1.0, x2=0.0)), pb.Polynomial("y", inputs, design.degree)).answer
    assert low < truth < high
    assert high - low < 0.85 * np.ptp(data.y)


def test_a_vector_of_the_model_stands_for_its_columns():
    def model(doses, y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(doses.sum(-1), 1.0), obs=y)

    data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=["a", "b", "y"])
    source = Source(model, data, inputs={"doses": ["a", "b"], "y": "y"}, confounded=[("a", "y")])
    problem = source.pose(pb.E(Y.do(doses=[0.0, 0.5])), pb.Polynomial("y", "doses"))
    assert problem.restrictions.polynomials == {"y": (("a", "b"), 1)}


@pytest.mark.parametrize(
    ("query", "assume", "error", "message"),
    [
        (pb.ace("c", "y", 1, 0), [pb.Polynomial("c", "y")], ValueError, "not one of its parents"),
        (pb.ace("c", "y", 1, 0), [pb.Polynomial("y", "c"), pb.Range("y")], pb.Unused, "finite range"),
        (pb.P(Y.do(c=1) > 0), [pb.Polynomial("y", "c")], pb.Unused, "only sums"),
        (pb.ace("c", "y", 1, 0), [pb.Polynomial("y", "c", 2), pb.Monotone("y", "c")], pb.Unused, "degree 1"),
        (pb.ace("c", "y", 1, 0), [pb.Polynomial("y", "c", 40)], ValueError, "Lower the degree"),
    ],
)
def test_a_polynomial_that_cannot_be_used_says_why(query, assume, error, message):
    with pytest.raises(error, match=message):
        pb.bound("c -> y; c <-> y", trial(200), query, assume=assume)


@pytest.mark.parametrize("arguments", [("x", 0), ("x", 1.5), ([], 1), (2, 1)])
def test_a_polynomial_needs_names_and_a_whole_degree(arguments):
    with pytest.raises((TypeError, ValueError), match="needs"):
        pb.Polynomial("y", *arguments)


def test_a_true_shape_does_not_stretch_the_default_range_to_doses_that_no_one_takes():
    z, u, noise = np.random.default_rng(1).uniform(-1, 1, (3, 2000))
    a, b = z + u / 20, z + noise / 20
    data = pd.DataFrame({"a": a, "b": b, "y": 10 * (a - b) + u / 10})
    query = pb.E(Y.do(a=0.03, b=-0.03) - Y.do(a=-0.03, b=0.03))
    found = outer("h -> {a b y}; {a b} -> y", data, query, [pb.Polynomial("y", ["a", "b"]), pb.Monotone("y", "a")])
    assert found.answer.lower < 1.2 < found.answer.upper


def test_a_mediator_may_go_anywhere_in_its_declared_range():
    """If treated, the untreated half would have m near 4, so the mean outcome would be 2."""
    u, own, noise = np.random.default_rng(1).uniform(-1, 1, (3, 2000))
    data = pd.DataFrame({"x": 1 * (u > 0), "m": own / 2, "y": own / 2 + noise / 10})
    assume = [pb.Polynomial("y", "m"), pb.Range("m", -5, 5), pb.Range("y", -6, 6)]
    assert outer("x -> m -> y; x <-> m; m <-> y", data, pb.E(Y.do(x=1)), assume).answer.upper > 2


def test_a_parabola_under_a_strong_instrument_refutes_lines():
    z, u = np.random.default_rng(1).uniform(-1, 1, (2, 2000))
    data = pd.DataFrame({"z": z, "x": z + u / 10, "y": (z + u / 10) ** 2 + u / 20})
    with pytest.raises(pb.Refuted, match="no such polynomials"):
        pb.bound(INSTRUMENT, data, pb.E(Y.do(x=0)), assume=pb.Polynomial("y", "x"))


def test_a_condition_on_the_outcome_keeps_the_polynomial():
    z, u = np.random.default_rng(1).uniform(-1, 1, (2, 2000))
    data = pd.DataFrame({"z": z, "x": z + u / 2, "y": z + u})
    problem = Source(INSTRUMENT, data).pose(pb.ace("x", "y", 1, 0, given=Y > 0), pb.Polynomial("y", "x"))
    search = Composite(problem, lambda each: WithPolynomials(each, Routed), lambda _: True)
    finish(search.stages())
    lower, upper = search.solution("converged").answer
    assert -1 < lower < 1 < upper < 2
