"""Matching a model to the data's columns, and the errors on the way."""

import random

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyrobound.graphs.text import parse
from pyrobound.model import read
from pyrobound.model.names import nearly_equal

FRAME = pd.DataFrame({"z": [0, 1, 1], "x": [0, 1, 0], "y": [0.5, 1.5, 2.0], "income": [1.0, 2.0, 3.0]})
INPUTS = {"given": "x", "seen": "y"}


def regression(given, seen=None):
    slope = pyro.param("slope", lambda: torch.randn(()))
    with pyro.plate("rows", len(given)):
        pyro.sample("response", dist.Normal(slope * given, pyro.sample("spread", dist.HalfNormal(1.0))), obs=seen)


def test_a_node_with_no_column_is_hidden():
    assert read("u -> {x y}", FRAME).graph.hidden == ("u",)


def test_networkx_marks_hidden_nodes_and_bidirected_edges():
    graph = nx.MultiDiGraph([("z", "x"), ("x", "y"), ("income", "y")])
    graph.add_edge("x", "y", bidirected=True)
    graph.nodes["income"]["observed"] = "no"
    assert read(graph, FRAME).graph == parse("income [latent]; z -> x -> y <- income; x <-> y")


def test_networkx_nodes_match_columns_that_are_not_text():
    assert read(nx.DiGraph([(0, 1)]), pd.DataFrame([[0, 1]])).graph.observed == ("0", "1")


def test_an_undirected_graph_is_refused():
    with pytest.raises(TypeError, match="DiGraph"):
        read(nx.Graph([("x", "y")]), FRAME)


@pytest.mark.parametrize("name", ["Income", "incmoe", "income "])
def test_a_near_miss_is_an_error_until_it_is_declared_hidden(name):
    def model():
        pyro.sample("y", dist.Normal(pyro.sample(name, dist.Normal(0.0, 1.0)), 1.0))

    with pytest.raises(ValueError, match=r"'income' is.*hidden="):
        read(model, FRAME, confounded=[])
    assert read(model, FRAME, confounded=[], hidden=[name]).graph.hidden == (name,)


@pytest.mark.parametrize("pair", [("ex", "x"), ("wave1", "wave2"), ("health", "wealth"), ("age", "wage")])
def test_different_words_are_not_near_misses(pair):
    assert not nearly_equal(*pair)


def test_a_regression_must_say_what_is_confounded():
    with pytest.raises(ValueError, match=r"confounded=\[\('x', 'y'\)\]"):
        read(regression, FRAME, inputs=INPUTS)
    assert not read(regression, FRAME, inputs=INPUTS, confounded=[]).graph.causes


@pytest.mark.parametrize("group", [("x", "y"), ("given", "response"), ("x", "seen")])
def test_a_variable_answers_to_its_column_its_site_and_its_argument(group):
    assert list(read(regression, FRAME, inputs=INPUTS, confounded=[group]).graph.causes.values()) == [{"x", "y"}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {}}, r"needs the argument 'given'.*inputs="),
        ({"inputs": {"givne": "x"}}, r"'givne'.*Did you mean 'given'"),
        ({"inputs": {"given": "Income"}}, r"'Income'.*Did you mean 'income'"),
        ({"inputs": {"given": torch.ones(3)}}, r"a column's name.*model_kwargs="),
        ({"inputs": {"given": []}}, r"a column's name"),
        ({"inputs": ["x", "y"]}, r"takes a dict"),
        ({"inputs": {"given": ["x", "z"], "seen": "y"}}, r"(?s)The model raised.*gives a vector"),
        ({"model_kwargs": {"given": 1}}, r"both inputs= and model_kwargs="),
        ({"model_kwargs": {"n": 1}}, r"'n', which is not an argument"),
        ({"confounded": [("x", "slope")]}, r"'slope', a parameter"),
        ({"confounded": ("x", "y")}, r"list of groups"),
        ({"hidden": ["nobody"]}, r"'nobody', which is not a variable"),
    ],
)
def test_a_bad_argument_is_named_with_its_fix(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(regression, FRAME, **{"inputs": INPUTS, "confounded": [], **options})


def test_an_empty_frame_is_an_error():
    with pytest.raises(ValueError, match="no rows"):
        read(regression, FRAME[:0], inputs=INPUTS, confounded=[])


def test_a_function_without_sites_is_an_error():
    with pytest.raises(ValueError, match=r"no pyro\.sample site"):
        read(lambda: regression, FRAME)


def test_a_column_outside_the_plate_is_an_error():
    def model():
        x = pyro.sample("x", dist.Bernoulli(0.5))
        with pyro.plate("rows", 10):
            pyro.sample("y", dist.Normal(x, 1.0))

    with pytest.raises(ValueError, match=r"'x' has one value for all rows.*inside the plate"):
        read(model, FRAME, confounded=[])


def test_the_models_own_error_is_kept_as_the_cause():
    with pytest.raises(ValueError, match="ZeroDivisionError") as caught:
        read(lambda: 1 / 0, FRAME)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_long_frame_is_read_from_a_few_rows():
    lengths = []

    def model(given, seen):
        lengths.append(len(given))
        regression(given, seen)

    read(model, FRAME.sample(100_000, replace=True, random_state=0), inputs=INPUTS, confounded=[])
    assert len(lengths) < 10
    assert max(lengths) < 50


@pytest.mark.parametrize("fails", [False, True])
def test_reading_leaves_no_trace(fails):
    def model(given, seen):
        given += 1
        regression(given, seen)
        if fails:
            raise KeyError(random.random() + np.random.rand())

    def state():
        store = {name: id(value) for name, value in pyro.get_param_store().named_parameters()}
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, store, pyro.settings.get(), FRAME.to_dict()

    with pyro.get_param_store().scope():
        pyro.param("mine", torch.ones(1))
        before = state()
        with pyro.poutine.trace() as outer:
            try:
                read(model, FRAME, inputs=INPUTS, confounded=[])
            except ValueError:
                assert fails
        assert state() == before
        assert not outer.trace.nodes
