"""A few rows that are missing values, are wrong, or were never recorded, as a cost on the answer for the others.

An end is the mean of the rows' scores. Adding a share e of rows moves it by at most e times the greatest score that
such a row can have, because a bound is concave in the added mass (Horowitz and Manski, 1995). That holds whatever the
solver, so no assumption is lost to a damaged row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pyrobound.assumptions import Mismeasured, Selected
from pyrobound.data import Data, Floats, quantiles
from pyrobound.engines.overlap import STATUSES
from pyrobound.problem import Problem
from pyrobound.rowwise.search import row_units, widest
from pyrobound.solution import ENDS, Interval, Scores, Unsuitable, Work, witness_from
from pyrobound.uncertainty.errors import Error
from pyrobound.uncertainty.joining import Added, Moved, Sides
from pyrobound.uncertainty.noise import OUTWARD
from pyrobound.views import hide

Solver = Callable[[Problem], Work]

# The damaged rows' outcomes are tried at no more values than this.
MOST_TRIED = 33
# With a larger share of damaged rows, their cost is beyond that of taking each row by itself.
MOST_DAMAGED = 0.5


def damaged(problem: Problem) -> bool:
    restrictions = problem.restrictions
    one_sample = len(problem.samples) == 1 and not problem.samples[0].randomized
    doubts = problem.data.incomplete.union(restrictions.error_rates) & _causes(problem)
    return one_sample and bool(doubts or restrictions.selected)


def _causes(problem: Problem) -> frozenset[str]:
    """Of what the query and the comparisons name."""
    return problem.relevant.union(*(problem.graph.ancestors(*each.named) for each in problem.restrictions.excesses))


def filled_outcomes(solve: Solver, problem: Problem) -> Work:
    """For a solver whose ends rise with each outcome that the query adds. A missing one then takes an end of its range."""
    if problem.contrast is None or problem.outcome not in problem.data.incomplete or not problem.plain:
        return (yield from solve(problem))
    data, name, limits = problem.data, problem.outcome, problem.range(problem.outcome)
    if not math.isfinite(np.ptp(limits)):
        raise Unsuitable(f"{name} has missing values, and its range is infinite")
    missing = np.isnan(data.values[name])
    adds = (data.values[problem.treatment][:, None] == problem.doses) @ np.array(problem.effect.weights) > 0

    def filled(side: int) -> Data:
        values = np.where(missing, np.where(adds, limits[side], limits[1 - side]), data.values[name])
        found = data.with_column(name, values, None if data.discrete([name]) else "continuous")
        return replace(found, columns=data.columns) if np.isin(limits, data.columns[name].points).all() else found

    ends = []
    for side in range(2):
        rows = data.once(("filled", name, limits, adds.tobytes(), side), functools.partial(filled, side))
        ends.append((yield from solve(problem.on(rows, problem.graph))))
    lower, upper = ends
    answer, status = (
        Interval(lower.answer.lower, upper.answer.upper).hull(),
        max(lower.status, upper.status, key=STATUSES.index),
    )
    inner, proven = Interval(lower.inner.lower, upper.inner.upper).hull(), status in ("sharp", "certified")
    note = f"{name} is missing in {data.weight @ missing:.1%} of the data, and may be anywhere in its range there."
    return replace(
        upper,
        answer=answer.hull(inner),
        inner=inner,
        outer=answer.hull(inner) if proven else widest(problem).hull(answer, inner),
        status=status if proven else "searched",
        witness=functools.partial(witness_from, {end: (each, end) for end, each in zip(ENDS, ends, strict=True)}),
        identified=False,
        sampling=Sides(lower.sampling, upper.sampling),
        recheck=None if proven else functools.partial(widest, problem),
        ranges_used=(name,),
        notes=tuple(dict.fromkeys([*lower.notes, *upper.notes, note])),
        scores=lower.scores and upper.scores and functools.partial(_sides, lower.scores, upper.scores),
    )


def _sides(lower: Scores, upper: Scores, value: float | None) -> Floats:
    return np.array([lower(value)[0], upper(value)[1]])


def contaminated(solve: Solver, problem: Problem, outcomes: bool = False) -> Work:
    """With `outcomes`, a row that lacks only an outcome counts as damaged too. Otherwise the solver takes it."""
    data, restrictions = problem.data, problem.restrictions
    flag = restrictions.selected.variable if restrictions.selected else None
    if flag in problem.encoded.named:
        raise Unsuitable("")
    aside = data.incomplete.union(restrictions.error_rates).intersection(problem.graph.observed) - _causes(problem)
    view = hide(problem, aside.union(filter(None, [flag])))
    view = view.assuming(lambda each: not isinstance(each, Selected | Mismeasured))
    responses = set(problem.moved.intersection(problem.outcomes))
    gaps = data.ordered(data.incomplete.intersection(view.graph.observed) - (set() if outcomes else responses))
    lost = np.isnan([np.zeros(len(data)), *(data.values[name] for name in gaps)]).any(0)
    rates = {name: rate for name, rate in restrictions.error_rates.items() if name in view.graph.observed}
    recorded = restrictions.selected.shares[0] if restrictions.selected else 1.0
    share = 1 - recorded * (1 - float(data.weight @ lost))
    if share + sum(rates.values()) > MOST_DAMAGED:
        raise Unsuitable(f"{share + sum(rates.values()):.0%} of the rows are missing values, wrong or unrecorded")
    whole = data.once(("complete", *gaps), lambda: data.where(~lost)) if gaps else data
    found = yield from solve(view.on(whole, view.graph))
    if not (share or rates):
        return found
    if found.scores is None:
        raise Unsuitable("some rows are missing values, wrong or unrecorded")
    scores, ends = found.scores, OUTWARD[:, 0] * found.answer
    anything, own = OUTWARD * scores(math.nan), OUTWARD * scores(None)
    # A row may be alone at its covariates, and is then worth all that it allows by itself.
    alone = OUTWARD * np.broadcast_to(
        np.array(np.broadcast_arrays(*row_units(problem).span(problem.expression))).reshape(2, -1), (2, len(data))
    )
    unknown = np.maximum(
        anything.max(1), np.nan_to_num(OUTWARD[:, 0] * problem.span(problem.expression), posinf=-math.inf)
    )
    rows = np.zeros((2, len(data)))
    rows[:, lost] = np.maximum(
        _worst(problem, scores, whole, lost, responses), np.where(np.isinf(alone), -math.inf, alone)[:, lost]
    )
    rows[:, lost] -= np.nan_to_num(ends, posinf=0)[:, None]
    with np.errstate(invalid="ignore"):
        cost = recorded * rows @ data.weight + (np.nan_to_num(unknown - ends) * (1 - recorded) if recorded < 1 else 0)
        for name, rate in rates.items():
            # Taking a row away can cost as much as turning its outcome from one extreme to the other.
            moved = (anything.sum(0).max() + unknown - own.min(1))[:, None] + 0 * own
            cost += [_top(each, whole.weight, rate) for each in (anything - own if name in responses else moved)]
    answer = Interval(
        *(OUTWARD[:, 0] * (ends + np.maximum(np.nan_to_num(cost, nan=math.inf, posinf=math.inf), 0))).tolist()
    )
    limits = problem.span(problem.expression).hull(found.answer)
    errors = [Error.of_mean(data, sign * recorded * each) for sign, each in zip(OUTWARD[:, 0], rows, strict=True)]
    note = (
        f"{share + sum(rates.values()):.2%} of the rows are missing values, wrong or unrecorded. Each end allows for the most "
        "that such rows could move it. The witnesses describe the complete rows as they were recorded."
    )
    return replace(
        found,
        answer=(within := Interval(*np.clip(answer, *limits).tolist())),
        outer=widest(problem).hull(within),
        status="unconverged" if found.status == "unconverged" else "searched",
        identified=False,
        sampling=Moved(Added(found.sampling, functools.partial(list, errors)), found.answer, answer),
        recheck=functools.partial(widest, problem),
        ranges_used=tuple(dict.fromkeys([*found.ranges_used, *problem.data.ordered(responses)])),
        notes=(*found.notes, note),
        rows=dict.fromkeys(ENDS, whole),
        scores=None,
    )


def _worst(problem: Problem, scores: Scores, whole: Data, lost: Floats, responses: set[str]) -> Floats:
    """For each damaged row, the furthest score of any complete row that had its treatment, if that had its outcome."""
    data = problem.data
    outcome = data.values[min(responses)][lost] if len(responses) == 1 else np.full(lost.sum(), math.nan)
    seen = np.unique(outcome[~np.isnan(outcome)])
    knots = seen if len(seen) <= MOST_TRIED else quantiles(seen, np.ones(len(seen)), np.linspace(0, 1, MOST_TRIED))
    tried = OUTWARD * np.array([scores(each) for each in [*knots.tolist(), math.nan]])
    below, above = (
        np.where(np.isnan(outcome), -1, np.searchsorted(knots, outcome, side) - back)
        for side, back in (("right", 1), ("left", 0))
    )

    def furthest(alike: Floats) -> Floats:
        table = tried[..., alike].max(2)
        return np.maximum(table[below], table[above]).T

    found = furthest(np.ones(len(whole), bool))
    if len(problem.treatments) == 1 and data.discrete(problem.treatments):
        own, theirs = (each.values[min(problem.treatments)] for each in (data, whole))
        for level in np.intersect1d(own[lost], theirs):
            found = np.where(own[lost] == level, furthest(theirs == level), found)
    return found


def _top(gains: Floats, weight: Floats, share: float) -> float:
    """The total of the greatest gains, in so many of the rows."""
    order = np.argsort(-gains, kind="stable")
    taken = np.diff(np.minimum(weight[order].cumsum(), share), prepend=0)
    return float(taken[taken > 0] @ gains[order][taken > 0])
