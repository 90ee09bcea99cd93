"""What would narrow an answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pyrobound.assumptions import (
    ANY,
    Additive,
    Assumption,
    Linear,
    MissingAtRandom,
    Monotone,
    MonotoneSelection,
    Sensitivity,
)
from pyrobound.graphs.instruments import find_instruments
from pyrobound.problem import Problem
from pyrobound.solution import Solution

# The gammas that are tried, from slight hidden confounding to strong.
GAMMAS = (1.25, 1.5, 2, 3)
WAYS = (True, False)


def candidates_for(problem: Problem, solution: Solution) -> list[Sequence[Assumption]]:
    """The usual assumptions that suit the problem, and say more than it does."""
    if solution.answer.lower == solution.answer.upper:
        return []
    data, limits = problem.data, problem.restrictions
    gaps = data.ordered(data.incomplete & problem.relevant - {*limits.censored})
    found: list[Sequence[Assumption]] = [[MissingAtRandom(name)] for name in gaps]
    for treatment in data.ordered(problem.treatments):
        found += _about(problem, treatment)
    return [
        each for each in found if all(at.restrict(limits) != limits and at not in problem.assumptions for at in each)
    ]


def _about(problem: Problem, treatment: str) -> Iterator[Sequence[Assumption]]:
    graph, columns, reached = problem.graph, problem.data.columns, _reached(problem, treatment)
    confounded = _is_confounded(problem, treatment)
    for name in (name for name in reached if columns[name].ordered and columns[treatment].ordered):
        for way in WAYS:
            both: list[Assumption] = [Monotone(name, treatment, way)] * _may_slope(problem, name, treatment)
            both += [MonotoneSelection(name, treatment, way)] * confounded
            yield from ([each] for each in both)
            yield from [both] * (len(both) > 1)
    if not confounded:
        return
    yield from ([Sensitivity(treatment, gamma)] for gamma in GAMMAS)
    instruments = find_instruments(graph, treatment, reached, list(columns)).moving
    for name in (name for name in instruments if _may_slope(problem, treatment, name)):
        yield from ([Monotone(treatment, name, way)] for way in WAYS)
    if instruments and _takes_equation(problem, reached[0]):
        yield from ([Linear(reached[0])], [Additive(reached[0])])


def _reached(problem: Problem, treatment: str) -> list[str]:
    return [name for name in problem.outcomes if name in problem.graph.descendants(treatment) - {treatment}]


def _is_confounded(problem: Problem, treatment: str) -> bool:
    reached = _reached(problem, treatment)
    return bool(reached and problem.graph.component(treatment) & problem.graph.ancestors(*reached) - {treatment})


def _may_slope(problem: Problem, name: str, parent: str) -> bool:
    """Whether `Monotone` could be said of this edge, and its direction is still open."""
    least, most = problem.restrictions.slopes.get((name, parent), ANY)
    ordered = all(problem.data.columns[each].ordered for each in (name, parent))
    return ordered and parent in problem.graph.parents(name) and bool(least < 0 < most)


def _takes_equation(problem: Problem, name: str) -> bool:
    column = problem.data.columns[name]
    return not problem.rangeless and column.ordered and len(column.levels) != 2


def advise(problem: Problem, solution: Solution, ranged: Sequence[str]) -> Iterator[str]:
    """Each is something to argue for or to collect, and none is something that the data could confirm.

    An end rests on the ranges of the variables in `ranged`.
    """
    if solution.stopped in ("time limit", "subsample", "interrupted"):
        yield "Let the search finish."
    if solution.identified and not solution.ranges_used:
        return
    graph, restrictions, columns = problem.graph, problem.restrictions, problem.data.columns
    for name in problem.data.ordered(problem.data.incomplete & problem.relevant):
        yield f"Recover {'censored' if name in restrictions.censored else 'missing'} values of {name}."
    if solution.identified:
        yield "Collect data where overlap is poor, or ask about treatment levels that are more common."
        return
    for name in (name for name in ranged if not columns[name].discrete):
        way = "a tighter" if name in restrictions.ranges else "a"
        yield f"Argue for {way} range of {name} under any intervention: Range({name!r}, low, high)."
    for treatment in problem.data.ordered(problem.treatments):
        reached = _reached(problem, treatment)
        for name in (name for name in reached if _may_slope(problem, name, treatment)):
            yield f"Argue for a monotone treatment response: Monotone({name!r}, {treatment!r})."
        if not _is_confounded(problem, treatment):
            continue
        if treatment not in restrictions.gammas:
            yield f"Limit the unmeasured confounding of {treatment}: Sensitivity({treatment!r}, gamma)."
        if not find_instruments(graph, treatment, reached, list(columns)).moving:
            yield f"Measure the confounders of {treatment}, or find an instrument for it."
        elif _takes_equation(problem, reached[0]):
            yield f"Argue for a homogeneous effect: Linear({reached[0]!r}) or Additive({reached[0]!r})."
        else:
            yield f"Find a stronger instrument for {treatment}."
