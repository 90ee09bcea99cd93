"""Monotone selection and monotone instruments (Manski and Pepper, 2000), for a query that is linear in the outcome.

These speak only of means, so a cell's distribution of types counts only by its mean response m. With the constraints
A m <= b of `MeanTable`, and the query's weights c,

    primal   maximise  c . m   subject to  A m <= b
    dual     minimise  y . b   subject to  A' y = c,  y >= 0.

Any dual gives a valid bound. The best for the sample takes the tightest of many noisy limits, and so is too narrow
(Chernozhukov, Lee and Rosen, 2013). So the dual is found on one half of the rows, with each limit moved out by some of
its standard errors, and is scored on the other half. Where the same dual is always best, that is the closed form.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from scipy import sparse, special

from pyrobound.assumptions import Restrictions
from pyrobound.data import Floats
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.noise import Around
from pyrobound.manski.outer import conclude, row_units, widest
from pyrobound.manski.search import rows_saturate
from pyrobound.problem import Problem
from pyrobound.programme.mean_table import MeanTable, WeightedDoses
from pyrobound.programme.ordered_witness import OrderedResponses, build_witness, responses_near
from pyrobound.relaxations import kinds
from pyrobound.simplex import Simplex
from pyrobound.solution import SIGNS, Interval, Solution, Unsuitable, Work, missing_note

# A half's dual allows for each limit being off by this many standard errors, beyond those that put its means in order.
ROBUSTNESS = 1.0
# In spreads of the outcome: every limit is moved out by the first, and a gap below the second is the solver's rounding.
ROOM, ROUNDED = 1e-8, 1e-6


class Duals:
    """The dual programme. The limits are its objective, so each solve starts from the last."""

    def __init__(self, matrix: sparse.csr_array, weights: Floats) -> None:
        self._solver = Simplex(dual_start=True)
        self._solver.add_rows(np.pad(weights, (0, matrix.shape[1] - len(weights))))
        self._solver.add_columns(np.zeros(matrix.shape[0]), sparse.csc_array(matrix.T))

    def solve(self, limits: Floats) -> tuple[Floats, Floats]:
        """The dual and the primal solution."""
        self._solver.set_objectives(-limits - ROOM)
        dual, negated = self._solver.solve()
        return dual, -negated


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The greatest value of `sign` times the query. The duals come in pairs, from the two halves of each split."""

    table: MeanTable
    sign: float
    duals: Floats
    means: Floats  # the halves' primal solutions, averaged

    def bound(self, dual: Floats, limits: Floats) -> float:
        table = self.table
        if dual @ table.constraints[2] > ROOM:
            return math.inf
        return self.sign * table.value(0 * self.means) + table.column.spread * float(dual @ limits)

    @functools.cached_property
    def bounds(self) -> Floats:
        """By split."""
        limits = self.table.constraints[1]
        found = [self.bound(dual, limits - error) for dual, error in zip(self.duals, _halves(self.table), strict=True)]
        return np.reshape(found, (-1, 2)).mean(1)

    def error(self) -> InfluenceFunction:
        if np.isinf(self.bounds).any():
            return InfluenceFunction()
        table, usual = self.table, self.duals.mean(0)
        # What the duals do not share is noise too, and so is the choice of the splits.
        unshared = np.mean(((self.duals - usual) @ table.noise[1].T * table.column.spread) ** 2)
        loose = InfluenceFunction(variance=float(unshared + self.bounds.var(ddof=1) / len(self.bounds)))
        error = table.error(usual, self.means, self.sign) + loose
        return error * (self.sign * (error.spread + math.sqrt(error.variance) > ROOM * table.problem.spread))


def _halves(table: MeanTable) -> list[Floats]:
    return [side * error for error in table.noise[1] for side in (1, -1)]


def _misfits(table: MeanTable) -> list[float]:
    """By how many standard errors the limits must move out to be met: the sample's, and then each half's."""
    (matrix, limits, _), errors = table.constraints, table.noise[0]
    if not errors.any():
        return [0.0] * (1 + len(_halves(table)))
    duals = Duals(sparse.hstack([matrix, errors[:, None]], format="csr"), np.append(np.zeros(matrix.shape[1]), 1))
    return [max(-float(duals.solve(limits + each)[0] @ (limits + each + ROOM)), 0) for each in (0, *_halves(table))]


def solve(problem: Problem) -> Work:
    """Uses ranges, shapes and orders. It uses none of the graph's independences."""
    table = MeanTable(problem)
    yield "putting the means in order"
    (matrix, limits, _), errors, (misfit, *misfits) = table.constraints, table.noise[0], _misfits(table)
    widened = [limits + at + (least + ROBUSTNESS) * errors for at, least in zip(_halves(table), misfits, strict=True)]
    maxima, ends, responses = [], [], []
    for end, sign in SIGNS.items():
        yield f"searching for the {end} bound"
        duals = Duals(matrix, sign * (table.shares[:, None] * table.weights).ravel())
        own, nearest = duals.solve(limits + misfit * errors + ROOM)
        found, primal = map(np.array, zip(*map(duals.solve, widened), strict=True))
        held_out = HeldOut(table, sign, found, table.means(primal.mean(0)))
        maxima.append(held_out)
        # Where the sample's own means fit, the answer holds all that they allow.
        most = max(float(held_out.bounds.mean()), -math.inf if misfit else held_out.bound(own, limits))
        ends.append(sign * round(most / problem.spread, 13) * problem.spread + 0.0)
        responses.append(responses_near(table, table.means(nearest)))
    return _solution(table, Interval(*ends), maxima, sorted(responses, key=attrgetter("attained")), misfit)


def _solution(
    table: MeanTable, ends: Interval, maxima: list[HeldOut], responses: list[OrderedResponses], misfit: float
) -> Solution:
    problem, (lower, upper) = table.problem, responses
    answer = Interval(*np.clip(ends, *widest(problem))).hull()
    # Means that are out of order can take a witness past the held-out bound.
    lower, upper = lower.toward(upper, answer.lower), upper.toward(lower, answer.upper)
    reached = lower.attained, upper.attained
    inner = Interval(*np.where(np.isclose(reached, answer, 0, ROUNDED * problem.spread), answer, reached)).hull()
    answer, disorder = answer.hull(inner), max(lower.disorder, upper.disorder)
    refuted = bool(misfit > -special.ndtri(FALSE_ALARMS / (int(np.count_nonzero(table.noise[0])) or 1)))
    claims = " and ".join(repr(each) for each in problem.assumptions if kinds(each) != {"ranges"})
    drawn = min(ends.lower, answer.lower), max(ends.upper, answer.upper)
    return conclude(
        problem,
        answer,
        inner,
        fitted=False,
        point=False,
        attained=inner == answer and rows_saturate(problem) and table.whole and disorder <= ROUNDED,
        witness=functools.partial(build_witness, {"lower": lower, "upper": upper}),
        identified=False,
        sampling=Around(drawn, functools.partial(_errors, maxima)),
        ranges_used=(table.query.outcome,),
        notes=tuple(_notes(table, misfit, refuted, disorder)),
        refuted=f"{claims}: the means are out of order by {misfit:.2g} standard errors. Relax one of these" * refuted,
        why_unused=functools.partial(_why_unused, table),
        exhaustive=rows_saturate(problem),
    )


def _notes(table: MeanTable, misfit: float, refuted: bool, disorder: float) -> Iterator[str]:
    data, outcome, grouping = table.data, table.query.outcome, [each.by for each in table.orders]
    yield from (missing_note(data, name) for name in data.ordered(data.incomplete & {outcome, *grouping}))
    if misfit:
        yield (
            f"The sample's means are out of order by {misfit:.2g} of their standard errors, which is "
            f"{'more than' if refuted else 'within'} what sampling error explains. The witnesses reproduce those means."
        )
    elif disorder > ROUNDED:
        yield (
            f"A witness's means are out of order by up to {disorder * table.column.spread:.2g} at some treatment level."
        )
    if not table.whole:
        yield (
            "The witnesses' means are in order on a grid of treatment levels, among groups of rows with similar "
            f"values of {', '.join(dict.fromkeys(grouping))}."
        )
    if not rows_saturate(table.problem):
        yield (
            "The witnesses let one unmeasured confounder affect every variable, and the treatment act on the outcome "
            "directly. The graph assumes more, so its sharp bounds may be narrower."
        )


def _errors(maxima: list[HeldOut]) -> list[InfluenceFunction]:
    return [each.error() for each in maxima]


def _why_unused(table: MeanTable, added: Restrictions) -> Iterator[str]:
    yield from ("" for _, parent in added.slopes if parent not in table.problem.changed)
    yield from ("" for each in added.orders if each not in table.orders)


def suits(problem: Problem) -> bool:
    """Whether the query is linear in one outcome under one treatment."""
    try:
        return bool(WeightedDoses.of(problem, row_units(problem)))
    except Unsuitable:
        return False
