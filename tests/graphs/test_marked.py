"""MAGs, PAGs and inducing-path graphs as objects and as text."""

import pickle

import pytest
from classes import random_diagram

from pyrobound import graphs
from pyrobound.graphs import MarkedGraph, parse


@pytest.mark.parametrize("make", [graphs.admg, graphs.mag, graphs.pag, graphs.inducing_path_graph, graphs.poipg])
def test_every_kind_comes_back_from_its_text(make):
    for seed in range(15):
        graph = make(random_diagram(seed, 7, 7, 2))
        assert parse(str(graph)) == graph == pickle.loads(pickle.dumps(graph))


def test_every_mark_name_and_attribute_comes_back_from_text():
    edges = [("o", "--o", "blood pressure"), ("o", "--", "pag"), ("x[t-1]", "->", "x[t]"), ("a", "<-o", "o")]
    graph = MarkedGraph("pag", edges, ["alone"], assumed=[("x[t-1]", "x[t]")], past=["x[t-1]"])
    assert parse(str(graph)) == graph != MarkedGraph("pag", edges, ["alone"])


@pytest.mark.parametrize(
    "spellings",
    [
        ["a o-> b", "b <-o a", "a @-> b", "b<-@a"],
        ["a o-o b", "b @-@ a"],
        ["a --o b", "b o-- a", "a --@ b", "b @-- a"],
        ["a -> b [assumed]", "b <- a [assumed]"],
    ],
)
def test_both_spellings_of_a_circle_are_read_in_both_directions(spellings):
    assert len({parse(f"pag {{ {text} }}") for text in spellings}) == 1


def test_a_pasted_dagitty_pag_is_read():
    text = 'pag {\nbb="0,0,1,1"\nx [exposure,pos="0.1,0.2"]\ny [outcome]\nx -> y\nz @-> x\n}\n'
    assert parse(text) == MarkedGraph("pag", [("x", "->", "y"), ("z", "o->", "x")])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mag { x o-> y }", "no edge like"),
        ("ipg { x -- y }", "no edge like"),
        ("mag { x -> y; x <-> y }", "one edge for each pair"),
        ("mag { x -> y -> z -> x }", "not a maximal ancestral"),
        ("mag { x -> m -> y; x <-> y }", "arrowhead at x"),
        ("mag { a -> b -- c }", "undirected edge and an arrowhead"),
        ("mag { a <-> b <-> c <-> d; b -> d; c -> a }", "no set separates a and d"),
        ("pag { x o-o x }", "itself"),
        ("pag { u [latent]; u -> x }", "no hidden nodes"),
        ("pag { x o-> y [assumed] }", "Only a directed edge"),
        ("x [past]; x -> y", "is not supported"),
        ("pag { x -> y }; y -> z", "nothing outside the braces"),
        ("pag { }", "names no variable"),
    ],
)
def test_a_graph_that_is_not_of_its_kind_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("text", "visible"),
    [
        ("x -> y", False),
        ("z -> x -> y", True),
        ("z -> x -> y; z -> y", False),
        ("z -> w <-> x -> y; w -> y", True),
        ("z -> x [assumed]; x -> y", False),
    ],
)
def test_an_edge_is_visible_when_a_node_apart_from_its_head_leads_into_its_tail(text, visible):
    assert parse(f"pag {{ {text} }}").visible("x", "y") == visible
