"""Whether a graph identifies an effect: Tian's form of the complete ID algorithm (Shpitser and Pearl, 2006)."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from pyrobound.graphs.mixed import Graph

Nodes = frozenset[str]


@dataclass(frozen=True)
class Hedge:
    """The c-factor of `factor` cannot be told from that of `within`, because `causes` tie them together."""

    factor: Nodes
    within: Nodes
    causes: tuple[Nodes, ...]  # the children of each hidden cause

    def __str__(self) -> str:
        return "; ".join(" <-> ".join(sorted(children)) for children in self.causes)


def factors(graph: Graph, treatment: str, outcomes: Iterable[str]) -> list[Nodes]:
    """The groups whose c-factors multiply to the distribution of `outcomes` under an intervention on `treatment`."""
    rest = graph.subgraph(set(graph.observed) - {treatment})
    return rest.subgraph(rest.ancestors(*outcomes)).components()


def descent(graph: Graph, factor: Nodes) -> list[Nodes]:
    """Ever smaller sets, each of whose c-factors follows from the one before. The last is `factor` if that can be.

    After the first, which holds every node, they alternate: drop what is no ancestor, then keep one c-component.
    """
    chain = [frozenset(graph.observed)]
    while True:
        ancestors = graph.subgraph(chain[-1]).ancestors(*factor)
        component = graph.subgraph(ancestors).component(min(factor))
        if component == chain[-1] and len(chain) > 1:
            return chain
        chain += [ancestors, component]


def hedge(graph: Graph, treatment: str, outcomes: Iterable[str]) -> Hedge | None:
    """What keeps a projected graph from giving the distribution of `outcomes` under an intervention, if anything does.

    >>> print(hedge(Graph(edges=[("x", "y")], bidirected=[("x", "y")]).project(), "x", ["y"]))
    x <-> y
    >>> print(hedge(Graph(edges=[("x", "m"), ("m", "y")], bidirected=[("x", "y")]).project(), "x", ["y"]))
    None
    """
    # Only a factor in the treatment's own c-component can fail.
    for factor in filter(graph.component(treatment).issuperset, factors(graph, treatment, outcomes)):
        within = descent(graph, factor)[-1]
        if within != factor:
            return Hedge(factor, within, tuple(graph.subgraph(within).causes.values()))
    return None
