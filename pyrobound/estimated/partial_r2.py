"""Bounds under limits on the partial R² of hidden causes: r with a treatment or an instrument, and s with the outcome.

    |query - its value adjusted for the covariates|  <=  sqrt(s r / (1 - r)) * scale

The covariates are all the observed causes of the query's variables that the treatment does not affect. The scale is in
`representers`, and under a linear equation the bound is on its slopes, in `equations.omitted_variable`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pyrobound.assumptions import Assumption, restrictions_of
from pyrobound.data import Floats
from pyrobound.equations.linear import LinearEquation, NotIdentified, Roles, two_stage
from pyrobound.equations.omitted_variable import OmittedVariable, bias_factor
from pyrobound.estimated import g_computation
from pyrobound.estimated.representers import NOT_A_MEAN, Representer, representers
from pyrobound.graphs.adjustment import back_door_set, without_effects
from pyrobound.graphs.mixed import Graph
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Added, Moved
from pyrobound.inference.noise import OUTWARD
from pyrobound.manski import search as manski
from pyrobound.manski.equations import TRIED_SLOPES, Corner, Shared
from pyrobound.manski.outer import conclude, greatest_mean, row_bounds, widest
from pyrobound.problem import Problem
from pyrobound.query import variables
from pyrobound.query.expressions import bent
from pyrobound.relaxations import using
from pyrobound.solution import Interval, Scores, Solution, Unsuitable, Unused, Work


def is_linear(problem: Problem) -> bool:
    return bool(problem.restrictions.linear & problem.moved.intersection(problem.outcomes))


def relaxations(problem: Problem, wholes: Iterable[Problem]) -> Iterator[Problem]:
    """Each of `wholes`, under each limited variable. The shares are those of one population that was only observed."""
    if problem.moved and len(problem.samples) == 1 and not problem.samples[0].randomized:
        for whole in (using(each, "partial_r2", *("linear", "slopes") * is_linear(each)) for each in wholes):
            for name in whole.restrictions.partial_r2:
                yield whole.assuming(functools.partial(_limits_only, name))


def _limits_only(name: str, assumption: Assumption) -> bool:
    return {*restrictions_of([assumption]).partial_r2} <= {name}


def covariates(problem: Problem, name: str) -> tuple[str, ...]:
    """Those that the shares of `name` are given. Raises `Unsuitable` unless it is the treatment or an instrument."""
    graph = problem.graph
    if len(problem.treatments) != 1:
        raise Unsuitable("the query sets more than one variable")
    (treatment,) = problem.treatments
    if name != treatment:
        affected = graph.descendants(treatment)
        if name in affected or name not in graph.ancestors(treatment) | graph.component(treatment):
            raise Unsuitable(f"{name} is neither the query's treatment nor an instrument for it")
        if problem.moved & without_effects(graph, [treatment]).descendants(name):
            raise Unsuitable(f"{name} acts on the outcome other than through {treatment}, so it is not an instrument")
        if not is_linear(problem):
            raise Unsuitable("for an instrument it needs Linear on the outcome, or else a query such as late")
    return problem.data.ordered((problem.relevant | graph.ancestors(name)) - graph.descendants(treatment, name))


def solve(problem: Problem, damaged: Problem | None = None) -> Work:
    """`damaged` is the problem whose complete rows these are."""
    if not problem.restrictions.partial_r2:
        raise Unsuitable("one of its covariates is not recorded")
    ((name, shares),) = problem.restrictions.partial_r2.items()
    if not is_linear(problem):
        return (yield from _adjusted(problem, covariates(problem, name), bias_factor(*shares)))
    yield "fitting the equation"
    try:
        return _linear(problem, name, bias_factor(*shares), damaged)
    except Unsuitable as reason:
        # The equation is then unused too, and an error that named it would hide the cause.
        stated = next(each for each in problem.assumptions if restrictions_of([each]).partial_r2)
        raise Unused(f"{stated!r} cannot be used, because {reason}. Change that, or leave it out.") from None


def fit_short(problem: Problem, name: str, given: Sequence[str]) -> tuple[LinearEquation, Floats]:
    """The linear equation as if `name` were unconfounded given these, and the query's gradient in its slopes."""
    data, (treatment,) = problem.data, problem.treatments
    if len(problem.moved) > 1:
        mediators = sorted(problem.moved.difference(problem.outcomes) or problem.moved)
        raise Unsuitable(
            f"under Linear it applies to one equation, and the graph has {treatment} act through {mediators}"
        )
    (outcome,), roles = problem.moved, Roles((treatment,), tuple(given), (name, *given), ())
    try:
        fit = data.once((outcome, roles), lambda: two_stage(data, outcome, roles, ""))
    except NotIdentified:
        lack = "does not vary" if name == treatment else f"does not move {treatment}"
        raise Unsuitable(f"given the covariates, {name} {lack}") from None
    ((column, slopes),) = fit.slopes
    if name != treatment and fit.sampling.form.count > 1:
        raise Unsuitable("an instrument and its treatment must each be a number or have two levels")
    if len(slopes) == 1:
        return fit, np.ones(1)
    if bent(problem.expression, {outcome}):
        raise Unsuitable(f"{treatment} has more than two labels, and the query is not linear in {outcome}")
    steps = data.columns[outcome].spread * np.eye(len(slopes))
    gradient = np.array([value_under(problem, replace(fit, slopes=[(column, slopes + each)])) for each in steps])
    gradient -= value_under(problem, fit)
    return fit, gradient / np.abs(gradient).max() if gradient.any() else np.ones(len(slopes))


def value_under(problem: Problem, equation: LinearEquation) -> float:
    """The query, if the one variable that it moves has this equation."""
    units = row_bounds(problem, problem.data, dict.fromkeys(problem.moved, equation), shaped=False)
    return greatest_mean(units, problem.expression)


def _linear(problem: Problem, name: str, factor: float, damaged: Problem | None) -> Solution:
    omitted = OmittedVariable(*fit_short(problem, name, covariates(problem, name)), factor)
    data, (treatment,), (outcome,) = problem.data, problem.treatments, problem.moved
    if damaged and name != treatment:
        raise Unsuitable("for an instrument it needs complete rows, and some are incomplete, mismeasured or unrecorded")
    straight, choices = not bent(problem.expression, {outcome}), list[Shared]()
    if math.isfinite(omitted.changes[0]):
        changes = np.unique(np.linspace(*omitted.changes, 2 if straight else TRIED_SLOPES))
        tried = [omitted.equation(each) for each in changes]
        values = [value_under(problem, each) for each in tried]
        choices += dict.fromkeys(tried[at] for at in (0, -1, np.argmin(values), np.argmax(values)))
    elif straight:
        slope = np.diff(omitted.fit.moved_part({treatment: np.array([0.0, 1.0])})).item()
        unit = data.columns[outcome].spread / data.columns[treatment].spread
        choices += [omitted.fit, *(Corner({treatment: slope + step}, None, endless=True) for step in (-unit, unit))]
    else:
        raise Unsuitable(f"so strong a confounder could account for the whole association of {name} with {treatment}")
    found = manski.solve(problem, damaged, [{outcome: each} for each in choices])
    scores = found.scores and functools.partial(_linear_scores, problem, omitted, found.scores)
    return replace(found, exhaustive=not problem.restrictions.ranges, scores=scores)


def _linear_scores(problem: Problem, omitted: OmittedVariable, scores: Scores, value: float | None) -> Floats:
    """A row also moves the ends through the two variances in the bias. See `Solution.scores`."""
    data, (outcome,), residuals = problem.data, problem.moved, omitted.fit.residuals
    column, variance = data.columns[outcome], data.weight @ residuals**2
    reach = np.ptp(scores(None) @ data.weight) / 2 if variance else 0.0
    if not 0 < reach < math.inf:
        return scores(value)
    if value is None:
        return scores(None) + OUTWARD * reach / 2 * (residuals**2 / variance - omitted.instrument**2 / data.weight)
    ends = problem.restrictions.ranges.get(outcome, (column.low, column.high)) if math.isnan(value) else [value]
    fits = data.values[outcome] - residuals
    furthest = np.abs(np.subtract.outer(ends, [fits.min(), fits.max()])).max()
    return scores(value) + OUTWARD * reach / 2 * furthest**2 / variance


def unconfounded(problem: Problem, given: Sequence[str]) -> Problem:
    """The problem if the treatment had no hidden cause, and it and all that it affects read these covariates."""
    graph, (treatment,) = problem.graph, problem.treatments
    edges = [*(edge for edge in graph.edges if edge[0] not in graph.hidden), *itertools.product(given, problem.changed)]
    causes = {name: children - {treatment} for name, children in graph.causes.items()}
    return replace(using(problem), graph=Graph.from_causes(graph.observed, edges, causes))


def _adjusted(problem: Problem, given: Sequence[str], factor: float) -> Work:
    data, graph, (treatment,), short = problem.data, problem.graph, problem.treatments, unconfounded(problem, given)

    def is_confounded(each: Representer) -> bool:
        read = problem.moved.intersection(at.name for at in variables(each.function))
        return back_door_set(graph, treatment, data.ordered(read), set(given), list(data.columns)) is None

    try:
        found = yield from g_computation.solve(short)
        yield "fitting the Riesz representer"
        parts = list(filter(is_confounded, representers(short, given)))
    except Unsuitable as reason:
        raise Unsuitable(str(reason) or NOT_A_MEAN) from None
    bias = OUTWARD * _bias(parts, factor, len(data), None)
    ends = Interval(*(found.answer + bias @ data.weight).tolist())
    errors = [InfluenceFunction.of_mean(data, each) for each in bias]
    answer, gaps = Interval(*np.clip(ends, *widest(problem).hull(found.answer)).tolist()), np.ptp(found.answer) > 0
    direct = all(graph.parents(name) >= {treatment, *given} for name in problem.moved)
    relied_on = [f"the shares of {treatment} hold among the rows that have overlap"] * bool(gaps)
    relied_on += [
        f"the share of {treatment} is that of the Riesz representer, which can far exceed the R² of {treatment} itself",
        f"the confounding bias is no rougher in {treatment} than the fitted curve",
    ] * (not data.discrete([treatment]))
    note = "The witnesses have no unmeasured confounding, so they give the adjusted estimate and not the bounds."
    note += " Their outcome depends on every covariate, which the graph does not allow." * (not direct)
    solution = conclude(
        problem,
        answer,
        found.inner,
        fitted=not found.proven,
        point=answer.lower == answer.upper,
        attained=answer.lower == answer.upper,
        witness=found.witness,
        fits=found.fits,
        identified=not (factor and parts),
        sampling=Moved(Added(found.sampling, functools.partial(list, errors)), found.answer, ends),
        relied_on=[*found.relied_on, *relied_on],
        ranges_used=problem.outcomes if answer != ends else found.ranges_used,
        notes=(*found.notes, *[note] * (ends != found.answer)),
        exhaustive=direct and len(problem.moved) == 1 and answer == ends,
        scores=found.scores and functools.partial(_scores, found.scores, parts, factor),
    )
    return replace(solution, lacking=found.lacking)


def _bias(parts: Sequence[Representer], factor: float, rows: int, value: float | None) -> Floats:
    return sum((factor * each.scores(value) for each in parts if factor), np.zeros(rows))


def _scores(scores: Scores, parts: Sequence[Representer], factor: float, value: float | None) -> Floats:
    found = scores(value)
    return found + OUTWARD * _bias(parts, factor, found.shape[1], value)
