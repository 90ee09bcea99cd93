"""What a graph says about its observed variables: independences, Verma constraints and instrumental inequalities.

Each comes from a pair of variables with no edge between them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pyrobound.graphs.adjustment import projected, separators, without_effects
from pyrobound.graphs.factors import Factor, last_factor
from pyrobound.graphs.mixed import Graph


def _clause(words: str, names: Iterable[str]) -> str:
    listed = ", ".join(names)
    return f" {words} {listed}" if listed else ""


@dataclass(frozen=True)
class Independence:
    """`first` and `second` are independent given `given`."""

    kind: ClassVar[str] = "independence"
    first: str
    second: str
    given: tuple[str, ...] = ()

    @property
    def variables(self) -> frozenset[str]:
        return frozenset([self.first, self.second, *self.given])

    def __str__(self) -> str:
        return f"{self.first} is independent of {self.second}{_clause('given', self.given)}"


@dataclass(frozen=True)
class Verma:
    """An independence that holds once the distribution has been divided by each factor in `fixed`, in turn.

    Each division is what an intervention on that factor's variable would do.
    """

    kind: ClassVar[str] = "Verma"
    independence: Independence
    fixed: tuple[Factor, ...]

    @property
    def variables(self) -> frozenset[str]:
        return self.independence.variables.union(*(factor.given | {factor.variable} for factor in self.fixed))

    def __str__(self) -> str:
        return f"{self.independence}{_clause('after intervening on', (each.variable for each in self.fixed))}"


@dataclass(frozen=True)
class Inequality:
    """Given `given`, `instrument` reaches `outcome` only through `treatments`, which limits how far it can move them.

    For one, at each x the sum over y of the greatest P(x, y | z) is at most one.
    """

    kind: ClassVar[str] = "inequality"
    instrument: str
    treatments: tuple[str, ...]
    outcome: str
    given: tuple[str, ...] = ()

    @property
    def variables(self) -> frozenset[str]:
        return frozenset([self.instrument, *self.treatments, self.outcome, *self.given])

    def __str__(self) -> str:
        through = _clause("only through", self.treatments)
        return f"{self.instrument} affects {self.outcome}{through}{_clause('given', self.given)}"


Constraint = Independence | Verma | Inequality


def constraints(graph: Graph | str) -> list[Constraint]:
    """The graph's independences, then its Verma constraints, then its instrumental inequalities.

    A pair that can be separated gives an independence. The other kinds are listed for the pairs that cannot.

    >>> for constraint in constraints("a -> b -> c -> d; b <-> d"):
    ...     print(f"{constraint.kind}: {constraint}")
    independence: a is independent of c given b
    Verma: a is independent of d after intervening on c
    inequality: a affects d only through b
    inequality: a affects d only through c
    """
    graph, found = projected(graph), list[Constraint]()
    for first, second in itertools.combinations(graph.observed, 2):
        if first in graph.parents(second) or any({first, second} <= shared for shared in graph.causes.values()):
            continue
        found += _independences(graph, first, second) or [
            *_verma(graph, first, second),
            *_inequalities(graph, first, second),
            *_inequalities(graph, second, first),
        ]
    return sorted(found, key=lambda each: [Independence, Verma, Inequality].index(type(each)))


def _independences(graph: Graph, first: str, second: str) -> list[Independence]:
    """Given the smaller of the minimal separators beside each end. A tie gives both, so that names decide nothing."""
    both = separators(graph, first, second, graph.observed) + separators(graph, second, first, graph.observed)
    found = sorted({tuple(sorted(given)) for given in both})
    return [Independence(first, second, given) for given in found if len(given) == min(map(len, found))]


def _fixable(graph: Graph, node: str) -> bool:
    """Whether an intervention on the node only divides the distribution by one conditional, and is not idle."""
    component = graph.component(node)
    return component & graph.descendants(node) == {node} and bool(graph.parents(node) or len(component) > 1)


def _fix(graph: Graph, pair: Sequence[str], order: Iterable[str]) -> tuple[Graph, tuple[Factor, ...]]:
    """Intervene on each node in turn where that can be done, and keep only the pair's ancestors."""
    graph, factors = graph.subgraph(graph.ancestors(*pair)), []
    for node in order:
        # Fixing one end would make the pair independent by construction if they shared a c-component.
        if node in graph.observed and _fixable(graph, node) and node not in set(pair) & graph.component(pair[1]):
            factors.append(last_factor(graph, node))
            graph = graph.intervened(frozenset([node]))
            graph = graph.subgraph(graph.ancestors(*pair))
    return graph, tuple(factors)


def _verma(graph: Graph, first: str, second: str) -> list[Verma]:
    """Fix all that can be fixed, and if that separates the pair, leave out each step that is not needed."""
    pair = (first, second)
    # One step can make another possible, so the nodes are offered as often as there are nodes.
    offered = [node for node in reversed(graph.observed) if node in graph.ancestors(*pair)]
    left, fixed = _fix(graph, pair, offered * len(offered))
    if not _independences(left, *pair):
        return []
    for spare in reversed(fixed):
        fewer = _fix(graph, pair, [each.variable for each in fixed if each.variable != spare.variable])
        if _independences(fewer[0], *pair):
            left, fixed = fewer
    return [Verma(_independences(left, *pair)[0], fixed)]


def _inequalities(graph: Graph, instrument: str, outcome: str) -> Iterator[Inequality]:
    """One for each single variable that carries all of the dependence, or else one for a minimal set that does."""
    if outcome in graph.ancestors(instrument):
        return

    def through(treatments: Sequence[str]) -> list[Inequality]:
        before = set(graph.observed) - graph.descendants(*treatments)
        found = separators(without_effects(graph, treatments), outcome, instrument, before)
        return [Inequality(instrument, tuple(treatments), outcome, tuple(sorted(given))) for given in found]

    between = graph.ancestors(outcome) - graph.ancestors(instrument) - {outcome}
    treatments = [node for node in graph.observed if node in between]
    if single := [each for node in treatments for each in through([node])]:
        yield from single
    elif through(treatments):
        for node in list(treatments):
            if through(fewer := [other for other in treatments if other != node]):
                treatments = fewer
        yield from through(treatments)
