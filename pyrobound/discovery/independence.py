"""What every test of conditional independence shares: batches and a cache. Also the oracle."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pyrobound.data import Floats, Ints
from pyrobound.graphs import walks
from pyrobound.graphs.projections import AnyGraph, Names, names_in, separations

# Two variables in rising order, then the given ones in rising order. Each is a place in `names`.
Question = tuple[int, ...]


def question(first: int, second: int, given: Sequence[int]) -> Question:
    return (first, second, *sorted(given)) if first < second else (second, first, *sorted(given))


class IndependenceTest(ABC):
    """A conditional independence test that caches its p-values. NaN means untestable, and never removes an edge."""

    # One round of a search is refused beyond this many tests, which would take minutes and gigabytes.
    most_tests = 3_000_000

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._known: dict[Question, float] = {}

    @abstractmethod
    def compute(self, questions: Ints) -> Floats:
        """The p-value of each row: two variables, then those that are given, all as indices into `names`."""

    def ask(self, questions: Sequence[Question]) -> list[float]:
        """The p-values. Those not yet known are computed in one batch for each size."""
        batches = defaultdict(list)
        for each in sorted(set(questions).difference(self._known)):
            batches[len(each)].append(each)
        for batch in batches.values():
            self._known.update(zip(batch, self.compute(np.array(batch)).tolist(), strict=True))
        return [self._known[each] for each in questions]

    def pvalue(self, first: str, second: str, given: Names = ()) -> float:
        """The p-value for the claim that two variables are independent given some others."""
        held = names_in(self.names, given)
        if len(names_in(self.names, [first, second]) - held) < 2:
            raise ValueError(f"{first!r}, {second!r} and those given must all differ. Name each variable once.")
        place = self.names.index
        return self.ask([question(place(first), place(second), list(map(place, held)))])[0]

    @property
    def computed(self) -> int:
        """How many p-values have been computed."""
        return len(self._known)


class Oracle(IndependenceTest):
    """A perfect test: m-separation in a known graph, conditional on any `selected` nodes.

    >>> oracle = Oracle("a -> c <- u -> b", hidden="u")
    >>> oracle.pvalue("a", "b"), oracle.pvalue("a", "b", given="c")
    (1.0, 0.0)
    """

    def __init__(self, graph: AnyGraph, hidden: Names = (), selected: Names = ()) -> None:
        self._marks, nodes, self._selected = separations(graph, hidden, selected)
        super().__init__(nodes)

    def compute(self, questions: Ints) -> Floats:
        @functools.cache
        def connected(first: int, *given: int) -> set[str]:
            held = self._selected.union(self.names[place] for place in given)
            return walks.connected(self._marks, [self.names[first]], held)

        return np.array([self.names[b] not in connected(a, *given) for a, b, *given in questions.tolist()], float)
