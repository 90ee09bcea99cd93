import itertools

import numpy as np
import pytest
from binary_laws import random_diagram, random_law, subsets

from pyrobound.graphs.testable import Independence, Inequality, Verma, constraints


def margin(law, names, kept):
    return law.sum(tuple(axis for axis, name in enumerate(names) if name not in kept), keepdims=True)


def gap(law, names, constraint):
    """How far an exact law is from meeting a constraint."""
    if isinstance(constraint, Inequality):
        given = {constraint.instrument, *constraint.given}
        table = margin(law, names, constraint.variables) / margin(law, names, given)
        most = table.max(names.index(constraint.instrument), keepdims=True)
        return most.sum(names.index(constraint.outcome)).max() - 1
    if isinstance(constraint, Verma):
        for factor in constraint.fixed:
            law = law * margin(law, names, factor.given) / margin(law, names, factor.given | {factor.variable}) / 2
        constraint = constraint.independence
    one, other = ({name, *constraint.given} for name in (constraint.first, constraint.second))
    product = margin(law, names, one) * margin(law, names, other) / margin(law, names, constraint.given)
    return np.abs(margin(law, names, one | other) - product).max()


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        ("x -> y; x <-> y", []),
        ("x -> m -> y", ["x is independent of y given m"]),
        ("z -> x -> y; x <-> y", ["z affects y only through x"]),
        ("z -> x -> y; x <-> y; c -> {z x y}", ["z affects y only through x given c"]),
        ("z -> {a b} -> y; a -> b; a <-> y; b <-> y", ["z affects y only through a, b"]),
        (
            "a -> b -> c -> d; a -> c; b <-> d",
            ["a is independent of d after intervening on c", "a affects d only through c"],
        ),
    ],
)
def test_textbook_graphs_have_their_known_constraints(graph, expected):
    assert list(map(str, constraints(graph))) == expected


def test_every_constraint_holds_in_a_random_model_and_no_equality_holds_in_a_random_distribution():
    rng, kinds = np.random.default_rng(0), []
    for _ in range(250):
        graph = random_diagram(rng, 6, 0.55, 0.2)
        law, free = random_law(graph, rng), rng.dirichlet(np.ones(64)).reshape([2] * 6)
        for constraint in constraints(graph):
            assert gap(law, graph.observed, constraint) < 1e-12
            assert isinstance(constraint, Inequality) or gap(free, graph.observed, constraint) > 1e-8
            kinds.append(type(constraint))
    assert all(kinds.count(kind) > 10 for kind in (Independence, Verma, Inequality))


def closure(graph, nodes):
    """What is left once every node outside these that can be fixed has been."""
    while spare := {n for n in graph.observed if graph.component(n) & graph.descendants(n) == {n}} - set(nodes):
        graph = graph.subgraph(set(graph.observed) - spare)
    return set(graph.observed), len(graph.components())


def test_a_pair_has_an_equality_exactly_when_it_is_not_densely_connected():
    rng = np.random.default_rng(1)
    for _ in range(60):
        graph = random_diagram(rng, 6, 0.4, 0.25).project()
        found = constraints(graph)
        plain = {(each.first, each.second) for each in found if isinstance(each, Independence)}
        nested = {(each.independence.first, each.independence.second) for each in found if isinstance(each, Verma)}
        for a, b in itertools.combinations(graph.observed, 2):
            others = subsets(set(graph.observed) - {a, b})
            assert ((a, b) in plain) == any(graph.separated([a], [b], given) for given in others)
            dense = a in graph.parents(*closure(graph, [b])[0]) or closure(graph, [a, b])[1] == 1
            assert ((a, b) in plain | nested) != dense
