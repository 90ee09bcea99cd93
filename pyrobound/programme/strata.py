"""Strata of the controls, within which the programme treats the rows as one table.

Discrete controls that the rows fill are taken cell by cell, and any others go to `fitted_strata`. An instrument with
too many values is merged into levels, which only drops constraints.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.data import Data, Floats, Ints, distinct
from pyrobound.data.nuisances import Nuisances
from pyrobound.fitting.partition import bins, partition
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.programme.fitted_strata import FittedStrata, Signals
from pyrobound.programme.folds import FEWEST_ROWS, MOST_COARSE_GROUPS, Fold, groups_of, halves_of, shared_out, usable
from pyrobound.programme.held_out import of_strata
from pyrobound.programme.reduction import FEW_CELLS, Reduction, arms_of, cell_by_cell, merged_arms, room_for

# With many groups of fewer rows than this, the tightest constraints are mostly the noisiest ones.
NOISY_GROUP = 30
# Within fitted strata, more levels of an instrument than this cost more in noise than they gain.
LEVELS_WITH_CONTROLS = 4


@dataclass(frozen=True, eq=False)
class Strata:
    data: Data
    folds: tuple[Fold, ...]  # one for each half
    whole: Fold | None  # where nothing was fitted: all the rows, scored by their own dual
    merged: bool  # rows with different instruments or controls share a group
    fitted: bool = False  # the weights come from fitted propensities
    fits: tuple[Nuisances, ...] = ()

    def halved(self, rng: np.random.Generator) -> tuple[Fold, ...]:
        """The folds of other halves."""
        assert self.whole
        return _halves(self.whole, self.data.halved(rng))


def count_levels(data: Data, reduction: Reduction) -> int:
    """How many levels the instruments are merged into, or zero if they keep their own."""
    moving, controls = reduction.instruments.moving, reduction.instruments.controls
    groups = min(MOST_COARSE_GROUPS, math.sqrt(data.rows) / 4)
    room, groups = float(LEVELS_WITH_CONTROLS), groups / FEW_CELLS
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
        signals = Signals(data, reduction, moving, replace(settings, halves=True)).under([{}])
        levels = [partition(each, data.weight, count) for each in signals]
    else:
        level = bins(data.values[moving[0]], data.weight, count) if count else data.cells(moving)[1]
        levels = [level.astype(np.int32)] * 2
    if table:
        wholes = [_table(data, reduction, level) for level in levels]
        folds = tuple(_halves(whole, data)[fold] for fold, whole in enumerate(wholes))
        merged = bool(count) or any(merged_arms(data, reduction, arms_of(data, reduction)))
        return Strata(data, folds, None if learnt else wholes[0], merged=merged)
    fits = [FittedStrata(data, reduction, level, settings) for level in levels[: 1 + learnt]]
    started = [fits[fold * learnt].fold(fold, splits) for fold in range(2)]
    folds = tuple(finish() for finish in started)
    for each in fits:
        each.forget()
    shown = (of_strata(each, folds[place :: len(fits)]) for place, each in enumerate(fits))
    return Strata(data, folds, None, merged=True, fitted=True, fits=sum(shown, ()))


def _table(data: Data, reduction: Reduction, level: Ints) -> Fold:
    stratum = data.cells(reduction.instruments.controls)[1]
    group, offered = groups_of(data, reduction, stratum, level), distinct([stratum, level], len(data))[1]
    comparable, limited = usable(data, offered, group, data.weight[None], 2 * FEWEST_ROWS * (group.max() > 1))
    return Fold(stratum, level, group, data.weight, data.weight, data.weight, comparable, limited, block=stratum)


def _halves(whole: Fold, data: Data) -> tuple[Fold, ...]:
    """A group that one half lacks would be scored by its own dual, so it enters no constraint."""
    first, second = (shared_out(each, whole.group, data.weight) for each in halves_of(data))
    offered = distinct([whole.stratum, whole.level], len(data))[1]
    comparable, limited = usable(data, offered, whole.group, data.halves, 1e-6)
    both = replace(whole, comparable=whole.comparable & comparable, limited=whole.limited & limited)
    return replace(both, trained=second, scored=first, plain=first), replace(
        both, trained=first, scored=second, plain=second
    )
