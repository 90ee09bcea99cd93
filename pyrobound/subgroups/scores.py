"""Which problems have scores that bound the query given some covariates."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from pyrobound.graphs.identify import hedge
from pyrobound.graphs.instruments import find_instruments
from pyrobound.graphs.mixed import Graph
from pyrobound.problem import Problem
from pyrobound.query import Mean
from pyrobound.relaxations import kinds
from pyrobound.solution import ConditionalScores, Solution, Unsuitable
from pyrobound.subgroups.series import Arm

# The restrictions that hold within every subgroup. Any other could spend all that it allows in one of them.
WITHIN_SUBGROUPS = frozenset({"ranges", "slopes", "curvatures", "gammas", "missing_odds", "censored"})


def instruments_of(problem: Problem) -> frozenset[str]:
    """Those of a confounded treatment."""
    graph, found = problem.graph, set[str]()
    for treatment in problem.treatments:
        reached = [name for name in problem.outcomes if name in graph.descendants(treatment) - {treatment}]
        if reached and hedge(graph, treatment, reached):
            found.update(find_instruments(graph, treatment, reached, list(problem.data.columns)).moving)
    return frozenset(found)


def arms_of(problem: Problem, scores: ConditionalScores) -> list[Arm]:
    """The groups that the scores weight up to stand for everyone. A row that is bounded by itself has none."""
    columns, instruments = problem.data.columns, problem.data.ordered(instruments_of(problem))
    levels = {name: columns[name].points.tolist() for name in instruments if len(columns[name].levels) == 2}
    levels = levels if instruments else {name: at for name, at in problem.settings.items() if columns[name].discrete}
    return [(name, at) for name in levels if name not in scores.given for at in dict.fromkeys(levels[name])]


def why_no_scores(problem: Problem, names: Sequence[str]) -> str:
    if not isinstance(problem.encoded, Mean) or problem.encoded.given is not None:
        return "the query is a ratio, a quantile or has a condition"
    for each in (each for each in problem.assumptions if not kinds(each) <= WITHIN_SUBGROUPS):
        return f"{each!r} is a limit on the whole population"
    if not problem.one_sample:
        return "the data are not one observed sample"
    for name, limited in itertools.product(names, problem.restrictions.gammas):
        if name not in problem.graph.parents(limited):
            return f"Sensitivity holds given the parents of {limited}, and the graph has no edge {name} -> {limited}"
    for name in instruments_of(problem).intersection(names):
        return f"{name} is an instrument"
    for name in {*names} - problem.relevant:
        return f"{name} is not a cause of the outcome"
    return ""


def conditional_scores(
    problem: Problem, solution: Solution, names: Sequence[str], solve: Callable[[Problem], Solution]
) -> ConditionalScores:
    """Raises `Unsuitable` with the reason, if there are none."""
    if reason := why_no_scores(problem, names):
        raise Unsuitable(reason)
    # A search that was cut short has the scores of fewer assumptions than were stated.
    if solution.status == "unconverged":
        solution = solve(problem)
    if solution.conditional and {*names} <= (found := solution.conditional()).given:
        return found
    # More edges only relax the graph, and they make a solver hold these covariates fixed.
    graph, heads = problem.graph, {*problem.treatments, *problem.outcomes, *instruments_of(problem)}
    edges = {(name, head) for name in names for head in heads - graph.ancestors(*names)}.difference(graph.edges)
    if edges:
        relaxed = Graph(graph.nodes, [*graph.edges, *edges], graph.bidirected, graph.hidden)
        again = solve(replace(problem, graph=relaxed, programmes={}))
        if again.conditional and not again.unused and {*names} <= (found := again.conditional()).given:
            return found
    raise Unsuitable("the method that bounds this problem gives no score for each row")
