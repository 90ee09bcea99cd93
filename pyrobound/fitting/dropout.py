"""Weights for the rows that were followed up, so that they stand for those that were lost.

Where the variables that loss depends on fill a table, the weights are exact within its cells. Otherwise they balance,
within each arm, cross-fitted predictions of both the loss and the outcome, so that either model may be poor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from pyrobound.data import Data, Floats, Ints, distinct, quantiles
from pyrobound.fitting.partition import bins
from pyrobound.fitting.scores import Propensity
from pyrobound.fitting.transfers import Tilt, Transfer
from pyrobound.graphs.mixed import unused_name
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.nuisance.means import SMALL_TABLE, ConditionalMean, fills_table

# Treatments with more combinations of levels than this are balanced like any other covariate.
MOST_ARMS = 8
# The covariates themselves are balanced too, if each of their terms has this many lost rows.
ROWS_PER_TERM = 10
# Censoring is calibrated in at most so many periods, each with at least so many censored rows to an arm.
MOST_PERIODS, ROWS_PER_PERIOD = 8, 25
# This is added to a fitted probability before its logarithm is taken, so that its noise near zero is not magnified.
PADDING = 0.02
# A covariate is cut into at most so many bins of at least so many rows, to find those whose follow-up is short.
MOST_BINS, ROWS_PER_BIN = 10, 50
# Follow-up is short if it ends before the horizon, and before this quantile of all the rows' times.
USUAL_FOLLOW_UP = 0.9
# The most rows that are too few to end a survival curve. A small cell has the root of its size instead.
FEWEST_AT_RISK = 10
# A stratum's own quantile follows its noise, which narrows a bound by about one over its rows. It has this many.
ROWS_PER_QUANTILE = 200
# Rows are at a fitted cut if they are within about this power of the rows' number of it, in local spreads.
BLUR = -0.4
# A predicted spread is at least this share of the mean one, so that its noise near zero is not magnified.
SMALLEST_SIZE = 0.2
# With fewer rows than this beyond a cut, a tilt would take the sample's extremes for the population's.
FEWEST_BEYOND = 3


@dataclass(frozen=True, eq=False)
class Dropout:
    """The loss of `name` depends on what was recorded of `given`. The query sets `treatments`."""

    data: Data
    name: str
    given: tuple[str, ...]
    treatments: frozenset[str]
    settings: CrossFitting

    @cached_property
    def _recorded(self) -> tuple[Data, tuple[str, ...]]:
        """Complete columns. Whether another variable is missing is itself a record."""
        data, names = self.data, list(self.given)
        for name in data.ordered(data.incomplete.intersection(self.given)):
            values, column = data.followed(name), data.columns[name]
            usual = column.points[column.rank.argmin()] if column.discrete else column.centre
            names.append(unused_name(f"{name} is missing", data.columns))
            data = data.with_column(names[-1], 1.0 * np.isnan(data.values[name]))
            data = replace(data, values={**data.values, name: np.where(np.isnan(values), usual, values)})
        return data, tuple(names)

    @property
    def fitted(self) -> bool:
        return not fills_table(*self._recorded)

    @cached_property
    def _cell(self) -> Ints:
        """The cells of the table, or else the arms."""
        data, names = self._recorded
        return self._arm if self.fitted else data.cells(names)[1]

    @cached_property
    def _arm(self) -> Ints:
        data, names = self._recorded
        first, arm = data.cells(name for name in names if name in self.treatments and data.discrete([name]))
        return arm * (len(first) <= MOST_ARMS)

    def _predicted(self, target: Floats) -> Floats:
        data, names = self._recorded
        arms = data.ordered(self.treatments.intersection(names))
        return ConditionalMean(data, 1.0 * target, data.ordered(names), self.settings, arms, ()).held_out()

    def _terms(self, predictions: Sequence[Floats], lost: float) -> Floats:
        """What is balanced: each prediction in each arm, and the covariates if the `lost` rows are enough."""
        data, names = self._recorded
        centred = (each - data.weight @ each for each in predictions)
        standard = [
            each / (math.sqrt(data.weight @ each**2) + 1e-9 * np.abs(at).max() or 1)
            for each, at in zip(centred, predictions, strict=True)
        ]
        terms = [each * (self._arm == arm) for each in standard for arm in range(self._arm.max() + 1)]
        columns = [data.columns[name] for name in names]
        if ROWS_PER_TERM * sum(max(len(each.levels) * each.labelled - 1, 1) for each in columns) <= lost:
            terms += [at for each in columns for at in each.terms(data.values[each.name]).T]
        return np.transpose(terms)

    @cached_property
    def _mean(self) -> Floats:
        return self._predicted(self.data.values[self.name])

    @cached_property
    def at_random(self) -> Transfer:
        """Inverse probability weights for missing values. A row with no recorded ones like it stays missing."""
        (data, names), missing = self._recorded, np.isnan(self.data.values[self.name])
        lost, odds, terms = missing, 1.0 * ~missing, np.zeros((len(data), 0))
        if self.fitted:
            flag = unused_name("recorded", data.columns)
            propensity = Propensity(data.with_column(flag, odds), flag, data.ordered(names), self.settings)
            arm = propensity.arm(1.0, np.ones(len(data)))
            lost, odds = missing & ~arm.unknown, arm.odds
            # Where the fit leaves no chance of a loss, a row that was lost all the same needs donors too.
            odds = odds + (odds > 0) * PADDING * (data.weight @ lost)
            terms = self._terms([self._mean], data.weight @ lost * data.rows)
        return Transfer.calibrated(data.weight, lost, odds, self._cell, terms, data.rows)

    @cached_property
    def ranked_by_fit(self) -> bool:
        """Whether the cells are too thin to have quantiles of their own."""
        return self.fitted or self._cell.max() >= max(SMALL_TABLE, self.data.size / ROWS_PER_QUANTILE)

    @cached_property
    def _residuals(self) -> tuple[Floats, Floats]:
        """Each value's distance from its predicted mean, and the predicted size of that. The mean size is one."""
        data = self.data
        residuals = data.values[self.name] - self._mean
        sizes = self._predicted(np.abs(residuals))
        unit = abs(data.weight @ sizes) + 1e-9 * data.columns[self.name].spread
        return np.nan_to_num(residuals) / unit, np.maximum(sizes / unit, SMALLEST_SIZE)

    def shows_tail(self, gamma: float) -> bool:
        """Whether enough recorded values lie beyond the cut to stand for the lost ones. A table of levels is exact."""
        data, cells = self.data, self._arm if self.ranked_by_fit else self._cell
        recorded = data.weight @ ~np.isnan(data.values[self.name]) * data.rows / (cells.max() + 1)
        return bool(recorded / (gamma - 1) >= FEWEST_BEYOND) or (data.discrete([self.name]) and not self.ranked_by_fit)

    def tilted(self, direction: Floats, gamma: float) -> Transfer:
        """The lost values are as high as `gamma` allows where `direction` is positive, and as low where negative."""
        data, transfer = self.data, self.at_random
        if not (self.ranked_by_fit and transfer.lost.any()):
            key = direction * np.nan_to_num(data.values[self.name])
            stratum = distinct([self._cell, direction], len(data))[1]
            return replace(transfer, tilt=Tilt.towards(key, stratum, transfer.taken, gamma, data.rows))
        mean, key, size = self._mean, direction * self._residuals[0], self._residuals[1]
        count = np.clip(data.size / ROWS_PER_QUANTILE / 2, 1, data.size ** (1 / 3))
        stratum = distinct([self._arm, bins(mean, data.weight, int(count)), direction], len(data))[1]
        # Where a cut from the mean and spread alone leaves too many rows above it, the shape differs too.
        rough = Tilt.towards(key / size, stratum, transfer.taken, gamma, data.rows)
        shape = size * (self._predicted(np.where(transfer.taken > 0, rough.factor, np.nan)) - 1)
        terms = self._terms([mean, size, shape], data.weight @ transfer.lost * data.rows) * direction[:, None]
        blur = np.where(direction, size, 1) * data.rows**BLUR
        return replace(transfer, tilt=Tilt.balanced(key, blur, stratum, terms, transfer.taken, gamma))

    def uncensored(self, horizon: float) -> list[Transfer]:
        """Each row that was censored before the horizon passes its weight to those like it that were followed longer.

        In a table that is Efron's (1967) form of Kaplan and Meier's estimate. The last rows stay censored.
        """
        data, times = self.data, np.nan_to_num(self.data.followed(self.name), nan=-np.inf)
        early = np.isfinite(data.floors[self.name]) & (times < horizon)
        cell, terms, periods = self._cell, np.zeros((len(data), 0)), MOST_PERIODS
        if not early.any():
            return []
        if self.fitted:
            count = data.weight @ early * data.rows
            periods = int(np.clip(count / ROWS_PER_PERIOD / (cell.max() + 1), 1, MOST_PERIODS))
            share = data.weight * np.isfinite(times)
            place = np.unique(np.minimum(times, horizon), return_inverse=True)[1]
            exposure = self._predicted(np.bincount(place, share).cumsum()[place]) + PADDING
            ended = data.values[self.name] <= horizon
            rates = [np.log((self._predicted(each) + PADDING) / exposure) for each in (early, ended)]
            terms = self._terms(rates, count / periods)
            cell = distinct([cell, self._short_follow_up(times, horizon, rates[0])], len(data))[1]
        early &= _have_donors(times, data.weight * data.rows, cell, horizon)
        if not early.any():
            return []
        ends = quantiles(times[early], data.weight[early], np.arange(1, periods + 1) / periods)
        weight, transfers = data.weight, []
        for end in np.unique(ends):
            lost = early & (times <= end) & (weight > 0)
            odds = _product_limit_odds(times, weight, lost, cell)
            transfers.append(Transfer.calibrated(weight, lost, odds, cell, terms, data.rows))
            weight = transfers[-1].after
        return transfers

    def _short_follow_up(self, times: Floats, horizon: float, rate: Floats) -> Floats:
        """When follow-up ends in the row's shortest bin, if that is early. Such rows may not borrow from the rest."""
        data, names = self._recorded
        count, last = int(np.clip(data.rows / ROWS_PER_BIN, 1, MOST_BINS)), np.full(len(data), np.inf)
        groups = [data.values[at] if data.discrete([at]) else bins(data.values[at], data.weight, count) for at in names]
        for group in (*groups, bins(rate, data.weight, count)):
            by_bin = pd.DataFrame({"time": times, "rows": data.weight * data.rows}).groupby([self._cell, group])
            ample = by_bin["rows"].transform("sum").to_numpy() >= ROWS_PER_BIN / 2
            last = np.minimum(last, np.where(ample, by_bin["time"].transform("max"), np.inf))
        usual = pd.Series(times).groupby(self._cell).transform("quantile", USUAL_FOLLOW_UP, "lower").to_numpy()
        return np.where(last < np.minimum(horizon, usual), last, np.inf)


def _later(times: Floats, weight: Floats, cell: Ints) -> Floats:
    """For each row, the weight in its cell that was followed for longer."""
    first, tie = distinct([cell, times], len(times))
    backwards = pd.Series(np.bincount(tie, weight)[::-1]).groupby(own := cell[first][::-1])
    return backwards.cumsum().groupby(own).shift(fill_value=0.0).to_numpy()[::-1][tie]


def _have_donors(times: Floats, rows: Floats, cell: Ints, horizon: float) -> Floats:
    """If no one in a cell reaches the horizon, the last few there may all die by chance. They speak for no others."""
    reached = np.bincount(cell, times >= horizon) > 0
    fewest = np.where(reached, 0, np.minimum(FEWEST_AT_RISK, np.sqrt(np.bincount(cell, rows))))
    return _later(times, rows, cell) > fewest[cell] * (1 + 1e-9)


def _product_limit_odds(times: Floats, weight: Floats, lost: Floats, cell: Ints) -> Floats:
    """For each row that was not lost, the odds of being so before its own time, within its cell."""
    first, tie = distinct([cell, times], len(times))
    later, gone, own = _later(times, weight, cell)[first], np.bincount(tie, weight * lost), cell[first]
    steps = pd.Series(np.log1p(np.divide(gone, later, out=np.zeros(len(gone)), where=gone > 0)))
    before = steps.groupby(own).cumsum().groupby(own).shift(fill_value=0.0)
    return np.expm1(before.to_numpy())[tie] * (~lost & (weight > 0))
