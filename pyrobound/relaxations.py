"""Easier problems whose bounds hold for a harder one: fewer variables, or one study alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from pyrobound.assumptions import About, Assumption, Compared, Linear, Mismeasured, Range, Selected, Sloped
from pyrobound.data import Sample
from pyrobound.fitting.independence import dependent
from pyrobound.graphs.mixed import Graph
from pyrobound.problem import Problem
from pyrobound.query import Query


def hide(problem: Problem, names: frozenset[str]) -> Problem:
    """The problem as if these variables had not been measured. Assumptions that would then say more are dropped."""
    graph, data = problem.graph, problem.data
    if not names:
        return problem
    # No answer may rest on roots being independent, so a hidden one stays a cause of those that it goes with.
    roots = [name for name in data.ordered(graph.observed) if not graph.parents(name)]
    pairs = itertools.product(names.intersection(roots), set(roots) - names)
    edges = [(first, second) for first, second in pairs if dependent(data, first, second)]

    def holds(assumption: Assumption) -> bool:
        if isinstance(assumption, Compared):
            return names.isdisjoint(assumption.excesses[0].named)
        if not isinstance(assumption, About):
            return True
        lost = graph.parents(assumption.variable) & names
        if assumption.variable in names or isinstance(assumption, Range | Mismeasured):
            return assumption.variable not in names
        if isinstance(assumption, Sloped):
            return assumption.parent not in names and not lost & graph.descendants(assumption.parent)
        return not (graph.parents(*lost) if isinstance(assumption, Linear) else lost)

    hidden = Graph(graph.nodes, [*graph.edges, *edges], hidden=[*graph.hidden, *names]).project()
    kept = [
        replace(each, variable=None) if isinstance(each, Selected) and each.variable in names else each
        for each in filter(holds, problem.assumptions)
    ]
    return replace(problem, graph=hidden, assumptions=tuple(kept))


def single_studies(problem: Problem) -> Iterator[Problem]:
    """Each study that can speak for the query alone, less the doubtful columns that the query does not name."""
    for sample in problem.samples:
        if _speaks(problem.graph, sample, problem.encoded):
            doubtful = sample.data.incomplete.union(problem.restrictions.error_rates)
            yield hide(_alone(problem, sample), doubtful.intersection(problem.graph.observed) - problem.encoded.named)


def _alone(problem: Problem, sample: Sample) -> Problem:
    if len(problem.samples) == 1 and not sample.randomized:
        return problem
    relaxation = problem.assuming(
        lambda each: not isinstance(each, Compared) or _speaks(problem.graph, sample, each.excesses[0])
    )
    return relaxation.on(sample.data, problem.graph.intervened(sample.randomized))


def _speaks(graph: Graph, sample: Sample, query: Query) -> bool:
    """A trial says nothing of the values that its treatments would have had."""
    return query.named <= sample.present and all(
        sample.randomized & graph.ancestors(each.name) <= set(dict(each.settings))
        for each in query.variables(nested=True)
    )
