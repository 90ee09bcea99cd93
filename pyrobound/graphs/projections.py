"""From a causal diagram to the graphs that describe its measured part, and back to diagrams."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import networkx as nx

from pyrobound.graphs import walks
from pyrobound.graphs.marked import MarkedGraph, edges_of, require_nodes, why_no_mag
from pyrobound.graphs.members import selected_among, widest_diagrams
from pyrobound.graphs.mixed import Graph
from pyrobound.graphs.orientation import orient, unshielded
from pyrobound.graphs.text import as_diagram, as_graph
from pyrobound.graphs.walks import ARROW, CIRCLE, TAIL, Marks

AnyGraph = Graph | MarkedGraph | str
Names = str | Iterable[str]


def names_in(nodes: Iterable[str], names: Names) -> frozenset[str]:
    """One name or several, each of which must be a node."""
    found = frozenset([names] if isinstance(names, str) else names)
    require_nodes(nodes, found)
    return found


def _hiding(graph: AnyGraph, hidden: Names) -> Graph:
    found = as_diagram(graph)
    return Graph(found.nodes, found.edges, found.bidirected, {*found.hidden, *names_in(found.nodes, hidden)})


def marginalise(graph: AnyGraph, hidden: Names = ()) -> Graph | MarkedGraph:
    """The substructure on the other nodes. A diagram keeps each hidden common cause as a root; a MAG gives a MAG.

    >>> marginalise("u -> m -> {x y}; z -> w -> x", ["u", "m", "w"])
    Graph('m [latent]; m -> x; m -> y; z -> x')
    """
    found = as_graph(graph)
    if isinstance(found, Graph):
        return _hiding(found, hidden).project()
    return pag(found, hidden) if found.kind == "pag" else mag(found, hidden)


def admg(graph: AnyGraph, hidden: Names = ()) -> Graph:
    """The latent projection: no hidden nodes, and `<->` between the nodes that shared one.

    >>> admg("z -> x -> m -> y; u -> {x y}", hidden=["u", "m"])
    Graph('x -> y; z -> x; x <-> y')
    """
    found = _hiding(graph, hidden).project()
    links = [pair for children in found.causes.values() for pair in itertools.combinations(children, 2)]
    return Graph(found.observed, [edge for edge in found.edges if edge[0] not in found.hidden], links)


def causally_sufficient(graph: AnyGraph, hidden: Names = ()) -> bool:
    """Whether no two measured nodes share a hidden cause.

    >>> causally_sufficient("u -> x -> m -> y", ["u", "m"]), causally_sufficient("u -> {x y}", "u")
    (True, False)
    """
    return not _hiding(graph, hidden).causes


class Separations(NamedTuple):
    """An ancestral graph with the m-separations of some other graph."""

    marks: Marks
    measured: list[str]
    selected: frozenset[str]


def separations(graph: AnyGraph, hidden: Names = (), selected: Names = ()) -> Separations:
    found = as_graph(graph)
    unseen, chosen = names_in(found.nodes, hidden), names_in(found.nodes, selected)
    measured = sorted(set(found.observed) - unseen - chosen)
    if isinstance(found, MarkedGraph):
        return Separations(found.marks if found.kind == "mag" else _member(found), measured, chosen)
    dag = Graph(found.nodes, found.edges, found.bidirected).project()
    return Separations(MarkedGraph("pag", [(a, "->", b) for a, b in dag.edges], dag.nodes).marks, measured, chosen)


def _member(graph: MarkedGraph) -> Marks:
    """One MAG of the class: tails where there is an arrowhead, and no new collider elsewhere (Zhang, 2008)."""
    if graph.past:
        raise ValueError("A time-series graph leaves out what came before it, so it does not show m-separation.")
    if graph.kind != "pag":
        raise ValueError(
            "An inducing-path graph does not say which nodes are ancestors of which. Pass the diagram, or its MAG."
        )
    marks = {node: dict(ends) for node, ends in graph.marks.items()}
    open_edges = nx.Graph([(a, b) for a, symbol, b in graph.edges if symbol == "@-@"])
    # A maximum cardinality search orders a chordal graph so that the earlier neighbours of each node are adjacent.
    waiting = dict.fromkeys(open_edges, 0)
    while waiting:
        del waiting[node := max(waiting, key=waiting.__getitem__)]
        for other in waiting.keys() & open_edges[node]:
            waiting[other] += 1
            marks[other][node], marks[node][other] = TAIL, ARROW
    for a, symbol, b in graph.edges:
        if symbol in ("@->", "--@"):
            marks[b][a], marks[a][b] = TAIL, ARROW
    if not why_no_mag(marks) and _colliders(marks) == _colliders(graph.marks):
        return marks
    # Background knowledge can rule that member out.
    for diagram in [] if selected_among(graph, graph.nodes) else widest_diagrams(graph, graph.nodes):
        return mag(diagram).marks
    raise ValueError(
        f"No MAG has the marks of this {graph.kind}. If it was learned, a test gave a wrong answer: try another alpha."
    )


def _colliders(marks: Marks) -> set[tuple[str, str, str]]:
    return {(a, b, c) for a, b, c in unshielded(marks) if marks[a][b] == ARROW == marks[c][b]}


def m_separated(graph: AnyGraph, first: Names, second: Names, given: Names = ()) -> bool:
    """Whether `given` blocks every path between the two sets, in a diagram, a MAG or all the MAGs of a PAG.

    >>> m_separated("a -> c <-> b", "a", "b"), m_separated("pag { a o-> c <-o b }", "a", "b", given="c")
    (True, False)
    """
    found = as_graph(graph)
    sets = [names_in(found.nodes, names) for names in (first, second, given)]
    for one, other in itertools.combinations(sets, 2):
        for name in one & other:
            raise ValueError(f"{name!r} is in two of the sets. Leave it in one.")
    return sets[1].isdisjoint(walks.connected(separations(found).marks, sets[0], sets[2]))


def mag(graph: AnyGraph, hidden: Names = (), selected: Names = ()) -> MarkedGraph:
    """The maximal ancestral graph of a diagram, when the rows were chosen by `selected`. A PAG gives one of its MAGs.

    >>> mag("z -> x -> y; x <-> y")
    MarkedGraph('mag { x -> y; z -> x; z -> y }')
    >>> mag("a -> s <- b", selected="s")
    MarkedGraph('mag { a -- b }')
    """
    marks, nodes, chosen = separations(graph, hidden, selected)
    before = {node: walks.anteriors(marks, [node, *chosen]) for node in nodes}
    result: Marks = {node: {} for node in nodes}
    for a in nodes:
        for b in sorted(walks.connected(marks, [a], chosen).intersection(nodes)):
            # If any set separates two nodes, their anteriors do (Richardson and Spirtes, 2002).
            given = (before[a] | before[b]).intersection(nodes) - {a, b} | chosen
            if a < b and b in walks.connected(marks, [a], given):
                result[a][b], result[b][a] = (TAIL if b in before[a] else ARROW), (TAIL if a in before[b] else ARROW)
    return MarkedGraph("mag", edges_of(result), nodes)


def pag(graph: AnyGraph, hidden: Names = (), selected: Names = ()) -> MarkedGraph:
    """The partial ancestral graph: the marks that all the MAGs with the same m-separations share.

    >>> pag("{a b} -> x -> y")
    MarkedGraph('pag { a @-> x; b @-> x; x -> y }')
    """
    member = mag(graph, hidden, selected)
    before = functools.cache(member.possible_ancestors)
    marks: Marks = {node: dict.fromkeys(ends, CIRCLE) for node, ends in member.marks.items()}
    orient(marks, lambda a, b, c: b in before(a) or b in before(c))
    return MarkedGraph("pag", edges_of(marks), member.nodes)


def markov_equivalent(first: AnyGraph, second: AnyGraph) -> bool:
    """Whether two graphs have the same measured nodes, and the same m-separations among them.

    >>> markov_equivalent("a -> b -> c", "a <-> b; b -> c"), markov_equivalent("a -> b -> c", "a -> b <- c")
    (True, False)
    """
    return pag(first) == pag(second)


def inducing_path_graph(graph: AnyGraph, hidden: Names = ()) -> MarkedGraph:
    """An edge for each inducing path, with an arrowhead where one points into its end (Verma and Pearl, 1990).

    >>> inducing_path_graph("z -> x -> y; x <-> y")
    MarkedGraph('ipg { x <-> y; z -> x; z -> y }')
    """
    found = _hiding(graph, hidden).project()
    edges = []
    for a, symbol, b in mag(found).edges:
        confounded = a in found.subgraph(found.ancestors(a, b)).component(b)
        edges.append((a, "<->" if confounded else symbol, b))
    return MarkedGraph("ipg", edges, found.observed)


def poipg(graph: AnyGraph, hidden: Names = ()) -> MarkedGraph:
    """The partially oriented inducing-path graph: the marks shared by those of all Markov equivalent diagrams.

    It is the PAG, less the tails of the edges that may be confounded.

    >>> poipg("{a b} -> x -> y")
    MarkedGraph('poipg { a @-> x; b @-> x; x -> y }')
    """
    found = pag(graph, hidden)
    _refuse_selection(found)
    edges = [(a, "@->" if symbol == "->" and not found.visible(a, b) else symbol, b) for a, symbol, b in found.edges]
    return MarkedGraph("poipg", edges, found.nodes)


def diagrams(graph: MarkedGraph | str) -> list[Graph]:
    """The widest causal diagrams that a MAG or a PAG allows. Every other one is a subgraph of one of these.

    The list is empty if no diagram has the graph's marks.

    >>> diagrams("mag { x -> y }")
    [Graph('x -> y; x <-> y')]
    """
    found = as_graph(graph)
    if isinstance(found, Graph) or found.kind not in ("mag", "pag") or found.past:
        raise ValueError("Only a MAG or a PAG, and not of a time series, can list its diagrams. Pass mag() or pag().")
    _refuse_selection(found)
    return widest_diagrams(found, found.nodes)


def _refuse_selection(graph: MarkedGraph) -> None:
    for edge in selected_among(graph, graph.nodes):
        raise ValueError(f"The edge {edge} comes from selection, which this cannot show. Pass a graph without any.")
