"""A sum of smooth curves, one for each covariate, as a Gaussian process (Duvenaud, Nickisch and Rasmussen, 2011).

Scores are far noisier than the outcomes that the stack of learners is made for, so few terms can be told from zero.
Each covariate has a line and curves at several length scales, and each of those has a prior variance of its own. The
marginal likelihood sets most of them to zero (MacKay, 1992).
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Column, Data, Floats, Values, quantiles, stream

# A curve's length scales, in standard deviations of its squashed covariate, and the quantiles that anchor it.
LENGTHS, ANCHORS = (1.4, 0.7, 0.35, 0.15), np.linspace(0.005, 0.995, 24)
# A curve keeps the terms that have at least this share of its first's prior variance.
LEAST_SHARE = 1e-3
# Only so many covariates enter, those with the most signal by themselves; and none with more labels than the second.
MOST_COVARIATES, MOST_LABELS = 10, 100
# Rounds of MacKay's updates. The variances have about settled by then.
ROUNDS = 40
# A prior variance counts this many effective terms less than it has, so that one which only fits noise dies out.
SPARSITY = 1.0
# A row's noise counts as at least this share of the usual, so that a few rows cannot take over.
LEAST_SPREAD = 0.3
# The rows' variances only weight them, so those are learnt from no more rows than this.
MOST_VARIANCE_ROWS = 2**14
# Rows whose terms are held at once.
BLOCK = 2**14


class AdditiveTerms:
    """One covariate's terms. `groups` says which of them share a prior variance."""

    def __init__(self, data: Data, column: Column) -> None:
        self.column, self._maps = column, dict[float, Floats]()
        if not column.ordered:
            self.groups = np.zeros(len(column.levels), int)
            return
        self._anchors = np.unique(self._scaled(quantiles(data.values[column.name], data.weight, ANCHORS)))
        for length in LENGTHS if len(self._anchors) > 2 else ():
            spreads, axes = np.linalg.eigh(self._kernel(self._anchors, length))
            kept = spreads > LEAST_SHARE * spreads[-1]
            self._maps[length] = axes[:, kept] / np.sqrt(spreads[kept])
        self.groups = np.repeat(np.arange(len(self._maps) + 1), [1, *(at.shape[1] for at in self._maps.values())])

    def only(self, kept: NDArray[np.bool_]) -> AdditiveTerms:
        """With just these terms, which are whole groups and include the first."""
        found = copy.copy(self)
        found._maps = dict(each for group, each in enumerate(self._maps.items(), 1) if group in self.groups[kept])
        found.groups = self.groups[kept]
        return found

    def _scaled(self, values: Floats) -> Floats:
        column = self.column
        return (values - column.centre) / column.spread if column.discrete else column.squash(values)

    def _kernel(self, scaled: Floats, length: float) -> Floats:
        return np.exp(-(((scaled[:, None] - self._anchors) / length) ** 2) / 2)

    def __call__(self, values: Floats) -> Floats:
        column = self.column
        if not column.ordered:
            return 1.0 * (column.index(values)[:, None] == np.arange(len(column.levels)))
        scaled = self._scaled(values)
        curves = (self._kernel(scaled, length) @ each for length, each in self._maps.items())
        return np.hstack([(values[:, None] - column.centre) / column.spread, *curves])


class AdditiveProcess:
    """`precision` is each row's, in any unit. `held_out` has each row's prediction from the others."""

    def __init__(self, data: Data, target: Floats, names: Sequence[str], precision: Floats | float = 1.0) -> None:
        self.precision = precision = np.broadcast_to(precision / np.sum(data.weight * precision), len(data))
        own, data = np.minimum(data.weight * data.rows, 1), replace(data, weight=data.weight * precision)
        columns = (data.columns[name] for name in data.ordered(names))
        curves = [AdditiveTerms(data, each) for each in columns if len(each.levels) <= MOST_LABELS or each.ordered]
        self._centre = float(data.weight @ target)
        self._spread = float(data.weight @ (target - self._centre) ** 2) ** 0.5 or 1.0
        standard = (target - self._centre) / self._spread
        if len(curves) > MOST_COVARIATES:
            curves.sort(key=lambda each: -self._fit(data, standard, [each])[2])
        curves = curves[:MOST_COVARIATES]
        slopes, covariance, _ = self._fit(data, standard, curves)
        # Most length scales have died out, and their kernels are the slow part.
        kept = (covariance.diagonal() > 0) | (np.concatenate([[0], *(each.groups for each in curves)]) == 0)
        parts = np.split(kept[1:], np.cumsum([len(each.groups) for each in curves]))
        self._curves = [each.only(part) for each, part in zip(curves, parts, strict=False)]
        self._slopes, covariance = slopes[kept], covariance[np.ix_(kept, kept)]
        blocks = (self._terms(self._curves, data.values, rows) for rows in _blocks(len(data)))
        fitted, leverage = np.hstack([[each @ self._slopes, ((each @ covariance) * each).sum(1)] for each in blocks])
        # A row that stands for several is left out once.
        leverage *= precision * own
        self.held_out = target - self._spread * (standard - fitted) / (1 - leverage.clip(max=0.9))

    @staticmethod
    def _terms(curves: Sequence[AdditiveTerms], values: Values, rows: Floats) -> Floats:
        return np.hstack([np.ones((len(rows), 1)), *(each(values[each.column.name][rows]) for each in curves)])

    def _fit(self, data: Data, target: Floats, curves: Sequence[AdditiveTerms]) -> tuple[Floats, Floats, float]:
        """The slopes, their covariance over the noise's variance, and the share of the variance that they explain."""
        sizes = [1, *(size for each in curves for size in np.bincount(each.groups))]
        group = np.repeat(np.arange(len(sizes)), sizes)
        gram, pull = np.zeros((len(group),) * 2), np.zeros(len(group))
        for rows in _blocks(len(data)):
            terms = self._terms(curves, data.values, rows)
            terms *= (root := np.sqrt(data.weight[rows] * data.size))[:, None]
            gram, pull = gram + terms.T @ terms, pull + (root * target[rows]) @ terms
        prior, noise = np.full(len(sizes), 0.1), 1.0
        for _ in range(ROUNDS):
            prior[0], used = 1e3, np.flatnonzero(prior[group] + (group == 0))
            penalty, slopes, covariance = noise / prior[group[used]], np.zeros(len(group)), np.zeros_like(gram)
            inside = np.ix_(used, used)
            covariance[inside] = np.linalg.inv(gram[inside] + np.diag(penalty))
            slopes = covariance @ pull
            effective = np.bincount(group[used], 1 - penalty * covariance.diagonal()[used], len(sizes))
            left = float(data.size - 2 * slopes @ pull + slopes @ gram @ slopes)
            noise = max(left / max(data.size - float(effective.sum()), 1), 1e-6)
            prior = np.bincount(group, slopes**2) / (effective + SPARSITY)
            prior *= prior * data.size > 1e-4 * noise
        return slopes, covariance, 1 - noise

    def __call__(self, values: Values, n: int) -> Floats:
        found = [self._terms(self._curves, values, rows) @ self._slopes for rows in _blocks(n)]
        return self._centre + self._spread * np.concatenate(found)


def fit_additive(data: Data, target: Floats, names: Sequence[str]) -> AdditiveProcess:
    """Rows count by the inverse of their variance, which a first fit's residuals give."""
    rows = np.sort(stream(0, "variances").permutation(len(data))[:MOST_VARIANCE_ROWS])
    part = data.taken(rows, data.weight[rows], data.size * data.weight[rows].sum())
    sizes = np.abs(target[rows] - AdditiveProcess(part, target[rows], names).held_out)
    if not (usual := float(part.weight @ sizes)):
        return AdditiveProcess(data, target, names)
    spread = (fit := AdditiveProcess(part, sizes, names))(data.values, len(data))
    spread[rows] = fit.held_out
    return AdditiveProcess(data, target, names, np.maximum(spread / usual, LEAST_SPREAD) ** -2.0)


def _blocks(count: int) -> list[Floats]:
    return np.array_split(np.arange(count), count // BLOCK + 1)
