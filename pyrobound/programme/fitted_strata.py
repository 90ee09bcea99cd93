"""Strata that regressions on one half of the rows choose, for controls that the rows do not fill a table of.

Within a stratum each group is weighted to the controls of the whole stratum. Merging rows then only drops constraints.
Where the payoff or a constraint holds a propensity, the stratum's mean stands for it, which errs to second order.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Data, Floats, Ints, Values, distinct
from pyrobound.fitting.overlap import lacks_overlap
from pyrobound.fitting.partition import indicators, partition, renumber
from pyrobound.graphs.mixed import unused_name
from pyrobound.nuisance.folds import FOLDS, CrossFitting
from pyrobound.nuisance.means import fit_mean
from pyrobound.programme.folds import FEWEST_ROWS, MOST_COARSE_GROUPS, Fold, groups_of, halves_of, shared_out, usable
from pyrobound.programme.reduction import Reduction, arms_of

# The squared bias of coarse strata and the noise of their duals balance at about the cube root of the rows over this.
CUBE_ROOT_PER_STRATUM = 3.0
# A witness takes its rows from among about this many that are alike.
ROWS_PER_DETAIL = 100
# A row whose probability of some group is below this share of that group's own cannot be weighted to it.
LEAST_OVERLAP = 0.05
# With this many rows, the fits on halves that chose the strata give the weights too, unless more folds were asked for.
AMPLE_ROWS = 10_000
# Balancing leaves alone what varies less than this within a group, and changes no weight by more than this factor.
BALANCE_RIDGE, MOST_REBALANCED = 1e-3, 4.0


class Signals:
    """Regressions of the treatment and of each response, which strata and levels should tell apart."""

    def __init__(
        self,
        data: Data,
        reduction: Reduction,
        inputs: Sequence[str],
        halves: CrossFitting,
        assigned: Sequence[str] = (),
        arm: str | None = None,
    ) -> None:
        """`arm` is the column of a limited variable's arms, unless that is a binary treatment."""
        self.data, name = data, reduction.treatment
        self.binary = name if name and len(data.columns[name].levels) == 2 and name not in data.incomplete else None
        self.uptake = fit_mean(data, self._target(name), inputs, halves, assigned) if name else None
        arms = [data.values[arm] == at for at in data.columns[arm].points] if arm else []
        self.arms = [fit_mean(data, each, inputs, halves, assigned) for each in arms]
        self._split = self.binary or arm  # the responses are predicted at each of its levels
        had = [self._split] if self._split else []
        responses = (each for each in reduction.responses if each != name)
        self._means = [
            fit_mean(data, self._target(each), [*inputs, *had], halves, [*assigned, *had]) for each in responses
        ]

    def _target(self, name: str) -> Floats:
        """On about the scale of a probability. Labels with no order are told apart as the commonest and the rest."""
        column, values = self.data.columns[name], self.data.values[name]
        if len(column.levels) == 2 or not column.ordered:
            return np.where(np.isnan(values), np.nan, column.rank[column.index(values)] > 0)
        return (values - column.centre) / column.spread / 2

    def under(self, fold: int, held: Values) -> Floats:
        """By row and signal, from the half that is not `fold`, with some inputs held. The arms' come last."""
        data, only = self.data, slice(fold, fold + 1)
        given, rows = {**data.values, **held}, len(data)
        found = [self.uptake.stack(0)(given, rows, only)] if self.uptake else []
        arms: list[tuple[Values, Floats | float]] = [({}, 1.0)]
        chances = [each.stack(0)(given, rows, only) for each in self.arms]
        if self._split:
            column = data.columns[self._split]
            points = column.points[np.argsort(column.rank)] if self.binary else column.points
            shares = [1 - found[0], found[0]] if self.binary else chances
            arms = [({self._split: np.full(rows, at)}, share) for at, share in zip(points, shares, strict=True)]
        for mean in self._means:
            centre = np.nanmean(mean.target)
            found += [share * (mean.stack(0)({**given, **arm}, rows, only) - centre) for arm, share in arms]
        return np.transpose([*found, *chances])


class FittedStrata:
    """The propensities and the regressions for one way to give the rows levels."""

    def __init__(self, data: Data, reduction: Reduction, level: Ints, settings: CrossFitting) -> None:
        self.data, self.reduction, self.level, self.count = data, reduction, level, int(level.max()) + 1
        self.name, controls = unused_name("level", data.columns), reduction.instruments.controls
        self.coded, held = (
            data.with_column(self.name, level.astype(float), "categorical"),
            [self.name] * (self.count > 1),
        )
        self.halves = replace(settings, halves=True)
        ample = data.size >= AMPLE_ROWS and settings == replace(settings, folds=FOLDS, repeats=None)
        self.settings = self.halves if ample else settings
        self.arm, limited, arm = arms_of(data, reduction), reduction.limited, None
        if limited and (limited != reduction.treatment or len(data.columns[limited].levels) != 2):
            arm = unused_name("arm", data.columns)
            self.coded = self.coded.with_column(arm, self.arm.astype(float), "categorical")
        self.signals = Signals(self.coded, reduction, [*held, *controls], self.halves, held, arm)
        self._under = functools.cache(self._signals_under)

    def _signals_under(self, fold: int) -> Floats:
        """By row, level and signal."""
        held = ({self.name: np.full(len(self.data), float(at))} for at in range(self.count))
        return np.stack([self.signals.under(fold, each) for each in held], axis=1)

    def _propensities(self, settings: CrossFitting, fold: int | None = None) -> Floats:
        """By row and level: held out, or from the half that is not `fold`."""
        if self.count == 1:
            return np.ones((len(self.data), 1))
        controls, rows, found = self.reduction.instruments.controls, len(self.data), []
        for at in range(self.count == 2, self.count):
            mean = fit_mean(self.coded, self.level == at, controls, settings, (), [self.name])
            found.append(
                mean.held_out() if fold is None else mean.stack(0)(self.data.values, rows, slice(fold, fold + 1))
            )
        shares = np.transpose([1 - found[0], *found] if self.count == 2 else found) + 1e-12
        return shares / shares.sum(1, keepdims=True)

    @functools.cached_property
    def _held_out(self) -> Floats:
        first = self.data.first_half[:, None, None]
        return first * self._under(0) + (1 - first) * self._under(1)

    def _lacking(self, had: NDArray[np.bool_], probability: Floats, audited: bool = True) -> NDArray[np.bool_]:
        data, ones = self.data, np.ones(len(self.data))
        rare = probability < LEAST_OVERLAP * (data.weight @ had)
        return (
            rare | lacks_overlap(data, self.reduction.instruments.controls, had, probability, ones, ones)
            if audited
            else rare
        )

    @functools.cached_property
    def _weighting(self) -> tuple[Floats, NDArray[np.bool_], NDArray[np.bool_]]:
        """Each row's inverse propensity weight; and by row and level, whether it or a treatment there lacks overlap."""
        own = np.arange(len(self.data)), self.level
        shares, levels = self._propensities(self.settings), range(self.count)
        lacking = np.transpose([self._lacking(self.level == at, shares[:, at], self.count > 1) for at in levels])
        weight, unlimited = np.where(lacking[own], 1.0, 1 / shares[own]), np.zeros_like(lacking)
        if self.reduction.limited:
            arm, chances = self._arms()
            for at, each in itertools.product(levels, range(chances.shape[2])):
                had = (arm == each) & (self.level == at)
                unlimited[:, at] |= self._lacking(had, chances[:, at, each] * shares[:, at], self.count == 1)
            weight /= np.where(unlimited[own], 1.0, chances[*own, arm])
        return weight, lacking, unlimited

    def _arms(self) -> tuple[Ints, Floats]:
        """Each row's arm of the limited variable, and by row, level and arm the held-out probability."""
        if count := len(self.signals.arms):
            chances = self._held_out[:, :, -count:] + 1e-12
            return self.arm, chances / chances.sum(2, keepdims=True)
        assert self.signals.uptake
        probability = self._held_out[:, :, :1]
        return 1 * (self.signals.uptake.target > 0), np.concatenate([1 - probability, probability], axis=2)

    def fold(self, fold: int, splits: Sequence[Floats]) -> Fold:
        data, level, (weight, lacking, unlimited) = self.data, self.level, self._weighting
        outlook = np.hstack([self._under(fold).reshape(len(data), -1), self._propensities(self.halves, fold)])
        count = min(data.rows ** (1 / 3) / CUBE_ROOT_PER_STRATUM, MOST_COARSE_GROUPS / max(self.count, 2))
        start = distinct([*lacking.T, *unlimited.T, *splits], len(data))[1]
        stratum = partition(outlook, data.weight, count, start)
        group, own = groups_of(data, self.reduction, stratum, level), (np.arange(len(data)), level)
        scored, trained = halves_of(data)[[fold, 1 - fold]]

        offered = renumber(stratum * self.count + level)
        comparable, limited = usable(data, offered, group, data.halves, FEWEST_ROWS) & ~np.array(
            [lacking[own], unlimited[own]]
        )
        own_shares = shared_out(trained, offered, scored)
        training, scoring = (
            shared_out(self._balanced(each * weight, each, stratum, group, comparable), group, shares)
            for each, shares in ((trained, own_shares), (scored, scored))
        )
        centres = (indicators(stratum).T @ (data.weight[:, None] * outlook)) / np.bincount(stratum, data.weight)[
            :, None
        ]
        detail = partition(outlook, data.weight, data.size / ROWS_PER_DETAIL, stratum)
        return Fold(
            stratum, level, group, training, scoring, scored / scored.sum(), comparable, limited, start, centres, detail
        )

    def _balanced(self, weight: Floats, plain: Floats, stratum: Ints, group: Ints, moved: NDArray[np.bool_]) -> Floats:
        """The weights, moved until each group's mean of the regressions at its level is its whole stratum's.

        A group's weighted mean of each signal is then doubly robust (Deville and Särndal, 1992).
        """
        found, order = weight.copy(), np.argsort(stratum, kind="stable")
        for whole in np.split(order, np.flatnonzero(np.diff(stratum[order])) + 1):
            for place in np.unique(group[whole][moved[whole]]):
                inside = whole[group[whole] == place]
                fits, share = self._held_out[:, self.level[inside[0]]], weight[inside] / weight[inside].sum()
                gaps = fits[inside] - share @ fits[inside]
                wanted = np.average(fits[whole], 0, plain[whole]) - share @ fits[inside]
                spread = (gaps.T * share) @ gaps + BALANCE_RIDGE * np.eye(len(wanted))
                found[inside] *= (1 + gaps @ np.linalg.solve(spread, wanted)).clip(1 / MOST_REBALANCED, MOST_REBALANCED)
        return found
