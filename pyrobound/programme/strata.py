"""Strata of the controls, within which the programme treats the rows as one table.

Discrete controls that the rows fill are taken cell by cell. Otherwise regressions on one half of the rows choose the
strata, and the other half is scored in them. Within a stratum each group of rows is weighted to the controls of the
whole stratum, so merging rows only drops constraints, and any strata give valid bounds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Data, Floats, Ints, Values, distinct
from pyrobound.fitting.overlap import lacks_overlap
from pyrobound.fitting.partition import bins, indicators, partition, renumber
from pyrobound.graphs.mixed import unused_name
from pyrobound.nuisance.folds import FOLDS, CrossFitting
from pyrobound.nuisance.means import fit_mean
from pyrobound.programme.reduction import FEW_CELLS, Reduction, cell_by_cell, room_for

# Past this many, groups that merge rows hardly move the bounds.
MOST_COARSE_GROUPS = 80
# A group with fewer scored rows than this has no variance to speak of, and enters no constraint.
FEWEST_ROWS = 5
# With many groups of fewer rows than this, the tightest constraints are mostly the noisiest ones.
NOISY_GROUP = 30
# Within fitted strata, more levels of an instrument than this cost more in noise than they gain.
LEVELS_WITH_CONTROLS = 4
# The squared bias of coarse strata and the noise of their duals balance at about the cube root of the rows over this.
CUBE_ROOT_PER_STRATUM = 3.0
# A row whose probability of some group is below this share of that group's own cannot be weighted to it.
LEAST_OVERLAP = 0.05
# With this many rows, the fits on halves that chose the strata give the weights too, unless more folds were asked for.
AMPLE_ROWS = 10_000
# Balancing leaves alone what varies less than this within a group, and changes no weight by more than this factor.
BALANCE_RIDGE, MOST_REBALANCED = 1e-3, 4.0


@dataclass(frozen=True, eq=False)
class Fold:
    """All the rows in strata. The dual is found on the weights `trained`, and gives a bound on the weights `scored`.

    Both sum to one, and give each group the same share. A group is a level of the instruments in a stratum, and under
    a limit on hidden confounding one level of the treatment there.
    """

    stratum: Ints
    level: Ints
    group: Ints
    trained: Floats
    scored: Floats
    plain: Floats  # the scored rows' own weights
    comparable: NDArray[np.bool_]  # whether the row's level can be set beside the others
    limited: NDArray[np.bool_]  # whether its two levels of the treatment can
    block: Ints  # the strata of a block differ only in what the regressions predict
    centres: Floats | None = None  # those predictions, by stratum


@dataclass(frozen=True, eq=False)
class Strata:
    data: Data
    folds: tuple[Fold, ...]  # one for each half
    whole: Fold | None  # where nothing was fitted: all the rows, scored by their own dual
    merged: bool  # rows with different instruments or controls share a group
    fitted: bool = False  # the weights come from fitted propensities

    def halved(self, rng: np.random.Generator) -> tuple[Fold, ...]:
        """The folds of other halves."""
        assert self.whole
        return _halves(self.whole, self.data.halved(rng))


def count_levels(data: Data, reduction: Reduction) -> int:
    """How many levels the instruments are merged into, or zero if they keep their own."""
    moving, controls = reduction.instruments.moving, reduction.instruments.controls
    groups = min(MOST_COARSE_GROUPS, math.sqrt(data.rows) / 4)
    room, groups = LEVELS_WITH_CONTROLS, groups / FEW_CELLS
    if cell_by_cell(data, controls):
        strata = len(data.cells(controls)[0])
        room, groups = max(room_for(data, moving) / strata, 2), groups * FEW_CELLS / strata
    rows = np.bincount(data.cells(moving)[1], data.weight) * data.rows
    # Neighbouring values of a number are alike, so its rare ones are better merged than left out.
    if len(rows) <= room and (len(rows) <= FEW_CELLS or rows.min() >= NOISY_GROUP or not _one_number(data, moving)):
        return 0
    return max(2, round(min(room, groups, data.rows ** (1 / 3) / 3)))


def _one_number(data: Data, names: Sequence[str]) -> bool:
    return len(names) == 1 and data.columns[names[0]].ordered


def stratify(data: Data, reduction: Reduction, settings: CrossFitting, splits: Sequence[Floats]) -> Strata:
    """No fitted stratum mixes rows that differ in one of `splits`."""
    moving, controls = reduction.instruments.moving, reduction.instruments.controls
    count, table = count_levels(data, reduction), cell_by_cell(data, controls)
    learnt = bool(count) and not _one_number(data, moving)
    if learnt:
        signals = _Signals(data, reduction, moving, replace(settings, halves=True))
        levels = [partition(signals.under(fold, {}), data.weight, count) for fold in range(2)]
    else:
        level = bins(data.values[moving[0]], data.weight, count) if count else data.cells(moving)[1]
        levels = [level] * 2
    if table:
        wholes = [_table(data, reduction, level) for level in levels]
        folds = tuple(_halves(whole, data)[fold] for fold, whole in enumerate(wholes))
        return Strata(data, folds, None if learnt else wholes[0], merged=bool(count))
    fits = [_Fits(data, reduction, level, settings) for level in levels[: 1 + learnt]]
    folds = tuple(fits[fold * learnt].fold(fold, splits) for fold in range(2))
    return Strata(data, folds, None, merged=True, fitted=True)


def _groups(data: Data, reduction: Reduction, stratum: Ints, level: Ints) -> Ints:
    had = [] if reduction.gamma is None or not reduction.treatment else [data.values[reduction.treatment]]
    return distinct([stratum, level, *had], len(data))[1]


def _usable(data: Data, offered: Ints, group: Ints, weights: Floats, fewest: float) -> tuple[NDArray[np.bool_], ...]:
    """By row: whether its level has so many rows under each of the weights, and whether all its level's groups do."""

    def filled(label: Ints) -> NDArray[np.bool_]:
        return (np.min([np.bincount(label, each) for each in weights], axis=0) * data.rows >= fewest * (1 - 1e-9))[
            label
        ]

    return filled(offered), (np.bincount(offered, ~filled(group)) == 0)[offered]


def _table(data: Data, reduction: Reduction, level: Ints) -> Fold:
    stratum = data.cells(reduction.instruments.controls)[1]
    group, offered = _groups(data, reduction, stratum, level), distinct([stratum, level], len(data))[1]
    usable = _usable(data, offered, group, data.weight[None], 2 * FEWEST_ROWS * (group.max() > 1))
    return Fold(stratum, level, group, *[data.weight] * 3, *usable, stratum)


def _parts(data: Data) -> Floats:
    """The weights of the two halves. A group that one lacks borrows the other's rows."""
    return data.halves + 1e-12 * data.weight


def _shared_out(weight: Floats, group: Ints, like: Floats) -> Floats:
    """These weights within each group, and the group's share of `like`."""
    return weight * (np.bincount(group, like) / np.bincount(group, weight) / like.sum())[group]


def _halves(whole: Fold, data: Data) -> tuple[Fold, ...]:
    """A group that one half lacks would be scored by its own dual, so it enters no constraint."""
    first, second = (_shared_out(each, whole.group, data.weight) for each in _parts(data))
    offered = distinct([whole.stratum, whole.level], len(data))[1]
    comparable, limited = _usable(data, offered, whole.group, data.halves, 1e-6)
    both = replace(whole, comparable=whole.comparable & comparable, limited=whole.limited & limited)
    return replace(both, trained=second, scored=first, plain=first), replace(
        both, trained=first, scored=second, plain=second
    )


class _Signals:
    """Regressions of the treatment and of each response, which strata and levels should tell apart."""

    def __init__(
        self,
        data: Data,
        reduction: Reduction,
        inputs: Sequence[str],
        halves: CrossFitting,
        assigned: Sequence[str] = (),
    ) -> None:
        self.data, name = data, reduction.treatment
        self.binary = name if name and len(data.columns[name].levels) == 2 and name not in data.incomplete else None
        self.uptake = fit_mean(data, self._target(name), inputs, halves, assigned) if name else None
        had = [self.binary] if self.binary else []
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
        """By row and signal, from the half that is not `fold`, with some inputs held."""
        data, only = self.data, slice(fold, fold + 1)
        given, rows = {**data.values, **held}, len(data)
        found = [self.uptake.stack(0)(given, rows, only)] if self.uptake else []
        arms: list[tuple[Values, Floats | float]] = [({}, 1.0)]
        if self.binary:
            points = data.columns[self.binary].points[np.argsort(data.columns[self.binary].rank)]
            arms = [
                ({self.binary: np.full(rows, at)}, share)
                for at, share in zip(points, (1 - found[0], found[0]), strict=True)
            ]
        for mean in self._means:
            centre = np.nanmean(mean.target)
            found += [share * (mean.stack(0)({**given, **arm}, rows, only) - centre) for arm, share in arms]
        return np.transpose(found)


class _Fits:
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
        self.signals = _Signals(self.coded, reduction, [*held, *controls], self.halves, held)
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

    def _lacking(self, had: NDArray[np.bool_], chance: Floats, audited: bool = True) -> NDArray[np.bool_]:
        data, ones = self.data, np.ones(len(self.data))
        rare = chance < LEAST_OVERLAP * (data.weight @ had)
        return (
            rare | lacks_overlap(data, self.reduction.instruments.controls, had, chance, ones, ones)
            if audited
            else rare
        )

    @functools.cached_property
    def _weighting(self) -> tuple[Floats, NDArray[np.bool_], NDArray[np.bool_]]:
        """Each row's inverse propensity weight. By row and level: whether the level lacks overlap, or a treatment there."""
        data, own = self.data, (np.arange(len(self.data)), self.level)
        shares, levels = self._propensities(self.settings), range(self.count)
        lacking = np.transpose([self._lacking(self.level == at, shares[:, at], self.count > 1) for at in levels])
        weight, unlimited = np.where(lacking[own], 1.0, 1 / shares[own]), np.zeros_like(lacking)
        if self.reduction.gamma is not None and (uptake := self.signals.uptake):
            had, chance = uptake.target > 0, self._held_out[:, :, 0]
            for at in levels:
                for arm, share in ((had, chance[:, at]), (~had, 1 - chance[:, at])):
                    unlimited[:, at] |= self._lacking(arm & (self.level == at), share * shares[:, at], self.count == 1)
            weight /= np.where(unlimited[own], 1.0, np.where(had, chance[own], 1 - chance[own]))
        return weight, lacking, unlimited

    def fold(self, fold: int, splits: Sequence[Floats]) -> Fold:
        data, level, (weight, lacking, unlimited) = self.data, self.level, self._weighting
        outlook = np.hstack([self._under(fold).reshape(len(data), -1), self._propensities(self.halves, fold)])
        count = min(data.rows ** (1 / 3) / CUBE_ROOT_PER_STRATUM, MOST_COARSE_GROUPS / max(self.count, 2))
        start = distinct([*lacking.T, *unlimited.T, *splits], len(data))[1]
        stratum = partition(outlook, data.weight, count, start)
        group, own = _groups(data, self.reduction, stratum, level), (np.arange(len(data)), level)
        scored, trained = _parts(data)[[fold, 1 - fold]]

        offered = renumber(stratum * self.count + level)
        comparable, limited = _usable(data, offered, group, data.halves, FEWEST_ROWS) & ~np.array(
            [lacking[own], unlimited[own]]
        )
        own_shares = _shared_out(trained, offered, scored)
        parts = (
            _shared_out(self._balanced(each * weight, each, stratum, group, comparable), group, shares)
            for each, shares in ((trained, own_shares), (scored, scored))
        )
        centres = (indicators(stratum).T @ (data.weight[:, None] * outlook)) / np.bincount(stratum, data.weight)[
            :, None
        ]
        return Fold(stratum, level, group, *parts, scored / scored.sum(), comparable, limited, start, centres)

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
