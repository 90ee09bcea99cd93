"""The programme's stages: reduce the graph, build the programme, solve for each end, and test its constraints."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from pyrobound.assumptions import Range
from pyrobound.inference.joining import Moved
from pyrobound.manski.outer import row_units, widest
from pyrobound.problem import Problem
from pyrobound.programme.building import Programme, build
from pyrobound.programme.downstream import Downstream
from pyrobound.programme.ends import Ends
from pyrobound.programme.payoffs import ExpressionPayoff, Payoff, SplitExpression
from pyrobound.programme.plan import make_plan
from pyrobound.programme.reduction import (
    by_level,
    potential_outcomes,
    reduce,
    uptake_outcomes,
    with_shaped_parents,
    with_stand_ins,
    without_controls,
)
from pyrobound.programme.scores import FIT_SLACK, Objective, contradicted
from pyrobound.programme.types import bends
from pyrobound.solution import ENDS, EVERYTHING, SIGNS, Interval, Unsuitable, Work

T = TypeVar("T")

# Stand-ins for an infinite range lie these many observed ranges away. An end is steady to this share of the spread.
REACHES, STEADY = (2.0, 200.0), 0.01


def solve(problem: Problem, pooled: bool = False) -> Work:
    """Any mean, under shapes, comparisons and a limit on hidden confounding. It uses every instrument in the graph.

    With `pooled` it does without the controls, if they need fits and the instruments are valid without them.
    """
    _require_one_sample(problem)
    expressions = [
        by_level(problem, with_shaped_parents(problem, each)) for each in (problem.expression, *problem.limits)
    ]
    outcomes, units = potential_outcomes(problem.graph, expressions), row_units(problem)
    reduction = reduce(problem, with_stand_ins(problem, problem.involved, outcomes), outcomes)
    if uptake := uptake_outcomes(problem, reduction):
        reduction = reduce(problem, reduction.graph, outcomes := [*outcomes, *uptake])
    if pooled:
        reduction = without_controls(problem, reduction)
    if not (reduction.constrained or problem.limits):
        raise Unsuitable("")
    if any(math.isinf(problem.span(each).lower) for each in problem.limits):
        return (yield from _without_ends(problem, pooled))
    yield "grouping the rows"
    query, *limits = (SplitExpression.of(each, outcomes, units) for each in expressions)
    knots = [bends(problem, name, expressions) for name in reduction.responses]
    key = problem.data, problem.graph, repr((problem.restrictions, pooled, reduction.outcomes, [*query.parts], knots))
    if key not in problem.programmes:
        problem.programmes[key] = build(problem, reduction, units, query, limits, expressions)
    programme = problem.programmes[key]
    return (yield from _solve(problem, programme, ExpressionPayoff(query, programme.types, units)))


def _without_ends(problem: Problem, pooled: bool) -> Work:
    """A comparison of means that have no range. An end is infinite if it moves as stand-ins for the ranges move out."""
    found = []
    for reach in REACHES:
        ranges = []
        for name in (
            each for each in problem.data.ordered(problem.involved) if math.isinf(np.ptp(problem.range(each)))
        ):
            column = problem.data.columns[name]
            step = reach * (column.high - column.low or 1.0)
            ranges.append(Range(name, column.low - step, column.high + step))
        found.append((yield from solve(replace(problem, assumptions=(*problem.assumptions, *ranges)), pooled)))
    near, far = found
    answer = Interval(
        *np.where(np.isclose(near.answer, far.answer, 0, STEADY * problem.spread), near.answer, EVERYTHING)
    )
    outer = widest(problem).hull(answer)
    sampling = Moved(near.sampling, near.answer, answer)
    return replace(near, answer=answer, outer=outer, status="searched", sampling=sampling, recheck=None, scores=None)


def solve_downstream(problem: Problem) -> Work:
    """A mean or a difference of means, of which the data identify some of the equations."""
    _require_one_sample(problem)
    if not (problem.contrast and problem.plain):
        raise Unsuitable("")
    plan = yield from make_plan(problem)
    if not (plan.downstream or plan.formula):
        raise Unsuitable("")
    yield "tabulating the outcome"
    payoff = Downstream(problem, plan, row_units(problem))
    return (yield from _solve(problem, payoff.programme, payoff))


def _require_one_sample(problem: Problem) -> None:
    if not problem.one_sample:
        raise Unsuitable("")


def _staged(stage: str, steps: Generator[None, None, T]) -> Generator[str, None, T]:
    try:
        while True:
            yield stage
            next(steps)
    except StopIteration as finished:
        return finished.value


def _solve(problem: Problem, programme: Programme, payoff: Payoff) -> Work:
    parts, maxima = [programme.centred(payoff, side) for side in range(2)], {}
    scale = float(max(np.ptp(typed) for typed, _ in parts)) or problem.spread
    for end, (typed, observed) in zip(ENDS, parts, strict=True):
        objective = Objective(programme, SIGNS[end] * typed / scale, SIGNS[end] * observed / scale, end, problem.seed)
        maxima[end] = yield from _staged(f"searching for the {end} bound", objective.solve())
    ends = Ends(problem, programme, payoff, maxima, scale)
    if "refuted" not in programme.found:
        doubtful = ends.broken > FIT_SLACK * programme.strata.fitted and payoff.testable
        test = _staged("testing the constraints", contradicted(programme, problem.seed))
        programme.found["refuted"] = doubtful and (yield from test)
    yield "checking the witnesses"
    return payoff.checked(ends.solution(programme.found["refuted"]), ends.bare_witness)
