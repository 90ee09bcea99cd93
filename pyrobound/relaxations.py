"""Easier problems whose bounds hold for a harder one: fewer restrictions, fewer variables, or one study alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from pyrobound.assumptions import Assumption, Restrictions, restrictions_of
from pyrobound.data import Sample
from pyrobound.fitting.independence import dependent
from pyrobound.graphs.mixed import Graph
from pyrobound.problem import Problem
from pyrobound.query import Query

# Fields of `Restrictions`. Doing without what is said of the records would narrow the bounds, so it is never dropped.
RECORDS = frozenset({"selected", "error_rates"})
_NOTHING = vars(Restrictions())


def kinds(assumption: Assumption) -> set[str]:
    """The fields of `Restrictions` that an assumption adds to. Solvers know it by these alone."""
    return {name for name, added in vars(restrictions_of([assumption])).items() if added != _NOTHING[name]}


def using(problem: Problem, *taken: str) -> Problem:
    """The problem with only ranges, what is said of the records, and these kinds of restriction."""
    return problem.assuming(lambda each: kinds(each) <= {"ranges", *RECORDS, *taken})


def without_slopes(problem: Problem, unsafe: Callable[[str, str], bool]) -> Problem:
    """Without the finite limits on slopes that are `unsafe` by variable and parent. A slope's sign is always safe."""

    def safe(assumption: Assumption) -> bool:
        slopes = restrictions_of([assumption]).slopes
        return not any(unsafe(*edge) and math.isfinite(most - least) for edge, (least, most) in slopes.items())

    return problem.assuming(safe)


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
        added = restrictions_of([assumption])
        if added.excesses or added.selected:
            return all(names.isdisjoint(each.named) for each in added.excesses)
        if added.partial_r2:
            return names.isdisjoint(problem.relevant | graph.ancestors(*added.partial_r2))
        variable = getattr(assumption, "variable", "")
        if variable in names or added.ranges or added.error_rates:
            return variable not in names
        if added.orders:
            return all(order.by not in names for order in added.orders)
        lost = graph.parents(variable) & names
        if shaped := [*added.slopes, *added.curvatures]:
            return not any(parent in names or lost & graph.descendants(parent) for _, parent in shaped)
        return not (graph.parents(*lost) if added.linear else lost)

    hidden = Graph(graph.nodes, [*graph.edges, *edges], hidden=[*graph.hidden, *names]).project()
    selected, kept = problem.restrictions.selected, list(filter(holds, problem.assumptions))
    if selected and selected.variable in names:
        kept = [replace(selected, variable=None) if each == selected else each for each in kept]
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
        lambda each: all(_speaks(problem.graph, sample, at) for at in restrictions_of([each]).excesses)
    )
    # Means are in order among the units as they were observed, which a trial or a study without the column cannot show.
    relaxation = relaxation.assuming(
        lambda each: all(not sample.randomized and at.by in sample.present for at in restrictions_of([each]).orders)
    )
    return relaxation.on(sample.data, problem.graph.intervened(sample.randomized))


def _speaks(graph: Graph, sample: Sample, query: Query) -> bool:
    """A trial says nothing of the values that its treatments would have had."""
    return query.named <= sample.present and all(
        sample.randomized & graph.ancestors(each.name) <= set(dict(each.settings))
        for each in query.variables(nested=True)
    )
