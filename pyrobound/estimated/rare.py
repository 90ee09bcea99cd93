"""A threshold that few rows or none pass, as in maximum(y, c) or y > c with c beyond the data.

The term is then all but constant in the sample, so its scores show no noise. Yet n rows miss a share of up to about
3 / n of the population one time in twenty. So whatever the solver, each confidence limit allows for one more row, at
the end of the range, with an exponential weight. For an event, that is Clopper and Pearson's limit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pyrobound.data import Data, Floats
from pyrobound.encoding import ROUNDING
from pyrobound.inference.joining import OneMoreRow
from pyrobound.inference.noise import OUTWARD
from pyrobound.problem import Problem
from pyrobound.query import Apply, Expression, Mean, Var, evaluate, variables
from pyrobound.query.expressions import COMPARISONS, EXTREMES, monomials
from pyrobound.query.spans import span
from pyrobound.solution import EVERYTHING, Interval, Solution

# With this many rows past a threshold, their own spread measures their noise. With fewer it covers only about 90%.
FEW_ROWS = 10
# So it does in a small sample where this share of them pass, as it would for the mean of the outcome itself.
COMMON = 0.2


def _thresholds(data: Data, part: Any) -> Iterator[tuple[Var, float]]:
    """Each outcome that is compared with something observed or clipped at it, and its least and greatest cut."""
    if not isinstance(part, Apply):
        return
    for side in (part.left, part.right):
        yield from _thresholds(data, side)
    named = {repr(each): each for each in variables(part)}
    outcomes = [each for each in named.values() if each.settings] or list(named.values())
    if part.symbol in (*COMPARISONS, *EXTREMES) and len(outcomes) == 1:
        key, tried = repr(outcomes[0]), np.array([[0.0], [1.0]])
        with np.errstate(divide="ignore", invalid="ignore"):
            origin, step = evaluate(
                part.left - part.right, lambda at: tried if repr(at) == key else data.values[at.name]
            )
            cuts = origin / (origin - step)
        if len(cuts := cuts[np.isfinite(cuts)]):
            yield from ((outcomes[0], float(each)) for each in (cuts.min(), cuts.max()))


def _tried(problem: Problem, part: Any) -> Iterator[tuple[Var, Floats]]:
    """Each outcome that has a threshold, and in rising order the values that a further row could have.

    A default range is only the sample's, so it is taken to go on for its own length beyond the data and the thresholds.
    """
    found, restrictions = list(_thresholds(problem.data, part)), problem.restrictions
    for key, variable in {repr(each): each for each, _ in found}.items():
        column, name = problem.data.columns[variable.name], variable.name
        if column.labelled or len(column.levels) == 2 or (problem.treatments and not variable.settings):
            continue
        cuts, width = np.array([at for each, at in found if repr(each) == key]), column.high - column.low or 1.0
        ends = np.array([min(column.low, *cuts) - width, max(column.high, *cuts) + width])
        if name in restrictions.ranges or name in restrictions.censored:
            ends = np.where(np.isfinite(problem.range(name)), problem.range(name), ends)
        around = np.nextafter(cuts, OUTWARD * np.inf)
        yield variable, np.unique(np.clip([*ends, *cuts, *around.ravel()], *ends))


def possible(problem: Problem) -> Interval:
    """All that the query could be in the population."""
    if not isinstance(mean := problem.encoded, Mean):
        return EVERYTHING
    wider = {each.name: (values[0], values[-1]) for each, values in _tried(problem, mean.expression)}
    limits = span(mean.expression, lambda each: wider.get(each.name) or problem.range(each.name))
    return problem.span(mean.expression).hull(Interval(*limits))


def _reach(problem: Problem, term: Expression, variable: Var, tried: Floats) -> Floats:
    """How far down and up one more row could move this term's mean, or nothing if enough rows pass its threshold."""
    data, name = problem.data, variable.name

    def by_row(value: Floats | float) -> Floats:
        found = evaluate(term, lambda each: value if each.name == name else data.values[each.name])
        return np.broadcast_to(found, len(data))

    arm, odds = ~np.isnan(data.values[name]), 1.0
    for treatment, level in variable.settings:
        if data.discrete([treatment]) and not isinstance(level, Expression):
            arm &= data.values[treatment] == level
            odds *= problem.restrictions.gammas.get(treatment, 1.0)
    if not arm.any():
        return np.zeros(2)
    usual = by_row(float(np.median(data.values[name][arm])))
    changes = np.nan_to_num([by_row(each) - usual for each in tried])
    dust = ROUNDING * np.abs(changes).max()
    # A condition on the treatment, as in an effect on the treated, leaves it to the other arm to show the outcome.
    inside = changes.any(0)
    shown = arm & inside
    if shown.any():
        passing = shown & (np.abs(np.nan_to_num(by_row(data.values[name]) - usual)) > dust)
    else:
        row = {key: values[inside.argmax()] for key, values in data.values.items()}
        own = evaluate(term, lambda each: data.values[name] if each.name == name else row[each.name])
        shown, passing = arm, arm & (own != usual[inside.argmax()])
    share = float(data.weight @ shown)
    if not inside.any() or data.weight @ passing >= min(FEW_ROWS / data.rows, COMMON * share):
        return np.zeros(2)
    furthest = np.maximum([-changes.min(0), changes.max(0)], 0) @ data.weight
    # Under `Sensitivity`, the other arm can have such values up to gamma times as often.
    treated = float(data.weight @ arm)
    return furthest * min((treated + (1 - treated) * odds) / (data.size * share), 1)


def with_rare_values(problem: Problem, found: Solution) -> Solution:
    """The solution of one mean, with that allowance. A quantile makes its own."""
    if not isinstance(mean := problem.encoded, Mean) or (problem.trials and problem.trials.level):
        return found
    reach, worlds = np.zeros(2), defaultdict[frozenset[str], list[Any]](list)
    for weight, term in monomials(mean.numerator):
        worlds[frozenset(each.shown_settings for each in variables(term) if each.settings)].append(weight * term)

    def of(term: Any) -> Floats:
        return sum((_reach(problem, term, *each) for each in _tried(problem, term)), np.zeros(2))

    for terms in (terms for world, terms in worlds.items() if len(world) <= 1):
        # Terms that each vary can still cancel short of a threshold, as y - minimum(y, c) does.
        reach += np.maximum(sum(map(of, terms)), of(sum(terms)) if terms[1:] else 0)
    if not reach.any():
        return found
    if mean.given is not None:
        data = problem.data
        reach /= data.weight @ np.nan_to_num(evaluate(mean.given, lambda each: data.values[each.name])) or 1
    return replace(found, sampling=OneMoreRow(found.sampling, found.answer, reach.tolist()))
