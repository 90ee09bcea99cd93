"""Each row's least and greatest value of the query, averaged."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyrobound.data import Data, Floats
from pyrobound.fitting.additive import Curve, fit_curve
from pyrobound.fitting.linear import Equation, NotIdentified, fit_equation
from pyrobound.problem import Problem
from pyrobound.query import Expression, Var
from pyrobound.query.worlds import Worlds
from pyrobound.rowwise.rules import Rule
from pyrobound.rowwise.units import Units
from pyrobound.rowwise.witness import build_witness
from pyrobound.solution import ENDS, SIGNS, Interval, Solution, Status
from pyrobound.uncertainty.errors import Error
from pyrobound.uncertainty.noise import Around

Equations = Mapping[str, Equation | Curve]

# Ends this close, relative to their size, are the same.
CLOSE = 1e-9
# Rows whose bounds take no more values than this are as good as a table.
FEW_VALUES = 20


def solve(problem: Problem) -> Solution:
    """Uses ranges, limits on slopes, equations, and what is said of the records. It uses none of the independences."""
    equations, notes = _fit_equations(problem)
    ends, attained, chosen = [], [], {}
    for end in ENDS:
        goal = SIGNS[end] * problem.expression
        data = _worst_records(problem, equations, goal)
        ends.append(SIGNS[end] * _most(_units(problem, data, equations), goal) + 0.0)
        chosen[end] = _units(problem, data, equations, finite=True).pushed(goal)
        attained.append(SIGNS[end] * _most(chosen[end], goal) + 0.0)
    inner = Interval(*attained).hull()
    answer = Interval(*ends).hull(inner)
    slack = CLOSE * max(*map(abs, inner), *(problem.data.columns[name].spread for name in problem.outcomes))
    point, closed = answer.upper - answer.lower <= slack, inner.holds(answer, slack)
    saturated = _saturated(problem)
    status: Status = "sharp" if point or (closed and saturated) else "certified"
    if equations:
        status = "estimated" if point else "searched"
    if not (point or equations or saturated):
        notes.append(
            "Each row was bounded by itself, as if one hidden cause acted on everything, and the witnesses are such "
            "models. The graph claims more, so its sharp bounds may be narrower."
        )
    recheck = functools.partial(widest, problem)
    moved = problem.graph.descendants(*problem.treatments) - problem.treatments
    return Solution(
        answer,
        answer if closed else inner,
        recheck().hull(answer) if equations else answer,
        status,
        "converged",
        functools.partial(build_witness, problem, chosen),
        point and not (problem.restrictions.slopes and not equations),
        Around(answer, functools.partial(_errors, problem, equations)),
        recheck,
        relied_on=tuple(
            f"the function of {name} is no rougher where its instruments cannot resolve it than where they can"
            for name, equation in equations.items()
            if isinstance(equation, Curve) and len(equation.function.bias)
        ),
        ranges_used=() if point else problem.data.ordered((moved | problem.data.incomplete) & {*problem.outcomes}),
        notes=tuple(notes),
        refuted=next(filter(None, (equation.contradiction for equation in equations.values())), ""),
    )


def widest(problem: Problem) -> Interval:
    """The bounds that rest on no fit."""
    goals = (SIGNS[end] * problem.expression for end in ENDS)
    lower, upper = (_most(_units(problem, _worst_records(problem, {}, goal), {}), goal) for goal in goals)
    return Interval(0.0 - lower, upper)


def widest_sampling(problem: Problem, answer: Interval) -> Around:
    """For an answer that fell back on those bounds."""
    return Around(answer, functools.partial(_errors, problem, {}))


def row_units(problem: Problem) -> Units:
    """What each row allows under the ranges and the shapes."""
    return _units(problem, problem.data, {})


def _errors(problem: Problem, equations: Equations) -> list[Error]:
    found = []
    for end in ENDS:
        goal = SIGNS[end] * problem.expression
        units = _units(problem, _worst_records(problem, equations, goal), equations)
        error = Error()
        if math.isfinite(_most(units, goal)):
            error = _error_of_rows(problem, equations, goal)
            for name, equation in equations.items():
                error += equation.errors(functools.partial(_most_under, units, goal, name))[0]
        found.append(error * SIGNS[end])
    return found


def _most_under(units: Units, goal: Expression, name: str, equation: Equation | Curve) -> Floats:
    return np.array([_most(units.with_equation(name, equation), goal)])


def _error_of_rows(problem: Problem, equations: Equations, goal: Expression) -> Error:
    data, selected = problem.data, problem.restrictions.selected
    values = np.broadcast_to(_units(problem, data, equations).span(goal)[1], len(data))
    if problem.relevant.intersection(problem.restrictions.error_rates):
        # The errors are a fixed share, so a row that gains from one displaces the row that gains least.
        gain, wrong = _wrong_records(problem, equations, goal)
        values = values + np.maximum(gain - gain[wrong < data.weight - 1e-15].max(initial=0), 0)
    room = problem.span(goal).upper - data.weight @ values
    # Only a table's values can be bunched so that none shows how far they reach.
    unseen = room / data.rows if math.isfinite(room) and len(np.unique(values)) <= FEW_VALUES else 0.0
    return replace(Error.of_mean(data, values), unseen=unseen) * (selected.shares[0] if selected else 1.0)


def _units(problem: Problem, data: Data, equations: Equations, finite: bool = False) -> Units:
    worlds = Worlds(problem.graph, problem.expression)
    for copy in worlds.copies:
        worlds.of(Var(copy.variable))
    rules = {name: Rule.of(problem, name, equations.get(name), finite) for name in problem.graph.observed}
    return Units(worlds, data, rules, {})


def _most(units: Units, goal: Expression) -> float:
    return float(np.sum(units.data.weight * units.span(goal)[1]))


def _fit_equations(problem: Problem) -> tuple[Equations, list[str]]:
    graph, data, restrictions, notes = problem.graph, problem.data, problem.restrictions, []
    found: dict[str, Any] = {}
    moved, curve = graph.descendants(*problem.treatments), functools.partial(fit_curve, settings=problem.fitting)
    for name in data.ordered((restrictions.linear | restrictions.additive) & problem.relevant):
        kind, fit = ("Linear", fit_equation) if name in restrictions.linear else ("Additive", curve)
        if not graph.parents(name) & moved:
            continue
        try:
            if not problem.plain:
                raise NotIdentified("the records are not whole")
            found[name] = data.once(
                (kind, graph, name, moved, problem.fitting), functools.partial(fit, graph, data, name, moved)
            )
        except NotIdentified as reason:
            notes.append(f"{kind}({name!r}) was not used, because {reason}.")
    notes += [each.weakness for each in found.values() if isinstance(each, Equation) and each.weakness]
    return found, notes


def _worst_records(problem: Problem, equations: Equations, goal: Expression) -> Data:
    """The data with gaps where errors would raise the goal most, and a blank row for the unrecorded units."""
    data, rates, selected = problem.data, problem.restrictions.error_rates, problem.restrictions.selected
    if doubted := problem.relevant.intersection(rates):
        wrong = _wrong_records(problem, equations, goal)[1]
        weight = np.append(data.weight - wrong, wrong)
        data = replace(_twice(data, doubted), weight=weight).where(weight > 1e-15)
    if selected and (share := selected.shares[0]) < 1:
        rows = np.append(np.arange(len(data)), 0)
        data = data.taken(rows, np.append(share * data.weight, 1 - share), data.size)
        data = _blanked(data, frozenset(data.columns), np.arange(len(rows)) == len(rows) - 1)
    return data


def _wrong_records(problem: Problem, equations: Equations, goal: Expression) -> tuple[Floats, Floats]:
    """What each row would gain if its record were wrong, and the weight of it that is."""
    data, rates = problem.data, problem.restrictions.error_rates
    doubted = problem.relevant.intersection(rates)
    most = _units(problem, _twice(data, doubted), equations, True).span(goal)[1]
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


def _saturated(problem: Problem) -> bool:
    """Whether the graph surely allows the witnesses: one cause acts on all, but for roots that each of those reads."""
    graph, restrictions = problem.graph, problem.restrictions
    if (
        (restrictions.selected and restrictions.selected.variable)
        or len(restrictions.error_rates) > 1
        or problem.proxies
    ):
        return False
    for cause in graph.causes.values():
        outside = set(graph.observed) - cause
        if (
            all(outside <= graph.parents(name) for name in cause)
            and not (problem.data.incomplete | problem.treatments | {*restrictions.error_rates}) & outside
        ):
            return True
    return False
