"""Manski bounds: each row's least and greatest value of the query, averaged.

    upper = sum over rows i of  weight(i) * max c(i, t),  over the potential outcomes t that row i allows

This is the programme's score with no duals. An equation that all units share is fitted first, and fixes its part of t.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pyrobound.assumptions import Restrictions
from pyrobound.data import Floats
from pyrobound.equations.additive import Curve
from pyrobound.equations.linear import LinearEquation
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Widest
from pyrobound.inference.margins import Margins
from pyrobound.inference.noise import OUTWARD, Around, Sampling
from pyrobound.manski.equations import Corner, Equations, Shared, fit_equations
from pyrobound.manski.outer import conclude, greatest_mean, row_bounds, row_units, widest, worst_records, wrong_records
from pyrobound.manski.units import RowBounds
from pyrobound.manski.witness import build_witness
from pyrobound.problem import Problem
from pyrobound.query import Expression
from pyrobound.solution import ENDS, SIGNS, ConditionalScores, Interval, Solution

# Ends this close, relative to their size, are the same.
CLOSE = 1e-9
# Rows whose bounds take no more values than this are as good as a table.
FEW_VALUES = 20
# While an intervention takes no more rows than this beyond a fitted curve, those do not make an end infinite.
FEW_BEYOND = 0.1
# A shape is refuted if it moves a fitted equation's answer out of its confidence interval at this level.
REFUTING_LEVEL = 0.999


def solve(problem: Problem, damaged: Problem | None = None, given: Sequence[Equations] = ()) -> Solution:
    """Uses ranges, limits on slopes, equations, and what is said of the records. It uses none of the independences.

    `damaged` is the problem whose complete rows these are, if the scores are to price the others. `given` are choices
    of the equations that the caller has fitted.
    """
    choices, unfitted = (given, dict[str, str]()) if given else fit_equations(problem)
    ends, attained, chosen, relied_on = [], [], {}, []
    for end in ENDS:
        goal = SIGNS[end] * problem.expression
        data = worst_records(problem, choices[0], goal)
        values = [greatest_mean(row_bounds(problem, data, each), goal) for each in choices]
        best = int(np.argmax(np.where(list(map(_endless, choices)), -np.inf, values)))
        chosen[end] = row_bounds(problem, data, choices[best], finite=True).pushed(goal)
        attained.append(SIGNS[end] * greatest_mean(chosen[end], goal) + 0.0)
        most = math.inf if max(values) > values[best] + CLOSE * problem.spread else values[best]
        beyond = (
            data.weight @ np.broadcast_to(np.isinf(row_bounds(problem, data, choices[best]).span(goal)[1]), len(data))
            if math.isinf(most)
            else 0
        )
        if 0 < beyond <= FEW_BEYOND and any(isinstance(each, Curve) for each in choices[best].values()):
            most = greatest_mean(row_bounds(problem, data, choices[best], finite=True), goal)
            relied_on.append(BEYOND)
        ends.append(SIGNS[end] * most + 0.0)
    equations, inner = choices[0], Interval(*attained).hull()
    answer = Interval(*ends).hull(inner)
    slack = CLOSE * max(*map(abs, inner), *(problem.data.columns[name].spread for name in problem.outcomes))
    point, closed, saturated = answer.upper - answer.lower <= slack, inner.holds(answer, slack), rows_saturate(problem)
    notes = [
        each.weakness
        for at in equations.values()
        if isinstance(each := getattr(at, "rest", at), LinearEquation) and each.weakness
    ]
    if not (point or equations or saturated):
        notes.append(
            "These are Manski bounds: they and their witnesses let one unmeasured confounder affect every variable. "
            "The graph assumes more, so its sharp bounds may be narrower."
        )
    moved = problem.graph.descendants(*problem.treatments) - problem.treatments
    relied_on += [
        f"the function of {name} is no rougher where its instruments cannot resolve it than where they can"
        for name, equation in equations.items()
        if isinstance(equation, Curve) and len(equation.function.bias)
    ]
    sampling, refuted = _sampling(problem, choices, answer, finite=BEYOND in relied_on)
    return conclude(
        problem,
        answer,
        answer if closed else inner,
        fitted=bool(equations),
        point=point,
        attained=point or (closed and saturated),
        witness=functools.partial(build_witness, problem, chosen),
        identified=point and not ((problem.restrictions.slopes or problem.restrictions.curvatures) and not equations),
        sampling=sampling,
        recheck=functools.partial(widest, problem),
        relied_on=relied_on,
        ranges_used=() if point else problem.data.ordered((moved | problem.data.incomplete) & {*problem.outcomes}),
        notes=tuple(notes),
        refuted=next(filter(None, (equation.contradiction for equation in equations.values())), refuted),
        why_unused=functools.partial(_why_unused, problem, equations, unfitted),
        scores=functools.partial(_scores, problem, choices, damaged) if equations else None,
        conditional=None if equations else functools.partial(_row_ends, problem),
    )


def _row_ends(problem: Problem) -> ConditionalScores:
    """What a row allows by itself holds in any group of rows."""
    data = problem.data
    values = np.array([np.broadcast_to(end, len(data)) for end in row_units(problem).span(problem.expression)])
    return ConditionalScores(data, frozenset(data.columns), values, np.zeros(len(data), bool))


BEYOND = "where the intervention goes beyond the data, the outcome stays within three times its observed range"


def _why_unused(problem: Problem, equations: Equations, unfitted: Mapping[str, str], added: Restrictions) -> list[str]:
    """A shape in a parent that the query leaves alone says nothing to one row, unless all rows share the equation."""
    across = ["" for name, parent in added.slopes if parent not in problem.changed and name not in equations]
    return [*across, *(why for name, why in unfitted.items() if name in added.linear | added.additive)]


def _endless(equations: Equations) -> bool:
    return any(isinstance(each, Corner) and each.endless for each in equations.values())


def _sampling(problem: Problem, choices: Sequence[Equations], answer: Interval, finite: bool) -> tuple[Sampling, str]:
    """The draws of the equations as they were fitted, before any shape limited them; and a shape that they refute."""
    if not choices[0]:
        return widest_sampling(problem, answer), ""
    found, goals = [], [SIGNS[end] * problem.expression for end in ENDS]
    for each in (each for each in choices if not _endless(each)):
        units = row_bounds(problem, problem.data, each, finite, shaped=False)
        ends = np.where(np.isinf(answer), answer, [-greatest_mean(units, goals[0]), greatest_mean(units, goals[1])])
        found.append(Around(ends.tolist(), functools.partial(_errors, problem, each, finite)))
    sampling, free = (
        found[0] if len(found) == 1 else Widest(found),
        Interval.hull(*(Interval(*each.ends) for each in found)),
    )
    if not free.holds(answer, CLOSE * problem.spread) and not any(map(_endless, choices)):
        low, high = Margins.of(free, sampling, problem.seed).interval(REFUTING_LEVEL, "set")
        if high < answer.lower or answer.upper < low:
            claims = " and ".join(
                repr(each) for each in problem.assumptions if getattr(each, "variable", "") in choices[0]
            )
            return (
                sampling,
                f"{claims}: the equation that fits gives {free}, which the shape restriction rules out. Drop one",
            )
    return sampling, ""


def _scores(problem: Problem, choices: Sequence[Equations], damaged: Problem | None, value: float | None) -> Floats:
    """Each row's part in the ends, and what its residual adds through the equations. See `Solution.scores`."""
    data, found = problem.data, []
    for end, equations in itertools.product(ENDS, (each for each in choices if not _endless(each))):
        goal, units = SIGNS[end] * problem.expression, row_bounds(problem, data, equations, finite=True, shaped=False)
        own, gain = np.broadcast_to(units.span(goal)[1], len(data)), np.zeros(len(data))
        for name, equation in equations.items():
            values, column, residuals = data.values[name], data.columns[name], equation.residuals
            ends = problem.restrictions.ranges.get(name, (column.low, column.high))
            if value is not None and not math.isnan(value) and problem.outcomes == (name,):
                ends = value, value
            if value is not None and math.isinf(np.ptp(ends)):
                return OUTWARD * np.full((2, len(data)), math.inf)
            tried = [values] if value is None else [np.full(len(data), at) for at in ends]
            changed = (
                row_bounds(problem, replace(data, values={**data.values, name: at}), equations, True, False)
                for at in tried
            )
            gain += np.max([np.broadcast_to(each.span(goal)[1], len(data)) for each in changed], axis=0) - own
            if residuals is None:
                continue
            if np.abs(residuals).max() <= CLOSE * column.spread:
                return OUTWARD * np.full((2, len(data)), math.inf)
            error = equation.errors(functools.partial(_most_under, units, goal, name))[0]
            pulls = sum((each.top for each in error.ratios), error).scores.get(data.units, np.zeros(data.units.length))
            lever = np.divide(
                pulls[data.origin], data.weight * residuals, out=np.zeros(len(data)), where=residuals != 0
            )
            # A row that lacks a parent can have any fitted value.
            fits = values - residuals
            gain += np.max(
                [lever * (at - fit) for at in tried for fit in ([fits] if value is None else [fits.min(), fits.max()])],
                axis=0,
            )
        centre, stretch = data.weight @ own, 1.0 if value is None or damaged is None else _stretch(damaged, equations)
        found.append(
            centre + stretch * (own + gain - centre) if math.isfinite(stretch) else np.full(len(data), math.inf)
        )
    return OUTWARD * np.reshape(found, (2, -1, len(data))).max(1)


def _stretch(problem: Problem, equations: Equations) -> float:
    """How far past the complete rows' scores a damaged row's can lie, if it may lack a parent or an instrument.

    Such a value may be anywhere in a declared range. Those rows can also cancel a share of the first stage.
    """
    data, restrictions, wider = problem.data, problem.restrictions, {}
    doubted = problem.relevant if restrictions.selected else data.incomplete.union(restrictions.error_rates)
    for name in problem.relevant.intersection(doubted).difference(equations):
        column = data.columns[name]
        ends, seen = np.array([restrictions.ranges.get(name, (column.low, column.high)), (column.low, column.high)])
        wider[name] = max(np.abs(ends - column.centre).max() / (np.abs(seen - column.centre).max() or 1), 1.0)
    if not wider:
        return 1.0
    share = data.weight @ np.isnan([data.values[name] for name in wider]).any(0)
    share += sum(restrictions.error_rates.get(name, 0) for name in wider)
    share += 1 - restrictions.selected.shares[0] if restrictions.selected else 0
    lines = [each for at in equations.values() if isinstance(each := getattr(at, "rest", at), LinearEquation)]
    stretch = math.prod(sorted(wider.values())[-2:])
    cancelled = share * stretch * max((each.leverage for each in lines), default=0.0)
    return stretch / (1 - cancelled) if cancelled < 1 else math.inf


def widest_sampling(problem: Problem, answer: Interval) -> Around:
    """For an answer that fell back on those bounds."""
    return Around(answer, functools.partial(_errors, problem, {}))


def _errors(problem: Problem, equations: Equations, finite: bool = False) -> list[InfluenceFunction]:
    found = []
    for end in ENDS:
        goal = SIGNS[end] * problem.expression
        units = row_bounds(problem, worst_records(problem, equations, goal), equations, finite, shaped=False)
        error = InfluenceFunction()
        if math.isfinite(greatest_mean(units, goal)):
            error = _error_of_rows(problem, equations, goal, finite)
            for name, equation in equations.items():
                error += equation.errors(functools.partial(_most_under, units, goal, name))[0]
        found.append(error * SIGNS[end])
    return found


def _most_under(units: RowBounds, goal: Expression, name: str, equation: Shared) -> Floats:
    return np.array([greatest_mean(units.with_equation(name, equation), goal)])


def _error_of_rows(problem: Problem, equations: Equations, goal: Expression, finite: bool) -> InfluenceFunction:
    data, selected = problem.data, problem.restrictions.selected
    values = np.broadcast_to(row_bounds(problem, data, equations, finite, shaped=False).span(goal)[1], len(data))
    if problem.relevant.intersection(problem.restrictions.error_rates):
        # The errors are a fixed share, so a row that gains from one displaces the row that gains least.
        gain, wrong = wrong_records(problem, equations, goal)
        values = values + np.maximum(gain - gain[wrong < data.weight - 1e-15].max(initial=0), 0)
    room = problem.span(goal).upper - data.weight @ values
    # Only a table's values can be bunched so that none shows how far they reach.
    unseen = room / data.rows if math.isfinite(room) and not equations and len(np.unique(values)) <= FEW_VALUES else 0.0
    return replace(InfluenceFunction.of_mean(data, values), unseen=unseen) * (selected.shares[0] if selected else 1.0)


def rows_saturate(problem: Problem) -> bool:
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
