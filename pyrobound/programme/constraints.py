"""The rows that hold within each stratum. Each compares the distribution of types in two sets of rows.

    P(T = t, event | left) <= factor P(T = t, event | right),   for every type t.

An instrument's levels have equal distributions. With no defiers, no fewer of a type take a high treatment at a higher
level. Tan's model limits the ratio between one level and the rest, since by Bayes' rule that is its odds ratio. For a
bin of values, it limits the ratio between the bin and all the rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Data, Floats, Ints, distinct
from pyrobound.fitting.partition import bins
from pyrobound.programme.folds import Fold
from pyrobound.programme.reduction import Reduction, arms_of, is_free, is_independent, merged_arms
from pyrobound.programme.types import Types

# A treatment with more values than this is cut at quantiles, and it rises with the instrument at each cut.
MOST_CUTS = 4


@dataclass(frozen=True, eq=False)
class Constraint:
    """Its arrays run over the kinds of row. Types that share a `label` are counted together."""

    left: NDArray[np.bool_]
    right: NDArray[np.bool_]
    label: Ints
    event: NDArray[np.bool_] | bool = True
    factor: float = 1.0
    equal: bool = False

    def coefficients(self, stratum: Ints, mass: Floats) -> Floats:
        """What a unit of each kind's mass adds. They are zero in a stratum that lacks one of the two sets."""
        total, left, right = (np.bincount(stratum, mass * each)[stratum] for each in (1, self.left, self.right))
        both = (left > 0) & (right > 0)
        each = self.left / np.where(both, left, 1) - self.factor * self.right / np.where(both, right, 1)
        return both * self.event * total * each


def treatment_levels(data: Data, reduction: Reduction) -> Ints:
    """All that the constraints read of each row's treatment and limited variable."""
    return distinct([_uptake(data, reduction), arms_of(data, reduction)], len(data))[1]


def _uptake(data: Data, reduction: Reduction) -> Ints:
    """Each row's level of the treatment, in rising order."""
    if not (reduction.treatment and reduction.no_defiers):
        return np.zeros(len(data), int)
    values = data.values[reduction.treatment]
    levels, place = np.unique(values, return_inverse=True)
    return place if len(levels) <= MOST_CUTS else bins(values, data.weight, MOST_CUTS)


def constraints(data: Data, reduction: Reduction, types: Types, fold: Fold, rows: Ints) -> Iterator[Constraint]:
    """`rows` holds one of each kind."""
    had = _uptake(data, reduction)[rows]
    stratum, level, comparable = fold.stratum[rows], fold.level[rows], fold.comparable[rows]
    labels = types.labels(range(len(types.outcomes)))
    for (lower, higher), label in itertools.product(_neighbours(stratum, level, comparable), labels):
        yield Constraint(lower, higher, label, equal=True)
    for name, sign in reduction.no_defiers:
        if (order := chain_order(data, reduction, fold.level, name)) is not None:
            others, place = order[:, level]
            for lower, higher in _neighbours(distinct([stratum, others], len(rows))[1], sign * place, comparable):
                for chain, cut, label in itertools.product(np.unique(others[lower]), range(had.max()), labels):
                    yield Constraint(lower & (others == chain), higher & (others == chain), label, had > cut)
    if reduction.limited and reduction.gamma:
        yield from _limits(data, reduction, types, fold, rows)


def _limits(data: Data, reduction: Reduction, types: Types, fold: Fold, rows: Ints) -> Iterator[Constraint]:
    name, gamma, arm, level = reduction.limited, reduction.gamma, arms_of(data, reduction), fold.level[rows]
    assert name
    assert gamma
    merged, arm = merged_arms(data, reduction, arm), arm[rows]
    free = [place for place, each in enumerate(types.outcomes) if is_free(reduction.graph, each, name)]
    # An instrument may be confounded with the outcome and not with the treatment.
    exact = [place for place in free if is_independent(reduction, types.outcomes[place], name)]
    # Of two levels, each is the other's rest.
    for at, own in itertools.product(np.unique(level), range(merged == [False, False], len(merged))):
        inside = fold.limited[rows] & (level == at) & (arm == own)
        rest = (level == at) & ((arm != own) | merged[own])
        for label in types.labels(free):
            yield Constraint(inside, rest, label, factor=gamma)
            yield Constraint(rest, inside, label, factor=gamma)
        yield from (Constraint(inside, rest, label, equal=True) for label in (types.labels(exact) if exact else ()))


def chain_order(data: Data, reduction: Reduction, level: Ints, name: str) -> Floats | None:
    """By level: its cell of the other instruments, and its value of this one. Merged levels may have no order."""
    first = distinct([level], len(level))[0]
    others = data.cells(set(reduction.instruments.moving) - {name})[1]
    values = data.values[name]
    ordered = len(reduction.instruments.moving) == 1 or (values == values[first][level]).all()
    return np.array([others[first], values[first]]) if ordered and (others == others[first][level]).all() else None


def _neighbours(chain: Ints, place: Floats, kept: NDArray[np.bool_]) -> Iterator[tuple[NDArray[np.bool_], ...]]:
    """The first and second place that each chain has, then the second and third, and so on."""
    if not kept.any():
        return
    first, step = distinct([chain[kept], place[kept]], int(kept.sum()))
    owner, rank = chain[kept][first], np.full(len(kept), -1)
    rank[kept] = (np.arange(len(first)) - np.searchsorted(owner, owner))[step]
    yield from ((rank == at, rank == at + 1) for at in range(rank.max()))
