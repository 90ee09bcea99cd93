"""Groups of rows that must share one law of response types: the instrument's levels, within strata of the controls.

Merging levels, or merging strata and reweighting, only drops constraints. So any grouping is valid, and regressions
are used to find one that loses little.

Each half of the rows is grouped by the other's fits. A critic that was trained on one half and scored on the other
would then see the same noise twice, and narrow the bounds. So such groups never mix the halves, and are halved afresh.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.data import Data, Floats, Ints, distinct
from pyrobound.fitting.partition import bins, partition, renumber
from pyrobound.fitting.regressions import fit_law
from pyrobound.graphs.instruments import Instruments
from pyrobound.graphs.mixed import unused_name
from pyrobound.nuisance.folds import FOLDS, CrossFitting
from pyrobound.nuisance.means import fit_mean

# Discrete columns are used cell by cell while there are this few cells, or this many rows to a cell.
FEW_CELLS = 8
ROWS_PER_CELL = 50
# A level with fewer rows than this in a stratum is mostly noise, and joins the stratum's largest.
FEWEST_ROWS = 10
# Past this many coarse groups the bounds hardly move, and the linear programmes grow slow.
MOST_COARSE_GROUPS = 80
# Within strata that are themselves coarse, more levels than this cost more in noise than they gain.
LEVELS_WITH_CONTROLS = 4
# Levels give way before the controls are left with fewer strata than this.
FEWEST_STRATA = 8
# A row whose chance of some level is below this share of that level's overall chance cannot be reweighted to it.
LEAST_OVERLAP = 0.05
# With this many rows, the fits on halves that chose the strata give the weights too, unless more folds were asked for.
AMPLE_ROWS = 10_000
# Balancing leaves alone what varies less than this within a group, and changes no weight by more than this factor.
BALANCE_RIDGE, MOST_REBALANCED = 1e-3, 4.0


@dataclass(frozen=True, eq=False)
class Strata:
    """Each row's stratum and level, and the weight that makes the levels of a stratum alike in their controls."""

    instruments: Instruments
    stratum: Ints
    level: Ints
    group_of: Ints  # by stratum and level
    tilt: Floats
    coarse: bool = False  # rows with different instruments or controls were grouped
    fitted: bool = False  # `tilt` comes from a fitted propensity
    learnt: bool = False  # regressions chose the groups

    @property
    def group(self) -> Ints:
        return self.group_of[self.stratum, self.level]


def one_group(data: Data) -> Strata:
    zeros = np.zeros(len(data), int)
    return Strata(Instruments(), zeros, zeros, np.zeros((1, 1), int), np.ones(len(data)))


def cell_by_cell(data: Data, instruments: Instruments, most_groups: int) -> bool:
    """Whether the controls are few enough for each of their cells to be a stratum."""
    strata = len(data.cells(instruments.controls)[0])
    return strata == 1 or 2 * strata <= min(most_groups, _room(data, instruments.controls))


def stratify(data: Data, instruments: Instruments, signal: Floats, most_groups: int, settings: CrossFitting) -> Strata:
    """Group the rows. `signal` describes each row's treatment and frontier, which the groups should tell apart."""
    exact = cell_by_cell(data, instruments, most_groups)
    # The squared bias of coarse groups and the noise of small ones balance at about the root of the rows.
    groups = min(most_groups, MOST_COARSE_GROUPS, max(2, round(math.sqrt(data.size) / 4)))
    stratum = data.cells(instruments.controls)[1] if exact else np.zeros(len(data), int)
    level, strata = data.cells(instruments.moving)[1], stratum.max() + 1
    room = min(most_groups, _room(data, instruments.moving)) / strata if exact else LEVELS_WITH_CONTROLS
    coarse = level.max() + 1 > min(room, most_groups)
    half, learnt = data.first_half.round().astype(int), coarse and not _in_order(data, instruments.moving)
    if learnt and exact:
        stratum, strata, room = renumber(2 * stratum + half), 2 * strata, room / 2
    if coarse:
        count = max(2, round(min(room, groups / (strata if exact else FEWEST_STRATA), data.size ** (1 / 3) / 3)))
        level = _coarse_levels(data, instruments.moving, signal, count, replace(settings, halves=True))
    if exact:
        group_of, pooled = _pool(data, stratum, level, np.zeros(strata, bool))
        return Strata(instruments, stratum, level, group_of, np.ones(len(data)), coarse or pooled, learnt=learnt)

    name, levels = unused_name("level", data.columns), level.max() + 1
    coded, controls = data.with_column(name, level.astype(float), "categorical"), instruments.controls
    halves, marks = replace(settings, halves=True), level[:, None] == np.arange(levels)

    def means(settings: CrossFitting) -> Floats:
        """By row, level and signal."""
        fits = [fit_mean(coded, each, [name, *controls], settings, [name]) for each in signal.T]
        return np.transpose([[fit.held_out({name: at}) for at in range(levels)] for fit in fits])

    rough = fit_law(coded, name, controls, halves).own_shares()
    lopsided = (rough < LEAST_OVERLAP * (data.weight @ marks)).any(1)
    outlook = np.where(lopsided[:, None], 0, np.hstack([means(halves).reshape(len(data), -1), rough]))
    stratum = partition(outlook, data.weight, groups / levels, start=2 * lopsided + half)
    group_of, _ = _pool(data, stratum, level, np.bincount(stratum, lopsided) > 0)
    group = group_of[stratum, level]
    settings = (
        halves if data.size >= AMPLE_ROWS and settings == replace(settings, folds=FOLDS, repeats=None) else settings
    )
    shares = rough if settings.halves else fit_law(coded, name, controls, settings).own_shares()
    shares = np.maximum(shares, LEAST_OVERLAP * (data.weight @ marks)) * (group_of[stratum] == group[:, None])
    tilt = _balanced(data, stratum, group_of, group, shares, means(settings))
    return Strata(instruments, stratum, level, group_of, tilt, coarse=True, fitted=True, learnt=True)


def _balanced(data: Data, stratum: Ints, group_of: Ints, group: Ints, shares: Floats, means: Floats) -> Floats:
    """Inverse propensities, moved until each group's mean of the regressions at its level is its whole stratum's.

    A group's weighted mean of each signal is then doubly robust (Deville and Särndal, 1992). `shares` holds each row's
    chance of each level of its own group.
    """
    tilt = 1 / shares.sum(1)
    for place in np.unique(group):
        inside = group == place
        whole = stratum == stratum[inside][0]
        levels = np.flatnonzero(group_of[stratum[inside][0]] == place)
        if len(levels) > 1:
            continue  # no one level's regression speaks for it
        fits, weight = means[:, levels[0]], data.weight[inside] * tilt[inside]
        gaps = fits[inside] - weight @ fits[inside] / weight.sum()
        wanted = np.average(fits[whole], 0, data.weight[whole]) - weight @ fits[inside] / weight.sum()
        spread = (gaps.T * weight) @ gaps / weight.sum() + BALANCE_RIDGE * np.eye(len(wanted))
        tilt[inside] *= (1 + gaps @ np.linalg.solve(spread, wanted)).clip(1 / MOST_REBALANCED, MOST_REBALANCED)
    return tilt


def _room(data: Data, names: Sequence[str]) -> float:
    """How many cells of these columns the rows can fill."""
    return max(FEW_CELLS if data.discrete(names) else 2, data.size / ROWS_PER_CELL)


def _in_order(data: Data, names: Sequence[str]) -> bool:
    """Whether these are one number, which needs no regression to be binned."""
    return len(names) == 1 and data.columns[names[0]].ordered and not data.discrete(names)


def _coarse_levels(data: Data, names: Sequence[str], signal: Floats, count: int, settings: CrossFitting) -> Ints:
    if _in_order(data, names):
        return bins(data.values[names[0]], data.weight, count)
    outlook = np.transpose([fit_mean(data, each, names, settings).held_out() for each in signal.T])
    return partition(outlook, data.weight, count)


def _pool(data: Data, stratum: Ints, level: Ints, whole: Floats) -> tuple[Ints, bool]:
    """The group of each stratum and level, and whether any that hold rows were merged. `whole` strata get one group."""
    rows = np.zeros((stratum.max() + 1, level.max() + 1))
    np.add.at(rows, (stratum, level), data.weight * data.size)
    small = (rows < FEWEST_ROWS) & (rows.size > 2) | whole[:, None]
    target = np.where(small, rows.argmax(1)[:, None], np.arange(rows.shape[1]))
    group_of = renumber((np.arange(len(rows))[:, None] * rows.shape[1] + target).ravel()).reshape(rows.shape)
    return group_of, group_of.max() + 1 < len(distinct([stratum, level], len(data))[0])
