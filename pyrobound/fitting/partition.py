"""Grouping rows that are alike, and sharing a value out between the knots around it."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from pyrobound.data import Floats, Ints, quantiles

# A few dozen splits cannot resolve more directions than this.
MOST_DIRECTIONS = 8


def bins(values: Floats, weight: Floats, count: int) -> Ints:
    """At most `count` bins of about equal weight, numbered from zero without gaps."""
    return renumber(np.searchsorted(quantiles(values, weight, np.arange(1, count) / count), values))


def partition(points: Floats, weight: Floats, count: float, start: Ints | None = None) -> Ints:
    """About `count` groups of nearby points. No group crosses those of `start`.

    Each group that is too heavy is cut at its mean, across its widest principal direction.
    """
    share, label = weight / weight.sum(), np.zeros(len(weight), int) if start is None else renumber(start)
    centred = points - share @ points
    directions = np.linalg.eigh((centred.T * share) @ centred)[1][:, ::-1][:, :MOST_DIRECTIONS]
    axes = np.ascontiguousarray((centred @ directions).T)
    floor = 1e-12 * float(np.square(axes[0]) @ share)
    while True:
        mass = np.maximum(np.bincount(label, share), 1e-300)
        offsets = np.stack([axis - (np.bincount(label, share * axis) / mass)[label] for axis in axes])
        spread = np.stack([np.bincount(label, share * offset**2) / mass for offset in offsets])
        heavy = (mass * count > 1.5) & (spread.max(0) > floor)
        above = offsets[spread.argmax(0)[label], np.arange(len(label))] > 0
        finer = renumber(2 * label + (heavy[label] & above))
        if finer.max() == label.max():
            return label
        label = finer


def indicators(codes: Ints, count: int = 0) -> sparse.csr_array:
    """A column for each code, or at least `count`, which is one in its rows."""
    rows = len(codes)
    return sparse.csr_array(
        (np.ones(rows), (np.arange(rows), codes)), shape=(rows, max(count, codes.max(initial=-1) + 1))
    )


def renumber(label: Ints) -> Ints:
    """The same groups, numbered from zero without gaps."""
    return (np.cumsum(np.bincount(label) > 0) - 1)[label]


def round_at_random(values: Floats, knots: Floats) -> tuple[Ints, Ints, Floats]:
    """Split each value between the knots around it, keeping its mean: the place, knot and share of each piece."""
    below, upper = hats(values, knots)
    shares = np.stack([1 - upper, upper], axis=1)
    place, side = np.nonzero(shares)
    return place, below[place] + side, shares[place, side]


def hats(values: Floats, knots: Floats) -> tuple[Ints, Floats]:
    """The knot below each value, and the share that the next knot must get for the mean to stay as it is."""
    if len(knots) == 1:
        return np.zeros(len(values), int), np.zeros(len(values))
    below = np.clip(np.searchsorted(knots, values, side="right") - 1, 0, len(knots) - 2)
    return below, np.clip((values - knots[below]) / np.diff(knots)[below], 0, 1)


def bin_means(values: Floats, weight: Floats, bottoms: Floats, tops: Floats) -> Floats:
    """Each bin's mean, or its top if it is empty."""
    place = np.searchsorted(tops[:-1], values)
    mass, sums = (np.bincount(place, each, len(tops)) for each in (weight, weight * values))
    return np.where(mass > 0, sums / np.maximum(mass, 1e-300), tops).clip(bottoms, tops)
