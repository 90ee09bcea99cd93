"""Adjustment sets.

The criterion is the complete one: block every path that is not causal, with nothing that lies on or below one that is.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence, Set

import networkx as nx

from pyrobound.graphs.mixed import Graph
from pyrobound.graphs.text import as_diagram

Names = str | Iterable[str]

# The number of minimal sets can double with every two nodes, and nobody reads a longer list than this.
MOST_SETS = 1_000


def projected(graph: Graph | str, *groups: frozenset[str]) -> Graph:
    """The graph's latent projection, once the groups are known to be of observed nodes and to share none."""
    whole = as_diagram(graph)
    for name in sorted(frozenset().union(*groups) - set(whole.observed), key=str):
        role = "hidden" if name in whole.hidden else "not in the graph"
        raise ValueError(f"{name!r} is {role}. Name one of {list(whole.observed)}.")
    for first, second in itertools.combinations(groups, 2):
        for name in sorted(first & second):
            raise ValueError(f"{name!r} is named in two roles. Give each variable one.")
    return whole.project()


def as_set(names: Names) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)


def without_effects(graph: Graph, causes: Iterable[str]) -> Graph:
    """A projected graph with the arrows out of `causes` cut. Their descendants then stand for potential outcomes."""
    return graph.subgraph(graph.observed, [(cause, child) for cause in causes for child in graph.children(cause)])


def separators(graph: Graph, near: str, far: str, allowed: Iterable[str]) -> list[frozenset[str]]:
    """The minimal separator within `allowed` that is nearest to `near` in a projected graph, as a list of 0 or 1."""
    found = nx.find_minimal_d_separator(_arrows(graph), near, far, restricted=set(allowed) - {near, far})
    return [] if found is None else [frozenset(found)]


def _arrows(graph: Graph) -> nx.DiGraph:
    arrows = nx.DiGraph(graph.edges)
    arrows.add_nodes_from(graph.nodes)
    return arrows


def _back_door(graph: Graph, causes: frozenset[str], effects: frozenset[str]) -> tuple[Graph, frozenset[str]]:
    """The graph without the first edge of each causal path, and the nodes that may be adjusted for."""
    if not (causes and effects):
        raise ValueError("Name at least one treatment and one outcome.")
    forced = graph.intervened(causes)
    on_paths = (forced.descendants(*causes) & forced.ancestors(*effects)) - causes
    allowed = frozenset(graph.observed) - forced.descendants(*on_paths) - causes - effects
    return graph.subgraph(graph.observed, itertools.product(causes, on_paths)), allowed


def is_adjustment_set(graph: Graph | str, treatment: Names, outcome: Names, given: Names = ()) -> bool:
    """Whether adjusting for `given` yields the effect of `treatment` on `outcome` in every model of the graph.

    >>> graph = "c -> {x y}; x -> m -> y"
    >>> is_adjustment_set(graph, "x", "y", ["c"]), is_adjustment_set(graph, "x", "y", ["c", "m"])
    (True, False)
    """
    causes, effects, adjusted = map(as_set, (treatment, outcome, given))
    cut, allowed = _back_door(projected(graph, causes, effects, adjusted), causes, effects)
    return adjusted <= allowed and cut.separated(causes, effects, adjusted)


def adjustment_sets(graph: Graph | str, treatment: Names, outcome: Names) -> list[tuple[str, ...]]:
    """Every minimal adjustment set, smallest first. `[()]` says that none is needed, and `[]` that none will do.

    >>> adjustment_sets("x <- a <- b -> y; x -> y", "x", "y")
    [('a',), ('b',)]
    >>> adjustment_sets("x -> y; x <-> y", "x", "y")
    []
    """
    causes, effects = as_set(treatment), as_set(outcome)
    cut, allowed = _back_door(projected(graph, causes, effects), causes, effects)
    # A minimal set holds only ancestors, and among those m-separation is plain separation in the moral graph.
    moral = nx.moral_graph(_arrows(cut).subgraph([*cut.ancestors(*causes, *effects), *cut.hidden]))
    start, end = object(), object()
    moral.add_edges_from([*((start, node) for node in causes), *((end, node) for node in effects)])
    for node in set(moral) - allowed - {start, end}:
        moral.add_edges_from(list(itertools.combinations(moral[node], 2)))
        moral.remove_node(node)
    if moral.has_edge(start, end):
        return []

    def trimmed(wall: set[str]) -> frozenset[str]:
        return frozenset(nx.node_boundary(moral, nx.node_connected_component(moral.subgraph(set(moral) - wall), end)))

    # Each minimal separator is reached from the one beside `start` by moving past one of its nodes at a time.
    waiting = [trimmed(set(moral[start]))]
    found = set(waiting)
    while waiting:
        wall = waiting.pop()
        further = {trimmed({*wall, *moral[node]}) for node in wall if not moral.has_edge(node, end)} - found
        found |= further
        waiting += further
        if len(found) > MOST_SETS:
            raise ValueError(
                f"There are more than {MOST_SETS:,} minimal adjustment sets. Try the one you have in mind with "
                "is_adjustment_set, or mark the nodes that you would not adjust for as hidden."
            )
    return sorted((tuple(sorted(each)) for each in found), key=lambda each: (len(each), each))


def back_door_set(
    graph: Graph, treatment: str, outcomes: Sequence[str], kept: Set[str], order: Sequence[str]
) -> frozenset[str] | None:
    """Covariates that hold `kept` and block every back-door path, less any that tell nothing more of the outcomes.

    >>> sorted(back_door_set(as_diagram("z -> x -> y; c -> {x y}; w -> y"), "x", ["y"], set(), "zcwxy"))
    ['c', 'w']
    """
    cut = graph.subgraph(graph.observed, without=[(treatment, child) for child in graph.children(treatment)])
    given = graph.ancestors(treatment, *outcomes, *kept) - graph.descendants(treatment)
    if given & set(outcomes) or not cut.separated([treatment], outcomes, given):
        return None
    for name in (each for each in order if each in given - kept - graph.parents(*outcomes)):
        given -= {name} if cut.separated([name], outcomes, given - {name}) else set()
    return given
