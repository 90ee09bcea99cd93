"""People list covariates without meaning that they are independent, so no answer may rest on that."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import special

from pyrobound.exact.tables import Tables
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.graph.mixed import Graph


def upstream(graph: Graph, treatments: frozenset[str]) -> frozenset[str]:
    """The whole c-components that come before anything that an intervention changes. They keep their joint law."""
    kept = frozenset(graph.observed) - graph.descendants(*graph.children(*treatments))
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

    def edges() -> Iterator[tuple[str, str]]:
        for first, second in itertools.combinations(roots, 2):
            if first not in treatments and second not in before and graph.separated([first], [second]):
                shares = tables.shares([first, second]).values
                expected = np.outer(shares.sum(1), shares.sum(0))
                statistic = tables.data.size * (np.square(shares - expected) / np.maximum(expected, 1e-300)).sum()
                if statistic > special.chdtri(max(np.prod(np.subtract(shares.shape, 1)), 1), FALSE_ALARMS):
                    yield first, second

    added = list(edges())
    if not added:
        return tables, []
    joined = Graph(graph.nodes, [*graph.edges, *added], hidden=graph.hidden)
    notes = [
        f"{first} and {second} are dependent in the data, so the edge {first} -> {second} was added."
        for first, second in added
    ]
    return replace(tables, graph=joined, order=[*roots, *(name for name in tables.order if name not in roots)]), notes
