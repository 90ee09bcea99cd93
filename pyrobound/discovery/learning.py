"""From data to a PAG: the modified PC algorithm, FCI and FCI+."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TypedDict, Unpack

import pandas as pd

from pyrobound.discovery.choice import TestName, choose_test
from pyrobound.discovery.colliders import separating_middles
from pyrobound.discovery.distant import Suspects, search_distant, search_hierarchies, search_possible_d_sep
from pyrobound.discovery.independence import IndependenceTest
from pyrobound.discovery.knowledge import Knowledge, Tiers
from pyrobound.discovery.skeleton import Separators, Skeleton
from pyrobound.graphs.marked import MarkedGraph, edges_of
from pyrobound.graphs.mixed import Edge
from pyrobound.graphs.orientation import orient
from pyrobound.graphs.walks import ARROW, CIRCLE, TAIL, Marks

Search = Callable[[Skeleton, Suspects], None] | None


class Options(TypedDict, total=False):
    """`fci` documents these."""

    test: TestName
    alpha: float
    depth: int | None
    tiers: Tiers
    required: Iterable[Edge]
    forbidden: Iterable[Edge]
    selection: bool
    counts: str | None
    weights: str | None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class LearnedGraph(MarkedGraph):
    """A PAG, with the test that it was learned by and the set that separated each pair without an edge."""

    test: IndependenceTest
    separators: Separators

    def __init__(self, graph: MarkedGraph, test: IndependenceTest, separators: Separators) -> None:
        super().__init__(graph.kind, graph.edges, graph.nodes, assumed=graph.assumed, past=graph.past)
        object.__setattr__(self, "test", test)
        object.__setattr__(self, "separators", separators)


def fci(data: pd.DataFrame | IndependenceTest, **options: Unpack[Options]) -> LearnedGraph:
    """Fast causal inference (Spirtes, Meek and Richardson, 1995), with all ten of Zhang's (2008) rules.

    Args:
        data: A DataFrame, each of whose columns is a variable; or a test, such as an `Oracle`.
        test: "gaussian", "discrete" or "mixed". By default the first two are used only where the data suit them.
        alpha: An edge is removed when a p-value exceeds this. The default is 0.01.
        depth: The largest size of a conditioning set. By default there is no limit.
        tiers: Groups of variables, the earliest first. None causes one in an earlier group. Others may be anywhere.
        required: Pairs `(a, b)` that have the edge a -> b, whatever the tests say.
        forbidden: Pairs `(a, b)` in which a does not cause b, even indirectly. They may still be confounded.
        selection: Whether the rows may have been selected, which rules 5 to 7 look for. The default is True.
        counts: A column of whole-number frequencies.
        weights: A column of survey weights.

    >>> from pyrobound.discovery import Oracle
    >>> fci(Oracle("{a b} -> x -> y"))
    MarkedGraph('pag { a @-> x; b @-> x; x -> y }')
    """
    return learn(data, search_possible_d_sep, **options)


def fci_plus(data: pd.DataFrame | IndependenceTest, **options: Unpack[Options]) -> LearnedGraph:
    """FCI+ (Claassen, Mooij and Heskes, 2013): the PAG of `fci`, in polynomial time if each node has few neighbours.

    >>> from pyrobound.discovery import Oracle
    >>> fci_plus(Oracle("a -> b <-> c <- d"))
    MarkedGraph('pag { a @-> b; b <-> c; d @-> c }')
    """
    return learn(data, search_hierarchies, **options)


def modified_pc(data: pd.DataFrame | IndependenceTest, **options: Unpack[Options]) -> LearnedGraph:
    """PC's search for edges, oriented as a PAG. It keeps an edge that only distant nodes separate, so it can be wrong.

    >>> from pyrobound.discovery import Oracle
    >>> oracle = Oracle("t -> {u v}; u -> y; v -> x; u <-> x; v <-> y")
    >>> modified_pc(oracle).edge("x", "y"), fci(oracle).edge("x", "y")
    ('<->', '')
    """
    return learn(data, None, **options)


def learn(
    data: pd.DataFrame | IndependenceTest,
    search: Search,
    *,
    test: TestName = "auto",
    alpha: float = 0.01,
    depth: int | None = None,
    tiers: Tiers = (),
    required: Iterable[Edge] = (),
    forbidden: Iterable[Edge] = (),
    selection: bool = True,
    counts: str | None = None,
    weights: str | None = None,
) -> LearnedGraph:
    chosen = choose_test(data, test, counts, weights)
    knowledge = Knowledge.read(chosen.names, tiers, required, forbidden)
    skeleton, names = find_skeleton(chosen, search, knowledge, alpha, depth), chosen.names
    separators, middles = skeleton.named_separators(), separating_middles(skeleton).items()
    verdicts = {(frozenset((names[a], names[c])), names[b]): verdict for ((a, c), b), verdict in middles}
    return LearnedGraph(oriented(names, separators, knowledge, selection, verdicts), chosen, separators)


def find_skeleton(
    test: IndependenceTest, search: Search, knowledge: Knowledge, alpha: float, depth: int | None
) -> Skeleton:
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise ValueError(f"alpha={alpha!r} is not a significance level. Give a number between 0 and 1, such as 0.01.")
    if depth is not None and not (isinstance(depth, Integral) and depth >= 0):
        raise ValueError(f"depth={depth!r} is not a number of variables. Give zero or more, or None for no limit.")
    skeleton = Skeleton(test, alpha, depth, knowledge)
    skeleton.search_neighbours()
    if search:
        search_distant(skeleton, search)
    return skeleton


def oriented(
    names: Sequence[str],
    separators: Separators,
    knowledge: Knowledge,
    selection: bool,
    verdicts: Mapping[tuple[frozenset[str], str], bool],
    alike: Callable[[Edge], Iterable[Edge]] = lambda end: [end],
    past: Iterable[str] = (),
) -> MarkedGraph:
    """`verdicts` overrule the separating sets on whether a node is needed to separate a pair."""

    def between(a: str, b: str, c: str) -> bool:
        ends = frozenset((a, c))
        return verdicts.get((ends, b), b in separators[ends])

    marks: Marks = {a: {b: CIRCLE for b in names if a != b and frozenset((a, b)) not in separators} for a in names}
    knowledge.mark(marks)
    orient(marks, between, selection, alike)
    # A required edge that no test detects joins only now. It would make a collider of every path that it lies on.
    assumed = [(tail, head) for tail, head in knowledge.required.edges if head not in marks[tail]]
    for tail, head in assumed:
        marks[head][tail], marks[tail][head] = TAIL, ARROW
    knowledge.enforce(marks)
    return MarkedGraph("pag", edges_of(marks), names, assumed=assumed, past=past)
