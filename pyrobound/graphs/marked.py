"""Graphs whose edges have a mark at each end, and which each stand for many causal diagrams."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pyrobound.graphs import walks
from pyrobound.graphs.mixed import Edge, quoted, refuse_large
from pyrobound.graphs.walks import ARROW, CIRCLE, TAIL, Mark, Marks

GraphKind = Literal["mag", "pag", "ipg", "poipg"]
MarkedEdge = tuple[str, str, str]

# Each edge in dagitty's spelling, with the marks at its left and right ends.
SYMBOLS: dict[str, tuple[Mark, Mark]] = {
    "->": (TAIL, ARROW),
    "<->": (ARROW, ARROW),
    "@->": (CIRCLE, ARROW),
    "@-@": (CIRCLE, CIRCLE),
    "--": (TAIL, TAIL),
    "--@": (TAIL, CIRCLE),
}
SPELLINGS = {
    **SYMBOLS,
    **{"<-": (ARROW, TAIL), "<-@": (ARROW, CIRCLE), "@--": (CIRCLE, TAIL)},
    **{"o->": (CIRCLE, ARROW), "<-o": (ARROW, CIRCLE), "o-o": (CIRCLE, CIRCLE)},
    **{"o--": (CIRCLE, TAIL), "--o": (TAIL, CIRCLE)},
}
ALLOWED: dict[GraphKind, tuple[str, ...]] = {
    "mag": ("->", "<->", "--"),
    "pag": tuple(SYMBOLS),
    "ipg": ("->", "<->"),
    "poipg": ("->", "<->", "@->", "@-@"),
}
_SYMBOL_OF = {ends: symbol for symbol, ends in SYMBOLS.items()}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class MarkedGraph:
    """A MAG, a PAG, an inducing-path graph (`"ipg"`) or its partially oriented form (`"poipg"`).

    In a MAG or a PAG, an arrowhead at a node says that it is no ancestor of the other end, a tail that it is an
    ancestor of that end or of selection, and a circle that it may be either.

    `assumed` lists the directed edges that were required though the data did not show them. `past` lists the nodes of a
    time-series graph that lie before its last time point.

    >>> graph = MarkedGraph("pag", [("a", "o->", "x"), ("x", "<-o", "b"), ("x", "->", "y")])
    >>> graph
    MarkedGraph('pag { a @-> x; b @-> x; x -> y }')
    >>> graph.edge("x", "a"), graph.mark("x", "a"), graph.visible("x", "y")
    ('<-o', 'circle', True)
    """

    kind: GraphKind
    nodes: tuple[str, ...]
    edges: tuple[MarkedEdge, ...]
    assumed: tuple[Edge, ...]
    past: tuple[str, ...]

    def __init__(
        self,
        kind: GraphKind,
        edges: Iterable[MarkedEdge] = (),
        nodes: Iterable[str] = (),
        *,
        assumed: Iterable[Edge] = (),
        past: Iterable[str] = (),
    ) -> None:
        if kind not in ALLOWED:
            raise ValueError(f"There is no kind of graph {kind!r}. Choose from {', '.join(map(repr, ALLOWED))}.")
        joined: dict[frozenset[str], MarkedEdge] = {}
        for edge in edges:
            written = _canonical(kind, *edge)
            if (other := joined.setdefault(frozenset(written[::2]), written)) != written:
                raise ValueError(
                    f"A {kind} has one edge for each pair, and this one has {' '.join(other)} and {' '.join(written)}. "
                    "Keep one. For a cause that is also confounded, write a diagram, without the braces."
                )
        earlier = set(past)
        members: dict[str, Any] = {
            "nodes": {*nodes, *earlier, *itertools.chain(*joined)},
            "edges": joined.values(),
            "assumed": set(assumed),
            "past": earlier,
        }
        refuse_large(len(members["nodes"]), len(joined))
        object.__setattr__(self, "kind", kind)
        for name, values in members.items():
            object.__setattr__(self, name, tuple(sorted(values)))
        for tail, head in self.assumed:
            if (tail, "->", head) not in self.edges:
                raise ValueError(f"Only a directed edge can be assumed, and the graph has no {tail} -> {head}.")
        if kind == "mag" and (fault := why_no_mag(self.marks)):
            raise ValueError(f"This is not a maximal ancestral graph: {fault}. Correct it, or write a diagram instead.")

    @cached_property
    def marks(self) -> Marks:
        """`marks[a][b]` is the mark at b's end of the edge between a and b. It must not be changed."""
        marks: Marks = {node: {} for node in self.nodes}
        for left, symbol, right in self.edges:
            marks[right][left], marks[left][right] = SYMBOLS[symbol]
        return marks

    @property
    def observed(self) -> tuple[str, ...]:
        return self.nodes

    def neighbours(self, node: str) -> frozenset[str]:
        require_nodes(self.nodes, [node])
        return frozenset(self.marks[node])

    def mark(self, other: str, node: str) -> Mark:
        """The mark at `node` on its edge with `other`."""
        if not self.edge(other, node):
            raise ValueError(f"{other!r} and {node!r} have no edge, so no mark. Check with edge() first.")
        return self.marks[other][node]

    def edge(self, left: str, right: str) -> str:
        """The edge as it is drawn from left to right, such as `"o->"`. It is empty if there is none."""
        require_nodes(self.nodes, [left, right])
        if right not in self.marks[left]:
            return ""
        ends = self.marks[right][left], self.marks[left][right]
        return next(symbol for symbol, each in SPELLINGS.items() if each == ends and "@" not in symbol)

    def possible_ancestors(self, *nodes: str) -> frozenset[str]:
        """`nodes`, and those with a path to one of them that goes against no arrowhead."""
        require_nodes(self.nodes, nodes)
        return walks.anteriors(self.marks, nodes)

    def visible(self, tail: str, head: str) -> bool:
        """Whether `tail -> head` is an edge whose ends share no hidden cause in any diagram."""
        if self.edge(tail, head) != "->" or head in self.past:
            return False
        return self.kind in ("ipg", "poipg") or walks.is_visible(self._evident, tail, head)

    @cached_property
    def _evident(self) -> Marks:
        """The marks that can make an edge visible. An edge too weak to detect shows nothing by what it fails to do."""
        marks = {node: dict(ends) for node, ends in self.marks.items()}
        for tail, head in self.assumed:
            marks[tail][head] = CIRCLE
        return marks

    @property
    def _key(self) -> tuple[Any, ...]:
        return self.kind, self.nodes, self.edges, self.assumed, self.past

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MarkedGraph) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        """The graph in dagitty's syntax."""
        lone = [node for node in self.nodes if node in self.past or not self.marks[node]]
        statements = [quoted(node) + " [past]" * (node in self.past) for node in lone] + [
            f"{quoted(left)} {symbol} {quoted(right)}" + " [assumed]" * ((left, right) in self.assumed)
            for left, symbol, right in self.edges
        ]
        return f"{self.kind} {{ {'; '.join(statements)} }}"

    def __repr__(self) -> str:
        return f"MarkedGraph({str(self)!r})"


def edges_of(marks: Mapping[str, Mapping[str, Mark]]) -> list[MarkedEdge]:
    return [
        (left, _SYMBOL_OF[ends], right)
        for left in marks
        for right in marks[left]
        if (ends := (marks[right][left], marks[left][right])) in _SYMBOL_OF
    ]


def _canonical(kind: GraphKind, left: str, symbol: str, right: str) -> MarkedEdge:
    if symbol not in SPELLINGS:
        raise ValueError(f"{symbol!r} is not an edge. Choose from {', '.join(SPELLINGS)}.")
    if left == right:
        raise ValueError(f"{left} {symbol} {right} joins a variable to itself. Remove that edge.")
    near, far = SPELLINGS[symbol]
    if (near, far) not in _SYMBOL_OF or (near == far and right < left):
        left, right, near, far = right, left, far, near
    if (spelled := _SYMBOL_OF[near, far]) not in ALLOWED[kind]:
        raise ValueError(f"A {kind} has no edge like {left} {spelled} {right}. It has {', '.join(ALLOWED[kind])}.")
    return left, spelled, right


def require_nodes(nodes: Iterable[str], names: Iterable[str]) -> None:
    known = set(nodes)
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is not a node of the graph. Its nodes are {sorted(known)}.")


def why_no_mag(marks: Marks) -> str:
    """What keeps a graph without circles from being ancestral and maximal (Richardson and Spirtes, 2002), if any."""
    before = {node: walks.anteriors(marks, [node]) for node in marks}
    for node, ends in marks.items():
        for other, mark in ends.items():
            if mark == ARROW and other in before[node]:
                return (
                    f"the arrowhead at {other} says that it does not lead to {node}, and other edges say that it does"
                )
            if mark == TAIL == marks[other][node] and any(marks[third][node] == ARROW for third in ends):
                return f"{node} has both an undirected edge and an arrowhead"
    # In an ancestral graph, an inducing path between nodes that are apart has only bidirected edges.
    for first, second in itertools.combinations([node for node in marks if walks.spouses(marks, node)], 2):
        given = (before[first] | before[second]) - {first, second}
        if second not in marks[first] and second in walks.connected(marks, [first], given):
            return f"no set separates {first} and {second}, so they need an edge"
    return ""
