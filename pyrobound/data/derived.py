"""Columns that are functions of another, alone or with others: squares, dummies, products, ratios."""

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
# A column that is missing in more of the rows than this is left out of a regression on all the others.
MOST_GAPS = 0.1


def functions_of(data: Data, cause: str, suspects: Sequence[str], others: Sequence[str]) -> list[str]:
    """The `suspects` that `cause` determines, alone or with `others` that do not do so by themselves."""
    found = list(suspects)
    for most in (SCREENED_ROWS, CONFIRMED_ROWS):
        if not found or len(rows := _some_rows(data, cause, most)) < FEWEST_ROWS:
            return []
        x, table = data.values[cause][rows], np.column_stack([data.values[name][rows] for name in found])
        is_derived = _determined(table, x, np.zeros(len(x))) | _switched_off(table, x)
        for name in others:
            is_derived |= _determined(table, x, data.values[name][rows]) & (np.array(found) != name)
        if len(others) > 1:
            rest, apart = np.column_stack([data.values[name][rows] for name in others]), np.c_[found] != np.r_[others]
            is_derived |= _linear(table, x, rest, apart) | _triple_product(table, x, rest, apart)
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


def _linear(table: Floats, x: Floats, others: Floats, apart: np.ndarray) -> np.ndarray:
    """Whether each column is linear in x and the others that are `apart` from it, and not in those alone.

    Dummies are passed over, since a treatment that is given by group makes any group's dummy such a column.
    """
    found, filled = np.zeros(table.shape[1], bool), np.isnan(others).mean(0) <= MOST_GAPS
    known = ~np.isnan(others[:, filled]).any(1)
    if len(np.unique(others[known][:, filled], axis=0)) < FEWEST_ROWS + filled.sum():
        return found
    # Those that x and the others give are among the few that all of them together tie up.
    every = np.column_stack([x, others[:, filled]])[known]
    every = (every - every.mean(0)) / np.where(every.std(0) > 0, every.std(0), 1)
    spreads, directions = np.linalg.eigh(every.T @ every / len(every))
    tied = np.zeros(others.shape[1], bool)
    tied[filled] = np.abs(directions[1:, spreads < ROUNDING**2]).max(1, initial=0) > ROUNDING
    for place in np.flatnonzero((~apart & tied).any(1)):
        column, terms = table[known][:, [place]], list(others[known][:, tied & apart[place]].T)
        if terms and len(np.unique(column)) > 2:
            found[place] = _fits(column, [x[known], *terms])[0] and not _fits(column, terms)[0]
    return found


def _triple_product(table: Floats, x: Floats, others: Floats, apart: np.ndarray) -> np.ndarray:
    """Whether each column is a multiple of x times two others that are `apart` from it, and not of those two alone."""
    table, others = np.nan_to_num(table), np.nan_to_num(others)
    found, sizes = np.zeros(table.shape[1], bool), (table**2).sum(0)[:, None]

    def is_multiple(terms: Floats) -> np.ndarray:
        return (table.T @ terms) ** 2 > (1 - ROUNDING**2) * sizes * (terms**2).sum(0)

    for first in range(others.shape[1]):
        pairs = others[:, [first]] * others[:, first:]
        if (fits := is_multiple(x[:, None] * pairs) & apart[:, [first]] & apart[:, first:]).any():
            found |= (fits & ~is_multiple(pairs)).any(1)
    return found & ((table != 0).sum(0) >= FEWEST_UNUSUAL)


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
