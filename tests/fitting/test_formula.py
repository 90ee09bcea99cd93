"""Identified effects, against the models that made the data."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import coin, ends

import pyrobound as pb
from pyrobound.graphs.identify import hedge
from pyrobound.graphs.text import parse

ACE = pb.ace("x", "y")


def exact_law(graph, seed):
    """The joint law of a random binary model on this graph, as a weighted frame, and the model's own effect."""
    rng, nodes = np.random.default_rng(seed), [*graph.hidden, *graph.observed]
    grid = pd.DataFrame(itertools.product((0, 1), repeat=len(nodes)), columns=nodes)
    chances = {}
    for node in nodes:
        parents = [tail for tail, head in graph.edges if head == node]
        chance = rng.uniform(0.1, 0.9, 2 ** len(parents))[grid[parents].to_numpy(int) @ 2 ** np.arange(len(parents))]
        chances[node] = np.where(grid[node], chance, 1 - chance)
    joint = np.prod(list(chances.values()), axis=0)
    frame = grid[list(graph.observed)].assign(n=(1e12 * joint).round())
    return frame, (joint / chances["x"] * grid.y * (2 * grid.x - 1)).sum()


@pytest.mark.parametrize(
    "text",
    [
        "c -> x -> y; c -> y",
        "x -> m -> y; x <-> y",
        "w -> z -> x -> y; w <-> x; w <-> y",
        "x -> a -> b -> y; a -> y; x <-> b; a <-> y",
        "x -> w -> y; v -> y; x <-> v; v <-> y",
        "b -> {x a c}; x -> a -> y; c -> y; x <-> b; x <-> c; x <-> y; b <-> y",
    ],
)
def test_an_identified_effect_on_a_table_is_exact(text):
    graph = parse(text).project()
    data, truth = exact_law(graph, 0)
    result = pb.bound(graph, data, ACE, counts="n", engine="adversarial")
    assert ends(result) == pytest.approx([truth] * 2, abs=1e-6)
    assert (result.identified, result.status, result.proven) == (True, "sharp", True)


@pytest.mark.parametrize("seed", range(60))
def test_on_the_exact_distribution_of_a_random_graph_the_truth_is_inside_and_a_point_where_identified(seed):
    rng, pairs = np.random.default_rng(seed), list(itertools.combinations("abxcdy", 2))
    edges, links = ([pair for pair in pairs if rng.random() < chance] for chance in (0.45, 0.25))
    graph = pb.Graph("abxcdy", [*edges, ("x", "d"), ("d", "y")], links).project()
    data, truth = exact_law(graph, seed)
    result = pb.bound(graph, data, ACE, counts="n", engine="adversarial")
    assert result.lower - 1e-6 <= truth <= result.upper + 1e-6
    assert result.identified == (hedge(graph, "x", ["y"]) is None)
    assert result.upper - result.lower < 1e-6 or not result.identified


def test_the_napkin_formula_works_with_continuous_variables():
    rng = np.random.default_rng(0)
    first, second, *noise = rng.normal(size=(4, 10_000))
    w = first + second + noise[0]
    z = coin(rng, expit(0.7 * w))
    x = coin(rng, expit(z + 1.5 * first - 0.5))
    data = pd.DataFrame({"w": w, "z": z, "x": x, "y": x + second + 0.3 * noise[1]})
    result = pb.bound("w -> z -> x -> y; w <-> x; w <-> y", data, ACE)
    assert ends(result) == pytest.approx([1, 1], abs=0.08)


def test_smoothing_does_not_pass_confounding_off_as_the_effect_of_a_dose():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(4000, 8)), columns=[f"c{k}" for k in range(8)])
    group, score = " ".join(data), data.sum(axis=1) / 8**0.5
    data["x"] = 0.6 * score + rng.normal(size=len(data))
    data["y"] = 0.3 * data.x + 2 * score + np.sin(data.c0) + 0.3 * rng.normal(size=len(data))
    result = pb.bound(f"{{{group}}} -> {{x y}}; x -> y", data, pb.ace("x", "y", 0.5, -0.5))
    lower, upper = result.confidence()
    assert lower < 0.3 < upper < lower + 0.1


def test_covariates_listed_as_independent_keep_their_correlation():
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, 8000))
    b = 0.8 * a + 0.6 * b
    x = coin(rng, expit(0.5 * a))
    data = pd.DataFrame({"a": a, "b": b, "x": x, "y": x * a * b + 0.3 * noise})
    result = pb.bound("{a b} -> {x y}; x -> y", data, ACE)
    assert ends(result) == pytest.approx([0.8, 0.8], abs=0.06)
