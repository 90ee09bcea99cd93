"""The strata's tables, shrunk towards a smooth trend across the strata (James and Stein, 1961).

A dual that follows one stratum's noise scores badly on other rows. Shrinking only chooses the dual, so it cannot narrow
a bound.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg

from pyrobound.data import Floats

# The trend is linear in this many principal directions of the strata, and bends in the first.
DIRECTIONS = 3


def shrink(counts: Floats, centres: Floats) -> Floats:
    """`counts` is by stratum and cell, and `centres` places the strata. Each stratum keeps its total.

    >>> shrink(np.array([[11.0, 9.0], [9.0, 11.0]]), np.array([[0.0], [1.0]])).round(6).tolist()
    [[10.0, 10.0], [10.0, 10.0]]
    """
    rows, pooled = counts.sum(1, keepdims=True), counts.sum(0) / counts.sum()
    scale = np.sqrt(rows * pooled) + 1e-300
    # Under no trend, each of these is about standard normal.
    left = (counts - rows * pooled) / scale
    root, centred = np.sqrt(rows), centres - np.average(centres, 0, rows[:, 0])
    axes = centred @ linalg.svd(root * centred, full_matrices=False)[2][:DIRECTIONS].T
    basis, sizes = linalg.qr(
        root * np.column_stack([np.ones(len(rows)), axes[:, 0], axes[:, 0] ** 2, axes[:, 1:]]), mode="economic"
    )
    basis, kept = basis[:, 1:][:, np.abs(np.diag(sizes)[1:]) > 1e-6 * root.max()], np.zeros_like(left)
    parts = [(np.outer(each, each @ left), 1) for each in basis.T]
    for part, freedom in [*parts, (left - sum(each for each, _ in parts), max(len(rows) - 1 - len(parts), 0))]:
        kept += part * max(1 - freedom * (len(pooled) - 1) / (np.square(part).sum() + 1e-300), 0)
    found = np.maximum(rows * pooled + kept * scale, 0)
    return found * rows / found.sum(1, keepdims=True)
