"""Edges between dependent variables that have no parents. Listing covariates does not claim their independence."""

from __future__ import annotations

import itertools
from dataclasses import replace

from pyrobound.exact.tables import Tables
from pyrobound.fitting.independence import dependent
from pyrobound.graphs.mixed import Graph


def upstream(graph: Graph, treatments: frozenset[str], barred: frozenset[str] = frozenset()) -> frozenset[str]:
    """The whole c-components before anything that an intervention changes. They keep their joint distribution."""
    kept = frozenset(graph.observed) - graph.descendants(*graph.children(*treatments)) - barred
    while (smaller := frozenset(name for name in kept if graph.component(name) | graph.parents(name) <= kept)) != kept:
        kept = smaller
    return kept


def join_dependent_roots(tables: Tables, treatments: frozenset[str]) -> tuple[Tables, list[str]]:
    """Add an edge into each confounded root from any other root that the data show it to depend on."""
    graph, before = tables.graph, upstream(tables.graph, treatments)
    roots = sorted(
        (name for name in tables.order if not graph.parents(name)),
        key=lambda name: (name in treatments, name not in before),
    )

    added = [
        (first, second)
        for first, second in itertools.combinations(roots, 2)
        if first not in treatments and second not in before and graph.separated([first], [second])
        if dependent(tables.data, first, second)
    ]
    if not added:
        return tables, []
    joined = Graph(graph.nodes, [*graph.edges, *added], hidden=graph.hidden)
    notes = [
        f"{first} and {second} are dependent in the data, so the edge {first} -> {second} was added."
        for first, second in added
    ]
    return replace(tables, graph=joined, order=[*roots, *(name for name in tables.order if name not in roots)]), notes
