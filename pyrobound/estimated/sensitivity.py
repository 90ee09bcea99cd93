"""The marginal sensitivity model, by the quantile form of its sharp bounds (Dorn, Guo and Kallus, 2025).

Given the treatment's parents, an unseen potential outcome has the distribution of the seen one, reweighted by a factor
between 1 / gamma and gamma. Its mean is greatest when all above one quantile gets the high weight. With any other cut
the same formula gives a wider bound, so an error in the quantile is conservative. For any cut k(C),

    E[Y(a) | A != a, C]  <=  E[k + gamma max(Y - k, 0) + min(Y - k, 0) / gamma | A = a, C],

with equality where k is the quantile at gamma / (1 + gamma).
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import special

from pyrobound.compiler.calibration import Calibrated, Movable
from pyrobound.compiler.fitted import flatten, row_model
from pyrobound.compiler.model import CausalModel, Part, Tensors
from pyrobound.data import Floats, Ints, Values
from pyrobound.estimated.localized import localized
from pyrobound.fitting import held_out
from pyrobound.fitting.distributions import Learned, TableDistribution
from pyrobound.fitting.kernels import Kernel, fit_kernel, smoothness
from pyrobound.fitting.regressions import Levels, MeanAndResidual
from pyrobound.fitting.scores import Adjusted, Propensity
from pyrobound.graphs.mixed import unused_name
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.noise import Around
from pyrobound.manski.outer import conclude, within_span
from pyrobound.nuisance.means import fills_table
from pyrobound.problem import Problem
from pyrobound.programme.ends import UNLIMITED
from pyrobound.solution import ENDS, SIGNS, End, Interval, Unsuitable, Work, scored_rows

# Halvings that find a row's rank in its distribution, to a part in a thousand.
RANK_STEPS = 10
APART = (
    "Each treatment level was compared with the rest separately, so the witnesses satisfy Sensitivity for one "
    "potential outcome at a time. The sharp bounds may be a little narrower."
)


@dataclass(frozen=True, eq=False)
class Tilting(ABC):
    """The outcome's distributions, and their reweighting by factors from 1 / gamma to gamma."""

    problem: Problem
    gamma: float
    inputs: Sequence[str]  # the treatment and its parents

    @functools.cached_property
    def kernel(self) -> Kernel:
        problem = self.problem
        return fit_kernel(problem.data, problem.outcome, self.inputs, problem.fitting, moved=[problem.treatment])

    @abstractmethod
    def signs(self, end: End) -> dict[float, float]:
        """The way in which this end pushes the outcome under each dose."""

    def unknown(self, dose: float) -> Floats:
        """The rows without this dose for which the data hold none alike with it. A witness gives them an extreme."""
        return np.zeros(len(self.problem.data), bool)

    def given(self, dose: float) -> Values:
        data = self.problem.data
        return self.kernel.given({**data.values, self.problem.treatment: np.full(len(data), dose)})

    def added(self, sign: float, value: Floats | float, cut: Floats) -> Floats:
        return (1 - 1 / self.gamma) * (cut - value + sign * (1 + self.gamma) * np.maximum(sign * (value - cut), 0))

    def rank(self, sign: float) -> float:
        return self.gamma / (1 + self.gamma) if sign > 0 else 1 / (1 + self.gamma)

    @property
    def ranks(self) -> Floats:
        """The least and the most rank that each row's outcome has in its own distribution. No gamma changes those."""
        return self.problem.data.once(("ranks", self.kernel.distribution), self._ranks)

    def _ranks(self) -> Floats:
        data, found = self.problem.data, np.zeros((2, len(self.problem.data)))
        outcome, given = data.values[self.problem.outcome], self.kernel.given(data.values)
        for rank, below in zip(found, (np.less, np.less_equal), strict=True):
            for step in 0.5 ** np.arange(1, RANK_STEPS + 1):
                rank += step * below(self.kernel.distribution.draw(given, rank + step), outcome)
        return found + np.array([[0], [0.5**RANK_STEPS]])


@dataclass(frozen=True, eq=False)
class QuantileBounds(Tilting):
    adjusted: Adjusted  # the query at a gamma of one

    @property
    def tabular(self) -> bool:
        return fills_table(self.problem.data, self.inputs)

    def signs(self, end: End) -> dict[float, float]:
        weights = zip(self.problem.doses, self.problem.effect.weights, strict=True)
        return {dose: 1 if SIGNS[end] * weight > 0 else -1 for dose, weight in weights}

    def unknown(self, dose: float) -> Floats:
        return self.adjusted.fits[dose][0].unknown if dose in self.adjusted.weights else super().unknown(dose)

    def end(self, end: End, *ranges: Interval) -> list[float]:
        """For each of these ranges, with the outcome anywhere within it where it is unknown."""
        data, totals = self.problem.data, np.full(len(ranges), self.problem.effect.constant)
        for dose, weight in self.adjusted.weights.items():
            sign = SIGNS[end] * np.sign(weight)
            known = self._scores(dose, sign, self._cut(dose, sign))
            totals += [weight * (data.weight @ (known + self._open(dose, sign, limits))) for limits in ranges]
        return [*map(float, totals)]

    def _open(self, dose: float, sign: float, limits: Interval) -> Floats:
        return np.where(self.unknown(dose), limits[int(sign > 0)], 0.0)

    def _scores(self, dose: float, sign: float, cut: Floats) -> Floats:
        return self.adjusted.fits[dose][0].scores(self.adjusted.outcome, *self._tilted(dose, sign, cut))

    def scores(self, value: float | None) -> Floats:
        """See `Solution.scores`. A score is monotone in its outcome, so it is furthest at an end of the range."""
        problem, outcome = self.problem, self.adjusted.outcome
        limits, found = problem.range(problem.outcome), np.full((2, len(outcome)), problem.effect.constant)
        for (side, end), (dose, weight) in itertools.product(enumerate(ENDS), self.adjusted.weights.items()):
            sign, arm = SIGNS[end] * np.sign(weight), self.adjusted.fits[dose][0]
            cut, new = (
                self._cut(dose, sign),
                outcome if value is None else limits[int(sign > 0)] if np.isnan(value) else value,
            )
            with np.errstate(invalid="ignore"):
                gain = (1 + arm.odds) * (new - outcome) + arm.odds * (
                    self.added(sign, new, cut) - self.added(sign, outcome, cut)
                )
            gain = np.where(arm.had, np.where(np.isnan(gain), sign * np.inf, gain), 0)
            found[side] += weight * (self._scores(dose, sign, cut) + self._open(dose, sign, limits) + gain)
        return found

    def errors(self) -> list[InfluenceFunction]:
        found = list(self.adjusted.allowances)
        for (side, end), (dose, weight) in itertools.product(enumerate(ENDS), self.adjusted.weights.items()):
            found[side] += self._error(dose, SIGNS[end] * np.sign(weight)) * weight
        return found

    def _error(self, dose: float, sign: float) -> InfluenceFunction:
        problem, data, cut = self.problem, self.problem.data, self._cut(dose, sign)
        error = self.adjusted.error(dose, *self._tilted(dose, sign, cut))
        error += InfluenceFunction.of_mean(data, self._open(dose, sign, problem.range(problem.outcome)))
        if not self.tabular or data.halves.sum(1).min() == 0:
            return error
        # A table's own quantiles follow its noise, which narrows the bound. Each half's are tried on the other.
        halves = (data.taken(np.flatnonzero(half), half[half > 0], data.size / 2) for half in data.halves)
        tables = (TableDistribution(half, problem.outcome, list(self.kernel.reads)) for half in halves)
        cuts = (each.own_quantiles({problem.treatment: dose}, self.rank(sign), data) for each in tables)
        crossed = sum(half @ self._scores(dose, sign, each) for half, each in zip(data.halves[::-1], cuts, strict=True))
        column, odds = data.columns[problem.outcome], self.adjusted.fits[dose][0].odds
        # A column that shows one value may take any other in its range.
        low, high = problem.finite_range(problem.outcome) if column.low == column.high else (column.low, column.high)
        unseen = column.discrete * (high - low) * self.gamma * (1 + odds.max()) / data.rows / 2
        shift = sign * max(sign * (crossed - data.weight @ self._scores(dose, sign, cut)), 0)
        return replace(error, shift=shift, unseen=unseen)

    def _shares(self, dose: float) -> Floats | None:
        """By row and value, those of a discrete outcome that is fitted. With two values, its regression gives them."""
        column, held = self.problem.data.columns[self.problem.outcome], {self.problem.treatment: dose}
        if self.tabular or not column.discrete:
            return None
        if len(column.points) == 2:
            high = (self.adjusted.regression.held_out(held) - column.points[0]) / np.ptp(column.points)
            return np.column_stack([1 - high, high])
        assert isinstance(self.kernel.distribution, Levels)
        return self.kernel.distribution.held_out_shares(held)

    def _cut(self, dose: float, sign: float) -> Floats:
        if (shares := self._shares(dose)) is not None:
            points = self.problem.data.columns[self.problem.outcome].points
            return points[(shares.cumsum(1)[:, :-1] <= self.rank(sign)).sum(1)]
        assert isinstance(self.kernel.distribution, Learned)
        return self.kernel.distribution.own_quantiles({self.problem.treatment: dose}, self.rank(sign))

    def _tilted(self, dose: float, sign: float, cut: Floats) -> tuple[Floats, Floats]:
        """The outcome whose mean is the bound on the side of `sign`, and its regression."""
        outcome, (arm, mean) = self.adjusted.outcome, self.adjusted.fits[dose]
        added, column = functools.partial(self.added, sign), self.problem.data.columns[self.problem.outcome]
        terms = [np.ones(len(cut)), (cut - mean) / column.spread, (mean - mean.mean()) / column.spread]
        if (shares := self._shares(dose)) is not None:
            terms.append((shares * added(column.points, cut[:, None])).sum(1) / column.spread)
        weighted = np.array(terms) * arm.odds * arm.data.weight
        slopes = np.linalg.lstsq(weighted @ np.transpose(terms), weighted @ added(outcome, cut), rcond=1e-8)[0]
        return outcome + added(outcome, cut), mean + slopes @ terms


class TiltedResponse(Movable):
    """The row's own outcome at its own dose. At the other, a quantile that rises or falls with that one's rank."""

    def __init__(self, fitted: Tilting, end: End, site: str, shift: float = 0.0) -> None:
        super().__init__()
        problem = fitted.problem
        self.fitted, self.reads, self.end, self.shift = fitted, (problem.treatment, site), end, shift
        self.signs = fitted.signs(end)

    def moved(self, size: float) -> Part:
        return TiltedResponse(self.fitted, self.end, self.reads[1], self.shift + size)

    def forward(self, row: Ints, values: Tensors) -> torch.Tensor:
        fitted, rows, problem, gamma = self.fitted, row.ravel(), self.fitted.problem, self.fitted.gamma
        (dose,) = flatten(values, self.reads[:1], torch.Size(row.shape)).values()
        low, high = fitted.ranks[:, rows]
        rank = low + (high - low) * values[self.reads[1]].expand(*row.shape, 1).reshape(-1).numpy()
        value = problem.data.values[problem.outcome][rows]
        for (level, sign), other in zip(self.signs.items(), reversed(self.signs.values()), strict=True):
            at = np.flatnonzero((dose == level) & (problem.data.values[problem.treatment][rows] != level))
            # A unit that is likely to avoid this dose is extreme under it, and ordinary under its own.
            push = 1 - rank[at] if other > 0 else rank[at]
            push = np.interp(push, [0, 1 / (1 + gamma), 1], [0, gamma / (1 + gamma), 1])
            push = special.ndtr(special.ndtri(push) + self.shift)
            given = {name: column[rows[at]] for name, column in fitted.given(level).items()}
            drawn = fitted.kernel.distribution.draw(given, np.clip(push if sign > 0 else 1 - push, 0, 1 - 1e-12))
            extreme = problem.finite_range(problem.outcome)[int(sign > 0)]
            value[at] = np.where(fitted.unknown(level)[rows[at]], extreme, drawn)
        return torch.as_tensor(value).reshape(row.shape)


def build_witness(fitted: Tilting, end: End) -> CausalModel:
    problem, site = fitted.problem, unused_name("ties", fitted.problem.data.columns)
    return row_model(problem, problem.data, {problem.outcome: TiltedResponse(fitted, end, site)}, sites=[site])


def is_direct(problem: Problem) -> bool:
    """Whether the graph holds nothing, such as an instrument or a mediator, that could narrow the closed form."""
    graph, causes = problem.graph, {problem.treatment, *problem.graph.parents(problem.treatment)}
    return set(graph.observed) == {problem.outcome, *causes} and graph.parents(problem.outcome) == causes


def solve(problem: Problem) -> Work:
    if problem.treatments.isdisjoint(problem.restrictions.gammas):
        raise Unsuitable(UNLIMITED)
    if not problem.data.discrete(problem.treatments):
        raise Unsuitable("")
    if problem.contrast is None or problem.treatment not in problem.restrictions.gammas:
        raise Unsuitable("the query is not a mean or a difference of means under that treatment")
    data, treatment, outcome = problem.data, problem.treatment, problem.outcome
    if not problem.plain or problem.outcome in data.incomplete:
        raise Unsuitable("some rows are incomplete, mismeasured or unrecorded")
    if problem.outcome not in problem.graph.descendants(treatment):
        raise Unsuitable("the treatment does not affect the outcome")
    parents = data.ordered(problem.graph.parents(treatment))
    yield f"fitting {outcome} and {treatment}"
    weights = {dose: weight for dose, weight in zip(problem.doses, problem.effect.weights, strict=True) if weight}
    propensity = Propensity(data, treatment, parents, problem.fitting)
    adjusted = data.once(
        (treatment, outcome, parents, problem.fitting, *weights.items()),
        lambda: Adjusted(propensity, data.values[outcome], np.ones(len(data)), weights),
    )
    gamma = problem.restrictions.gammas[treatment]
    fitted = QuantileBounds(problem, gamma, adjusted.inputs, localized(adjusted, problem.trials))
    ranges = problem.range(outcome), problem.finite_range(outcome)
    ends, finite = zip(*(fitted.end(end, *ranges) for end in ENDS), strict=True)
    inner, lacking = within_span(problem, finite), [*map(fitted.unknown, weights)]
    if problem.trials and not data.discrete([outcome]) and isinstance(fitted.kernel.distribution, MeanAndResidual):
        problem.trials.distribution = fitted.kernel.distribution
    witness, proven, gaps = functools.partial(build_witness, fitted), fitted.tabular, np.any(lacking)
    # The units at a third level may be unable to be extreme under both doses at once. The programme sees to that.
    direct, apart = (
        is_direct(problem),
        len(weights) > 1 and len(data.columns[treatment].levels) > 2 and fitted.gamma > 1,
    )
    found = conclude(
        problem,
        within_span(problem, ends),
        inner,
        fitted=not proven,
        point=fitted.gamma == 1 and not gaps,
        attained=direct and not (gaps or apart),
        witness=witness if proven else Calibrated(witness, problem.encoded, inner, problem.seed),
        identified=fitted.gamma == 1,
        sampling=Around(ends, fitted.errors),
        relied_on=[smoothness(data, outcome, fitted.inputs)],
        lacking=data.weight @ np.any(lacking, axis=0),
        exhaustive=direct and not (apart and proven and data.discrete([outcome])),
        scores=fitted.scores,
        conditional=functools.partial(scored_rows, data, parents, fitted.scores, np.any(lacking, axis=0)),
        fits=(functools.partial(held_out.of_adjusted, outcome, fitted.adjusted),),
    )
    return replace(found, notes=(*found.notes, *[APART] * apart))
