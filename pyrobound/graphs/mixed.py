"""The causal graph: directed edges, bidirected edges and hidden nodes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import networkx as nx

Edge = tuple[str, str]

# Far above any diagram that people draw. Overlapping groups of `<->` edges can have exponentially many cliques.
MOST_NODES, MOST_EDGES, MOST_CLIQUES = 2000, 100_000, 2000


def refuse_large(nodes: int, edges: int) -> None:
    if nodes > MOST_NODES or edges > MOST_EDGES:
        raise ValueError(
            f"The graph is past the limit of {MOST_NODES:,} nodes and {MOST_EDGES:,} edges. Leave out what causes "
            "neither the treatment nor the outcome, or summarise many covariates in a few."
        )


@dataclass(frozen=True, init=False, repr=False)
class Graph:
    """An acyclic causal graph. Its fields are sorted, so the order in which it was written never matters.

    `parameters` lists the global sites of the Pyro model that it was read from. They are not nodes.

    >>> graph = Graph(edges=[("z", "x"), ("x", "y")], bidirected=[("x", "y")])
    >>> graph
    Graph('x -> y; z -> x; x <-> y')
    >>> [sorted(component) for component in graph.components()]
    [['x', 'y'], ['z']]
    """

    nodes: tuple[str, ...]
    edges: tuple[Edge, ...]
    bidirected: tuple[Edge, ...]
    hidden: tuple[str, ...]
    parameters: tuple[str, ...]

    def __init__(
        self,
        nodes: Iterable[str] = (),
        edges: Iterable[Edge] = (),
        bidirected: Iterable[Edge] = (),
        hidden: Iterable[str] = (),
        parameters: Iterable[str] = (),
    ) -> None:
        if isinstance(nodes, str) and not nodes.isidentifier():
            raise TypeError(f"Graph takes a list of nodes. For a graph as text, use pyrobound.graphs.parse({nodes!r}).")
        arrows, links, unseen = set(edges), {(min(pair), max(pair)) for pair in bidirected}, set(hidden)
        named = {*nodes, *unseen, *itertools.chain(*arrows, *links)}
        refuse_large(len(named), len(arrows) + len(links))
        members: list[set[Any]] = [named, arrows, links, unseen, set(parameters)]
        for field, values in zip(fields(self), members, strict=True):
            object.__setattr__(self, field.name, tuple(sorted(values)))
        for first, second in links:
            if first == second:
                raise ValueError(f"{first!r} <-> {first!r} joins a variable to itself. Remove that edge.")
        if not nx.is_directed_acyclic_graph(self._arrows):
            cycle = [tail for tail, _ in nx.find_cycle(self._arrows)]
            raise ValueError(
                f"The graph has a cycle: {' -> '.join([*cycle, cycle[0]])}. Remove one of these edges, "
                "give each time point its own variable, or write a hidden common cause as <->."
            )

    @cached_property
    def _arrows(self) -> nx.DiGraph:
        arrows = nx.DiGraph()
        arrows.add_nodes_from(self.nodes)
        arrows.add_edges_from(self.edges)
        return arrows

    @cached_property
    def observed(self) -> tuple[str, ...]:
        """The measured nodes, causes before their effects."""
        return tuple(node for node in nx.lexicographical_topological_sort(self._arrows) if node not in self.hidden)

    def parents(self, *nodes: str) -> frozenset[str]:
        """The observed parents of any of `nodes`."""
        return frozenset(parent for node in nodes for parent in self._arrows.pred[node]).difference(self.hidden)

    def children(self, *nodes: str) -> frozenset[str]:
        """The observed children of any of `nodes`."""
        return frozenset(child for node in nodes for child in self._arrows.succ[node]).difference(self.hidden)

    def ancestors(self, *nodes: str) -> frozenset[str]:
        """`nodes` and their observed ancestors."""
        return frozenset(nodes).union(*(nx.ancestors(self._arrows, node) for node in nodes)).difference(self.hidden)

    def descendants(self, *nodes: str) -> frozenset[str]:
        """`nodes` and their observed descendants."""
        return frozenset(nodes).union(*(nx.descendants(self._arrows, node) for node in nodes)).difference(self.hidden)

    @cached_property
    def covariate_groups(self) -> list[tuple[str, ...]]:
        """Observed nodes that have no causes and confound the same ones. They act as one vector, whatever ties them.

        >>> Graph(edges=[("x", "y"), *itertools.product(["age", "sex"], "xy")]).covariate_groups
        [('age', 'sex')]
        """
        groups, tied = dict[frozenset[str], list[str]](), set(itertools.chain(*self.bidirected))
        for node in (each for each in self.observed if not self._arrows.pred[each] and each not in tied):
            groups.setdefault(frozenset(self._arrows.succ[node]), []).append(node)
        return [
            tuple(group) for children, group in groups.items() if len(group) > 1 and children & self.children(*children)
        ]

    def _first_observed(self, node: str) -> frozenset[str]:
        """The observed nodes that `node` reaches through hidden nodes alone."""
        hidden = [child for child in self._arrows.succ[node] if child in self.hidden]
        through = nx.multi_source_dijkstra_path_length(self._arrows.subgraph(self.hidden), hidden) if hidden else ()
        return self.children(node, *through)

    @cached_property
    def causes(self) -> dict[str, frozenset[str]]:
        """Each hidden common cause, with the observed nodes that share it.

        A clique of `<->` edges is one cause. A cause whose children all share another adds nothing and is left out.
        """

        def reach(node: str) -> frozenset[str]:
            return self._first_observed(node) if node in self.hidden else frozenset([node])

        found = {node: reach(node) for node in self.hidden}
        cliques = list(itertools.islice(nx.find_cliques(nx.from_edgelist(self.bidirected)), MOST_CLIQUES + 1))
        if len(cliques) > MOST_CLIQUES:
            raise ValueError(
                f"The <-> edges form more than {MOST_CLIQUES:,} cliques. Name each hidden cause as a node."
            )
        for clique in sorted(map(sorted, cliques)):
            found[unused_name("<->".join(clique), [*self.nodes, *found])] = frozenset().union(*map(reach, clique))
        kept: dict[str, frozenset[str]] = {}
        for name, children in sorted(found.items(), key=lambda item: -len(item[1])):
            if len(children) > 1 and not any(children <= others for others in kept.values()):
                kept[name] = children
        return kept

    @classmethod
    def from_causes(cls, nodes: Iterable[str], edges: Iterable[Edge], causes: dict[str, frozenset[str]]) -> Graph:
        """A graph in which each cause with two or more children is a hidden root."""
        shared = {name: children for name, children in causes.items() if len(children) > 1}
        forks = [(name, child) for name, children in shared.items() for child in children]
        return cls(nodes, [*edges, *forks], hidden=shared)

    def project(self) -> Graph:
        """The latent projection, with each hidden common cause kept apart as a root."""
        edges = [(node, child) for node in self.observed for child in self._first_observed(node)]
        return Graph.from_causes(self.observed, edges, self.causes)

    def subgraph(self, nodes: Iterable[str], without: Iterable[Edge] = ()) -> Graph:
        """The part of a projected graph on these observed nodes, less the edges in `without`."""
        kept, cut = frozenset(nodes), set(without)
        if not cut and kept == set(self.observed):
            return self
        edges = [edge for edge in self.edges if kept.issuperset(edge) and edge not in cut]
        return Graph.from_causes(kept, edges, {name: children & kept for name, children in self.causes.items()})

    def with_causes(self, causes: dict[str, frozenset[str]], cut: frozenset[str] = frozenset()) -> Graph:
        """A projected graph with these hidden causes in place of its own, and no other edge into the nodes in `cut`."""
        edges = [edge for edge in self.edges if edge[1] not in cut and edge[0] not in self.hidden]
        return Graph.from_causes(self.observed, edges, causes)

    def intervened(self, nodes: frozenset[str]) -> Graph:
        """A projected graph in which nothing causes these nodes."""
        if nodes.isdisjoint(self.observed):
            return self
        return self.with_causes({name: each - nodes for name, each in self.causes.items()}, cut=nodes)

    def with_inputs(self, members: frozenset[str]) -> Graph:
        """These nodes of a projected graph, with their other parents as unconfounded roots."""
        edges = [edge for edge in self.edges if edge[1] in members and edge[0] not in self.hidden]
        return Graph.from_causes(members, edges, {name: children & members for name, children in self.causes.items()})

    def components(self) -> list[frozenset[str]]:
        """The c-components: the groups of observed nodes that hidden causes join."""
        return list(self._components)

    @cached_property
    def _components(self) -> list[frozenset[str]]:
        groups = nx.utils.UnionFind(self.observed)
        for children in self.causes.values():
            groups.union(*children)
        return sorted(map(frozenset, groups.to_sets()), key=sorted)

    def component(self, node: str) -> frozenset[str]:
        """The c-component that holds `node`."""
        return next(component for component in self.components() if node in component)

    def with_merged_causes(self) -> Graph:
        """The projected graph with one hidden cause for each c-component."""
        projected = self.project()
        names = {children: name for name, children in projected.causes.items()}
        merged = {
            names.get(component) or unused_name("<->".join(sorted(component)), self.nodes): component
            for component in projected.components()
        }
        return projected.with_causes(merged)

    def separated(self, first: Iterable[str], second: Iterable[str], given: Iterable[str] = ()) -> bool:
        """Whether `given` m-separates the two sets."""
        arrows = self.project()._arrows if self.bidirected else self._arrows
        return nx.is_d_separator(arrows, set(first), set(second), set(given))

    def __str__(self) -> str:
        """The graph in dagitty's syntax."""
        linked = {*self.hidden, *itertools.chain(*self.edges, *self.bidirected)}
        return "; ".join(
            [quoted(node) for node in self.nodes if node not in linked]
            + [f"{quoted(node)} [latent]" for node in self.hidden]
            + [f"{quoted(tail)} -> {quoted(head)}" for tail, head in self.edges]
            + [f"{quoted(first)} <-> {quoted(second)}" for first, second in self.bidirected]
        )

    def __repr__(self) -> str:
        return f"Graph({str(self)!r})"


def quoted(name: str) -> str:
    """A name as dagitty's syntax needs it."""
    if name.isidentifier():
        return name
    # Arrows beside a line break would look like a quote left open, so they are split between two strings.
    text = name.replace('"', '\\"')
    text = re.sub("(?<=<)(?=-)|(?<=-)(?=>)", '" + "', text) if "\n" in name else text
    # A backslash would escape the closing quote or a line break, so there the line is continued and the string ended.
    return '"' + re.sub(r"\\(?=[\r\n]|\Z)", r'\\\\\n" + "', text) + '"'


def unused_name(name: str, taken: Iterable[str]) -> str:
    """`name`, with primes added until it differs from every name in `taken`."""
    taken = set(taken)
    while name in taken:
        name += "'"
    return name
