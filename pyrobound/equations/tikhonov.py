"""Two-stage least squares on more terms than the instruments can resolve.

The model is y = X b + e with E[Z'e] = 0. Some of b is free, and each other block of it has a normal prior of its own
size, which gives the Tikhonov estimate A y = (X'PX + penalty)^-1 X'P y. Its error is A e + (A X - I) b: noise, and the
bias of smoothing. The prior says how large the second can be. The moments Z'y show how large the part of each block is
that they resolve, and the rest is taken to be as rough. The size is the largest that they make plausible.

P projects on the instruments, less each unit's own part, which would pull the fit towards least squares (the jackknife
of Angrist, Imbens and Krueger, 1999).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from pyrobound.data import Data, Floats
from pyrobound.fitting.bases import COLLINEAR

# The prior sizes that are tried, in standard deviations of the outcome.
SIZES = np.geomspace(1e-4, 20, 107)
# A size is plausible while its log posterior, under a flat prior, is within this of the best. That prior keeps one
# moment that happens to be zero, as the square's is for an odd function, from ruling out every bend.
LEANING = 0.5
# A size is an average over the stretches of a curve that the moments tell apart, and a kink lies in just one of them.
# So past this many stretches, it grows with their number.
FEW_STRETCHES = 7.0
# The estimate is smoothed as if each size were this share of that. It is then more accurate, and its interval as wide.
SHRINKAGE = 0.5
# The noise and the sizes are measured from each other. They settle within this many rounds.
ROUNDS = 3
# A direction with less than this share of the largest sum of squares is rounding.
ROUNDING = 1e-11
# Free terms need a concentration parameter of ten (Staiger and Stock), and of this many of its own standard errors
# (Mikusheva and Sun, 2022).
LEAST_CONCENTRATION, LEAST_ERRORS = 10.0, 4.14


@dataclass(frozen=True)
class PenalisedTerms:
    """Terms with one prior size. One that is not `leaning` gets the likeliest: it only keeps others from growing."""

    width: int
    leaning: bool = True
    curve: bool = False  # whether they are the bends of one curve


@dataclass(frozen=True, eq=False)
class Regularised:
    """The outcome's unit is that of the arguments of `regularised`. Rows are scaled by the roots of their weights."""

    coefficients: Floats
    bias: Floats  # its rows, with independent standard normal weights, sum to the bias of smoothing
    scores: Floats  # of each row in each moment
    moves: Floats  # how each moment moves the coefficients
    residual: Floats
    sizes: Floats  # by block
    penalties: Floats  # likewise
    fitted: Floats  # what the instruments predict of the terms
    weak: bool  # whether they move the free terms too little for these errors to hold


def orthonormal(terms: Floats) -> Floats:
    """A basis of their span. It goes by the Gram matrix, which is several times as fast as a tall decomposition."""
    sizes, turns = np.linalg.eigh(terms.T @ terms)
    kept = sizes > ROUNDING * sizes.max(initial=1)
    return terms @ (turns[:, kept] / np.sqrt(sizes[kept]))


def partialled(terms: Floats, basis: Floats) -> Floats:
    return terms - basis @ (basis.T @ terms)


def regularised(
    data: Data,
    outcome: Floats,
    terms: Floats,
    blocks: Sequence[PenalisedTerms],
    instruments: Floats,
    controls: Floats,
    penalty: float | None = None,
) -> Regularised:
    """The free terms come first, and then those of `blocks`. Instruments and controls are orthonormal, jointly.

    A `penalty` fixes the smoothing. The allowance for its bias still comes from the data.
    """
    outcome, terms = partialled(outcome, controls), partialled(terms, controls)
    widths = [block.width for block in blocks]
    free, first = terms.shape[1] - sum(widths), instruments.T @ terms
    fitted = projected = instruments @ first
    if len(first) > free and np.square(terms - projected).sum() > COLLINEAR:
        fitted = projected - (1 - free / len(first)) * _own_part(data, instruments, terms)
    if weak := _weak(data, terms[:, :free], fitted[:, :free], instruments):
        fitted = projected
    signal, moments = fitted.T @ terms, fitted.T @ outcome

    tested = linalg.null_space(first[:, :free].T)
    parts = np.split(tested.T @ first, np.cumsum([free, *widths]), axis=1)[1:-1]
    spare, likeliest, residual = tested.T @ (instruments.T @ outcome), np.full(len(blocks), SIZES[0]), outcome
    for _ in range(ROUNDS):
        noise = _noise(data, instruments, residual)
        likeliest, largest = _sizes(parts, blocks, spare, noise, likeliest)
        leaning = [block.leaning for block in blocks]
        smoothed = np.where(leaning, SHRINKAGE * largest, likeliest)
        penalties = noise / smoothed**2 if penalty is None else np.full(len(blocks), penalty)
        inverse = _inverse(signal, free, np.repeat(penalties, widths))
        coefficients = inverse @ moments
        residual = outcome - terms @ coefficients

    sizes = np.where(leaning, largest, likeliest)
    bias = (inverse @ signal - np.eye(len(signal)))[:, free:] * np.repeat(sizes, widths)
    # A fit lies close to the rows that pull it most, so their residuals understate their noise.
    probes = fitted @ inverse
    leverage = (np.square(controls).sum(1) + np.abs((probes * terms).sum(1))) / _copies(data)
    scores = probes * (residual / np.sqrt(1 - leverage.clip(max=0.75)))[:, None]
    variances, axes = np.linalg.eigh(scores.T @ scores)
    axes = axes[:, variances > ROUNDING * variances.max(initial=0)]
    return Regularised(coefficients, bias.T, scores @ axes, axes.T, residual, sizes, penalties, fitted, weak)


def _copies(data: Data) -> Floats:
    """How many equal rows each one stands for."""
    if data.units.members is None:
        return data.units.repeats[data.origin]
    return np.maximum(data.weight * data.rows, 1)


def _by_unit(data: Data) -> sparse.csr_array:
    """Sums rows by unit, so scaled that the squares of those sums add up to the variance of the whole."""
    return sparse.diags_array(data.units.repeats**-0.5) @ data.units.membership[:, data.origin]


def _noise(data: Data, instruments: Floats, residual: Floats) -> float:
    """The mean variance of the moments. Its floor keeps an exact fit from leaving rounding to decide."""
    count = max(instruments.shape[1], 1)
    return max(float(np.square(_by_unit(data) @ (instruments * residual[:, None])).sum()) / count, 1e-12)


def _own_part(data: Data, instruments: Floats, terms: Floats) -> Floats:
    """What each unit's own terms add to their projection on the instruments."""
    if data.units.members is None:
        return terms * (np.square(instruments).sum(1) / _copies(data))[:, None]
    units, own = _by_unit(data), np.zeros_like(terms)
    for axis in instruments.T:
        along = units @ sparse.diags_array(axis)
        own += along.T @ (along @ terms)
    return own


def _weak(data: Data, free: Floats, fitted: Floats, instruments: Floats) -> bool:
    """In the direction that the instruments move least."""
    squares, count = free.T @ free, instruments.shape[1]
    if not 0 < len(squares) <= count or linalg.eigvalsh(squares)[0] < ROUNDING:
        return True
    shares, mixes = linalg.eigh(fitted.T @ free, squares)
    noise = _noise(data, instruments, partialled(free @ mixes[:, 0], instruments))
    return bool(shares[0] / noise < max(LEAST_CONCENTRATION, LEAST_ERRORS * math.sqrt(2 * count)))


def _sizes(
    parts: Sequence[Floats], blocks: Sequence[PenalisedTerms], moments: Floats, noise: float, start: Floats
) -> tuple[Floats, Floats]:
    """For each block in turn, given the others: its likeliest size, and the largest that is plausible."""
    likeliest, largest = start.copy(), np.full(len(parts), SIZES[-1])
    for place, part in enumerate(parts if len(moments) else ()):
        likeliest[place] = 0
        others = np.hstack([size * each for size, each in zip(likeliest, parts, strict=True)])
        root = linalg.cholesky(noise * np.eye(len(moments)) + others @ others.T, lower=True)
        whitened = linalg.solve_triangular(root, np.column_stack([moments, part]), lower=True)
        axes, strengths, _ = np.linalg.svd(whitened[:, 1:], full_matrices=False)
        variances = 1 + np.outer(SIZES, strengths) ** 2
        likelihood = -(np.log(variances) + (whitened[:, 0] @ axes) ** 2 / variances).sum(1) / 2
        likeliest[place] = SIZES[likelihood.argmax()]
        posterior = likelihood + np.log(SIZES)
        last = np.flatnonzero(posterior >= posterior.max() - LEANING)[-1]
        resolved = (1 - 1 / variances[last]).sum() if blocks[place].curve else 0
        largest[place] = min(SIZES[last] * max(resolved / FEW_STRETCHES, 1), SIZES[-1])
    return likeliest, largest


def _inverse(signal: Floats, free: int, penalties: Floats) -> Floats:
    """Of the signal plus the penalties. Where the jackknife makes the signal negative, there is taken to be none."""
    own = np.linalg.pinv(signal[:free, :free], ROUNDING)
    shifts, scales = own @ signal[:free, free:], penalties**-0.5
    left = (signal[free:, free:] - signal[free:, :free] @ shifts) * np.outer(scales, scales)
    strengths, axes = np.linalg.eigh(left)
    axes = np.vstack([-shifts, np.eye(len(scales))]) @ (scales[:, None] * axes)
    kept = strengths > ROUNDING * strengths.max(initial=0)
    return np.pad(own, (0, len(scales))) + (axes[:, kept] / (1 + strengths[kept])) @ axes[:, kept].T
