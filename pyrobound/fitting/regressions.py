"""Conditional distributions from cross-fitted stacks, for inputs that the data do not fill a table of."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from pyrobound.data import Data, Floats, Ints, Values
from pyrobound.fitting.critic import unexplained
from pyrobound.fitting.distributions import Learned, TableDistribution
from pyrobound.fitting.partition import bins, renumber
from pyrobound.fitting.sampler import InverseCDF
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.nuisance.means import ConditionalMean, fills_table, fit_mean

# Residuals are pooled among at least this many rows, in at most this many bins of the mean and of the spread.
ROWS_PER_POOL = 200
MEAN_BINS, SPREAD_BINS = 8, 4
# An input that the others all but determine keeps this share of itself, so that its shift stays finite.
LEAST_UNEXPLAINED = 0.01
# This many of a variable's commonest levels get a stack each. Newton's method then gives a number its fitted mean.
MOST_STACKED_LEVELS, TILTING_STEPS = 8, 12
# A number with this share of its rows at its least value, such as a cost, has residuals in proportion to its mean.
LEAST_ATOM = 0.05


def fit_distribution(
    data: Data,
    variable: str,
    inputs: Sequence[str],
    settings: CrossFitting,
    *,
    moved: Sequence[str] = (),
    mean_matters: bool = False,
) -> Learned:
    """`mean_matters` says that only the mean bears on the answer, so draws must keep it and may lose some shape."""
    if fills_table(data, inputs):
        return TableDistribution(data, variable, inputs)
    if data.columns[variable].discrete:
        return Levels(data, variable, inputs, settings, moved)
    return MeanAndResidual(data, variable, inputs, settings, moved, mean_matters)


class Regression(Learned):
    """What both fitted distributions share: their stacks, and a shift that removes the bias of their smoothing."""

    _errors: Floats  # each row's held-out residual
    _response: Floats  # how fast each row's mean moves with the shift

    def __init__(
        self, data: Data, variable: str, inputs: Sequence[str], settings: CrossFitting, moved: Sequence[str]
    ) -> None:
        self.data, self.column, self.inputs = data, data.columns[variable], tuple(inputs)
        self._settings, self._moved = settings, moved
        self._slopes: Floats | None = None

    def _fit(self, target: Floats) -> ConditionalMean:
        within = [self.column.name] * (not self._moved)
        return fit_mean(self.data, target, self.inputs, self._settings, self._moved, within)

    def _audit(self, residuals: Floats) -> None:
        data = self.data
        self.misfit = unexplained(data.features(self.inputs), residuals, data.weight, data.size, self._settings.seed)

    def target(self, distributions: Sequence[Learned], inverse_ratio: Floats) -> None:
        """Shift the distribution along the moved inputs, so that no error in the others' part passes for an effect.

        One discrete input gets a shift at each level, under inverse propensities, which makes the average of the
        means doubly robust. Otherwise the shift is linear, and is fitted on what the moved inputs' own `distributions`
        leave unexplained.
        """
        data = self.data
        if not (distributions and self.column.ordered):
            return
        terms = self._terms(data.values, len(data))
        if len(distributions) == 1 and distributions[0].column.discrete:
            probes = terms * inverse_ratio[:, None]
        else:
            explained = np.hstack([np.zeros((len(data), 1)), *map(_expected_terms, distributions)])
            probes = terms - (1 - LEAST_UNEXPLAINED) * explained
        weighted = probes.T * data.weight
        self._slopes = np.linalg.lstsq(weighted * self._response @ terms, weighted @ self._errors, rcond=1e-9)[0]

    def residuals(self) -> Floats:
        return self._errors - self._response * self._shift(self.data.values, len(self.data))

    def own_shares(self) -> Floats:
        raise TypeError("Only a discrete variable has shares.")

    def ranks(self) -> Floats:
        raise TypeError("A discrete variable has shares, and no ranks.")

    def _terms(self, given: Values, n: int) -> Floats:
        columns = [self.data.columns[name] for name in self._moved]
        return np.hstack([np.ones((n, 1)), *(column.terms(given[column.name], column.discrete) for column in columns)])

    def _shift(self, given: Values, n: int) -> Floats:
        return np.zeros(n) if self._slopes is None else self._terms(given, n) @ self._slopes


def _expected_terms(distribution: Learned) -> Floats:
    column = distribution.column
    if column.discrete:
        return distribution.own_shares() @ column.terms(column.points, by_level=True)
    return column.terms(distribution.data.values[column.name] - distribution.residuals())


class Levels(Regression):
    """A stack for each of the commonest levels against the rest. The others share what is left, as in all the rows.

    A number with many levels has a stack for its mean instead, and the shares of the rows whose means are alike.
    """

    def __init__(
        self, data: Data, variable: str, inputs: Sequence[str], settings: CrossFitting, moved: Sequence[str]
    ) -> None:
        super().__init__(data, variable, inputs, settings, moved)
        column, values = self.column, data.values[variable]
        level, count = column.index(values), len(column.levels)
        self._by_mean = column.ordered and count > MOST_STACKED_LEVELS
        self._stacked = np.array([1]) if count == 2 else np.argsort(column.rank)[:MOST_STACKED_LEVELS]
        self._means = [self._fit(values)] if self._by_mean else [self._fit(level == each) for each in self._stacked]
        fit, pool = self._means[0].held_out(), np.zeros(len(data), int)
        if self._by_mean:
            pool = bins(fit, data.weight, max(min(4 * MEAN_BINS, int(data.size / ROWS_PER_POOL * 2)), 1))
        self._edges = _upper_edges(fit, pool)[:-1]
        usual = np.bincount(pool * count + level, data.weight, (pool.max() + 1) * count).reshape(-1, count)
        self._usual: Floats = usual + 1e-3 * usual.mean(0)
        self.held_out = shares = self.held_out_shares({})
        mean = shares @ column.points
        self._errors = values - mean
        self._response = (shares * (column.points - mean[:, None]) ** 2).sum(1)
        self._audit(2 * ((level[:, None] == self._stacked) - shares[:, self._stacked]))

    def shares(self, given: Values, n: int) -> Floats:
        return self._tilted(self._shares([mean(given, n) for mean in self._means]), self._shift(given, n))

    def own_shares(self) -> Floats:
        return self._tilted(self.held_out, self._shift(self.data.values, len(self.data)))

    def held_out_shares(self, levels: dict[str, float]) -> Floats:
        """For the data's rows with some inputs set otherwise, each from models that were not trained on it."""
        return self._shares([mean.held_out(levels) for mean in self._means])

    def _shares(self, fits: Sequence[Floats]) -> Floats:
        shares, points = self._usual[np.searchsorted(self._edges, fits[0])], self.column.points
        if not self._by_mean:
            shares[:, self._stacked] = 0
            shares *= ((1 - np.sum(fits, axis=0)).clip(1e-9) / np.maximum(shares.sum(1), 1e-300))[:, None]
            shares[:, self._stacked] = np.transpose(fits) + 1e-12
        shares /= shares.sum(1, keepdims=True)
        for _ in range(TILTING_STEPS * self._by_mean):
            mean, reach = shares @ points, 1 / self.column.spread
            variance = (shares * (points - mean[:, None]) ** 2).sum(1) + 1e-300
            shares = self._tilted(shares, ((fits[0] - mean) / variance).clip(-reach, reach))
        return shares

    def _tilted(self, shares: Floats, slope: Floats) -> Floats:
        return softmax(np.log(shares + 1e-300) + slope[:, None] * (self.column.points - self.column.centre), axis=1)

    def mean(self, given: Values, n: int) -> Floats:
        return self.shares(given, n) @ self.column.points

    def draw(self, given: Values, probability: Floats) -> Floats:
        return self._quantiles(self.shares(given, len(probability)), probability[:, None])

    def own_quantiles(self, levels: dict[str, float], probability: float) -> Floats:
        return self._quantiles(self.held_out_shares(levels), probability)

    def _quantiles(self, shares: Floats, probability: Floats | float) -> Floats:
        return self.column.points[(shares.cumsum(1)[:, :-1] <= probability).sum(1)]


class MeanAndResidual(Regression):
    """A fitted mean, plus the held-out residual of a row whose fitted mean and spread are alike."""

    def __init__(
        self,
        data: Data,
        variable: str,
        inputs: Sequence[str],
        settings: CrossFitting,
        moved: Sequence[str],
        mean_matters: bool,
    ) -> None:
        super().__init__(data, variable, inputs, settings, moved)
        column, values, self._mean_matters = self.column, data.values[variable], mean_matters
        self.regression = self._fit(values)
        fit = (self.regression.held_out() - column.centre) / column.spread
        self._errors, self._response = values - self.regression.held_out(), np.ones(len(data))
        self._audit(self._errors[:, None] / column.spread)
        self._atom = column.kind != "count" and data.weight @ (values == column.low) >= LEAST_ATOM

        pools = max(int(data.size / ROWS_PER_POOL), 1)
        spread_bins = 1 if mean_matters or self._atom else min(SPREAD_BINS, math.isqrt(pools))
        sizes = np.abs(self._errors) / (data.weight @ np.abs(self._errors) or 1)
        self._size = self._fit(sizes) if spread_bins > 1 else None
        size = self.held_out_size({})
        coarse = bins(size, data.weight, spread_bins)
        pool = np.zeros(len(data), int)
        for place in range(coarse.max() + 1):
            inside = coarse == place
            pool[inside] = place * MEAN_BINS + bins(
                fit[inside], data.weight[inside], min(MEAN_BINS, pools // spread_bins)
            )
        self._pool = pool = renumber(pool)
        self._spread_edges = _upper_edges(size, coarse)[:-1]
        # Squashed means lie in (-1, 1), so one sorted list of edges serves every bin of the spread.
        self._edges = _upper_edges(2 * coarse + _squash(fit), pool)
        self._last_pool = _upper_edges(pool, coarse).astype(int)

        def pooled(amounts: Floats) -> Floats:
            return (np.bincount(pool, data.weight * amounts) / np.bincount(pool, data.weight))[pool]

        self._own = self._errors - pooled(self._errors)
        if self._atom:
            usual = pooled(values - column.low)
            self._own = np.divide(values - column.low, usual, out=np.ones(len(data)), where=usual > 0) - 1
        order = np.argsort(self._own, kind="stable")
        self._residuals, self._sampler = self._own[order], InverseCDF(pool[order], data.weight[order])
        self._reach = np.maximum([_upper_edges(-self._own, pool), _upper_edges(self._own, pool)], 1e-300)

    def ranks(self) -> Floats:
        return self._sampler.ranks(self._pool, self._own if self._atom else self.residuals(), self._residuals)

    def held_out_size(self, levels: dict[str, float]) -> Floats:
        """The residual's mean size at each row with some inputs set otherwise, over that of all the rows."""
        return self._size.held_out(levels) if self._size else np.ones(len(self.data))

    def _centre(self, fit: Floats, given: Values) -> Floats:
        return np.clip(fit + self._shift(given, len(fit)), self.column.low, self.column.high)

    def mean(self, given: Values, n: int) -> Floats:
        return self._centre(self.regression(given, n), given)

    def draw(self, given: Values, probability: Floats) -> Floats:
        fit = self.regression(given, len(probability))
        size = self._size(given, len(probability)) if self._size else np.ones(len(probability))
        return self._quantiles(fit, size, self._centre(fit, given), probability)

    def own_quantiles(self, levels: dict[str, float], probability: float) -> Floats:
        fit = self.regression.held_out(levels)
        return self._quantiles(fit, self.held_out_size(levels), fit, np.full(len(fit), probability))

    def own_share_below(self, levels: dict[str, float], value: float, repeats: Sequence[int] = ()) -> Floats:
        """Each row's probability of at most this value, with some inputs set to `levels`."""
        column, fit = self.column, self.regression.held_out(levels, repeats)
        value = np.floor(value) + 0.5 if column.kind == "count" else value
        residual = (value - column.low) / np.maximum(fit - column.low, 1e-300) - 1 if self._atom else value - fit
        pool = self._pool_at(fit, self.held_out_size(levels))
        return self._sampler.ranks(pool, residual, self._residuals)[1].clip(0, 1)

    def _pool_at(self, fit: Floats, size: Floats) -> Ints:
        coarse = np.searchsorted(self._spread_edges, size)
        place = 2 * coarse + _squash((fit - self.column.centre) / self.column.spread)
        return np.minimum(np.searchsorted(self._edges, place), self._last_pool[coarse])

    def _quantiles(self, fit: Floats, size: Floats, mean: Floats, probability: Floats) -> Floats:
        """Those of the pools that have this fit and this size of residual, about this mean."""
        column, pool = self.column, self._pool_at(fit, size)
        residual, scale = (
            self._residuals[self._sampler.draw(pool, probability)],
            mean - column.low if self._atom else 1.0,
        )
        if self._mean_matters:
            room, reach = np.stack([mean - column.low, column.high - mean]), self._reach[:, pool] * scale + 1e-300
            residual = residual * (np.minimum(room, reach) / reach).min(0)
        value = column.low + scale * (1 + residual) if self._atom else mean + residual
        if column.kind == "count":
            # The low digits of `probability` round up or down at random, which keeps the mean.
            value = np.floor(value + probability * 2**10 % 1)
        return np.clip(value, column.low, column.high)


def _squash(values: Floats) -> Floats:
    return values / (1 + np.abs(values))


def _upper_edges(values: NDArray[np.number], group: Ints) -> Floats:
    edges = np.full(group.max() + 1, -np.inf)
    np.maximum.at(edges, group, values)
    return edges
