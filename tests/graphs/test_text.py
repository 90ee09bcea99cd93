"""Graphs written as text."""

import pytest

from pyrobound.graphs.mixed import Graph
from pyrobound.graphs.text import as_diagram, parse

INSTRUMENT = Graph(edges=[("z", "x"), ("x", "y")], bidirected=[("x", "y")])


@pytest.mark.parametrize(
    "text",
    [
        "z -> x -> y; x <-> y",
        "y<-x<-z;y<->x;",
        "\nz -> x\r\nx -> y\n\nx <-> y\n",
        "z ->\n  x -> y <-> x",
        "dag { z -> x  x -> y  x <-> y }",
        "digraph trial { z -> x; x -> y; x <-> y }",
        "z -> x  # offered\nx -> y  // took\n/* hidden\ncause */ x <-> y",
        '"z" -> "x" -> y; x <-> y; z -> x',
        "dag { z -> x [beta=-.6] x -> y [beta=-1e-3] x <-> y [beta = .2] }",
        'dag { graph [bb="0,0,1,1"] z -> x -> y; x <-> y }',
        'graph [bb="0,0,1,1", layout=neato]; z -> x -> y; x <-> y',
        'strict dag "a trial"\n{ z\n["pos"=\n"1,2"] z -> x -> y <-> x }',
    ],
)
def test_every_spelling_gives_the_same_graph(text):
    assert parse(text) == INSTRUMENT


def test_a_group_stands_for_each_of_its_members():
    assert parse("{a b} -> {c, d}").edges == (("a", "c"), ("a", "d"), ("b", "c"), ("b", "d"))
    assert parse("a -> {b -> c}").edges == (("a", "b"), ("a", "c"), ("b", "c"))


@pytest.mark.parametrize("name", ["Marital-Status", "bmi.2019", "größe", "2019", "dag", "o"])
def test_a_name_needs_no_quotes_for_hyphens_dots_or_accents(name):
    assert parse(f"{name}->y").edges == ((name, "y"),)


@pytest.mark.parametrize(
    "name",
    ["blood pressure", "a -> b; # c", 'say "when"', "back\\slash", "log(wage)", "end\\", '\\"', "a\\\nb\t<->"],
)
def test_printing_and_parsing_keeps_any_name(name):
    graph = Graph(["alone"], [(name, "y"), ("u", "y")], [(name, "y")], ["u"])
    assert parse(str(graph)) == graph


@pytest.mark.parametrize(
    ("text", "name"),
    [(r'"a\new\b"', r"a\new\b"), (r'"a\\b"', r"a\\b"), (r'"a\"b"', 'a"b'), ('"a\\\nb"', "ab"), ('"a" + "b"', "ab")],
)
def test_a_backslash_escapes_only_a_quote_or_a_line_break(text, name):
    assert parse(f"{text} -> y").edges == ((name, "y"),)


def test_a_pasted_dagitty_export_is_read():
    text = """dag {
    bb="-3.1,-0.5,2.6,1.9"
    "Sun exposure" [exposure,pos="-2.200,1.597"]
    Melanoma [outcome,pos="1.400,1.621"]
    U [latent,pos="-0.300,-0.082"]
    Age [adjusted,pos="0.1,0.2"]
    "Sun exposure" -> Melanoma [pos="-0.4,1.9"]
    U -> "Sun exposure"
    U -> Melanoma
    Age <-> Melanoma
    }"""
    assert parse(text) == parse('U [latent]; U -> {"Sun exposure" -> Melanoma}; Age <-> Melanoma')


@pytest.mark.parametrize("text", ["mag { x -> y }", "pag { x -> y }", "PDAG { x -> y }"])
def test_a_class_of_diagrams_is_not_read_as_one_diagram(text):
    with pytest.raises(ValueError, match="not a single causal diagram"):
        as_diagram(text)


@pytest.mark.parametrize("edge", ["--", "o->", "o-o", "<-o", "@->", "@-@"])
def test_an_undecided_edge_is_refused(edge):
    with pytest.raises(ValueError, match="undecided end"):
        parse(f"x {edge} y")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no variable"),
        ("x ->", "ends too soon"),
        ("dag { x -> y", "ends too soon"),
        ("z -> x\nblood pressure -> y", "line 2, column 7"),
        ("a, b -> y", "braces"),
        ('"a b -> y\n"c d" -> y', "cannot be read"),
        ('"a b -> y\nx -> c d"', "Close the quote"),
        ("y ~ x + z", "cannot be read"),
        ("x -> y -> x", "cycle"),
        ("x <-> x", "itself"),
        ("s [selected]; x -> s", "Selected"),
        ("x -> y [dir=both]", "'dir' is not supported"),
        ("x -> u [latent]", "on its own"),
    ],
)
def test_bad_text_is_an_error_that_says_where_or_how_to_mend_it(text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)
