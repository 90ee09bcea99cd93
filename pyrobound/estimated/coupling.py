"""A function of two potential outcomes whose distributions are identified given covariates (Ji, Lei and Spector, 2023).

Take any duals with u(y0, C) + v(y1, C) >= f(y0, y1) everywhere. Then E f(Y(0), Y(1)) <= E u(Y(0), C) + E v(Y(1), C),
and the data identify both means. Fitted distributions only choose the duals, so a poor fit widens the bounds, and does
not break them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from pyrobound.compiler.fitted import flatten, row_model
from pyrobound.compiler.model import CausalModel, Part, Tensors
from pyrobound.data import Floats, Ints, quantiles, stream
from pyrobound.estimated.transport import answering, couple
from pyrobound.fitting import held_out
from pyrobound.fitting.arms import Arms, fit_arms
from pyrobound.fitting.kernels import fit_kernel, smoothness
from pyrobound.fitting.partition import partition
from pyrobound.fitting.regressions import Levels, MeanAndResidual
from pyrobound.fitting.scores import Propensity
from pyrobound.graphs.adjustment import back_door_set
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.noise import Around
from pyrobound.manski.outer import conclude, within_span
from pyrobound.nuisance.means import fills_table
from pyrobound.problem import Problem
from pyrobound.query import Expression, Var
from pyrobound.query.spans import Span, span
from pyrobound.solution import ENDS, SIGNS, End, Interval, Unsuitable, Work, scored_rows

# Rows with like distributions share their duals. With more groups, or more bins of the outcome, the bounds hardly move.
GROUPS, BINS = 64, 400


@dataclass(frozen=True)
class Pair:
    """The two potential outcomes that a query compares, and covariates that make their treatment as good as random."""

    treatment: str
    outcome: str
    doses: tuple[float, ...]
    covariates: tuple[str, ...]

    @classmethod
    def of(cls, problem: Problem) -> Pair:
        graph, data, asked = problem.graph, problem.data, problem.encoded.variables()
        if len(problem.outcomes) != 1 or len(problem.treatments) != 1 or problem.contrast or not problem.plain:
            raise Unsuitable("")
        (outcome,), ((treatment, levels),) = problem.outcomes, problem.settings.items()
        doses = tuple(sorted(set(levels)))
        if len(doses) != 2 or len(levels) != len(asked) or not np.isin(doses, data.values[treatment]).all():
            raise Unsuitable("")
        usable = data.discrete([treatment]) and math.isfinite(np.ptp(problem.range(outcome)))
        if not usable or (given := back_door_set(graph, treatment, [outcome], set(), list(data.columns))) is None:
            raise Unsuitable("")
        return cls(treatment, outcome, doses, data.ordered(given))

    def spans(self, expression: Expression, first: Span, second: Span) -> Span:
        def value(each: Var) -> Span:
            return first if each.settings[0][1] == self.doses[0] else second

        shape = np.broadcast_shapes(np.shape(first[0]), np.shape(second[0]))
        return tuple(np.broadcast_to(end, shape) for end in span(expression, value))  # type: ignore[return-value]


def _bins(problem: Problem, name: str) -> tuple[Floats, Floats]:
    """The bottom and the top of each bin. A value that many rows share gets a bin to itself."""
    data, (low, high) = problem.data, problem.range(name)
    if data.columns[name].discrete and name not in problem.restrictions.ranges:
        return (data.columns[name].points,) * 2
    knots = quantiles(data.values[name], data.weight, np.linspace(0, 1, 3 * BINS // 4))
    shared, even = knots[1:][np.diff(knots) == 0], np.linspace(knots[0], knots[-1], BINS // 4)
    tops = np.unique(np.clip([*knots, *even, *np.nextafter(shared, -np.inf), high], low, high))
    return np.append(low, np.nextafter(tops[:-1], np.inf)), tops


@dataclass(frozen=True, eq=False)
class TransportBounds:
    problem: Problem
    pair: Pair
    arms: Arms
    inverse_propensity: Floats  # by dose and row: one over the probability of the dose if the row had it, and else zero
    unknown: Floats  # the rows for which a dose is too rare to be reweighted to
    group: Ints

    def end(self, sign: float) -> tuple[Floats, Floats]:
        """Each row's score, as it is and with its worst outcome; and outcomes by dose and row that come near to it."""
        problem, pair, arms, group = self.problem, self.pair, self.arms, self.group
        data, goal, (bottoms, tops) = problem.data, sign * problem.expression, _bins(problem, pair.outcome)
        members = (group == np.arange(group.max() + 1)[:, None]) * data.weight
        points, shares = (members / members.sum(1, keepdims=True) @ each for each in (arms.points, arms.shares))
        bins = np.searchsorted(tops, points * (1 - 1e-12 * np.sign(points))).clip(max=len(tops) - 1)
        payoffs = pair.spans(goal, (tops[:, None],) * 2, (tops, tops))[1]
        plans, duals = couple(payoffs[bins[0][:, :, None], bins[1][:, None]], *shares)
        # Duals for whole bins, which cover the most that any two values in them can pay.
        table = pair.spans(goal, (bottoms[:, None], tops[:, None]), (bottoms, tops))[1]
        second = answering(payoffs[bins[0]], duals)
        duals = answering(table.T, second)
        duals, outcome = np.array([duals, answering(table, duals)]), data.values[pair.outcome]
        expected = np.take_along_axis(duals.reshape(2, -1), self._places(tops, arms.points).reshape(2, -1), axis=1)
        means = (expected.reshape(arms.points.shape) * arms.shares).sum(2)
        paid = np.array([duals[:, group, np.searchsorted(tops, outcome)], duals.max(2)[:, group]])
        rows = (means + self.inverse_propensity * (paid - means)).sum(1)
        return sign * np.where(self.unknown, table.max(), rows), self._outcomes(plans, tops[bins][:, group])

    def _places(self, tops: Floats, values: Floats) -> Ints:
        return self.group[:, None] * len(tops) + np.searchsorted(tops, values).clip(max=len(tops) - 1)

    def _outcomes(self, plans: Floats, points: Floats) -> Floats:
        """A row keeps its own outcome, and takes the other from its group's joint distribution."""
        data, rows = self.problem.data, np.arange(len(self.group))
        had, outcome = self.inverse_propensity > 0, data.values[self.pair.outcome]
        probabilities = stream(self.problem.seed, "coupling").random((2, len(rows), 1))

        def pick(shares: Floats, probability: Floats) -> Ints:
            return (shares.cumsum(1)[:, :-1] < probability * shares.sum(1, keepdims=True)).sum(1)

        gaps = np.abs(points - outcome[:, None])
        nearest = np.where(had[..., None], gaps == gaps.min(2, keepdims=True), 1) * (self.arms.shares + 1e-300)
        own = np.where(had[1], *(pick(each, probabilities[0]) for each in nearest[::-1]))
        other = pick(np.where(had[1, :, None], plans[self.group, :, own], plans[self.group, own]), probabilities[1])
        places = np.where(had[1], [other, own], [own, other])
        return np.where(had, outcome, points[[[0], [1]], rows, places])


class Potential(Part):
    """A response net that reads the drawn row's outcome for the unit's dose."""

    def __init__(self, pair: Pair, outcomes: Floats, own: Floats) -> None:
        super().__init__()
        self.reads, self.doses, self.outcomes, self.own = (pair.treatment,), pair.doses, outcomes, own

    def forward(self, row: Ints, values: Tensors) -> torch.Tensor:
        (dose,) = flatten(values, self.reads, torch.Size(row.shape)).values()
        chosen = [dose.reshape(row.shape) == each for each in self.doses]
        return torch.as_tensor(np.select(chosen, list(self.outcomes[:, row]), self.own[row]))


def _witness(problem: Problem, pair: Pair, outcomes: Mapping[End, Floats], end: End) -> CausalModel:
    response = Potential(pair, outcomes[end], problem.data.values[pair.outcome])
    return row_model(problem, problem.data, {pair.outcome: response})


def _scores(own: Mapping[End, Floats], worst: Mapping[End, Floats], value: float | None) -> Floats:
    return np.array(list((own if value is None else worst).values()))


def solve(problem: Problem) -> Work:
    pair, data = Pair.of(problem), problem.data
    inputs = data.ordered([pair.treatment, *pair.covariates])
    if fills_table(data, inputs):
        raise Unsuitable("")
    yield f"fitting {pair.outcome}"
    distribution = fit_kernel(data, pair.outcome, inputs, problem.fitting, moved=[pair.treatment]).distribution
    assert isinstance(distribution, Levels | MeanAndResidual)
    yield f"fitting {pair.treatment}"
    arms = data.once((pair, problem.fitting), lambda: fit_arms(distribution, pair.treatment, pair.doses))
    propensity = Propensity(data, pair.treatment, pair.covariates, problem.fitting)
    weights = [propensity.arm(dose, np.ones(len(data))) for dose in pair.doses]
    inverse_propensity, unknown = (
        np.array([each.had + each.odds for each in weights]),
        weights[0].unknown | weights[1].unknown,
    )
    unknown = unknown | np.any([each.had & (each.odds == 0) for each in weights], axis=0) * unknown.any()
    profile = np.hstack([*arms.shares] if isinstance(distribution, Levels) else [*arms.points[:, :, ::8]])
    fitted = TransportBounds(problem, pair, arms, inverse_propensity, unknown, partition(profile, data.weight, GROUPS))
    rows, worst, outcomes = {}, {}, {}
    for end in ENDS:
        yield f"pricing the {end} end"
        (rows[end], worst[end]), outcomes[end] = fitted.end(SIGNS[end])
    found = [float(data.weight @ rows[end]) for end in ENDS]
    paid = [pair.spans(problem.expression, *zip(outcomes[end], outcomes[end], strict=True))[0] for end in ENDS]
    attained = [float(data.weight @ each) for each in paid]
    outcomes = dict(zip(ENDS if attained[0] <= attained[1] else ENDS[::-1], outcomes.values(), strict=True))
    scores = functools.partial(_scores, rows, worst)
    return conclude(
        problem,
        within_span(problem, found),
        Interval(*attained).hull(),
        fitted=True,
        point=False,
        attained=False,
        witness=functools.partial(_witness, problem, pair, outcomes),
        identified=False,
        sampling=Around(found, functools.partial(list, [InfluenceFunction.of_mean(data, rows[end]) for end in ENDS])),
        relied_on=[smoothness(data, pair.treatment, pair.covariates)],
        lacking=data.weight @ unknown,
        ranges_used=(pair.outcome,),
        exhaustive=True,
        scores=scores,
        conditional=functools.partial(scored_rows, data, pair.covariates, scores, unknown),
        fits=(
            functools.partial(held_out.of_arms, propensity, dict(zip(pair.doses, weights, strict=True))),
            functools.partial(held_out.of_distribution, distribution),
        ),
    )
