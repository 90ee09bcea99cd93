"""Pearson's chi-squared test, and the independences of a graph that the data clearly break."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from pyrobound.data import Data, Floats
from pyrobound.fitting.covariance_measure import Conditioning
from pyrobound.fitting.critic import FALSE_ALARMS, MOST_ROWS
from pyrobound.fitting.partition import bins, renumber
from pyrobound.fitting.records import Inapplicable, Records
from pyrobound.graphs.factors import causal_order, factorise
from pyrobound.graphs.mixed import Graph

# A regression's own error can leave a small partial correlation, so one below this is not reported.
LEAST_CORRELATION = 0.1
# Discrete conditions with fewer rows than this to a stratum enter through a regression instead.
ROWS_PER_STRATUM = 5
# A continuous column enters a table in this many bins.
BINS = 6


@dataclass(frozen=True)
class Broken:
    """The graph makes `first` and `second` independent given `given`, but they have this partial correlation."""

    first: str
    second: str
    given: tuple[str, ...]
    correlation: float

    def __str__(self) -> str:
        given = f" given {', '.join(self.given)}" if self.given else ""
        return f"{self.first} and {self.second}{given} (correlation {self.correlation:.2f})"


def pearson(tables: Floats) -> Floats:
    """The p-values of Pearson's test, summed over strata. The axes are the two variables, the strata, and the tests."""
    first, second = tables.sum(1), tables.sum(0)
    expected = first[:, None] * second / np.maximum(first.sum(0), 1e-300)
    statistic = (np.square(tables - expected) / np.maximum(expected, 1e-300)).sum((0, 1, 2))
    freedom = (np.maximum((first > 0).sum(0) - 1, 0) * np.maximum((second > 0).sum(0) - 1, 0)).sum(0)
    # With no freedom, one variable is a function of those given. It is then independent of even its own causes.
    return np.where(freedom > 0, special.chdtrc(np.maximum(freedom, 1), statistic), np.nan)


def dependent(data: Data, first: str, second: str) -> bool:
    """Whether a chi-squared test finds two columns dependent, in the rows that have both."""
    both = ~np.isnan(data.values[first] + data.values[second])
    if not both.any():
        return False
    rows = data.where(both)
    codes = [
        renumber(data.columns[name].index(rows.values[name]))
        if data.discrete([name])
        else bins(rows.values[name], rows.weight, BINS)
        for name in (first, second)
    ]
    shares = np.zeros([code.max() + 1 for code in codes])
    np.add.at(shares, tuple(codes), rows.weight)
    return bool(pearson(rows.size * shares[..., None, None]).item() < FALSE_ALARMS)


def broken_independences(graph: Graph, data: Data, groups: Sequence[Collection[str]] = ()) -> list[Broken]:
    """Each variable's clear dependences on the predecessors that its factor leaves out. The worst come first.

    Pairs within one of the `groups` are not tested. The test is the generalised covariance measure, on at most
    `MOST_ROWS` rows, with Bonferroni's correction. `pyrobound.check` adds a slower second opinion from a forest.
    """
    complete, order = set(graph.observed) - data.incomplete, causal_order(graph, list(data.columns))
    pairs = list[tuple[str, str, tuple[str, ...]]]()
    for place, factor in enumerate(factorise(graph, order, order)):
        if factor.given | {factor.variable} <= complete:
            tested = complete.difference(factor.given, *(group for group in groups if factor.variable in group))
            pairs += [(name, factor.variable, data.ordered(factor.given)) for name in order[:place] if name in tested]
    records, found = Records.of(data), []
    records = records.taken(np.flatnonzero(np.random.default_rng(0).permutation(len(records.count)) < MOST_ROWS))
    for given, sharing in itertools.groupby(pairs, lambda pair: pair[2]):
        try:
            conditioning = Conditioning.on(records, given, ROWS_PER_STRATUM)
        except Inapplicable:
            continue
        for first, second, _ in sharing:
            size = conditioning.correlation(first, second)
            with contextlib.suppress(Inapplicable):
                if size > LEAST_CORRELATION and conditioning.test(first, second).p_value < FALSE_ALARMS / len(pairs):
                    found.append(Broken(first, second, tuple(sorted(given)), size))
    return sorted(found, key=lambda broken: -broken.correlation)
