"""Simpson's paradox: a comparison that goes one way in a table, and the other way in every part of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyrobound.data import Kind
from pyrobound.estimators.arguments import encode_levels, listed, read_records
from pyrobound.fitting.records import Inapplicable, Records
from pyrobound.graphs.adjustment import is_adjustment_set, projected
from pyrobound.graphs.mixed import Graph
from pyrobound.model import read

Support = Literal["pooled", "split", "both", "neither", "no graph"]

# A split is read only if the strata that hold both arms have this share of the rows.
LEAST_COVERED = 0.9
# Each set of columns takes a pass over the rows. This allows every subset of twelve.
MOST_SPLITS = 4096
# Differences below this many standard deviations of the outcome are rounding.
TIE = 1e-12
# The table doubles with each covariate, and its rarest cells near the limits of floating point.
MOST_FLIPS = 12
READINGS: dict[Support, str] = {
    "pooled": "The graph supports the crude comparison.",
    "split": "The graph supports the stratified comparison.",
    "both": "The graph supports both comparisons, so the reversal is due to chance or the graph is wrong.",
    "neither": "The graph supports neither comparison: bound the effect instead.",
    "no graph": "Only a graph can say which comparison is causal.",
}


@dataclass(frozen=True)
class Reversal:
    """The difference has one sign in every stratum of `within`, and the other once those are split `by` more."""

    within: tuple[str, ...]  # empty for the whole table
    by: tuple[str, ...]
    pooled: float  # treated less control, averaged over the strata of `within`
    split: float  # the same, over the finer strata
    covered: float  # the share of the rows in finer strata that hold both arms
    supported: Support

    def __str__(self) -> str:
        coarse = f"within {', '.join(self.within)}" if self.within else "overall"
        return (
            f"The difference is {self.pooled:+.4g} {coarse}, and {self.split:+.4g} when split by {', '.join(self.by)}. "
            + READINGS[self.supported]
        )


@dataclass(frozen=True, repr=False)
class Simpson:
    """The reversals in a table, which may be due to chance. It is true if there are any."""

    overall: float
    reversals: tuple[Reversal, ...]
    searched: tuple[str, ...]
    skipped: tuple[str, ...]  # columns that are not discrete, or have missing values

    def __bool__(self) -> bool:
        return bool(self.reversals)

    def to_frame(self) -> pd.DataFrame:
        """A row for each reversal."""
        return pd.DataFrame(map(vars, self.reversals), columns=list(Reversal.__dataclass_fields__))

    def __repr__(self) -> str:
        none = f"The difference is {self.overall:+.4g}, with no reversal by {', '.join(self.searched) or 'any column'}."
        skipped = [f"Not searched, as continuous or incomplete: {', '.join(self.skipped)}."] * bool(self.skipped)
        return "\n".join([*(map(str, self.reversals) if self else [none]), *skipped])


@dataclass(frozen=True)
class _Reading:
    sign: int  # zero unless the strata agree
    difference: float
    covered: float


def simpson(
    data: pd.DataFrame,
    treatment: str,
    outcome: str,
    treated: Any = None,
    control: Any = None,
    *,
    graph: Any = None,
    by: str | Sequence[str] | None = None,
    depth: int = 3,
    counts: str | None = None,
    weights: str | None = None,
    kinds: Mapping[str, Kind] | None = None,
) -> Simpson:
    """Find where splitting the table reverses the comparison of two treatments, and which one `graph` supports.

    Sets of up to `depth` columns of `by` are tried. By default those are the graph's variables, or else all columns.

    >>> table = flipping_table(1)
    >>> simpson(table, "x", "y", graph="z1 -> {x y}; x -> y", weights="share")
    The difference is +0.2 overall, and -0.1333 when split by z1. The graph supports the stratified comparison.
    """
    if not isinstance(data, pd.DataFrame):
        raise TypeError(f"The data must be a pandas DataFrame, not {type(data).__name__}.")
    if depth < 1:
        raise ValueError(f"depth={depth!r} must be 1 or more.")
    data, named = data.rename(columns=str), [] if by is None else listed(by)
    if graph is not None:
        graph = projected(read(graph, data).graph, frozenset([treatment]), frozenset([outcome]), frozenset(named))
    others = [name for name in (graph.observed if graph else data) if name not in (treatment, outcome, counts, weights)]
    names = named if by is not None else [name for name in others if graph or _readable(data, name, kinds)]
    roles = {"treatment": [treatment], "outcome": [outcome], "by": names}
    records = read_records(data, roles, counts, weights, None, kinds)
    usable = sorted(name for name in names if records.column(name).discrete and name not in records.data.incomplete)
    for name in sorted(set(named) - set(usable)):
        records.values(name)
        raise Inapplicable(f"{name!r} is {records.column(name).kind}. Cut it into strata first, as with pd.qcut.")
    sizes = range(min(depth, len(usable)) + 1)
    if sum(math.comb(len(usable), size) for size in sizes) > MOST_SPLITS:
        raise ValueError(f"There are over {MOST_SPLITS:,} ways to split the table. Lower depth=, or name fewer in by=.")
    arms = [records.values(treatment) == level for level in encode_levels(records.column(treatment), treated, control)]
    if not all(arm.any() for arm in arms):
        raise ValueError(f"No row has one of these levels of {treatment!r}. Compare two levels that occur.")

    readings: dict[tuple[str, ...], _Reading] = {}
    reversals = []
    for finer in (each for size in sizes for each in itertools.combinations(usable, size)):
        reading = _compare(records, outcome, arms, finer)
        if not reading.sign and finer:
            continue
        # A split is set against the finest coarser ones whose strata agree, so that each reversal is a least one.
        coarser = [each for each in readings if set(each) < set(finer)]
        for within in coarser:
            if len(within) == len(coarser[-1]) and readings[within].sign == -reading.sign:
                added = tuple(name for name in finer if name not in within)
                numbers = readings[within].difference, reading.difference, reading.covered
                reversals.append(Reversal(within, added, *numbers, _support(graph, treatment, outcome, within, finer)))
        readings[finer] = reading
    skipped = tuple(sorted(set(others) - set(usable))) if by is None else ()
    return Simpson(readings[()].difference, tuple(reversals), tuple(usable), skipped)


def _readable(data: pd.DataFrame, name: str, kinds: Mapping[str, Kind] | None) -> bool:
    """A column that nobody named, such as a date or an identifier, is skipped if it cannot be read."""
    try:
        read_records(data[[name]], {"by": [name]})
    except ValueError:
        return name in (kinds or {})
    return True


def _compare(records: Records, outcome: str, arms: Sequence[np.ndarray], names: Sequence[str]) -> _Reading:
    cell, weight, column = records.cells(names), records.weight, records.column(outcome)
    mass = np.array([np.bincount(cell, weight * arm) for arm in arms])
    totals = np.array([np.bincount(cell, weight * arm * (records.numbers(outcome) - column.centre)) for arm in arms])
    both = (mass > 0).all(0)
    covered = float(mass[:, both].sum() / mass.sum())
    if covered < LEAST_COVERED:
        return _Reading(0, math.nan, covered)
    differences = np.subtract(*(totals[:, both] / mass[:, both]))
    sign = int((differences > TIE * column.spread).any()) - int((differences < -TIE * column.spread).any())
    return _Reading(sign, float(np.average(differences, weights=np.bincount(cell, weight)[both])), covered)


def _support(graph: Graph | None, treatment: str, outcome: str, *sets: Sequence[str]) -> Support:
    if graph is None:
        return "no graph"
    pooled, split = (is_adjustment_set(graph, treatment, outcome, names) for names in sets)
    return ("both" if split else "pooled") if pooled else "split" if split else "neither"


def flipping_table(covariates: int) -> pd.DataFrame:
    """A table of 0/1 columns x, y, z1, z2 and so on, in which x helps overall, and each further z flips that.

    The column `share` holds each cell's probability.

    >>> found = simpson(flipping_table(3), "x", "y", weights="share")
    >>> [each.by for each in found.reversals if each.within == ("z1", "z2")]
    [('z3',)]
    """
    if not isinstance(covariates, int | np.integer) or not 0 <= covariates <= MOST_FLIPS:
        raise ValueError(f"covariates={covariates!r} must be a whole number from 0 to {MOST_FLIPS}.")
    # The share of each arm in each stratum, and its rate of y. Every step adds an axis.
    share, rate = np.array([0.5, 0.5]), np.array([0.4, 0.6])
    for _ in range(covariates):
        # One new stratum lies below both rates and one above, and in each the arm that led now trails.
        low, high, lead = rate.min(0), rate.max(0), np.where(rate == rate.max(0), 1 / 3, 2 / 3)
        below, above = low * lead, high + (1 - high) * lead
        # Each arm is shared between the two so that its rate stays as it was.
        upper = (rate - below) / (above - below)
        share, rate = np.stack([share * (1 - upper), share * upper], -1), np.stack([below, above], -1)
    cells = np.stack([share * (1 - rate), share * rate], 1)
    names = ["x", "y", *(f"z{place + 1}" for place in range(covariates))]
    return pd.DataFrame(np.ndindex(cells.shape), columns=names).assign(share=cells.ravel())
