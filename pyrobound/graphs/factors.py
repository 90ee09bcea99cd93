"""The conditional distributions that a graph factorises into, and which of them an intervention leaves alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pyrobound.graphs.mixed import Graph


@dataclass(frozen=True)
class Factor:
    """The distribution of `variable` given its c-component and that component's parents, among its predecessors."""

    variable: str
    parents: frozenset[str]  # the parents of the component; they may also be members
    members: frozenset[str]  # the rest of the component

    @property
    def given(self) -> frozenset[str]:
        return self.parents | self.members


def causal_order(graph: Graph, preferred: Sequence[str]) -> list[str]:
    """The observed nodes, causes first. Ties follow `preferred`, so that names decide nothing."""
    return sorted(graph.observed, key=lambda node: (len(graph.ancestors(node)), preferred.index(node)))


def last_factor(graph: Graph, variable: str) -> Factor:
    """The factor of a variable that has no children in this projected graph."""
    component = graph.component(variable)
    return Factor(variable, graph.parents(*component), component - {variable})


def factorise(graph: Graph, order: Sequence[str], wanted: Iterable[str]) -> list[Factor]:
    """The factors of the `wanted` variables, when the graph's nodes are taken in this causal order."""
    chosen = set(wanted)
    return [last_factor(graph.subgraph(order[: place + 1]), node) for place, node in enumerate(order) if node in chosen]


def peel(graph: Graph, treatment: str, preferred: Sequence[str]) -> tuple[Graph, list[Factor]]:
    """Split off the effects of `treatment` whose factors no intervention on it changes. They come causes first.

    A factor changes only if its c-component holds both the treatment and one of its children (Tian and Pearl, 2002).

    >>> graph = Graph(edges=[("x", "m"), ("m", "y")], bidirected=[("x", "m")]).project()
    >>> head, tail = peel(graph, "x", "xmy")
    >>> head.observed, [(factor.variable, sorted(factor.given)) for factor in tail]
    (('x', 'm'), [('y', ['m'])])
    """
    for node in sorted(graph.descendants(treatment) - {treatment}, key=preferred.index):
        component = graph.component(node)
        if not graph.children(node) and not (treatment in component and graph.children(treatment) & component):
            head, tail = peel(graph.subgraph(set(graph.observed) - {node}), treatment, preferred)
            return head, [*tail, last_factor(graph, node)]
    return graph, []
