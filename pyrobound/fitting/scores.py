"""The doubly robust score of a mean under one level of a treatment (Robins, Rotnitzky and Zhao, 1994).

With treatment A, covariates C, a factor h(A, C) and an outcome Y, the mean of h Y(a) is that of

    h Y  if A = a,  and else  h m(C);    plus, if A = a,  w(C) (Y - m(C)),

where m(C) = E[Y | A = a, C], and w(C) = sum over b != a of h(b, C) P(b | C) / P(a | C). The bias of fitted m and w is
the mean product of their errors. Each row's m and w come from models that were not trained on it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Data, Floats
from pyrobound.fitting.bias import left_by_smoothing, second_order_bias, too_faint_to_learn
from pyrobound.fitting.overlap import lacks_overlap
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.groups import error_within, one_more_row
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.nuisance.means import ConditionalMean, cell_of, fills_table, fit_mean

# A propensity is at least this, over the root of the units times their logarithm, times the treatment's own share.
# For equal arms that is the floor of Gruber et al. (2022).
FLOOR = 10.0
# The cross-fitting is repeated until the split's noise is this share of the weighted residuals', or this many times.
# Further repeats narrow an interval by less than 1% on average.
SPLIT_SHARE, MOST_REPEATS = 0.25, 4
# With this many rows in every arm, one split is that steady.
STEADY_ROWS = 2500


@dataclass(frozen=True, eq=False)
class Arm:
    """One level of the treatment. `odds` is w, and is zero in the rows without that level."""

    data: Data
    had: NDArray[np.bool_]
    factor: Floats
    odds: Floats
    unknown: NDArray[np.bool_]  # the rows without that level that lack overlap
    representer: Floats  # h + w, as it would be in each row if that had the level

    def centred(self, target: Floats, mean: Floats) -> Floats:
        """The regression, moved so that the weighted residuals sum to nothing."""
        weight = self.data.weight * np.abs(self.odds)
        return mean + weight @ (target - mean) / (weight.sum() or 1)

    def scores(self, outcome: Floats, target: Floats, mean: Floats) -> Floats:
        """By row, and zero where it is unknown. The rows with the level stand in for the others by their `target`."""
        mean = self.centred(target, mean)
        return self.factor * np.where(self.had, outcome, mean * ~self.unknown) + self.odds * (target - mean)

    def error(
        self, outcome: Floats, target: Floats, mean: Floats, group: NDArray[np.int64], step: float
    ) -> InfluenceFunction:
        """The residuals of each `group` were centred. `step` is that of a discrete outcome."""
        data, mean = self.data, self.centred(target, mean)
        weight = self.had * self.factor + self.odds
        residuals = self.had * self.factor * (outcome - mean) + self.odds * (target - mean)
        residuals -= np.abs(weight) * (data.weight @ residuals) / (data.weight @ np.abs(weight) or 1)
        within = error_within(data, group, data.weight * weight, data.weight * residuals)
        error = within + InfluenceFunction.of_mean(data, self.scores(outcome, target, mean) - residuals)
        return replace(error, unseen=one_more_row(data, weight, residuals, step))


@dataclass(frozen=True, eq=False)
class Propensity:
    """The probability of each level of a discrete treatment, given covariates."""

    data: Data
    treatment: str
    covariates: tuple[str, ...]
    settings: CrossFitting
    randomised: bool = False  # the graph says that the covariates bear on the outcome alone

    def probability(self, level: float, repeats: Sequence[int] = ()) -> Floats:
        data, points = self.data, self.data.columns[self.treatment].points
        fitted = points[1] if len(points) == 2 and level in points else level
        mean = fit_mean(
            data, data.values[self.treatment] == fitted, self.covariates, self.settings, (), [self.treatment]
        )
        return mean.held_out(None, repeats) if fitted == level else 1 - mean.held_out(None, repeats)

    def arm(self, level: float, factors: Mapping[float, Floats] | Floats, repeats: Sequence[int] = ()) -> Arm:
        """`factors` is h by row, or else h at each level of the treatment."""
        data, values = self.data, self.data.values[self.treatment]
        had, probability = values == level, self.probability(level, repeats)
        if isinstance(factors, Mapping):
            factor = sum(((values == at) * each for at, each in factors.items()), np.zeros(len(data)))
            others = {at: each for at, each in factors.items() if at != level and each.any()}
            stand_in = sum((each * self.probability(at, repeats) for at, each in others.items()), np.zeros(len(data)))
            among, own = np.any([np.zeros(len(data)), *others.values()], axis=0), factors.get(level, 0.0)
        else:
            factor, stand_in, among, own = factors, factors * (1 - probability), factors != 0, factors
        share, units = float(data.weight @ had), max(data.size, 3)
        if fills_table(data, self.covariates):
            lacking, floor = probability == 0, 1e-300
        else:
            lacking = lacks_overlap(data, self.covariates, had, probability, np.abs(factor), among)
            floor = max(share * min(FLOOR / math.sqrt(units) / math.log(units), 0.5), 1e-300)
        ratio = ~lacking * stand_in / np.maximum(probability, floor)
        odds = had * ratio
        lacking |= not odds.any()
        # The weights are made to add up to the rows that they stand in for (Hájek).
        odds *= data.weight @ np.abs(factor * (~had & ~lacking)) / (data.weight @ np.abs(odds) or 1)
        return Arm(data, had, factor, odds, lacking & ~had & (factor != 0), own + ratio)


@dataclass(frozen=True, eq=False)
class Adjusted:
    """The sum over some levels a of a weight times the mean of h Y(a)."""

    propensity: Propensity
    outcome: Floats
    factors: Mapping[float, Floats] | Floats
    weights: Mapping[float, float]
    borrowed: ConditionalMean | None = None  # stands in for the outcome's own regression

    @property
    def data(self) -> Data:
        return self.propensity.data

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.data.ordered([self.propensity.treatment, *self.propensity.covariates])

    @cached_property
    def regression(self) -> ConditionalMean:
        settings, name = self.propensity.settings, self.propensity.treatment
        return self.borrowed or fit_mean(self.data, self.outcome, self.inputs, settings, [name])

    def _fits(self, repeats: Sequence[int]) -> dict[float, tuple[Arm, Floats]]:
        propensity, name, mean = self.propensity, self.propensity.treatment, self.regression
        mean.start(repeats)
        return {
            at: (propensity.arm(at, self.factors, repeats), mean.held_out({name: at}, repeats)) for at in self.weights
        }

    def _scores(self, fits: Mapping[float, tuple[Arm, Floats]]) -> Floats:
        each = [self.weights[at] * arm.scores(self.outcome, self.outcome, mean) for at, (arm, mean) in fits.items()]
        return np.sum(each, axis=0)

    def _reweighting_error(self, fits: Mapping[float, tuple[Arm, Floats]]) -> float:
        """The standard error of the weighted residuals, which is the scale of all that the fits can do."""
        y = self.outcome
        each = [self.weights[at] * arm.odds * (y - arm.centred(y, mean)) for at, (arm, mean) in fits.items()]
        return InfluenceFunction.of_mean(self.data, np.sum(each, axis=0)).spread

    @cached_property
    def _repeated(self) -> tuple[int, float]:
        """How often the cross-fitting is repeated, and the variance that the splits still leave."""
        data, asked = self.data, self.propensity.settings.repeats
        values = data.values[self.propensity.treatment]
        fewest = min(min(data.weight @ (values == at), data.weight @ (values != at)) for at in self.weights)
        if asked == 1 or fills_table(data, self.inputs) or (asked is None and fewest * data.size >= STEADY_ROWS):
            return 1, 0.0
        scores, noise = [self._scores(first := self._fits([0]))], 0.0
        for count in range(2, (asked or MOST_REPEATS) + 1):
            scores.append(self._scores(self._fits([count - 1])))
            gaps = scores - np.mean(scores, axis=0)
            # Few splits measure their own spread poorly. The rows' differences measure most of it well.
            by_row = sum(InfluenceFunction.of_mean(data, each).spread ** 2 for each in gaps)
            noise = (by_row + np.square(gaps @ data.weight).sum()) / 2 / (count - 1) / count
            if asked is None and noise <= (SPLIT_SHARE * self._reweighting_error(first)) ** 2:
                break
        return len(scores), float(noise)

    @cached_property
    def fits(self) -> dict[float, tuple[Arm, Floats]]:
        """Each level's weights and regression, from predictions that are averaged over the repeats."""
        return self._fits(range(self._repeated[0]))

    @property
    def scores(self) -> Floats:
        return self._scores(self.fits)

    def error(self, level: float, target: Floats, mean: Floats) -> InfluenceFunction:
        """That of one level's mean, before its weight."""
        data, arm, seen = self.data, self.fits[level][0], np.unique(self.outcome)
        group = cell_of(data, self.inputs * fills_table(data, self.inputs), data.values, len(data))
        step = float(np.diff(seen).min()) if 1 < len(seen) <= 2 else 1.0 * np.isin(seen, (0, 1)).all()
        return arm.error(self.outcome, target, mean, group, step)

    @cached_property
    def allowances(self) -> list[InfluenceFunction]:
        """For the lower end and the upper: the noise of the splits, and the bias that the fits may have left."""
        data, fits = self.data, self.fits
        if fills_table(data, self.inputs):
            return [InfluenceFunction()] * 2
        lines = (data.columns[name] for name in self.propensity.covariates)
        terms = np.hstack([np.ones((len(data), 1)), *(at.terms(data.values[at.name]) for at in lines if at.ordered)])
        removed, beyond = (self._moved_from(each) for each in (terms[:, :1], terms))
        error = self._reweighting_error(fits)
        shifts = [0.0, left_by_smoothing(removed, beyond, error), -self.audited_bias]
        faint = too_faint_to_learn(data, len(self.propensity.covariates) * (not self.propensity.randomised), error)
        return [InfluenceFunction(variance=self._repeated[1] + faint**2, shift=pick(shifts)) for pick in (min, max)]

    def _moved_from(self, terms: Floats) -> float:
        """How far the estimate is from that of least squares on these terms, within each arm."""
        data, y, moved = self.data, self.outcome, 0.0
        for level, (arm, mean) in self.fits.items():
            weighted = terms.T * (data.weight * arm.had)
            line = terms @ np.linalg.lstsq(weighted @ terms, weighted @ y, rcond=1e-9)[0]
            plain = replace(arm, odds=0 * arm.odds)
            moved += self.weights[level] * float(data.weight @ (arm.scores(y, y, mean) - plain.scores(y, y, line)))
        return moved

    @cached_property
    def audited_bias(self) -> float:
        """The bias that rows alike in their covariates still show, if it is beyond noise."""
        data, y = self.data, self.outcome
        if fills_table(data, self.inputs):
            return 0.0
        imbalance, residuals, seen = np.zeros((3, len(data)))
        for level, (arm, mean) in self.fits.items():
            imbalance += self.weights[level] * (arm.odds - arm.factor * (~arm.had & ~arm.unknown))
            residuals += (arm.odds != 0) * (y - arm.centred(y, mean))
            seen += arm.odds != 0
        stake = np.abs(imbalance) * data.weight
        residuals *= stake.sum() / (stake @ seen or 1) if len(self.fits) == 1 else 1
        return second_order_bias(data, self.propensity.covariates, imbalance, residuals)
