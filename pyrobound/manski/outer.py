"""The outer interval that rests on no fit, and the one way in which a solver's ends become its answer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pyrobound.assumptions import Restrictions, restrictions_of
from pyrobound.data import Data, Floats
from pyrobound.fitting.overlap import overlap_note
from pyrobound.manski.curvature import why_not_curved
from pyrobound.manski.equations import Equations
from pyrobound.manski.rules import Rule
from pyrobound.manski.units import RowBounds
from pyrobound.problem import Problem
from pyrobound.query import Expression, Mean, Var
from pyrobound.query.worlds import Worlds
from pyrobound.solution import ENDS, SIGNS, Interval, Solution, grade


def conclude(
    problem: Problem,
    answer: Interval,
    inner: Interval,
    *,
    fitted: bool,
    point: bool,
    attained: bool,
    relied_on: Iterable[str] = (),
    lacking: float = 0.0,
    why_unused: Callable[[Restrictions], Iterable[str]] = lambda _: (),
    **fields: Any,
) -> Solution:
    """`fitted` ends are not proven. `lacking` is the share of the units without overlap, and `fields` the rest."""
    answer = answer.hull(inner)
    if fitted:
        fields["recheck"] = functools.partial(widest, problem)
    added = {repr(each): restrictions_of([each]) for each in problem.assumptions}
    columns, restrictions = problem.data.columns, problem.restrictions
    domains = [
        f"the shape in {name} holds over its observed range {Interval(columns[name].low, columns[name].high)}"
        for _, name in restrictions.curvatures
        if name not in restrictions.ranges
    ]
    if lacking:
        fields |= {"notes": (overlap_note(lacking),), "ranges_used": fields.get("ranges_used", problem.outcomes)}
    return Solution(
        answer=answer,
        inner=inner,
        outer=widest(problem).hull(answer) if fitted else answer,
        status=grade(fitted, point, attained),
        stopped="converged",
        lacking=float(lacking),
        relied_on=tuple(dict.fromkeys(filter(None, [*relied_on, *domains]))),
        unused={
            name: why for name, each in added.items() for why in (*why_unused(each), *why_not_curved(problem, each))
        },
        **fields,
    )


def within_span(problem: Problem, ends: Iterable[float]) -> Interval:
    """Estimated ends, which noise may have crossed or taken past all that the ranges allow."""
    return Interval(*np.clip(list(ends), *problem.span(problem.expression))).hull()


def widest(problem: Problem) -> Interval:
    """The bounds that rest on no fit. Under a condition, those are the ranges'."""
    if isinstance(mean := problem.encoded, Mean) and mean.given is not None:
        return problem.span(mean.expression)
    goals = (SIGNS[end] * problem.expression for end in ENDS)
    units = functools.cache(lambda data: row_bounds(problem, data, {}))  # sound records serve both ends
    lower, upper = (greatest_mean(units(worst_records(problem, {}, goal)), goal) for goal in goals)
    return Interval(0.0 - lower, upper)


def row_units(problem: Problem) -> RowBounds:
    """What each row allows under the ranges and the shapes."""
    return row_bounds(problem, problem.data, {})


def row_bounds(
    problem: Problem, data: Data, equations: Equations, finite: bool = False, shaped: bool = True
) -> RowBounds:
    worlds = Worlds(problem.graph, problem.expression)
    for copy in worlds.copies:
        worlds.of(Var(copy.variable))
    rules = {name: Rule.of(problem, name, equations.get(name), finite, shaped) for name in problem.graph.observed}
    return RowBounds(worlds, data, rules, {})


def greatest_mean(units: RowBounds, goal: Expression) -> float:
    return float(np.sum(units.data.weight * units.span(goal)[1]))


def worst_records(problem: Problem, equations: Equations, goal: Expression) -> Data:
    """The data with gaps where errors would raise the goal most, and a blank row for the unrecorded units."""
    data, rates, selected = problem.data, problem.restrictions.error_rates, problem.restrictions.selected
    if doubted := problem.relevant.intersection(rates):
        wrong = wrong_records(problem, equations, goal)[1]
        weight = np.append(data.weight - wrong, wrong)
        data = replace(_twice(data, doubted), weight=weight).where(weight > 1e-15)
    if selected and (share := selected.shares[0]) < 1:
        rows = np.append(np.arange(len(data)), 0)
        data = data.taken(rows, np.append(share * data.weight, 1 - share), data.size)
        data = _blanked(data, frozenset(data.columns), np.arange(len(rows)) == len(rows) - 1)
    return data


def wrong_records(problem: Problem, equations: Equations, goal: Expression) -> tuple[Floats, Floats]:
    """What each row would gain if its record were wrong, and the weight of it that is."""
    data, rates = problem.data, problem.restrictions.error_rates
    doubted = problem.relevant.intersection(rates)
    most = row_bounds(problem, _twice(data, doubted), equations, True).span(goal)[1]
    kept, changed = np.broadcast_to(most, 2 * len(data)).reshape(2, -1)
    order, wrong = np.argsort(kept - changed, kind="stable"), np.zeros(len(data))
    wrong[order] = np.diff(np.minimum(data.weight[order].cumsum(), sum(rates[k] for k in doubted)), prepend=0)
    return changed - kept, wrong


def _twice(data: Data, doubted: frozenset[str]) -> Data:
    """The rows as they are, and again without these columns."""
    rows, blank = np.tile(np.arange(len(data)), 2), np.repeat([False, True], len(data))
    return _blanked(data.taken(rows, data.weight[rows], data.size), doubted, blank)


def _blanked(data: Data, names: frozenset[str], rows: Floats) -> Data:
    return replace(data, values={k: np.where(rows & (k in names), np.nan, at) for k, at in data.values.items()})
