"""Columns that are functions of another, alone or with a third: squares, dummies, products, ratios."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pyrobound.data.columns import Floats, Ints
from pyrobound.data.table import Data

# Every pair of columns is screened on a few rows, and what that finds must hold on many.
SCREENED_ROWS, CONFIRMED_ROWS = 300, 20_000
# On fewer rows, a few binary columns can fit a formula by chance.
FEWEST_ROWS = 20
# So can a column that differs from its median in fewer rows than this.
FEWEST_UNUSUAL = 3
# The share of a column's standard deviation that rounding may leave unexplained by its formula.
ROUNDING = 5e-3
# A curve has at most this many turning points, and a shuffle must give it this many times as many.
MOST_TURNS, SHUFFLED_TURNS = 4, 10
# The most values of a column that is taken level by level.
MOST_LEVELS = 20


def functions_of(data: Data, cause: str, suspects: Sequence[str], others: Sequence[str]) -> list[str]:
    """The `suspects` that `cause` determines, alone or with one of the `others` that does not do so by itself."""
    found = list(suspects)
    for most in (SCREENED_ROWS, CONFIRMED_ROWS):
        if not found or len(rows := _some_rows(data, cause, most)) < FEWEST_ROWS:
            return []
        x, table = data.values[cause][rows], np.column_stack([data.values[name][rows] for name in found])
        is_derived = _determined(table, x, np.zeros(len(x))) | _switched_off(table, x)
        for name in others:
            is_derived |= _determined(table, x, data.values[name][rows]) & (np.array(found) != name)
        found = [name for name, derived in zip(found, is_derived, strict=True) if derived]
    return found


def _some_rows(data: Data, cause: str, most: int) -> Ints:
    """Rows in random order, repeated by their counts. Each level of a discrete cause gets its share, however rare."""
    values, rng = data.values[cause], np.random.default_rng(0)
    known = np.flatnonzero(~np.isnan(values))
    levels = np.unique(values[known])
    groups = [known[values[known] == level] for level in levels] if len(levels) <= MOST_LEVELS else [known]
    counts = np.clip(np.round(data.weight * data.rows), 1, FEWEST_ROWS).astype(int)
    chosen = [rng.permutation(group)[: most // len(groups)] for group in groups]
    repeated = [rng.permutation(np.repeat(each, counts[each]))[: most // len(groups)] for each in chosen]
    return rng.permutation(np.concatenate([known[:0], *repeated]))


def _determined(table: Floats, x: Floats, w: Floats) -> np.ndarray:
    """For each column of the table, whether x and w determine it and w alone does not, on the rows that have all."""
    gaps = np.isnan(table)
    if len(partial := np.flatnonzero(gaps.any(0))) and table.shape[1] > 1:
        found = np.zeros(table.shape[1], bool)
        for places in filter(len, [np.flatnonzero(~gaps.any(0)), *partial[:, None]]):
            found[places] = _determined(table[:, places], x, w)
        return found
    known = ~(gaps.any(1) | np.isnan(w))
    if known.sum() < FEWEST_ROWS:
        return np.zeros(table.shape[1], bool)
    table, x, w = table[known], x[known], w[known]
    ratios = [top / bottom for top, bottom in ((x, w), (w, x)) if bottom.all()]
    found = _fits(table, [w, x, x * x, x * w, *ratios])
    if found.any():
        found &= ~_fits(table, [w, w * w])
    shuffled = np.random.default_rng(0).permutation(x)
    for group, along, null in ((x, w, (shuffled, w)), (w, x, (w, shuffled))):
        if (levels := len(np.unique(group))) <= MOST_LEVELS:
            turns, ties = _turns(table, group, along)
            if (few := (turns <= MOST_TURNS * levels) & (ties == 0)).any():
                found |= few & (np.add(*_turns(table, *null)) >= FEWEST_ROWS + SHUFFLED_TURNS * turns)
    return found & ((table != np.median(table, axis=0)).sum(0) >= FEWEST_UNUSUAL) if found.any() else found


def _fits(table: Floats, terms: list[Floats]) -> np.ndarray:
    """Whether each column varies, and is a linear function of the terms."""
    design, centred = np.column_stack(terms), table - table.mean(0)
    design = (design - design.mean(0)) / np.where(design.std(0) > 0, design.std(0), 1)
    residual = centred - design @ (np.linalg.pinv(design, rcond=1e-9) @ centred)
    return (np.ptp(table, axis=0) > 0) & (residual.std(0) < ROUNDING * centred.std(0))


def _turns(table: Floats, group: Floats, along: Floats) -> tuple[Ints, Ints]:
    """How often each column turns in the order of `along` within the groups, and how often it differs at a tie."""
    order = np.lexsort((along, group))
    within = np.diff(group[order]) == 0
    steps, tied = np.sign(np.diff(table[order], axis=0))[within], (np.diff(along[order]) == 0)[within]
    latest = np.maximum.accumulate(np.where(steps != 0, np.arange(len(steps))[:, None], 0), axis=0)
    direction = np.take_along_axis(steps, latest, axis=0)
    return (direction[1:] * direction[:-1] < 0).sum(0), (steps[tied] != 0).sum(0)


def _switched_off(table: Floats, x: Floats) -> np.ndarray:
    """Whether each column is 0 just where x is, and else has many values: a product whose other factor is not given."""
    if min((x == 0).sum(), (x != 0).sum()) < FEWEST_ROWS:
        return np.zeros(table.shape[1], bool)
    rest = table[x != 0]
    varied = np.array([len(np.unique(column[~np.isnan(column)])) > MOST_LEVELS for column in rest.T])
    return varied & ~np.nan_to_num(table[x == 0]).any(0) & (np.nan_to_num(rest) != 0).all(0)
