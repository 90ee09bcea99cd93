"""The bias that fits leave in a doubly robust estimate: the mean of the weights' error times the regression's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from pyrobound.data import Data, Floats, Ints
from pyrobound.fitting.partition import partition

# Learners smooth, so they leave a little of the confounding that they find. The interval reaches further that way, by
# at most this share of what was removed and this many standard errors.
LEFT_SHARE, LEFT_ERRORS = 0.25, 0.8
# Of confounding that a line would remove, far less is left.
LEFT_BY_LINES = 0.25
# A pattern is told from noise once it explains about this many rows' variance, times the root of the logarithm of the
# covariates that are searched. The bias from fainter ones is taken to be at most this many standard errors.
FAINT_ROWS, MOST_FAINT_ERRORS = 14.0, 1.25
# Rows are alike in a number if they are among this many neighbours in it.
NEIGHBOURS = 4
# How often the audit may find a bias that is not there. It costs only width.
FALSE_ALARMS = 0.02
# Neighbours share only part of their errors, so a bias that is found is taken to be this much larger.
UNSHARED = 2.0
# All the covariates together are cut into groups only for so many rows, as that is slower.
MOST_JOINT_ROWS = 50_000


def left_by_smoothing(removed: float, beyond_lines: float, error: float) -> float:
    """How much further an estimate may belong. Adjusting moved it by `removed`, and `beyond_lines` past a line's.

    >>> left_by_smoothing(-1.0, -1.0, 1.0), left_by_smoothing(8.0, 8.0, 1.0), left_by_smoothing(8.0, 0.0, 1.0)
    (-0.25, 0.8, 0.25)
    """
    most = min(max(LEFT_SHARE * abs(beyond_lines), LEFT_BY_LINES * error), LEFT_ERRORS * error)
    return math.copysign(min(LEFT_SHARE * abs(removed), most), removed)


def too_faint_to_learn(data: Data, confounders: int, error: float) -> float:
    """The size of a bias, of either sign, from patterns that these rows cannot show. It falls as one over the rows."""
    return error * min(FAINT_ROWS * math.sqrt(math.log1p(confounders) / data.rows), MOST_FAINT_ERRORS)


def second_order_bias(data: Data, covariates: Sequence[str], imbalance: Floats, residuals: Floats) -> float:
    """The largest bias beyond noise, with its sign, that any grouping of the rows shows (Robins et al., 2008).

    Rows that are alike share the fits' errors and not their noise, so the product of one row's imbalance and another's
    residual estimates the bias. That needs no learner, and sees patterns that are too fine for any.
    """
    weight, found = data.weight, [0.0]
    single = weight / np.maximum(data.units.repeats[data.origin], 1) if data.units.members is None else weight
    threshold = -special.ndtri(FALSE_ALARMS / 2 / (len(covariates) + 2))
    groupings = data.once(("alike", *covariates), lambda: [at.astype(np.int32) for at in _groupings(data, covariates)])
    for group in groupings:
        mass, first, second = (np.bincount(group, weight * each) for each in (1, imbalance, residuals))
        own, own_mass = (np.bincount(group, weight * single * each) for each in (imbalance * residuals, 1))
        pairs = mass**2 - own_mass
        paired = pairs > 1e-9 * mass**2
        parts = (first * second - own)[paired] * mass[paired] / pairs[paired]
        if abs(parts.sum()) > threshold * (error := float(np.sqrt(parts @ parts))):
            found.append(np.sign(parts.sum()) * UNSHARED * (abs(parts.sum()) + error) / mass[paired].sum())
    return float(max(found, key=abs))


def _groupings(data: Data, covariates: Sequence[str]) -> Iterator[Ints]:
    for name in covariates:
        _, place, counts = np.unique(data.values[name], return_inverse=True, return_counts=True)
        yield place if data.discrete([name]) else ((np.cumsum(counts) - counts) // NEIGHBOURS)[place]
    if len(covariates) > 1:
        yield data.cells(covariates)[1]
    numbers = [name for name in covariates if data.columns[name].ordered]
    if len(numbers) > 1 and len(data) <= MOST_JOINT_ROWS:
        yield partition(data.features(numbers).astype(float), data.weight, len(data) / NEIGHBOURS)
