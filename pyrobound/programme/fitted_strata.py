"""Strata that regressions on one half of the rows choose, for controls that the rows do not fill a table of.

Within a stratum each group is weighted to the controls of the whole stratum. Merging rows then only drops constraints.
Where the payoff or a constraint holds a propensity, the stratum's mean stands for it, which errs to second order.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pyrobound.data import Data, Floats, Ints, Values, digest, distinct
from pyrobound.deadline import check_deadline
from pyrobound.fitting.overlap import lacks_overlap
from pyrobound.fitting.partition import indicators, partition, renumber
from pyrobound.graphs.mixed import unused_name
from pyrobound.nuisance.folds import FOLDS, CrossFitting
from pyrobound.nuisance.means import ConditionalMean, fit_mean
from pyrobound.nuisance.stack import Ensemble, blocks
from pyrobound.programme.folds import FEWEST_ROWS, MOST_COARSE_GROUPS, Fold, groups_of, halves_of, shared_out, usable
from pyrobound.programme.reduction import Reduction, arms_of
from pyrobound.workers import Task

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
        self.fits = tuple(filter(None, [self.uptake, *self.arms, *self._means]))

    def _target(self, name: str) -> Floats:
        """On about the scale of a probability. Labels with no order are told apart as the commonest and the rest."""
        column, values = self.data.columns[name], self.data.values[name]
        if len(column.levels) == 2 or not column.ordered:
            return np.where(np.isnan(values), np.nan, column.rank[column.index(values)] > 0)
        return (values - column.centre) / column.spread / 2

    def under(self, held: Sequence[Mapping[str, float]], offers: Sequence[ConditionalMean] = ()) -> Floats:
        """By fold and row, from the half that is not that fold: the signals at each setting of some inputs, with the
        arms' last; and then the predictions of `offers`.
        """
        # All the fits start before any is waited for.
        stacks = {each: each.stack(0) for each in (*self.fits, *offers)}

        def fitted(*means: ConditionalMean | None) -> list[Ensemble]:
            return [stacks[each].ensemble for each in means if each]

        split: list[dict[str, float]] = [{}]
        if self._split:
            column = self.data.columns[self._split]
            split = [{self._split: at} for at in column.points[np.argsort(column.rank) if self.binary else ...]]
        centres = [float(np.nanmean(each.target)) for each in self._means]
        models = fitted(self.uptake), fitted(*self.arms), fitted(*self._means), fitted(*offers)
        predict = SignalModels(*models, centres=centres, held=held, split=split, binary=bool(self.binary))
        parts = blocks(self.data, self.data.ordered(name for each in stacks for name in each.inputs))
        tasks = [Task(len(self.data), predict, values, at.stop - at.start) for at, values in parts]
        return np.concatenate([each.result() for each in tasks], axis=1)


@dataclass(frozen=True, eq=False)
class SignalModels:
    """All that `Signals.under` needs for a block of rows, so that a worker is sent each row once."""

    uptake: Sequence[Ensemble]
    arms: Sequence[Ensemble]
    responses: Sequence[Ensemble]
    offers: Sequence[Ensemble]
    _: KW_ONLY
    centres: Sequence[float]  # each response's mean
    held: Sequence[Mapping[str, float]]
    split: Sequence[Mapping[str, float]]  # the arms at which the responses are predicted
    binary: bool  # whether those are the treatment's two levels

    def __call__(self, values: Values, n: int) -> Floats:
        found, chances = ([each.by_fold(values, self.held, n) for each in at] for at in (self.uptake, self.arms))
        shares = [1 - found[0], found[0]] if self.binary else chances or [np.ones(1)]
        for response, centre in zip(self.responses, self.centres, strict=True):
            means = response.by_fold(values, [{**each, **arm} for arm in self.split for each in self.held], n) - centre
            found += [share * each for share, each in zip(shares, np.split(means, len(shares), 1), strict=True)]
        signals = np.stack([each.swapaxes(1, 2) for each in (*found, *chances)], axis=3).reshape(2, n, -1)
        offers = [each.by_fold(values, [{}], n).swapaxes(1, 2) for each in self.offers]
        return np.concatenate([signals, *offers], axis=2, dtype=np.float32)


class FittedStrata:
    """The propensities and the regressions for one way to give the rows levels."""

    def __init__(self, data: Data, reduction: Reduction, level: Ints, settings: CrossFitting) -> None:
        self.data, self.reduction, self.level, self.count = data, reduction, level, int(level.max()) + 1
        self.name, controls = unused_name("level", data.columns), reduction.instruments.controls
        self.halves, held = replace(settings, halves=True), [self.name] * (self.count > 1)
        ample = data.size >= AMPLE_ROWS and settings == replace(settings, folds=FOLDS, repeats=None)
        self.settings = self.halves if ample else settings
        self.coded = _with_labels(data, self.name, level)
        limited, arm, coded = reduction.limited, None, self.coded
        if limited and (limited != reduction.treatment or len(data.columns[limited].levels) != 2):
            arm = unused_name("arm", data.columns)
            coded = _with_labels(coded, arm, arms_of(data, reduction))
        self.signals = Signals(coded, reduction, [*held, *controls], self.halves, held, arm)
        self._fits = (*self.signals.fits, *self._offers(self.halves))

    @functools.cached_property
    def _outlook(self) -> Floats:
        """By fold and row: the signals at each level and then the propensities, from the half that is not that fold."""

        def predict() -> Floats:
            offers = self._offers(self.halves)
            found = self.signals.under([{self.name: float(at)} for at in range(self.count)], offers)
            signals, predicted = np.split(found, [found.shape[2] - len(offers)], axis=2)
            shares = self._propensities(list(np.moveaxis(predicted, 2, 0)), 2, len(self.data))
            return np.concatenate([signals, shares], axis=2, dtype=np.float32)

        return self.coded.once(("outlook", *self._fits), predict)

    def _offers(self, settings: CrossFitting) -> list[ConditionalMean]:
        """The probability of each level. Of two, the first's follows from the second's."""
        controls, levels = self.reduction.instruments.controls, range(self.count <= 2, self.count)
        return [fit_mean(self.coded, self.level == at, controls, settings, (), [self.name]) for at in levels]

    def _propensities(self, offers: Sequence[Floats], *shape: int) -> Floats:
        """From predictions of those, which have this shape. The level comes last."""
        first = [np.ones(shape) - sum(offers)] if self.count <= 2 else []
        shares = np.stack([*first, *offers], axis=-1) + 1e-12
        return shares / shares.sum(-1, keepdims=True)

    @functools.cached_property
    def _held_out(self) -> tuple[Floats, Floats]:
        """By row and level: the signals, and the propensity."""
        first = self.data.first_half[:, None]
        parts = np.split(self._outlook, [-self.count], axis=2)
        signals, shares = (first * each[0] + (1 - first) * each[1] for each in parts)
        if self.settings != self.halves:
            shares = self._propensities([each.held_out() for each in self._offers(self.settings)], len(first))
        return signals.reshape(len(first), self.count, -1), shares

    def forget(self) -> None:
        """Free the arrays by row that the folds were made from. Diagnostics work them out again, with no new fit."""
        del self._held_out, self._weighting

    def _lacking(self, had: NDArray[np.bool_], probability: Floats, audited: bool = True) -> NDArray[np.bool_]:
        data, ones, controls = self.coded, np.ones(len(had)), self.reduction.instruments.controls
        rare = probability < LEAST_OVERLAP * (data.weight @ had)
        if not audited:
            return rare
        audit = functools.partial(lacks_overlap, data, controls, had, probability, ones, ones)
        return rare | data.once(("lacking", digest(had), digest(probability), *controls), audit)

    @functools.cached_property
    def _weighting(self) -> tuple[Floats, NDArray[np.bool_], NDArray[np.bool_]]:
        """Each row's inverse propensity weight; and by row and level, whether it or a treatment there lacks overlap."""
        own = np.arange(len(self.data)), self.level
        shares, levels = self._held_out[1], range(self.count)
        lacking = np.transpose([self._lacking(self.level == at, shares[:, at], self.count > 1) for at in levels])
        weight, unlimited = np.where(lacking[own], 1.0, 1 / shares[own]), np.zeros_like(lacking)
        if self.reduction.limited:
            arm, chances = self._arms()
            for at, each in itertools.product(levels, range(chances.shape[2])):
                had = (arm == each) & (self.level == at)
                unlimited[:, at] |= self._lacking(had, chances[:, at, each] * shares[:, at], self.count == 1)
            weight /= np.where(unlimited[own], 1.0, chances[*own, arm])
        self.coded.forget_sorts()
        return weight, lacking, unlimited

    def _arms(self) -> tuple[Ints, Floats]:
        """Each row's arm of the limited variable, and by row, level and arm the held-out probability."""
        if count := len(self.signals.arms):
            chances = self._held_out[0][:, :, -count:] + 1e-12
            return arms_of(self.data, self.reduction), chances / chances.sum(2, keepdims=True)
        assert self.signals.uptake
        probability = self._held_out[0][:, :, :1]
        return 1 * (self.signals.uptake.target > 0), np.concatenate([1 - probability, probability], axis=2)

    def fold(self, fold: int, splits: Sequence[Floats]) -> Callable[[], Fold]:
        """Start on one fold's strata, and give what finishes it."""
        data, (_, lacking, unlimited) = self.data, self._weighting
        count = min(data.rows ** (1 / 3) / CUBE_ROOT_PER_STRATUM, MOST_COARSE_GROUPS / max(self.count, 2))
        start = distinct([*lacking.T, *unlimited.T, *splits], len(data))[1].astype(np.int32)
        options = self._outlook[fold], data.weight, start, count, data.size / ROWS_PER_DETAIL
        key = "partition", fold, digest(start), *self._fits
        strata = self.coded.once(key, lambda: Task(len(data), _strata, *options))
        return lambda: self._fold(fold, start, *strata.result())

    def _fold(self, fold: int, start: Ints, stratum: Ints, centres: Floats, detail: Ints) -> Fold:
        data, level, (weight, lacking, unlimited) = self.data, self.level, self._weighting
        group, own = groups_of(data, self.reduction, stratum, level).astype(np.int32), (np.arange(len(data)), level)
        scored, trained = halves = halves_of(data)[[fold, 1 - fold]]
        offered = renumber(stratum * self.count + level)
        comparable, limited = usable(data, offered, group, data.halves, FEWEST_ROWS) & ~np.array(
            [lacking[own], unlimited[own]]
        )
        scoring, training = self._balanced(halves * weight, halves, stratum, group, comparable)
        training = shared_out(training, group, shared_out(trained, offered, scored))
        scoring, plain = shared_out(scoring, group, scored), data.once(("half", fold), lambda: scored / scored.sum())
        return Fold(stratum, level, group, training, scoring, plain, comparable, limited, start, centres, detail)

    def _balanced(self, weights: Floats, plain: Floats, stratum: Ints, group: Ints, moved: NDArray[np.bool_]) -> Floats:
        """Each half's weights, moved until each group's mean of the regressions at its level is its whole stratum's.

        A group's weighted mean of each signal is then doubly robust (Deville and Särndal, 1992).
        """
        signals, rows = self._held_out[0], np.arange(len(group) + 1)
        totals = [sparse.csc_array((each, stratum, rows)) @ signals.reshape(len(group), -1) for each in plain]
        means = np.array(totals) / np.array([np.bincount(stratum, each) for each in plain])[..., None]
        means = means.reshape(*means.shape[:2], *signals.shape[1:])
        own = signals.reshape(len(group) * self.count, -1).take(rows[:-1] * self.count + self.level, axis=0)
        order = np.argsort(group.astype(np.min_scalar_type(group.max())), kind="stable")
        members = np.split(order, np.cumsum(np.bincount(group))[:-1])
        for inside in itertools.compress(members, np.bincount(group, moved)):
            check_deadline()
            fits = own.take(inside, axis=0).T.copy()
            for weight, mean in zip(weights, means[:, stratum[inside[0]], self.level[inside[0]]], strict=True):
                before = weight[inside]
                share = before / before.sum()
                centre = fits @ share
                gaps = fits - centre[:, None]
                spread = (gaps * share) @ gaps.T + BALANCE_RIDGE * np.eye(len(mean))
                factor = 1 + np.linalg.solve(spread, mean - centre) @ gaps
                weight[inside] = before * factor.clip(1 / MOST_REBALANCED, MOST_REBALANCED)
        return weights


def _with_labels(data: Data, name: str, labels: Ints) -> Data:
    """The same copy each time, so that programmes with and without an assumption share their fits."""
    add = functools.partial(data.with_column, name, labels.astype(float), "categorical")
    return data.once(("labels", name, digest(labels)), add)


def _strata(outlook: Floats, weight: Floats, start: Ints, count: float, finer: float) -> tuple[Ints, Floats, Ints]:
    """About `count` strata, their mean outlooks, and `finer` strata within them."""
    stratum = partition(outlook, weight, count, start)
    centres = (indicators(stratum).T @ (weight[:, None] * outlook)) / np.bincount(stratum, weight)[:, None]
    return stratum.astype(np.int32), centres, partition(outlook, weight, finer, stratum).astype(np.int32)
